"""Decodes one direction, seen as `lines` of `depth` elements whichever way they lie."""

import triton
import triton.language as tl

from dualpath.triton_kernels.quantize import encoding

LINES, DEPTH = tl.constexpr(64), tl.constexpr(128)


@triton.jit(do_not_specialize=["line_units", "depth_units"])
def dequantize(
    data: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    line_units: tl.int32,
    depth_units: tl.int32,
    LINE_UNIT: tl.constexpr,
    DEPTH_UNIT: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ENCODING: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = ENCODING.block
    lines, depth = line_units * LINE_UNIT, depth_units * DEPTH_UNIT
    tiles = tl.cdiv(depth, DEPTH)
    line = (tl.program_id(0) // tiles * LINES + tl.arange(0, LINES)).to(tl.int64)[:, None]
    first = (tl.program_id(0) % tiles * DEPTH).to(tl.int64)
    along = first + tl.arange(0, DEPTH)[None, :]
    block = first // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]

    mask = (line < lines) & (along < depth)
    by_line, across_lines = line * depth + along, along * lines + line
    codes = tl.load(data + (across_lines if COLUMNWISE and BLOCK == 32 else by_line), mask)
    scale = tl.load(scales + encoding.scale_offset(LAYOUT, line, block, lines, depth), line < lines)
    blocks = encoding.from_fp8(codes, ENCODING.e5m2).reshape(LINES, DEPTH // BLOCK, BLOCK)
    decoded = (blocks * encoding.decoding_factor(scale)[:, :, None]).reshape(LINES, DEPTH)
    tl.store(
        values + (across_lines if COLUMNWISE else by_line),
        decoded.to(values.dtype.element_ty),
        mask,
    )
