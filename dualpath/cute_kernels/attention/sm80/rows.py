"""Sixteen query rows of a warp: their state, and how it becomes the result."""

from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.amax import raise_amax
from dualpath.cute_kernels.attention.common.arguments import (
    Arguments,
    Serving,
    element_address,
    load_float,
)
from dualpath.cute_kernels.attention.common.mask import Mask
from dualpath.cute_kernels.attention.common.scheduler import Unit
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.attention.common.split_kv import Pieces
from dualpath.cute_kernels.attention.sm80.config import BAND_ROWS, PIECE_BANDS, ForwardConfig
from dualpath.cute_kernels.attention.sm80.tiles import packing_of, token_and_head
from dualpath.cute_kernels.common import fp8, mma, ptx
from dualpath.cute_kernels.common.dtypes import element_type


def _pack(low: Float32, high: Float32, dtype: torch.dtype) -> Int32:
    return ptx.pack_pair(low, high, element_type(dtype))


@dataclass(frozen=True)
class Band:
    config: ForwardConfig
    args: Arguments
    serving: Serving
    index: Int32  # within the unit
    mask: Mask
    softmax: Softmax
    scores: cute.Tensor
    # In FP8, each 16 features lie as 8 even ones and then 8 odd ones.
    output: cute.Tensor

    @staticmethod
    def create(config: ForwardConfig, args: Arguments, serving: Serving, index: Int32) -> "Band":
        problem, first_row = args.problem, index * BAND_ROWS
        return Band(
            config,
            args,
            serving,
            index,
            Mask(problem.left, problem.right, first_row, packing_of(config), config.tile_keys),
            Softmax.create(problem, config.softcap, config.fp8),
            cute.make_rmem_tensor(config.tile_keys // 2, Float32),
            cute.make_rmem_tensor(config.head_dim_v // 2, Float32),
        )

    def reset(self) -> None:
        self.softmax.reset()
        self.output.fill(0.0)

    def weights(self, step: int) -> list[Int32]:
        """The A operand for 32 bytes' worth of keys.

        In FP8 a word has keys 2 t, 2 t + 1, 2 t + 8 and 2 t + 9, and V must be in that order too.
        """
        scores = self.scores
        if self.config.fp8:
            firsts = (16 * step + first for first in (0, 2, 8, 10))
            return [fp8.pack([scores[i + j] for j in (0, 1, 4, 5)], e5m2=False) for i in firsts]
        firsts = (8 * step + first for first in (0, 2, 4, 6))
        return [_pack(scores[i], scores[i + 1], self.config.dtype) for i in firsts]

    @cute.jit
    def finish(self, unit: Unit) -> None:
        wanted = self.mask.packing.token(self.mask.first_row, unit.heads) < unit.tokens
        # A band without rows joins too, since that is what passes its slot on.
        if (unit.splits > 1) & (self.index < PIECE_BANDS):
            splitting, passes = self.serving.splitting, -(-self.config.head_dim_v // 128)
            pieces = Pieces(splitting, PIECE_BANDS, self.index, self.softmax, self.output, passes)
            wanted &= pieces.join(unit, self._is_live(unit, 0))
        if wanted:
            factors = cute.make_rmem_tensor(2, Float32)
            self._finish_softmax(unit, factors)
            self._store(unit, factors)

    def _token_and_head(self, unit: Unit, row: Any) -> tuple[Int32, Int32]:
        return token_and_head(self.config, unit, self.index * BAND_ROWS + 8 * row)

    def _is_live(self, unit: Unit, row: int) -> Boolean:
        return self._token_and_head(unit, row)[0] < unit.tokens

    @cute.jit
    def _finish_softmax(self, unit: Unit, factors: cute.Tensor) -> None:
        """Writes the LSE, and leaves the factors that normalise the output."""
        args = self.args
        sinks, lse = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        sinks.fill(-Float32.inf)
        if args.sinks.address != 0:
            for row in cutlass.range_constexpr(2):
                sinks[row] = load_float(args.sinks, self._token_and_head(unit, row)[1])
        for row in cutlass.range_constexpr(2):
            factors[row], lse[row] = self.softmax.finish(row, sinks[row])
        # The four lanes of a row agree, so two of them take one row each.
        mine = cute.arch.lane_idx() % 4
        token, head = self._token_and_head(unit, mine)
        if (args.lse.address != 0) & (mine < 2) & (token < unit.tokens):
            address = element_address(args.lse, unit.entry, unit.q_row + token, head, 4)
            ptx.global_array(Float32, address)[0] = ptx.select(mine == 0, lse[0], lse[1])

    def _store(self, unit: Unit, factors: cute.Tensor) -> None:
        """A lane writes four adjacent features of every 16."""
        config, args, lane = self.config, self.args, cute.arch.lane_idx()
        size = config.out_dtype.itemsize
        if config.fp8:
            for row in range(2):
                factors[row] *= ptx.reinterpret(unit.value_descale, Float32)
            raise_amax(
                self.serving.scaling.amax,
                self.output,
                factors,
                lambda row: self._is_live(unit, row),
            )
        column = 4 * (lane & 3) if config.fp8 else mma.joined_column(lane)
        for row in range(2):
            factor = factors[row]
            if size == 1:
                factor *= ptx.global_array(Float32, self.serving.scaling.out_scale)[0]
            token, head = self._token_and_head(unit, row)
            address = element_address(args.out, unit.entry, unit.q_row + token, head, size)
            address += Int64(column * size)
            for first in range(0, config.head_dim_v, 16):
                wanted = token < unit.tokens
                if first >= config.head_dim_v - 32:
                    wanted &= first + column < args.problem.head_dim_v
                values = [self.output[first // 2 + 2 * row + i] * factor for i in (0, 1, 4, 5)]
                ptx.store_if(wanted, address + first * size, 4 * size, self._adjacent(values))

    def _adjacent(self, values: list[Float32]) -> list[Int32]:
        dtype = self.config.out_dtype
        if self.config.fp8:
            values = [values[i] for i in (0, 2, 1, 3)]
        if dtype.itemsize == 1:
            return [fp8.pack(values, dtype == torch.float8_e5m2)]
        low, high = _pack(values[0], values[1], dtype), _pack(values[2], values[3], dtype)
        return [low, high] if self.config.fp8 else mma.join_pairs(low, high)
