"""Decodes MXFP8 tiles to BF16, which holds an element times its scale exactly.

An operand's scales are (its sequence's first tile of its head, the tile stride, the byte stride).
Only scales of live elements are read, since padding may hold the byte for NaN.
"""

import triton
import triton.language as tl

from dualpath.specs import sequence_scales as layout
from dualpath.triton_kernels.attention import serving
from dualpath.triton_kernels.common.encoding import decoding_factor

BLOCK = tl.constexpr(layout.BLOCK)
TILE = tl.constexpr(layout.TILE)
ATOM_BYTES = tl.constexpr(layout.ATOM_BYTES)


@triton.jit
def line_offset(line: tl.tensor) -> tl.tensor:
    return 16 * (line % 32) + 4 * (line % TILE // 32)


@triton.jit
def scales_of(descale: tl.tuple, head: tl.tensor, first_tile: tl.tensor) -> tl.tuple:
    """`descale` is the tensor and its three strides."""
    scales, head_stride, tile_stride, byte_stride = descale
    offset = head.to(tl.int64) * head_stride + first_tile.to(tl.int64) * tile_stride
    return scales + offset, tile_stride, byte_stride


@triton.jit
def _decode_rows(
    tile: tl.tensor,
    scales: tl.tuple,
    token: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    base, tile_stride, byte_stride = scales
    feature = FIRST + BLOCK * tl.arange(0, BLOCKS)
    byte = line_offset(token)[:, None] + (feature // TILE * ATOM_BYTES + feature % TILE // BLOCK)
    rows = base + (token // TILE).to(tl.int64) * tile_stride
    found = tl.load(
        rows[:, None] + byte.to(tl.int64) * byte_stride,
        live[:, None] & (feature[None, :] < SHAPE.head_dim),
        other=0,
    )
    blocks = serving.decode(tile, SHAPE).to(tl.float32).reshape(ROWS, BLOCKS, WIDTH // BLOCKS)
    return (blocks * decoding_factor(found)[:, :, None]).to(tl.bfloat16).reshape(ROWS, WIDTH)


@triton.jit
def decode_pieces(
    pieces: tl.tuple, scales: tl.tuple, token: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Rows of Q or K. `token` counts from the start of their sequence."""
    front = _decode_rows(pieces[0], scales, token, live, 0, SHAPE)
    tail = front
    if SHAPE.tail_width:
        tail = _decode_rows(pieces[1], scales, token, live, SHAPE.width, SHAPE)
    return front, tail


@triton.jit
def decode_values(
    tile: tl.tensor, scales: tl.tuple, first: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Rows of V from key `first` on, which is a multiple of the block or of the tile's height."""
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    BLOCKS: tl.constexpr = (ROWS + BLOCK - 1) // BLOCK
    base, tile_stride, byte_stride = scales
    key, feature = first + BLOCK * tl.arange(0, BLOCKS), tl.arange(0, WIDTH)
    byte = (key % TILE // BLOCK)[:, None] + (feature // TILE * ATOM_BYTES + line_offset(feature))
    rows = base + (key // TILE).to(tl.int64) * tile_stride
    found = tl.load(
        rows[:, None] + byte.to(tl.int64) * byte_stride,
        (key[:, None] < end) & (feature[None, :] < SHAPE.head_dim_v),
        other=0,
    )
    blocks = serving.decode(tile, SHAPE).to(tl.float32).reshape(BLOCKS, ROWS // BLOCKS, WIDTH)
    return (blocks * decoding_factor(found)[:, None, :]).to(tl.bfloat16).reshape(ROWS, WIDTH)
