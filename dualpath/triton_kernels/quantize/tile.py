"""The tile quantizer: writes every output from one tile of results.

`where` is (the tile's first row, its result columns, the first result column of each of its blocks,
the result's rows, the result's columns). Results outside the tensor are 0.

In a grouped call, rows count from the start of the group, and `outputs` ends with the group's
`Entry`, the whole tensor's rows and its padded rows.
"""

import triton
import triton.language as tl

from dualpath.triton_kernels.common import encoding
from dualpath.triton_kernels.quantize import groups


@triton.jit
def _store(
    pointer: tl.tensor,
    tile: tl.tensor,
    where: tl.tuple,
    grouping: tl.tuple,
    TRANSPOSED: tl.constexpr,
) -> None:
    first_row, column, _, rows, columns = where
    if len(grouping) > 0:
        first, _, _, _, packed_first, packed_rows, _, _ = grouping[0]
        pointer += (packed_first if TRANSPOSED else first).to(tl.int64) * columns
        rows = packed_rows if TRANSPOSED else rows
    row = first_row + tl.arange(0, tile.shape[0])
    if TRANSPOSED:
        offsets = column.to(tl.int64)[None, :] * rows + row[:, None]
    else:
        offsets = row.to(tl.int64)[:, None] * columns + column[None, :]
    tl.store(
        pointer + offsets,
        tile.to(pointer.dtype.element_ty),
        (row[:, None] < rows) & (column[None, :] < columns),
    )


