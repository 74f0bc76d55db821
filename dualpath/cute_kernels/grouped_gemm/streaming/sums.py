"""The partial sums in FP32, which one kernel writes and the next adds up in a fixed order.

The block that starts a feature tile writes its *head*, into a matrix with a row for each row. A
block that starts in the middle of one writes a *tail*, into a slot of its own. Beside each head, a
*link* has the row's place among the next block's tails, and in its upper half the number of tails.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.common.control import repeat
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Problem
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import TOKENS, StreamConfig
from dualpath.cute_kernels.jit.placeholders import placeholder

_LOADS_AHEAD = 8


@dataclass(frozen=True)
class Sums:
    config: StreamConfig
    args: StreamArguments

    def store(
        self, wanted: Boolean, is_head: Boolean, row: Int32, token: Int32, feature: Int32,
        vectors: Sequence[Sequence[Float32]],
    ) -> None:  # fmt: skip
        """Stores vectors that start 8 features apart. `token` is the row's place in its tile."""
        tail = self._tail(cute.arch.block_idx()[0] * TOKENS + token, feature)
        address = ptx.select(is_head, self._head(row, feature), tail)
        for i, values in enumerate(vectors):
            words = [ptx.reinterpret(value, Int32) for value in values]
            ptx.store_if(wanted, address + 32 * i, 4 * len(words), words)

    def link(self, wanted: Boolean, row: Int32, token: Int32, feature: Int32, tails: Int32) -> None:
        link = (cute.arch.block_idx()[0] + 1) * TOKENS + token | tails << 16
        ptx.store_if(wanted, self._link(row, feature), 4, [link])

    def finish(
        self, wanted: Boolean, group: Int32, row: Int32, firsts: Sequence[Int32], width: int
    ) -> list[Float32]:
        """Returns the GEMM's results for `width` features from each of `firsts` on, or zeros.

        It waits for the previous kernel, once it has loaded what that kernel doesn't write.
        """
        features = [first + i for first in firsts for i in range(width)]
        terms = self._gains_and_biases(group, features)
        ptx.griddepcontrol_wait()
        links = [ptx.load_if(wanted, self._link(row, x), 4, fresh=True)[0] for x in firsts]
        totals = cute.make_rmem_tensor(len(features), Float32)
        heads = [x for first in firsts for x in _load(wanted, self._head(row, first), width)]
        for i, value in enumerate(heads):
            totals[i] = value
        most = cutlass.max(*[link >> 16 for link in links], 0)
        ahead = max(_LOADS_AHEAD // len(firsts), 1)
        repeat(0, most, ahead, lambda at: self._add_tails(totals, links, firsts, at, ahead))
        return [ptx.select(wanted, ptx.fma(totals[i], *x), 0.0) for i, x in enumerate(terms)]

    def _add_tails(
        self, totals: cute.Tensor, links: Sequence[Int32], firsts: Sequence[Int32], at: Int32,
        count: int,
    ) -> None:  # fmt: skip
        width, apart = cute.size(totals) // len(firsts), 4 * TOKENS * self.config.features
        loaded = []
        for link, first in zip(links, firsts, strict=True):
            address, left = self._tail((link & 0xFFFF) + at * TOKENS, first), (link >> 16) - at
            loaded.append([_load(i < left, address + i * apart, width) for i in range(count)])
        for vector, tails in enumerate(loaded):
            for tail in tails:
                for i, value in enumerate(tail):
                    totals[vector * width + i] += value

    def _gains_and_biases(self, group: Int32, features: Sequence[Int32]) -> list[tuple[Any, Any]]:
        own = self.args
        args = placeholder(Arguments)._replace(
            problem=placeholder(Problem)._replace(features=own.features),
            amax=own.amax,
            amax_runs=own.amax_runs,
            bias=own.bias,
        )
        tile = placeholder(WorkTile)._replace(group=cutlass.min(group, own.groups - 1))
        hook = AccumulatorHook.load(self.config, args, tile)
        terms = (hook.of_feature(args, feature) for feature in features)
        return [
            (1.0 if gain is None else gain, 0.0 if bias is None else bias) for gain, bias in terms
        ]

    def _feature_tiles(self) -> Int32:
        return divide_up(self.args.features, self.config.features)

    def _head(self, row: Int32, feature: Int32) -> Int64:
        length = self._feature_tiles() * self.config.features
        return self.args.scratch.heads + 4 * elements.matrix_offset(row, feature, length)

    def _tail(self, index: Int32, feature: Int32) -> Int64:
        features = self.config.features
        return self.args.scratch.tails + Int64(4 * (index * features + (feature & features - 1)))

    def _link(self, row: Int32, feature: Int32) -> Int64:
        tile = divide(feature, self.config.features)
        return self.args.scratch.links + 4 * elements.matrix_offset(
            row, tile, self._feature_tiles()
        )


def _load(wanted: Boolean, address: Int64, width: int) -> list[Float32]:
    words = ptx.load_if(wanted, address, 4 * width, fresh=True)
    return [ptx.reinterpret(word, Float32) for word in words]
