"""Quantizes one work tile of 128 rows by up to 128 features.

A warp holds 32 rows by 64 features, and a thread 8 by 8, so a block of 32 in either direction lies
in four lanes of one warp.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.quantize_sequences.arguments import Arguments
from dualpath.cute_kernels.attention.quantize_sequences.config import (
    WARP_FEATURES,
    WARP_ROWS,
    Config,
)
from dualpath.cute_kernels.common import elements, lanes, ptx, scales
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs.sequence_scales import BLOCK, TILE

_SIDE = 8
_LANES_DOWN = WARP_ROWS // _SIDE


class RowTile(NamedTuple):
    first_row: Int32
    written: Int32  # The number of rows to write.
    used: Int32  # How many of those are in a sequence.
    scale_tile: Int32


@dataclass(frozen=True)
class WorkTileWriter:
    config: Config
    args: Arguments
    staged: cute.Tensor  # The work tile's scale bytes, in shared memory.

    def write(self, row_tile: RowTile, head: Int32, panel: Int32) -> None:
        """Stores the elements, and leaves their scales in `staged`."""
        config, args = self.config, self.args
        lane, warp = cute.arch.thread_idx()[0] & 31, cute.arch.thread_idx()[0] >> 5
        row = (warp >> (config.warps_across - 1)) * WARP_ROWS + (lane >> 3)
        column = (warp & (config.warps_across - 1)) * WARP_FEATURES + (lane & 7) * _SIDE
        feature = panel * TILE + column
        used, written = (
            ptx.select(feature < args.size, count - row, 0)
            for count in (row_tile.used, row_tile.written)
        )
        entry = ptx.select(args.dense != 0, divide(row_tile.first_row, args.rows), 0)
        token = row_tile.first_row - entry * args.rows + row
        source = element_address(args.x, entry, token, head, 2) + Int64(2 * feature)
        steps = range(0, WARP_ROWS, _LANES_DOWN)
        rows = [ptx.load_if(used > i, source + args.x.token_stride * (2 * i), 16) for i in steps]

        found = [scales.from_amax(config.encoding, amax) for amax in self._maxima(rows)]
        self._write_scales(found, lane, row, column)
        factors = [scales.encoding_factor(config.encoding, scale) for scale in found]
        row_bytes = Int64(args.heads) * args.size
        target = (
            args.data + (row_tile.first_row + row) * row_bytes + Int64(head) * args.size + feature
        )
        for index, (i, words) in enumerate(zip(steps, rows, strict=True)):
            scaled = [
                value * factors[j if config.along_tokens else index]
                for j, value in enumerate(elements.widen(words, config.dtype))
            ]
            encoded = elements.to_fp8(scaled, config.encoding.e5m2)
            ptx.store_if(written > i, target + row_bytes * i, _SIDE, encoded)

    def _maxima(self, rows: list[list[Int32]]) -> list[Float32]:
        """Returns the block amax for each of this thread's features, or for each of its rows."""
        along_tokens, dtype = self.config.along_tokens, self.config.dtype
        larger = functools.partial(ptx.larger_magnitudes, dtype=element_type(dtype))
        maxima = []
        for words in zip(*rows, strict=True) if along_tokens else rows:
            distances = (8, 16) if along_tokens else (1, 2)
            pair = lanes.reduce(functools.reduce(larger, words), larger, distances)
            low, high = map(ptx.magnitude, elements.widen([pair], dtype))
            maxima += [low, high] if along_tokens else [cute.arch.fmax(low, high)]
        # A block that is all NaN gets 0.
        return [cute.arch.fmax(amax, Float32(0)) for amax in maxima]

    @cute.jit
    def _write_scales(
        self, found: cutlass.Constexpr, lane: Int32, row: Int32, column: Int32
    ) -> None:
        along_tokens, staged = self.config.along_tokens, self.staged
        line, along = (column, row) if cutlass.const_expr(along_tokens) else (row, column)
        first = 16 * (line & 31) + 4 * (line >> 5) + divide(along, BLOCK)
        if lane & (24 if cutlass.const_expr(along_tokens) else 3) == 0:
            for i in cutlass.range_constexpr(_SIDE):
                step = i if cutlass.const_expr(along_tokens) else i * _LANES_DOWN
                staged[first + 16 * step] = Uint8(found[i])
