"""What paged and FP8 calls add to the forward kernel. FP8 tensors arrive as bytes."""

import triton
import triton.language as tl

from dualpath.triton_kernels.common import encoding


@triton.jit
def find_key(pages: tl.tuple, key: tl.tensor, present: tl.tensor) -> tl.tuple:
    """(page, row in it).

    `pages` is (the sequence's row of the table, its stride, the last page, log2 of a page).
    """
    table, stride, last_page, page_bits = pages
    page = tl.load(table + (key >> page_bits).to(tl.int64) * stride, present, other=0)
    return tl.minimum(tl.maximum(page, 0), last_page), key & ((1 << page_bits) - 1)


@triton.jit
def decode(tile: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """FP16 holds every FP8 value, and every GPU can multiply it with an exact FP32 sum."""
    if SHAPE.exponent_bits == 5:
        tile = (tile.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif SHAPE.exponent_bits == 4:
        if SHAPE.fp8_conversion:
            tile = tile.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            tile = encoding.from_fp8(tile, False).to(tl.float16)
    return tile


@triton.jit
def decode_pieces(pieces: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return decode(pieces[0], SHAPE), decode(pieces[1], SHAPE)


@triton.jit
def descale(tensor: tl.tuple, sequence: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    values, sequence_stride, head_stride, _ = tensor
    offset = sequence.to(tl.int64) * sequence_stride + kv_head.to(tl.int64) * head_stride
    return tl.load(values + offset)


@triton.jit
def raise_amax(amax: tl.tensor, output: tl.tensor, live: tl.tensor) -> None:
    magnitude = tl.abs(output)
    largest = tl.max(tl.where(live[:, None] & (magnitude > 0), magnitude, 0.0))  # skips NaN
    # Non-negative floats order as their bits do.
    bits = largest.to(tl.int32, bitcast=True)
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def encode(output: tl.tensor, out_scale: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    E5M2: tl.constexpr = SHAPE.out_exponent_bits == 5
    return encoding.to_fp8(output * tl.load(out_scale), E5M2, SHAPE.fp8_conversion)
