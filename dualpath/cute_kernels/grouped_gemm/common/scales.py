"""Copies a stage's scales to shared memory with one warp's `cp.async`.

They go a word at a time, because rows of scales lack the alignment that TMA needs. What lies
outside a tensor arrives as 0.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.specs.grouped_gemm import Storage


def _line(args: Arguments, tile: WorkTile, feature: Int32) -> Int32:
    """Returns a feature's line in the scales, where the groups lie one below the other."""
    return tile.group * args.scale_lines + feature


def copy_decoded_scales(
    args: Arguments,
    storage: Storage,
    tile: WorkTile,
    column: Int32,
    shape: tuple[int, int],
    target: Int32,
) -> None:
    """Copies the scales of weights that are decoded, in any format, as `copy_byte_scales` does."""
    copy = _copy_float_scales if storage.weights.scale == "fp32" else copy_byte_scales
    copy(args, storage, tile, column, shape, target)


@cute.jit
def _copy_float_scales(
    args: Arguments,
    storage: cutlass.Constexpr,
    tile: WorkTile,
    column: Int32,
    shape: cutlass.Constexpr,
    target: Int32,
) -> None:
    (features, words), lane = shape, cute.arch.lane_idx()
    block = divide(column, storage.weights.block) + lane % words
    exists = block * storage.weights.block < args.problem.columns
    for i in cutlass.range(features * words // 32, unroll=2):
        feature = tile.feature + i * (32 // words) + lane // words
        wanted = ptx.select(exists & (feature < args.problem.features), Int32(4), 0)
        address = _float_scale(args, storage, tile, feature, block)
        ptx.cp_async_word(target + 4 * lane + 128 * i, address, wanted)


def _float_scale(
    args: Arguments, storage: Storage, tile: WorkTile, feature: Int32, block: Int32
) -> Int64:
    """Returns the address of a BlockFP8 scale of the weights."""
    line, scales = _line(args, tile, feature), args.weight_scales
    if storage.weights.columnwise:
        block += tile.group * args.scale_grid.blocks_apart
    major, minor = (line >> 7, block) if storage.scale_order == "squares" else (block, line)
    return scales.address + Int64(major) * scales.stride + Int64(minor) * 4


@cute.jit
def copy_byte_scales(
    args: Arguments,
    storage: cutlass.Constexpr,
    tile: WorkTile,
    column: Int32,
    shape: cutlass.Constexpr,
    target: Int32,
) -> None:
    """Copies scales of one byte each, starting from the word that covers `column`.

    `shape` is (features, words), and `features` is a power of two from 32 to 128.
    """
    (features, words), block = shape, storage.weights.block
    lane, stride = cute.arch.lane_idx(), Int32(args.weight_scales.stride)
    first_word, blocks = divide(column, 4 * block), divide_up(args.problem.columns, block)
    word, feature, lines = first_word + lane % words, tile.feature + lane // words, 32 // words
    line, lines_left = _line(args, tile, feature), args.problem.features - feature
    address = args.weight_scales.address + Int64(word * (512 if storage.weights.swizzle else 4))
    target += 4 * lane
    # This warp competes with decoding for issue slots, so the usual case has no bounds checks.
    in_bounds = (tile.feature + features <= args.problem.features) & (
        4 * (first_word + words) <= blocks
    )
    if cutlass.const_expr(storage.weights.swizzle):
        in_bounds &= (_line(args, tile, tile.feature) & features - 1) == 0
    if in_bounds:
        address += line_offset(line, stride, storage.weights.swizzle)
        for i in cutlass.range_constexpr(features // lines):
            further = line_offset(Int32(i * lines), stride, storage.weights.swizzle)
            ptx.cp_async_word(target + 128 * i, address + further)
    else:
        # Other libraries leave the padding of compact scales undefined, so it is not read.
        size = cutlass.min(cutlass.max(blocks - 4 * word, 0), 4)
        # Fully unrolled, this would keep more addresses than a producer has registers.
        for _ in cutlass.range(features // lines, unroll=2):
            offset = line_offset(line, stride, storage.weights.swizzle)
            ptx.cp_async_word(target, address + offset, ptx.select(lines_left > 0, size, 0))
            target += 128
            line += lines
            lines_left -= lines


def line_offset(line: Int32, stride: Int32, swizzled: bool) -> Int64:
    if not swizzled:
        return Int64(line) * Int64(stride)
    return Int64(line & -128) * Int64(stride) + Int64((line & 31) * 16 + (line >> 3 & 12))


def copy_token_scales(
    args: Arguments, tile: WorkTile, step: Int32, tokens: int, target: Int32
) -> None:
    lane, scales = cute.arch.lane_idx(), args.token_scales
    address = scales.address + Int64(step) * scales.stride + Int64(tile.row + lane) * 4
    for first in range(0, tokens, 32):
        wanted = ptx.select(lane < tile.rows - first, Int32(4), 0)
        ptx.cp_async_word(target + 4 * (lane + first), address + 4 * first, wanted)


def copy_feature_scales(
    args: Arguments, storage: Storage, tile: WorkTile, step: Int32, features: int, target: Int32
) -> None:
    """Copies one BlockFP8 scale for each of `features`."""
    for first in range(0, features, 32):
        feature = tile.feature + first + cute.arch.lane_idx()
        copy_lane_scales(args, storage, tile, step, feature, target + 4 * first)


def copy_lane_scales(
    args: Arguments, storage: Storage, tile: WorkTile, step: Int32, feature: Int32, target: Int32
) -> None:
    """Each lane copies the BlockFP8 scale of its own `feature`, counted from the group's first."""
    address = _float_scale(args, storage, tile, feature, step)
    wanted = ptx.select(feature < args.problem.features, Int32(4), 0)
    ptx.cp_async_word(target + 4 * cute.arch.lane_idx(), address, wanted)


def copy_column_scales(
    args: Arguments, tile: Any, side: int, strip: Int32, lines: int, target: Int32
) -> None:
    """Copies the BlockFP8 scales of a weight gradient's left (0) or right (1) operand.

    They are those of the `strip`th 128 padded rows. `target` is the place of this lane's first.
    """
    scales, first, count = (
        (args.token_scales, tile.column, args.problem.columns),
        (args.weight_scales, tile.feature, args.problem.features),
    )[side]
    line = first + cute.arch.lane_idx()
    address = scales.address + Int64(strip) * scales.stride + Int64(line) * 4
    left = ptx.select(tile.rows > 0, count - line, 0)
    for i in range(0, lines, 32):
        ptx.cp_async_word(target + 4 * i, address + 4 * i, ptx.select(i < left, Int32(4), 0))
