"""An M tile, which is the 16 query rows of one `mma.sync`: its state and its epilogue."""

from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.amax import update_amax
from dualpath.cute_kernels.attention.common.arguments import (
    Arguments,
    Serving,
    element_address,
    load_float,
)
from dualpath.cute_kernels.attention.common.packing import Query
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.attention.common.split_kv import KVSplits
from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS, SPLIT_M_TILES, ForwardConfig
from dualpath.cute_kernels.attention.sm80.tiles import packing_of, token_and_head
from dualpath.cute_kernels.common import fp8, mma, ptx
from dualpath.cute_kernels.common.dtypes import element_type


def _pack(low: Float32, high: Float32, dtype: torch.dtype) -> Int32:
    return ptx.pack_pair(low, high, element_type(dtype))


@dataclass(frozen=True)
class MTile:
    config: ForwardConfig
    args: Arguments
    serving: Serving
    index: Int32  # The M tile's index within the work tile.
    first_row: Int32
    softmax: Softmax
    scores: cute.Tensor
    # In FP8, every 16 features are stored as 8 even ones and then 8 odd ones.
    acc_o: cute.Tensor

    @staticmethod
    def create(
        config: ForwardConfig,
        args: Arguments,
        serving: Serving,
        index: Int32,
        keep_scale: Float32 | None,
    ) -> "MTile":
        return MTile(
            config,
            args,
            serving,
            index,
            index * MMA_ROWS,
            Softmax.create(config.fp8, keep_scale),
            cute.make_rmem_tensor(config.tile_keys // 2, Float32),
            cute.make_rmem_tensor(config.head_dim_v // 2, Float32),
        )

    def reset(self) -> None:
        self.softmax.reset()
        self.acc_o.fill(0.0)

    def probs(self, step: int) -> list[Int32]:
        """Returns P as the A operand of one MMA, which covers 32 bytes' worth of keys.

        In FP8 a word has keys 2 t, 2 t + 1, 2 t + 8 and 2 t + 9, and V must be in that order too.
        """
        scores = self.scores
        if self.config.fp8:
            firsts = (16 * step + first for first in (0, 2, 8, 10))
            return [fp8.pack([scores[i + j] for j in (0, 1, 4, 5)], e5m2=False) for i in firsts]
        firsts = (8 * step + first for first in (0, 2, 4, 6))
        return [_pack(scores[i], scores[i + 1], self.config.dtype) for i in firsts]

    @cute.jit
    def finish(self, work: WorkTile) -> None:
        wanted = packing_of(self.config).token(self.first_row, work.heads) < work.tokens
        # An M tile without rows takes part too, since that is what frees its slot.
        if (work.splits > 1) & (self.index < SPLIT_M_TILES):
            splitting, passes = self.serving.splitting, -(-self.config.head_dim_v // 128)
            splits = KVSplits(
                splitting, SPLIT_M_TILES, self.index, self.softmax, self.acc_o, passes
            )
            wanted &= splits.merge(work, self._is_live(work, 0))
        if wanted:
            factors = cute.make_rmem_tensor(2, Float32)
            self._finish_softmax(work, factors)
            self._store(work, factors)

    def _token_and_head(self, work: WorkTile, row: Any) -> Query:
        return token_and_head(self.config, work, self.first_row + 8 * row)

    def _is_live(self, work: WorkTile, row: int) -> Boolean:
        return self._token_and_head(work, row).token < work.tokens

    @cute.jit
    def _finish_softmax(self, work: WorkTile, factors: cute.Tensor) -> None:
        """Writes the LSE, and fills `factors` with what normalises the output."""
        args = self.args
        sinks, lse = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        sinks.fill(-Float32.inf)
        if args.sinks.address != 0:
            for row in cutlass.range_constexpr(2):
                sinks[row] = load_float(args.sinks, self._token_and_head(work, row).head)
        for row in cutlass.range_constexpr(2):
            factors[row], lse[row] = self.softmax.finalize(row, sinks[row])
        # The four lanes of a row agree, so two of them take one row each.
        mine = cute.arch.lane_idx() % 4
        token, head = self._token_and_head(work, mine)
        if (args.lse.address != 0) & (mine < 2) & (token < work.tokens):
            address = element_address(args.lse, work.entry, work.q_row + token, head, 4)
            ptx.global_array(Float32, address)[0] = ptx.select(mine == 0, lse[0], lse[1])

    def _store(self, work: WorkTile, factors: cute.Tensor) -> None:
        """Stores the output. A lane writes four adjacent features of every 16."""
        config, args, lane = self.config, self.args, cute.arch.lane_idx()
        size = config.out_dtype.itemsize
        if config.fp8:
            for row in range(2):
                factors[row] *= ptx.reinterpret(work.value_descale, Float32)
            update_amax(
                self.serving.scaling.amax,
                self.acc_o,
                factors,
                lambda row: self._is_live(work, row),
            )
        column = 4 * (lane & 3) if config.fp8 else mma.joined_column(lane)
        for row in range(2):
            factor = factors[row]
            if size == 1:
                factor *= ptx.global_array(Float32, self.serving.scaling.out_scale)[0]
            token, head = self._token_and_head(work, row)
            address = element_address(args.out, work.entry, work.q_row + token, head, size)
            address += Int64(column * size)
            for first in range(0, config.head_dim_v, 16):
                wanted = token < work.tokens
                if first >= config.head_dim_v - 32:
                    wanted &= first + column < args.problem.head_dim_v
                values = [self.acc_o[first // 2 + 2 * row + i] * factor for i in (0, 1, 4, 5)]
                ptx.store_if(wanted, address + first * size, 4 * size, self._adjacent(values))

    def _adjacent(self, values: list[Float32]) -> list[Int32]:
        dtype = self.config.out_dtype
        if self.config.fp8:
            values = [values[i] for i in (0, 2, 1, 3)]
        if dtype.itemsize == 1:
            return [fp8.pack(values, dtype == torch.float8_e5m2)]
        low, high = _pack(values[0], values[1], dtype), _pack(values[2], values[3], dtype)
        return [low, high] if self.config.fp8 else mma.join_pairs(low, high)
