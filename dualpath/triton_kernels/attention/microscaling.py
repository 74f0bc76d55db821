"""Decodes MXFP8 tiles to BF16, which holds an element times its scale exactly.

`specs.sequence_scales` describes the layout. Only the scales of live elements are read, since
padding may hold the byte for NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs import sequence_scales as layout
from dualpath.triton_kernels.attention import serving
from dualpath.triton_kernels.attention.operands import HeadChunks
from dualpath.triton_kernels.common.encoding import power_of_two

BLOCK = tl.constexpr(layout.BLOCK)
TILE = tl.constexpr(layout.TILE)
ATOM_BYTES = tl.constexpr(layout.ATOM_BYTES)


class BlockScales(NamedTuple):
    """The scales of one sequence and head."""

    pointer: tl.tensor  # Points to the sequence's first tile.
    tile_stride: tl.tensor
    byte_stride: tl.tensor


@triton.jit
def line_offset(line: tl.tensor) -> tl.tensor:
    """Returns where a line's four scales start within their 512 bytes."""
    return 16 * (line % 32) + 4 * (line % TILE // 32)


@triton.jit
def scales_of(descales: serving.Descales, head: tl.tensor, first_tile: tl.tensor) -> BlockScales:
    head_stride, tile_stride = descales.row_stride, descales.column_stride
    offset = head.to(tl.int64) * head_stride + first_tile.to(tl.int64) * tile_stride
    return BlockScales(descales.pointer + offset, tile_stride, descales.byte_stride)


@triton.jit
def _factor(exponents: tl.tensor) -> tl.tensor:
    """The FMA turns byte 255's infinity into NaN. A select there would make the main loop spill."""
    power = power_of_two(exponents.to(tl.int32))
    return tl.fma(power, 0.0, power)


@triton.jit
def _decode_rows(
    tile: tl.tensor,
    scales: BlockScales,
    token: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    feature = FIRST + BLOCK * tl.arange(0, BLOCKS)
    byte = line_offset(token)[:, None] + (feature // TILE * ATOM_BYTES + feature % TILE // BLOCK)
    rows = scales.pointer + (token // TILE).to(tl.int64) * scales.tile_stride
    exponents = tl.load(
        rows[:, None] + byte.to(tl.int64) * scales.byte_stride,
        live[:, None] & (feature[None, :] < SHAPE.head_dim),
        other=0,
    )
    blocks = serving.decode(tile, SHAPE).to(tl.float32).reshape(ROWS, BLOCKS, WIDTH // BLOCKS)
    return (blocks * _factor(exponents)[:, :, None]).to(tl.bfloat16).reshape(ROWS, WIDTH)


@triton.jit
def decode_chunks(
    tile: HeadChunks, scales: BlockScales, token: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> HeadChunks:
    """Decodes rows of Q or K. `token` counts from the start of their sequence."""
    front = _decode_rows(tile.front, scales, token, live, 0, SHAPE)
    tail = front
    if SHAPE.tail_width:
        tail = _decode_rows(tile.tail, scales, token, live, SHAPE.width, SHAPE)
    return HeadChunks(front, tail)


@triton.jit
def decode_values(
    tile: tl.tensor, scales: BlockScales, first: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Decodes rows of V from key `first` on, a multiple of the block or of the tile's height."""
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    BLOCKS: tl.constexpr = (ROWS + BLOCK - 1) // BLOCK
    key, feature = first + BLOCK * tl.arange(0, BLOCKS), tl.arange(0, WIDTH)
    byte = (key % TILE // BLOCK)[:, None] + (feature // TILE * ATOM_BYTES + line_offset(feature))
    rows = scales.pointer + (key // TILE).to(tl.int64) * scales.tile_stride
    exponents = tl.load(
        rows[:, None] + byte.to(tl.int64) * scales.byte_stride,
        (key[:, None] < end) & (feature[None, :] < SHAPE.head_dim_v),
        other=0,
    )
    blocks = serving.decode(tile, SHAPE).to(tl.float32).reshape(BLOCKS, ROWS // BLOCKS, WIDTH)
    return (blocks * _factor(exponents)[:, None, :]).to(tl.bfloat16).reshape(ROWS, WIDTH)
