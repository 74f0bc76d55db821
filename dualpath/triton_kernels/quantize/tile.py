"""The tile quantizer, which writes every output from one tile of results.

Results outside the tensor are 0. In a grouped call, rows count from the start of the group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs.groups import Entry
from dualpath.triton_kernels.common import encoding
from dualpath.triton_kernels.quantize import groups


class Position(NamedTuple):
    """Where a tile lies in a result of `rows` by `columns`."""

    first_row: tl.tensor
    column: tl.tensor  # The result column of each of the tile's columns.
    block_column: tl.tensor  # The first result column of each of the tile's blocks.
    rows: tl.tensor
    columns: tl.tensor


class Grouping(NamedTuple):
    entry: Entry
    all_rows: tl.tensor  # The whole tensor's rows.
    capacity: tl.tensor  # The whole tensor's padded rows.


class Outputs(NamedTuple):
    result: tl.tensor  # This is written if the call doesn't quantize, or only fakes it.
    row_data: tl.tensor
    row_scales: tl.tensor
    column_data: tl.tensor
    column_scales: tl.tensor
    amax: tl.tensor
    has_amax: tl.tensor
    grouping: Grouping  # This is `()` in a call without groups.


@triton.jit
def _store(
    pointer: tl.tensor,
    tile: tl.tensor,
    position: Position,
    grouping: Grouping,
    TRANSPOSED: tl.constexpr,
) -> None:
    column, rows, columns = position.column, position.rows, position.columns
    if len(grouping) > 0:
        entry = grouping.entry
        pointer += (entry.packed_first if TRANSPOSED else entry.first).to(tl.int64) * columns
        rows = entry.packed_rows if TRANSPOSED else rows
    row = position.first_row + tl.arange(0, tile.shape[0])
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
def _halved(count: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """Rounds up. Without the addition, the compiler still knows what divides the result."""
    return count // 2 if EVEN else (count + 1) // 2


@triton.jit
def _store_fp4(
    pointer: tl.tensor,
    codes: tl.tensor,
    position: Position,
    grouping: Grouping,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Stores two codes in each byte, the even one in its low half."""
    ROWS: tl.constexpr = codes.shape[0]
    COLUMNS: tl.constexpr = codes.shape[1]
    column, rows, columns = position.column, position.rows, position.columns
    row = position.first_row + tl.arange(0, ROWS)
    if (SHAPE.row_unit if TRANSPOSED else SHAPE.unit) == 1:
        # An odd line ends in half a byte of padding, where an activation may have put -0.
        codes = tl.where((row[:, None] < rows) & (column[None, :] < columns), codes, 0)
    if TRANSPOSED:
        pitch = _halved(rows, SHAPE.row_unit > 1)
        if len(grouping) > 0:
            pointer += (grouping.entry.packed_first // 2).to(tl.int64) * columns
            pitch = grouping.entry.packed_rows // 2
        pairs = codes.trans().reshape(COLUMNS, ROWS // 2, 2)
        line, lines = column[:, None], columns
        byte = position.first_row // ROWS * (ROWS // 2) + tl.arange(0, ROWS // 2)[None, :]
    else:
        pitch = _halved(columns, SHAPE.unit > 1)
        if len(grouping) > 0:
            pointer += grouping.entry.first.to(tl.int64) * pitch
        pairs = codes.reshape(ROWS, COLUMNS // BLOCK, BLOCK // 2, 2)
        line, lines = row[:, None, None], rows
        first_byte = position.block_column // BLOCK * (BLOCK // 2)
        byte = first_byte[None, :, None] + tl.arange(0, BLOCK // 2)[None, None, :]
    even, odd = pairs.split()
    target = pointer + line.to(tl.int64) * pitch + byte
    tl.store(target, (even | (odd << 4)).to(tl.uint8), (line < lines) & (byte < pitch))


@triton.jit
def _store_codes(
    outputs: Outputs,
    codes: tl.tensor,
    position: Position,
    COLUMNWISE: tl.constexpr,
    ENCODING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    TRANSPOSED: tl.constexpr = COLUMNWISE and ENCODING.transposes
    data = outputs.column_data if COLUMNWISE else outputs.row_data
    if ENCODING.element == "e2m1":
        _store_fp4(data, codes, position, outputs.grouping, TRANSPOSED, ENCODING.block, SHAPE)
    else:
        _store(data, codes, position, outputs.grouping, TRANSPOSED)


@triton.jit
def _store_scales(
    pointer: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    along: tl.tensor,
    position: Position,
    grouping: Grouping,
    COLUMNWISE: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, rows, columns = along // BLOCK, position.rows, position.columns
    pitch = rows
    if len(grouping) > 0:
        start, pitch, rows = groups.scale_place(
            LAYOUT,
            COLUMNWISE,
            grouping.entry,
            grouping.all_rows,
            grouping.capacity,
            columns.to(tl.int64),
        )
        pointer += start
    lines, depth = columns if COLUMNWISE else rows, rows if COLUMNWISE else columns
    if LAYOUT.order == "squares":
        # Padding is 0. An E8M0 scale is 0 there already.
        scales = tl.where(along < depth, scales, 0.0)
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
    E5M2: tl.constexpr = ENCODING.element == "e5m2"
    scaled = tile * encoding.encoding_factor(scales, SHAPE.ptx)
    if ENCODING.element == "e2m1":
        result = encoding.to_fp4(scaled, None, SHAPE.ptx)
        if SHAPE.fake:
            result = encoding.from_fp4(result) * encoding.decoding_factor(scales)
    else:
        result = encoding.to_fp8(scaled, E5M2, SHAPE.fp8_conversion)
        if SHAPE.fake:
            result = encoding.from_fp8(result, E5M2) * encoding.decoding_factor(scales)
    return result


@triton.jit
def _quantize(
    tile: tl.tensor,
    position: Position,
    outputs: Outputs,
    ENCODING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    grouping = outputs.grouping
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    BLOCK: tl.constexpr = ENCODING.block
    ROW_LAYOUT: tl.constexpr = SHAPE.row_layout
    COLUMN_LAYOUT: tl.constexpr = SHAPE.column_layout
    magnitude = tl.abs(tile)
    magnitude = tl.where(magnitude > 0, magnitude, 0.0)  # This skips NaN.
    corner_row = position.first_row + tl.zeros([1, 1], tl.int32)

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
        if SHAPE.fake:
            _store(outputs.result, result, position, grouping, False)
        else:
            _store_codes(outputs, result, position, False, ENCODING, SHAPE)
            _store_scales(
                outputs.row_scales,
                scales,
                row,
                position.block_column[None, :],
                position,
                grouping,
                False,
                ROW_LAYOUT,
                BLOCK,
            )
    if ENCODING.columnwise:
        line = position.block_column
        if not ENCODING.square:
            line = position.column
            maxima = tl.max(magnitude, 0, keep_dims=True)
            scales = encoding.scale_from_amax(maxima, ENCODING)
            result = _encode(tile, scales, ENCODING, SHAPE)
        if SHAPE.fake:
            _store(outputs.result, result, position, grouping, False)
        else:
            _store_codes(outputs, result, position, True, ENCODING, SHAPE)
            _store_scales(
                outputs.column_scales,
                scales,
                line[None, :],
                corner_row,
                position,
                grouping,
                True,
                COLUMN_LAYOUT,
                BLOCK,
            )

    if outputs.has_amax != 0:
        # Non-negative floats order as their bits do. Most tiles are too small to need the atomic.
        bits = tl.max(maxima).to(tl.int32, bitcast=True)
        target = outputs.amax.to(tl.pointer_type(tl.int32))
        if bits > tl.load(target, volatile=True):
            tl.atomic_max(target, bits, sem="relaxed")


@triton.jit
def write_zeros(
    position: Position, outputs: Outputs, ENCODING: tl.constexpr, SHAPE: tl.constexpr
) -> None:
    """Writes a tile that lies past its group's rows. Here even a BlockFP8 scale is 0."""
    grouping = outputs.grouping
    ROWS: tl.constexpr = SHAPE.rows
    BLOCK: tl.constexpr = ENCODING.block
    ROW_LAYOUT: tl.constexpr = SHAPE.row_layout
    COLUMN_LAYOUT: tl.constexpr = SHAPE.column_layout
    corner_row = position.first_row + tl.zeros([1, 1], tl.int32)
    block_column = position.block_column[None, :]
    codes = tl.zeros([ROWS, position.column.shape[0]], tl.uint8)
    scale = tl.zeros([1, 1], tl.uint8 if ENCODING.scale == "e8m0" else tl.float32)
    if ENCODING.rowwise:
        row = corner_row if ENCODING.square else corner_row + tl.arange(0, ROWS)[:, None]
        _store_codes(outputs, codes, position, False, ENCODING, SHAPE)
        _store_scales(
            outputs.row_scales,
            scale,
            row,
            block_column,
            position,
            grouping,
            False,
            ROW_LAYOUT,
            BLOCK,
        )
    if ENCODING.columnwise:
        line = block_column if ENCODING.square else position.column[None, :]
        _store_codes(outputs, codes, position, True, ENCODING, SHAPE)
        _store_scales(
            outputs.column_scales,
            scale,
            line,
            corner_row,
            position,
            grouping,
            True,
            COLUMN_LAYOUT,
            BLOCK,
        )


@triton.jit
def write_tile(
    tile: tl.tensor,
    position: Position,
    outputs: Outputs,
    DTYPE: tl.constexpr,
    ENCODING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    if SHAPE.quantized:
        # Quantize the rounded result, so that fusing changes no byte.
        _quantize(tile.to(DTYPE).to(tl.float32), position, outputs, ENCODING, SHAPE)
    else:
        _store(outputs.result, tile, position, (), False)
