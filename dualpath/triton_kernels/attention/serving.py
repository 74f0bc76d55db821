"""What paged and FP8 calls add to the forward kernel. FP8 tensors arrive as bytes."""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.triton_kernels.attention.operands import HeadChunks, Operand, consecutive_rows
from dualpath.triton_kernels.common import encoding

_LEAST_SCALE = tl.constexpr(1e-30)  # From this down, the weights of all FP8 scores round to 1.


class Pages(NamedTuple):
    """One sequence's row of the page table."""

    table: tl.tensor
    stride: tl.tensor
    last_page: tl.tensor  # Page numbers are clamped to this.
    size: tl.tensor
    factor: tl.tensor  # These two are from `specs.attention.page_divisor`.
    shift: tl.tensor


class Descales(NamedTuple):
    """An operand's descales. FP32 ones are (sequence, KV head), MXFP8 ones (head, tile, byte)."""

    pointer: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    byte_stride: tl.tensor


@triton.jit
def _page(pages: Pages, entry: tl.tensor, present: tl.tensor) -> tl.tensor:
    """It is unsigned, which makes its product with a stride cheaper."""
    page = tl.load(entry, present, other=0)
    return tl.minimum(tl.maximum(page, 0), pages.last_page).to(tl.uint32)


@triton.jit
def find_key(pages: Pages, key: tl.tensor, present: tl.tensor) -> tl.tuple:
    """Returns the page that holds a key, and the key's row in that page."""
    factor = tl.zeros_like(key) + pages.factor
    index = tl.umulhi(key.to(tl.uint32) << 2, factor.to(tl.uint32)) >> pages.shift
    page = _page(pages, pages.table + index.to(tl.int64) * pages.stride, present)
    return page, (key - index.to(tl.int32) * pages.size).to(tl.uint32)


@triton.jit
def rows_by_page(
    pages: Pages, k: Operand, v: Operand, kv_head: tl.tensor, first: tl.tensor, end: tl.tensor,
    PARTIAL: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Points to a tile's keys and values, with one scalar look-up for each `SHAPE.page_rows`."""
    COLUMNS: tl.constexpr = SHAPE.columns
    ROWS: tl.constexpr = SHAPE.page_rows
    columns = tl.arange(0, COLUMNS)
    entry = pages.table + (first.to(tl.uint32) // ROWS).to(tl.int64) * pages.stride
    k_offsets = tl.zeros([COLUMNS], tl.int64)
    v_offsets = tl.zeros([COLUMNS], tl.int64)
    for start in tl.static_range(0, COLUMNS, ROWS):
        present = first + start < end if PARTIAL else True
        if SHAPE.whole_pages:
            page, row = _page(pages, entry, present), 0
            entry += pages.stride
        else:
            page, row = find_key(pages, first + start, present)
        k_offsets = tl.where(columns < start, k_offsets, _offset(k, page, row))
        v_offsets = tl.where(columns < start, v_offsets, _offset(v, page, row))
    steps, zero = columns % ROWS, tl.zeros_like(first)
    k_rows = consecutive_rows(k, zero, zero, kv_head, steps, SHAPE.huge_strides)
    v_rows = consecutive_rows(v, zero, zero, kv_head, steps, SHAPE.huge_strides)
    return k_rows + k_offsets, v_rows + v_offsets


@triton.jit
def _offset(cache: Operand, page: tl.tensor, row: tl.tensor) -> tl.tensor:
    return page.to(tl.int64) * cache.entry_stride + tl.cast(row, tl.int64) * cache.token_stride


@triton.jit
def decode(tile: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Widens FP8 to FP16, which is exact and has an MMA with true FP32 accumulation on any GPU."""
    if SHAPE.exponent_bits == 5:
        tile = (tile.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif SHAPE.exponent_bits == 4:
        if SHAPE.fp8_conversion:
            tile = tile.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            tile = encoding.from_fp8(tile, False).to(tl.float16)
    return tile


@triton.jit
def decode_chunks(tile: HeadChunks, dtype: tl.constexpr, SHAPE: tl.constexpr) -> HeadChunks:
    """BF16 too holds every FP8 value."""
    return HeadChunks(decode(tile.front, SHAPE).to(dtype), decode(tile.tail, SHAPE).to(dtype))


@triton.jit
def fp8_queries(q_tile: HeadChunks, scale: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Returns Q as the MMA takes it, and a positive scale, which the softmax can apply late.

    A descale may have any sign, so Q takes that.
    """
    sign = (scale < 0).to(tl.uint8) << 7
    front, tail = q_tile.front ^ sign, q_tile.tail ^ sign
    if SHAPE.fp8_scores:
        dtype: tl.constexpr = tl.float8e4nv if SHAPE.exponent_bits == 4 else tl.float8e5
        front, tail = front.to(dtype, bitcast=True), tail.to(dtype, bitcast=True)
    else:
        front, tail = decode(front, SHAPE), decode(tail, SHAPE)
    magnitude = tl.maximum(tl.abs(scale), _LEAST_SCALE, propagate_nan=tl.PropagateNan.ALL)
    return HeadChunks(front, tail), magnitude


@triton.jit
def load_descale(descales: Descales, sequence: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    offset = sequence.to(tl.int64) * descales.row_stride
    offset += kv_head.to(tl.int64) * descales.column_stride
    return tl.load(descales.pointer + offset)


@triton.jit
def update_amax(amax: tl.tensor, output: tl.tensor, live: tl.tensor) -> None:
    magnitude = tl.abs(output)
    largest = tl.max(tl.where(live[:, None] & (magnitude > 0), magnitude, 0.0))  # This skips NaN.
    # Non-negative floats order as their bits do.
    bits = largest.to(tl.int32, bitcast=True)
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def encode(output: tl.tensor, out_scale: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    E5M2: tl.constexpr = SHAPE.out_exponent_bits == 5
    return encoding.to_fp8(output * tl.load(out_scale), E5M2, SHAPE.fp8_conversion)
