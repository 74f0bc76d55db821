"""NVFP4's two passes: one finds the amax, and one quantizes.

Blocks are held as a tuple of 16 tensors, one for each element of a block. So a block's maximum, its
transform and its packing are all elementwise, and stay within a thread. Each tensor's first axis
runs along the input's rows, because that is the axis that Triton then spreads over a warp.
"""
# Tuples grow here, and Triton reads annotations, so they can't be declared.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs import nvfp4 as spec
from dualpath.specs import philox
from dualpath.specs.activations import FLOAT32_MAX
from dualpath.specs.groups import Entry
from dualpath.triton_kernels.common import encoding
from dualpath.triton_kernels.quantize import groups

_SIGNS = tl.constexpr(spec.HADAMARD_SIGNS)
_ROUNDS = tl.constexpr(philox.ROUNDS)
_LARGEST_PRODUCT = tl.constexpr(spec.LARGEST_PRODUCT)
_FLOAT32_MAX = tl.constexpr(FLOAT32_MAX)
_SIZES = ["x_row", "rows", "column_units", "tiles_across", "group_count"]


class Input(NamedTuple):
    """The rows of the input that belong to one group."""

    pointer: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


class Tile(NamedTuple):
    """Where a tile starts within its group. A call without groups has one that spans the tensor."""

    first_row: tl.tensor
    first_column: tl.tensor
    entry: Entry


class Outputs(NamedTuple):
    """One direction's outputs. A fake quantization writes decoded values to `data` alone."""

    data: tl.tensor
    scales: tl.tensor


@triton.jit
def locate(
    x_data: tl.tensor, x_row: tl.tensor, x_column: tl.tensor, table: tl.tensor, rows: tl.tensor,
    column_units: tl.tensor, tiles_across: tl.tensor, STEP: tl.constexpr, SHAPE: tl.constexpr,
) -> tuple[Input, Tile]:  # fmt: skip
    """Returns the input of this program's group, and its tile.

    `STEP` is 1 to go through the tiles from the first, and -1 from the last.
    """
    tile = tl.program_id(0) if STEP > 0 else tl.num_programs(0) - 1 - tl.program_id(0)
    first_row, first_column = tile // tiles_across * SHAPE.rows, tile % tiles_across * SHAPE.columns
    if table is not None:
        entry = groups.find(table, first_row, SHAPE.early)
    else:
        zero = tl.zeros([], tl.int32)
        entry = Entry(
            first=zero,
            rows=rows,
            padded_first=zero,
            padded_rows=rows,
            packed_first=zero,
            packed_rows=rows,
            live_rows=rows,
            group=zero,
        )
    row_stride, column_stride = x_row.to(tl.int64) * SHAPE.unit, tl.cast(x_column, tl.int64)
    start = x_data + entry.first * row_stride
    x = Input(start, row_stride, column_stride, entry.live_rows, column_units * SHAPE.unit)
    return x, Tile(first_row - entry.padded_first, first_column, entry)


@triton.jit
def _load_rows(x: Input, row: tl.tensor, block: tl.tensor) -> tl.tuple:
    pointer, row_stride, column_stride, rows, columns = x
    row, values = row[:, :, None], ()
    for half in tl.static_range(2):
        column = 16 * block[:, :, None] + 8 * half + tl.arange(0, 8)[None, None, :]
        offsets = row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
        eight = tl.load(pointer + offsets, (row < rows) & (column < columns), other=0.0)
        even, odd = eight.to(tl.float32).reshape(eight.shape[0], eight.shape[1], 2, 2, 2).split()
        at_0_4, at_2_6 = even.split()
        at_1_5, at_3_7 = odd.split()
        at_0, at_4 = at_0_4.split()
        at_1, at_5 = at_1_5.split()
        at_2, at_6 = at_2_6.split()
        at_3, at_7 = at_3_7.split()
        values += (at_0, at_1, at_2, at_3, at_4, at_5, at_6, at_7)
    return values


@triton.jit
def _load_columns(x: Input, column: tl.tensor, block: tl.tensor) -> tl.tuple:
    pointer, row_stride, column_stride, rows, columns = x
    start = pointer + (16 * block).to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    values = ()
    for i in tl.static_range(16):
        mask = (16 * block + i < rows) & (column < columns)
        values += (tl.load(start + i * row_stride, mask, other=0.0).to(tl.float32),)
    return values


@triton.jit
def _butterflies(values: tl.tuple, DISTANCE: tl.constexpr) -> tl.tuple:
    results = ()
    for i in tl.static_range(16):
        if i & DISTANCE:
            results += (values[i - DISTANCE] - values[i],)
        else:
            results += (values[i] + values[i + DISTANCE],)
    return results


