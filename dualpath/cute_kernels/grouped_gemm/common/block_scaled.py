"""Finds a work tile's share of MXFP8 or NVFP4 operands.

Scales are copied a word at a time, which is four blocks of one line. So a tile may start at any
line, in either order of scales, and no padding is read.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Int64

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import clamp, divide, divide_up
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Array, Operand
from dualpath.cute_kernels.grouped_gemm.common.config import Tiling
from dualpath.cute_kernels.grouped_gemm.common.groups import (
    GradientScheduler,
    GradientTile,
    GroupCursor,
    Groups,
    round_up,
)
from dualpath.cute_kernels.grouped_gemm.common.memory import Region
from dualpath.cute_kernels.grouped_gemm.common.scales import line_offset
from dualpath.cute_kernels.grouped_gemm.common.scheduler import TileScheduler, WorkTile
from dualpath.specs.encoding import Encoding
from dualpath.specs.scale_layout import TILE_BLOCKS, TILE_LINES


class PaddedTile(NamedTuple):
    """A `WorkTile` of tokens that were quantized in groups."""

    group: Int32
    rows: Int32
    row: Int32
    feature: Int32
    column: Int32
    padded_row: Int32


@dataclass(frozen=True)
class PaddedScheduler(TileScheduler):
    def first_cursor(self) -> Any:
        return super().first_cursor(), GroupCursor.before_first()

    def locate(self, cursor: Any, index: Int32) -> Any:
        tile, tiles = super().locate(cursor[0], index)
        place, groups = Groups(self.args, True, 1).seek(cursor[1], tile.group)
        padded_row = place.padded_first + tile.row - place.first
        return PaddedTile._make((*tile, padded_row)), (tiles, groups)


def tile_type(tiling: Tiling) -> Any:
    """What `scheduler_of` finds."""
    if tiling.order == "gradient":
        return WorkTile if tiling.storage.a is None else GradientTile
    return PaddedTile if tiling.storage.grouped_a else WorkTile


def scheduler_of(tiling: Tiling, args: Arguments, features: int) -> TileScheduler:
    if tile_type(tiling) is GradientTile:
        return GradientScheduler.of(tiling, args, features)
    kind = PaddedScheduler if tiling.storage.grouped_a else TileScheduler
    return kind(args, tiling.tokens, tiling.row_multiple, features, tiling.order == "gradient")


@dataclass(frozen=True)
class Scales:
    """One operand's scales, from a tile's first line and first block on."""

    encoding: Encoding
    address: Int64
    depth: Int32  # A line has room for the scales of this many elements.
    first_line: Int32
    lines: Int32
    live_depth: Int32

    def copy_word(self, line: Int32, word: Int32, target: Int32) -> None:
        """Starts a copy to shared memory. A scale that doesn't exist arrives as 0."""
        block, swizzled = self.encoding.block, self.encoding.swizzle
        stride = TILE_BLOCKS * divide_up(self.depth, TILE_BLOCKS * block)
        address = self.address + line_offset(self.first_line + line, stride, swizzled)
        size = clamp(divide_up(self.live_depth, block) - TILE_BLOCKS * word, TILE_BLOCKS)
        address += _word_offset(self.encoding, word)
        ptx.cp_async_word(target, address, ptx.select(line < self.lines, size, 0))


def _word_offset(encoding: Encoding, word: Int32) -> Int64:
    return Int64(word) * (TILE_BLOCKS * (TILE_LINES if encoding.swizzle else 1))


def scales_of(tiling: Tiling, args: Arguments, tile: Any) -> tuple[Scales, Scales]:
    """Returns those of the tokens and of the weights."""
    a, b = tiling.storage.activations, tiling.storage.weights
    _, _, features, columns = args.problem
    if tiling.order == "gradient":
        return (
            _of_group(a, args.token_scales, tile, tile.column, columns),
            _of_group(b, args.weight_scales, tile, tile.feature, features),
        )
    grid, row = args.scale_grid, tile.padded_row if tiling.storage.grouped_a else tile.row
    address, line = args.weight_scales.address, tile.group * args.scale_lines + tile.feature
    if b.scale_layout(b.columnwise).order == "columns":
        address += Int64(tile.group * grid.blocks_apart) * Int64(round_up(features, TILE_LINES))
    elif b.columnwise:
        address += _word_offset(b, tile.group * divide(grid.blocks_apart, TILE_BLOCKS))
    return (
        Scales(a, args.token_scales.address, columns, row, tile.rows, columns),
        Scales(b, address, grid.depth, line, features - tile.feature, columns),
    )


def _of_group(
    encoding: Encoding, scales: Array, tile: GradientTile, first: Int32, lines: Int32
) -> Scales:
    """Each group's columnwise scales are a buffer of their own."""
    rows_before = tile.packed_first if encoding.transposes else tile.padded_first
    before = Int64(round_up(lines, TILE_LINES)) * Int64(divide(rows_before, encoding.block))
    return Scales(encoding, scales.address + before, tile.rows, first, lines - first, tile.rows)


def row_bytes(tiling: Tiling, elements: Int32) -> Int32:
    """Both operands have elements of the same size."""
    bits = tiling.storage.weight_bits
    return divide_up(elements, 2) if bits == 4 else elements * (bits // 8)


def data_of(tiling: Tiling, args: Arguments, tile: Any) -> tuple[Region, Region]:
    """Returns the tokens and the weights, from the tile's corner on."""
    _, _, features, columns = args.problem
    if tiling.order == "gradient":
        return (
            _columns(tiling, args.tokens, tile, tile.column, columns),
            _columns(tiling, args.weights, tile, tile.feature, features),
        )
    address, stride, _ = args.tokens
    depth = row_bytes(tiling, columns)
    tokens = Region(address + Int64(tile.row) * stride, stride, tile.rows, depth)
    address, stride, group_stride = args.weights
    matrix = address + Int64(tile.group) * group_stride, stride
    if tiling.order == "columns":
        return tokens, Region(*matrix, columns, features).moved(0, tile.feature)
    return tokens, Region(*matrix, features, depth).moved(tile.feature, 0)


def _columns(
    tiling: Tiling, operand: Operand, tile: GradientTile, first: Int32, columns: Int32
) -> Region:
    """Returns a group's columnwise data. If that is transposed, it has a stride of its own."""
    (address, stride, _), encoding = operand, tiling.storage.weights
    if not encoding.transposes:
        return Region(address, stride, tile.row + tile.rows, columns).moved(tile.row, first)
    if tiling.storage.grouped_a:
        address += Int64(columns) * Int64(row_bytes(tiling, tile.packed_first))
        stride = Int64(row_bytes(tiling, round_up(tile.rows, encoding.packing)))
    return Region(address, stride, columns, row_bytes(tiling, tile.rows)).moved(first, 0)
