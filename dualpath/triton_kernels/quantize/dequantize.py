"""Dequantizes one direction, as `lines` of `depth` elements whether those are rows or columns."""

import triton
import triton.language as tl

from dualpath.triton_kernels.common import encoding
from dualpath.triton_kernels.quantize import groups

LINES, DEPTH = tl.constexpr(64), tl.constexpr(128)


@triton.jit(do_not_specialize=["line_units", "depth_units", "capacity"])
def dequantize(
    data: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    amax: tl.tensor,
    table: tl.tensor,
    capacity: tl.int32,
    line_units: tl.int32,
    depth_units: tl.int32,
    LINE_UNIT: tl.constexpr,
    DEPTH_UNIT: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ENCODING: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = ENCODING.block
    PER_BYTE: tl.constexpr = 2 if ENCODING.element == "e2m1" else 1
    lines, depth = line_units * LINE_UNIT, depth_units * DEPTH_UNIT
    tiles = tl.cdiv(capacity if table is not None and COLUMNWISE else depth, DEPTH)
    first_line, first = tl.program_id(0) // tiles * LINES, tl.program_id(0) % tiles * DEPTH
    line_bytes = (depth + 1) // 2 if PER_BYTE == 2 and DEPTH_UNIT == 1 else depth // PER_BYTE
    live_lines, live_depth, scale_lines, scale_depth = lines, depth, lines, depth
    if table is not None:
        entry = groups.find(table, first if COLUMNWISE else first_line, False)
        columns = (lines if COLUMNWISE else depth).to(tl.int64)
        start, scale_rows, _ = groups.scale_place(
            LAYOUT, COLUMNWISE, entry, lines, capacity, columns
        )
        scales, values = scales + start, values + entry.first * columns
        if COLUMNWISE:
            first, depth, live_depth = first - entry.padded_first, entry.rows, entry.live_rows
            scale_depth = scale_rows
            line_bytes = entry.packed_rows // PER_BYTE
            data_row = entry.packed_first // PER_BYTE if ENCODING.transposes else entry.first
            data += data_row * columns
        else:
            first_line, lines = first_line - entry.padded_first, entry.rows
            live_lines, scale_lines = entry.live_rows, scale_rows
            data += entry.first.to(tl.int64) * line_bytes
    line = (first_line + tl.arange(0, LINES)).to(tl.int64)[:, None]
    along = first.to(tl.int64) + tl.arange(0, DEPTH)[None, :]
    block = first.to(tl.int64) // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]

    by_line, across_lines = line * depth + along, along * lines + line
    scales += encoding.scale_offset(LAYOUT, line, block, scale_lines, scale_depth)
    scale = tl.load(scales, (line < live_lines) & (block * BLOCK < live_depth), other=0)
    if PER_BYTE == 2:
        byte = first // 2 + tl.arange(0, DEPTH // 2)[None, :]
        mask = (line < live_lines) & (byte < line_bytes)
        pairs = tl.load(data + line * line_bytes + byte, mask, other=0).to(tl.int32)
        elements = tl.join(encoding.from_fp4(pairs), encoding.from_fp4(pairs >> 4))
    else:
        in_place: tl.constexpr = COLUMNWISE and not ENCODING.transposes
        offsets = across_lines if in_place else line * line_bytes + along
        codes = tl.load(data + offsets, (line < live_lines) & (along < live_depth), other=0)
        elements = encoding.from_fp8(codes, ENCODING.element == "e5m2")
    if not ENCODING.tensor_scale:
        factors = encoding.decoding_factor(scale)
    elif table is not None:
        group_amax = tl.load(amax + entry.group, entry.live_rows > 0, other=0.0)
        factors = encoding.fp4_factor(scale, group_amax)
    else:
        factors = encoding.fp4_factor(scale, tl.load(amax))
    decoded = elements.reshape(LINES, DEPTH // BLOCK, BLOCK) * factors[:, :, None]
    tl.store(
        values + (across_lines if COLUMNWISE else by_line),
        decoded.reshape(LINES, DEPTH).to(values.dtype.element_ty),
        (line < lines) & (along < depth),
    )
