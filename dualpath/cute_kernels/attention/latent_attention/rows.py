"""A warp's 16 rows: which keys they see, and where their results go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.common.row_layout import QUADS
from dualpath.cute_kernels.attention.latent_attention.arguments import Arguments, partial_address
from dualpath.cute_kernels.attention.latent_attention.schedule import WHOLE, Work
from dualpath.cute_kernels.common import elements, mma, ptx
from dualpath.cute_kernels.common.control import either
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs.latent_attention import LATENT_SIZE

OwnRow = Callable[[int], Int32]  # It gives the first or the second of this thread's rows in a tile.


def first_edge(args: Arguments, work: Work, tile_keys: int) -> Int32:
    """From this key on, a tile needs the mask or is the last."""
    first_token = divide(work.first_row, args.heads)
    return cutlass.min(work.end_key - 1, work.diagonal + first_token + 1) & -tile_keys


def mask(args: Arguments, work: Work, key: Int32, scores: cute.Tensor, own_row: OwnRow) -> None:
    for row in range(QUADS.rows):
        token = divide(work.first_row + own_row(row), args.heads)
        end = cutlass.min(work.end_key, work.diagonal + token + 1)
        seen = QUADS.elements_before(end - key)
        for i, element in enumerate(QUADS.elements(scores, row)):
            scores[element] = ptx.select(seen > i, scores[element], -Float32.inf)


@dataclass(frozen=True)
class Output:
    """Some of the rows' features. They go to the output, or to a slot if the pass is split."""

    args: Arguments
    dtype: torch.dtype
    own_row: OwnRow
    first_feature: Int32 | int
    acc: cute.Tensor

    def store(self, work: Work, factors: Sequence[Float32], lses: Sequence[Float32] = ()) -> None:
        either(
            work.slot == WHOLE,
            partial(self._store_output, work, factors, lses),
            partial(self._store_partial, work, factors, lses),
        )

    def _writes_lse(self, lane: Int32) -> Boolean:
        return (lane % 4 == 0) & (self.first_feature == 0)

    def _store_output(
        self, work: Work, factors: Sequence[Float32], lses: Sequence[Float32]
    ) -> None:
        args, lane, dtype = self.args, cute.arch.lane_idx(), self.dtype
        for index, factor in enumerate(factors):
            live, row = self.own_row(index) < work.rows, work.first_row + self.own_row(index)
            token = divide(row, args.heads)
            place = Int32(0), token, row - token * args.heads
            if lses:
                wanted = live & self._writes_lse(lane) & (args.lse.address != 0)
                words = [ptx.reinterpret(lses[index], Int32)]
                ptx.store_if(wanted, element_address(args.lse, *place, 4), 4, words)
            first = self.first_feature + mma.joined_column(lane)
            address = element_address(args.out, *place, 2) + Int64(2 * first)
            values = QUADS.values(self.acc, index)
            for i in range(0, len(values), 4):
                pairs = elements.narrow([value * factor for value in values[i : i + 4]], dtype)
                ptx.store_if(live, address + 8 * i, 8, mma.join_pairs(*pairs))

    def _store_partial(
        self, work: Work, factors: Sequence[Float32], lses: Sequence[Float32]
    ) -> None:
        lane = cute.arch.lane_idx()
        for index, factor in enumerate(factors):
            live = self.own_row(index) < work.rows
            row = partial_address(self.args, work.slot, self.own_row(index))
            if lses:
                words = [ptx.reinterpret(lses[index], Int32)]
                ptx.store_if(live & self._writes_lse(lane), row + 4 * LATENT_SIZE, 4, words)
            address = row + Int64(4 * (self.first_feature + 2 * (lane % 4)))
            values = QUADS.values(self.acc, index)
            for i in range(0, len(values), 2):
                words = [ptx.reinterpret(value * factor, Int32) for value in values[i : i + 2]]
                ptx.store_if(live, address + 16 * i, 8, words)