@triton.jit
def _store_scales(
    pointer: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    along: tl.tensor,
    where: tl.tuple,
    grouping: tl.tuple,
    COLUMNWISE: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, rows, columns = along // BLOCK, where[3], where[4]
    pitch = rows
    if len(grouping) > 0:
        entry, all_rows, capacity = grouping
        start, pitch, rows = groups.scale_place(
            LAYOUT, COLUMNWISE, entry, all_rows, capacity, columns.to(tl.int64)
        )
        pointer += start
    lines, depth = columns if COLUMNWISE else rows, rows if COLUMNWISE else columns
    if LAYOUT.order == "squares":
        scales = tl.where(along < depth, scales, 0.0)  # padding; an E8M0 scale is 0 already
    wide_line, wide_block = line.to(tl.int64), block.to(tl.int64)
    if COLUMNWISE:
        offsets = encoding.scale_offset(LAYOUT, wide_line, wide_block, columns, pitch)
    else:
        offsets = encoding.scale_offset(LAYOUT, wide_line, wide_block, pitch, columns)
    tl.store(pointer + offsets, scales, encoding.scale_exists(LAYOUT, line, block, lines, depth))


@triton.jit
def _encode(
    tile: tl.tensor, scales: tl.tensor, ENCODING: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    result = encoding.to_fp8(
        tile * encoding.encoding_factor(scales, SHAPE.ptx),
        ENCODING.element == "e5m2",
        SHAPE.fp8_conversion,
    )
    if SHAPE.fake:
        result = encoding.from_fp8(result, ENCODING.element == "e5m2") * encoding.decoding_factor(
            scales
        )
    return result


@triton.jit
def _quantize(
    tile: tl.tensor, where: tl.tuple, outputs: tl.tuple, ENCODING: tl.constexpr, SHAPE: tl.constexpr
) -> None:
    values, row_data, row_scales, column_data, column_scales, amax, has_amax, grouping = outputs
    first_row, column, block_column, _, _ = where
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    BLOCK: tl.constexpr = ENCODING.block
    ROW_LAYOUT: tl.constexpr = SHAPE.row_layout
    COLUMN_LAYOUT: tl.constexpr = SHAPE.column_layout
    magnitude = tl.abs(tile)
    magnitude = tl.where(magnitude > 0, magnitude, 0.0)  # skips NaN
    corner_row = first_row + tl.zeros([1, 1], tl.int32)

    if ENCODING.square:
        maxima = tl.max(tl.max(magnitude, 0, keep_dims=True), 1, keep_dims=True)
        scales = encoding.scale_from_amax(maxima, ENCODING)
        result = _encode(tile, scales, ENCODING, SHAPE)
    if ENCODING.rowwise:
        row = corner_row
        if not ENCODING.square:
            row += tl.arange(0, ROWS)[:, None]
            maxima = tl.max(magnitude.reshape(ROWS, COLUMNS // BLOCK, BLOCK), 2)
            scales = encoding.scale_from_amax(maxima, ENCODING)
            blocks = tile.reshape(ROWS, COLUMNS // BLOCK, BLOCK)
            result = _encode(blocks, scales[:, :, None], ENCODING, SHAPE).reshape(ROWS, COLUMNS)
        _store(values if SHAPE.fake else row_data, result, where, grouping, False)
        if not SHAPE.fake:
            _store_scales(
                row_scales,
                scales,
                row,
                block_column[None, :],
                where,
                grouping,
                False,
                ROW_LAYOUT,
                BLOCK,
            )
    if ENCODING.columnwise:
        line = block_column
        if not ENCODING.square:
            line = column
            maxima = tl.max(magnitude, 0, keep_dims=True)
            scales = encoding.scale_from_amax(maxima, ENCODING)
            result = _encode(tile, scales, ENCODING, SHAPE)
        if SHAPE.fake:
            _store(values, result, where, grouping, False)
        else:
            _store(column_data, result, where, grouping, ENCODING.transposes)
            _store_scales(
                column_scales,
                scales,
                line[None, :],
                corner_row,
                where,
                grouping,
                True,
                COLUMN_LAYOUT,
                BLOCK,
            )

    if has_amax != 0:
        # Non-negative floats order as their bits do. Most tiles can't raise it and skip this.
        bits, target = tl.max(maxima).to(tl.int32, bitcast=True), amax.to(tl.pointer_type(tl.int32))
        if bits > tl.load(target, volatile=True):
            tl.atomic_max(target, bits, sem="relaxed")


@triton.jit
def write_zeros(
    where: tl.tuple, outputs: tl.tuple, ENCODING: tl.constexpr, SHAPE: tl.constexpr
) -> None:
    """A tile that lies past its group's rows. Here even a BlockFP8 scale is 0."""
    _, row_data, row_scales, column_data, column_scales, _, _, grouping = outputs
    ROWS: tl.constexpr = SHAPE.rows
    BLOCK: tl.constexpr = ENCODING.block
    ROW_LAYOUT: tl.constexpr = SHAPE.row_layout
    COLUMN_LAYOUT: tl.constexpr = SHAPE.column_layout
    corner_row, block_column = where[0] + tl.zeros([1, 1], tl.int32), where[2][None, :]
    codes = tl.zeros([ROWS, where[1].shape[0]], tl.uint8)
    scale = tl.zeros([1, 1], tl.uint8 if ENCODING.scale == "e8m0" else tl.float32)
    if ENCODING.rowwise:
        row = corner_row if ENCODING.square else corner_row + tl.arange(0, ROWS)[:, None]
        _store(row_data, codes, where, grouping, False)
        _store_scales(
            row_scales, scale, row, block_column, where, grouping, False, ROW_LAYOUT, BLOCK
        )
    if ENCODING.columnwise:
        line = block_column if ENCODING.square else where[1][None, :]
        _store(column_data, codes, where, grouping, ENCODING.transposes)
        _store_scales(
            column_scales, scale, line, corner_row, where, grouping, True, COLUMN_LAYOUT, BLOCK
        )


@triton.jit
def write_tile(
    tile: tl.tensor,
    where: tl.tuple,
    outputs: tl.tuple,
    DTYPE: tl.constexpr,
    ENCODING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    if SHAPE.quantized:
        # Quantize the rounded result, so that fusing changes no byte.
        _quantize(tile.to(DTYPE).to(tl.float32), where, outputs, ENCODING, SHAPE)
    else:
        _store(outputs[0], tile, where, (), False)