@triton.jit
def _hadamard_fp32(values: tl.tuple) -> tl.tuple:
    signed = ()
    for i in tl.static_range(16):
        signed += (values[i] * (0.25 - 0.5 * ((_SIGNS >> i) & 1)),)
    return _butterflies(_butterflies(_butterflies(_butterflies(signed, 1), 2), 4), 8)


@triton.jit
def _to_bfloat16(values: tl.tensor) -> tl.tensor:
    return values.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _hadamard(values: tl.tuple, whole: tl.tensor) -> tl.tuple:
    """Transforms each run of 16 and rounds it to BF16. A run that isn't whole stays as it is."""
    exact, results = _hadamard_fp32(values), ()
    for i in tl.static_range(16):
        results += (tl.where(whole, _to_bfloat16(exact[i]), values[i]),)
    return results


@triton.jit
def _amax(values: tl.tuple, PTX: tl.constexpr) -> tl.tensor:
    """Returns the largest magnitude. It skips NaN, which the interpreter's `maximum` doesn't."""
    largest = tl.zeros_like(values[0])
    for i in tl.static_range(len(values)):
        magnitude = tl.abs(values[i])
        if PTX:
            largest = tl.maximum(largest, magnitude)
        else:
            largest = tl.where(magnitude > largest, magnitude, largest)
    return largest


@triton.jit(do_not_specialize=_SIZES)
def find_amax(
    x_data: tl.tensor, x_row: tl.int64, x_column: tl.tensor, amax: tl.tensor, table: tl.tensor,
    rows: tl.int32, column_units: tl.int32, tiles_across: tl.int32, group_count: tl.int32,
    ENCODING: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """This pass runs backwards, so that what it leaves in L2 is what the next one reads first."""
    x, tile = locate(x_data, x_row, x_column, table, rows, column_units, tiles_across, -1, SHAPE)
    first_row, first_column = tile.first_row, tile.first_column
    live, group = tile.entry.live_rows, tile.entry.group
    if first_row < live:
        column = first_column + tl.arange(0, SHAPE.columns)[:, None]
        block = first_row // 16 + tl.arange(0, SHAPE.rows // 16)[None, :]
        values = _load_columns(x, column, block)
        merge_amax(values, block, live, amax, group, group_count, ENCODING, SHAPE)


@triton.jit
def merge_amax(
    values: tl.tuple, block: tl.tensor, live: tl.tensor, amax: tl.tensor, group: tl.tensor,
    group_count: tl.tensor, ENCODING: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Raises both of a group's amaxes to those of a tile's columnwise blocks."""
    maxima = _amax(values, SHAPE.ptx)
    if ENCODING.hadamard:
        # Rounding keeps order, so only the largest value needs it.
        exact = _amax(_hadamard_fp32(values), SHAPE.ptx)
        transformed = tl.where(16 * block + 16 <= live, _to_bfloat16(exact), maxima)
    largest = tl.max(maxima)
    # Non-negative floats order as their bits do.
    target = amax.to(tl.pointer_type(tl.int32)) + group
    tl.atomic_max(target, largest.to(tl.int32, bitcast=True), sem="relaxed")
    if ENCODING.hadamard:
        largest = tl.max(transformed)
    tl.atomic_max(target + group_count, largest.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def blocks_of(tile: tl.tensor, COLUMNWISE: tl.constexpr) -> tl.tuple:
    """The blocks of a tile in registers, as `_load_rows` or `_load_columns` gives them."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    if COLUMNWISE:
        blocks = tile.reshape(ROWS // 16, 16, COLUMNS).permute(2, 0, 1)
    else:
        blocks = tile.reshape(ROWS, COLUMNS // 16, 16).permute(1, 0, 2)
    parts = (blocks.reshape(blocks.shape[0], blocks.shape[1], 2, 2, 2, 2),)
    for bit in tl.static_range(4):
        low, high = (), ()
        for i in tl.static_range(1 << bit):
            even, odd = parts[i].split()
            low += (even,)
            high += (odd,)
        parts = low + high
    return parts


@triton.jit
def _encode(
    values: tl.tuple,
    in_tensor: tl.tensor,
    amax: tl.tensor,
    random_words: tl.tuple,
    COLUMNWISE: tl.constexpr,
    ENCODING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Returns each block's 16 codes, and the byte of its scale."""
    ACROSS: tl.constexpr = values[0].shape[0]
    DOWN: tl.constexpr = values[0].shape[1]
    maxima = _amax(values, SHAPE.ptx)
    if ENCODING.square:
        if COLUMNWISE:
            squares = maxima.reshape(ACROSS // 16, 16, DOWN)
        else:
            squares = maxima.reshape(ACROSS, DOWN // 16, 16)
        shared = tl.max(squares, 1 if COLUMNWISE else 2, keep_dims=True)
        maxima = tl.where(in_tensor, shared.broadcast_to(squares.shape).reshape(ACROSS, DOWN), 0.0)
    one = tl.full([], 1.0, tl.float32)
    gain = tl.minimum(tl.div_rn(one * _LARGEST_PRODUCT, amax), _FLOAT32_MAX)
    gain = tl.where((amax > 0) & (amax <= _FLOAT32_MAX), gain, 1.0)
    scale = encoding.to_fp8(maxima * (gain * (1 / 6)), False, SHAPE.fp8_conversion)
    step = encoding.from_fp8(scale, False) * tl.div_rn(one, gain)
    factor = tl.minimum(tl.div_rn(tl.full(step.shape, 1.0, tl.float32), step), _FLOAT32_MAX)
    codes = ()
    for i in tl.static_range(16):
        if ENCODING.stochastic:
            noise = (random_words[i // 4].to(tl.int32, bitcast=True) >> (8 * (i % 4))) & 0xFF
            codes += (encoding.to_fp4(values[i] * factor, noise, SHAPE.ptx),)
        else:
            codes += (encoding.to_fp4(values[i] * factor, None, SHAPE.ptx),)
    return codes, scale


@triton.jit
def _random_words(
    state: tl.tensor,
    group: tl.tensor,
    line: tl.tensor,
    stream: tl.tensor,
    like: tl.tensor,
    PTX: tl.constexpr,
) -> tl.tuple:
    offset, zeros = tl.load(state + 1) + group, tl.zeros_like(line + stream).to(tl.uint32)
    low, high = zeros + offset.to(tl.uint32), zeros + (offset >> 32).to(tl.uint32)
    line, stream = zeros + line.to(tl.uint32), zeros + stream.to(tl.uint32)
    if PTX:  # Seeming to read `like` gives the words its layout, which spares 16 conversions.
        line = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,f", [line, like], line.dtype, True, 1
        )
    return tl.philox(tl.load(state), low, high, line, stream, _ROUNDS)


@triton.jit
def _store_codes(
    data: tl.tensor,
    codes: tl.tuple,
    line: tl.tensor,
    block: tl.tensor,
    lines: tl.tensor,
    depth: tl.tensor,
    WHOLE: tl.constexpr,
) -> None:
    if WHOLE:
        low, high = codes[0], codes[8]
        for i in tl.static_range(1, 8):
            low, high = low | (codes[i] << (4 * i)), high | (codes[8 + i] << (4 * i))
        both = low.to(tl.uint32, bitcast=True).to(tl.int64) | (high.to(tl.int64) << 32)
        target = data.to(tl.pointer_type(tl.int64)) + line.to(tl.int64) * (depth // 16) + block
        tl.store(target, both, (line < lines) & (block < depth // 16))
    else:
        target = data + line.to(tl.int64) * ((depth + 1) // 2) + 8 * block
        for i in tl.static_range(8):
            byte = (codes[2 * i] | (codes[2 * i + 1] << 4)).to(tl.uint8)
            tl.store(target + i, byte, (line < lines) & (16 * block + 2 * i < depth))


@triton.jit
def _store_decoded(
    values: tl.tensor,
    codes: tl.tuple,
    factor: tl.tensor,
    line: tl.tensor,
    block: tl.tensor,
    lines: tl.tensor,
    depth: tl.tensor,
    COLUMNWISE: tl.constexpr,
) -> None:
    decoded = ()
    for i in tl.static_range(16):
        decoded += ((encoding.from_fp4(codes[i]) * factor).to(values.dtype.element_ty),)
    if COLUMNWISE:
        for i in tl.static_range(16):
            along = 16 * block + i
            target = values + along.to(tl.int64) * lines + line
            tl.store(target, decoded[i], (line < lines) & (along < depth))
    else:
        for i in tl.static_range(0, 16, 8):
            even = tl.join(
                tl.join(decoded[i], decoded[i + 4]), tl.join(decoded[i + 2], decoded[i + 6])
            )
            odd = tl.join(
                tl.join(decoded[i + 1], decoded[i + 5]), tl.join(decoded[i + 3], decoded[i + 7])
            )
            eight = tl.join(even, odd).reshape(factor.shape[0], factor.shape[1], 8)
            along = 16 * block[:, :, None] + i + tl.arange(0, 8)[None, None, :]
            target = values + line.to(tl.int64)[:, :, None] * depth + along
            tl.store(target, eight, (line[:, :, None] < lines) & (along < depth))


@triton.jit
def _store_blocks(
    outputs: Outputs, codes: tl.tuple, scales: tl.tensor, line: tl.tensor, block: tl.tensor,
    entry: Entry, columns: tl.tensor, COLUMNWISE: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: tl.constexpr = SHAPE.column_layout if COLUMNWISE else SHAPE.row_layout
    data, wide_columns = outputs.data, columns.to(tl.int64)
    start, scale_rows, _ = groups.scale_place(LAYOUT, COLUMNWISE, entry, 0, 0, wide_columns)
    if COLUMNWISE:
        data += entry.packed_first // 2 * wide_columns
        _store_codes(data, codes, line, block, columns, entry.packed_rows, SHAPE.whole_columns)
        lines, depth = columns, scale_rows
    else:
        data += entry.first * ((wide_columns + 1) // 2)
        _store_codes(data, codes, line, block, entry.rows, columns, SHAPE.unit == 16)
        lines, depth = scale_rows, columns
    offsets = encoding.scale_offset(LAYOUT, line.to(tl.int64), block.to(tl.int64), lines, depth)
    exists = encoding.scale_exists(LAYOUT, line, block, lines, depth)
    tl.store(outputs.scales + start + offsets, scales, exists)


@triton.jit
def quantize_direction(
    x: Input, tile: Tile, amax: tl.tensor, rng_state: tl.tensor,
    outputs: Outputs, COLUMNWISE: tl.constexpr, ENCODING: tl.constexpr, SHAPE: tl.constexpr,
    made: tl.tensor = None,
) -> None:  # fmt: skip
    """`made` is the tile's values, if they are not to be loaded from `x`."""
    first_row, first_column = tile.first_row, tile.first_column
    rows, columns, group = x.rows, x.columns, tile.entry.group
    if COLUMNWISE:
        line = first_column + tl.arange(0, SHAPE.columns)[:, None]
        block = first_row // 16 + tl.arange(0, SHAPE.rows // 16)[None, :]
    else:
        line = first_row + tl.arange(0, SHAPE.rows)[None, :]
        block = first_column // 16 + tl.arange(0, SHAPE.columns // 16)[:, None]
    if not SHAPE.fake:  # noqa: SIM102
        if first_row >= rows:
            zero = tl.zeros_like(line + block)
            zeros = (zero, zero, zero, zero, zero, zero, zero, zero)
            _store_blocks(
                outputs,
                zeros + zeros,
                zero.to(tl.uint8),
                line,
                block,
                tile.entry,
                columns,
                COLUMNWISE,
                SHAPE,
            )
            return
    if made is not None:
        values = blocks_of(made, COLUMNWISE)
    elif COLUMNWISE:
        values = _load_columns(x, line, block)
    else:
        values = _load_rows(x, line, block)
    lines, depth = columns if COLUMNWISE else rows, rows if COLUMNWISE else columns
    if COLUMNWISE and ENCODING.hadamard:
        values = _hadamard(values, 16 * block + 16 <= rows)
    largest, random_words = tl.load(amax + group), ()
    if ENCODING.stochastic:
        stream = 2 * block + (1 if COLUMNWISE else 0)
        random_words = _random_words(rng_state, group, line, stream, values[0], SHAPE.ptx)
    codes, scales = _encode(
        values, line < lines, largest, random_words, COLUMNWISE, ENCODING, SHAPE
    )
    if SHAPE.fake:
        factor = encoding.fp4_factor(scales, largest)
        _store_decoded(outputs.data, codes, factor, line, block, lines, depth, COLUMNWISE)
    else:
        _store_blocks(outputs, codes, scales, line, block, tile.entry, columns, COLUMNWISE, SHAPE)


@triton.jit(do_not_specialize=_SIZES)
def quantize(
    x_data: tl.tensor, x_row: tl.int64, x_column: tl.tensor, amax: tl.tensor, table: tl.tensor,
    rows: tl.int32, column_units: tl.int32, tiles_across: tl.int32, group_count: tl.int32,
    rng_state: tl.tensor, decoded: tl.tensor, row_data: tl.tensor, row_scales: tl.tensor,
    column_data: tl.tensor, column_scales: tl.tensor, ENCODING: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    x, tile = locate(x_data, x_row, x_column, table, rows, column_units, tiles_across, 1, SHAPE)
    if ENCODING.rowwise:
        outputs = Outputs(decoded, decoded) if SHAPE.fake else Outputs(row_data, row_scales)
        quantize_direction(x, tile, amax, rng_state, outputs, False, ENCODING, SHAPE)
    if ENCODING.columnwise:
        outputs = Outputs(decoded, decoded) if SHAPE.fake else Outputs(column_data, column_scales)
        amax += group_count
        quantize_direction(x, tile, amax, rng_state, outputs, True, ENCODING, SHAPE)
