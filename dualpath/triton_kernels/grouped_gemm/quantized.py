"""The GEMMs of two MXFP8 or NVFP4 operands, and the weight gradient of any two quantized ones.

A program computes one tile. As in `kernels.py`, strides and extents arrive divided by `SHAPE.unit`.
A unit above 1 promises that an operand is contiguous along its lines if it is stored in place, and
otherwise along the depth.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs import groups as group_spec
from dualpath.triton_kernels.common import encoding
from dualpath.triton_kernels.grouped_gemm import decoding, epilogue, scheduler

_scale_place = triton.jit(group_spec.scale_place)


class Lines(NamedTuple):
    """One operand's rows or columns of a tile, which run along the depth."""

    data: tl.tensor  # It points to each line's first byte.
    step: tl.tensor  # A line's bytes are this far apart.
    scales: tl.tensor
    # The rest are arguments of `scale_offset`.
    line: tl.tensor
    first_block: tl.tensor
    lines: tl.tensor
    depth: tl.tensor


@triton.jit
def _load_data(
    operand: Lines,
    step: tl.int32,
    depth: tl.int32,
    stored_depth: tl.int32,
    FORMAT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    BYTES: tl.constexpr = SHAPE.depth // FORMAT.per_byte
    byte = step * BYTES + tl.arange(0, BYTES)[None, :]
    if SHAPE.unit > 1 and not FORMAT.in_place:
        data = tl.load(operand.data[:, None] + byte, byte < stored_depth, 0.0)
    else:
        place = byte.to(tl.int64) * operand.step
        data = tl.load(operand.data[:, None] + place, byte < stored_depth, 0.0)
    if SHAPE.unit == 1 and FORMAT.per_byte == 2:
        # Other libraries leave the spare half of a last byte undefined.
        data = tl.where(2 * byte + 1 < depth, data, data & 15)
    return data


@triton.jit
def _load_scales(
    operand: Lines, step: tl.int32, depth: tl.int32, FORMAT: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    BLOCKS: tl.constexpr = SHAPE.depth // SHAPE.block
    LAYOUT: tl.constexpr = FORMAT.scale_layout
    block = step * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    line, stored = operand.line[:, None], operand.first_block + block.to(tl.int64)
    places = encoding.scale_offset(LAYOUT, line, stored, operand.lines, operand.depth)
    return tl.load(operand.scales + places, block * SHAPE.block < depth, 0)


@triton.jit
def _accumulate(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    y: tl.tensor,
    y_scales: tl.tensor,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    X_ELEMENT: tl.constexpr = LEFT.element
    Y_ELEMENT: tl.constexpr = RIGHT.element
    if x_scales.dtype == tl.float32:
        if x.dtype == tl.uint8:
            x = encoding.from_fp8(x, X_ELEMENT == "e5m2").to(tl.float16)
            y = encoding.from_fp8(y, Y_ELEMENT == "e5m2").to(tl.float16)
        acc += tl.dot(x, y.T) * y_scales.T * x_scales
    elif SHAPE.scaled_mma:
        if SHAPE.tensor_scale:
            x_scales = x_scales.to(tl.float8e4nv, bitcast=True)
            y_scales = y_scales.to(tl.float8e4nv, bitcast=True)
        acc = tl.dot_scaled(x, x_scales, X_ELEMENT, y.T, y_scales, Y_ELEMENT, acc)
    else:
        left = decoding.decode(x, x_scales, X_ELEMENT, SHAPE.tensor_scale)
        right = decoding.decode(y, y_scales, Y_ELEMENT, SHAPE.tensor_scale)
        acc = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16).T, acc)
    return acc


@triton.jit
def _product(
    left: Lines,
    right: Lines,
    depth: tl.int32,
    stored_depth: tl.int32,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """`left @ right.T`. A line has `stored_depth` bytes, with zeros after `depth` elements."""
    ROWS: tl.constexpr = SHAPE.rows
    FEATURES: tl.constexpr = SHAPE.features
    acc = tl.zeros((ROWS, FEATURES), tl.float32)
    # Triton doesn't pipeline loads this small, so scales are fetched a step early by hand. But 3.6
    # can't lower a block-scaled MMA for sm_10x unless its scales are loaded in the same step.
    if not SHAPE.scaled_mma:
        x_scales = _load_scales(left, 0, depth, LEFT, SHAPE)
        y_scales = _load_scales(right, 0, depth, RIGHT, SHAPE)
    for step in range(tl.cdiv(depth, SHAPE.depth)):
        x = _load_data(left, step, depth, stored_depth, LEFT, SHAPE)
        y = _load_data(right, step, depth, stored_depth, RIGHT, SHAPE)
        if SHAPE.scaled_mma:
            x_scales = _load_scales(left, step, depth, LEFT, SHAPE)
            y_scales = _load_scales(right, step, depth, RIGHT, SHAPE)
        acc = _accumulate(acc, x, x_scales, y, y_scales, LEFT, RIGHT, SHAPE)
        if not SHAPE.scaled_mma:
            x_scales = _load_scales(left, step + 1, depth, LEFT, SHAPE)
            y_scales = _load_scales(right, step + 1, depth, RIGHT, SHAPE)
    return acc


@triton.jit
def _wrapped(index: tl.tensor, count: tl.int32, UNIT: tl.constexpr) -> tl.tensor:
    """Lines out of bounds repeat valid ones, which spares the mainloop a mask."""
    return tl.max_contiguous(tl.multiple_of(index % count, UNIT), UNIT)


@triton.jit(
    do_not_specialize=[
        *("a_row", "a_step", "weight_group", "weight_row", "weight_step", "offset_stride"),
        *("groups", "rows", "feature_units", "depth", "depth_units", "lines_apart"),
        *("blocks_apart", "scale_lines", "scale_depth", "a_amax_stride", "amax_stride"),
    ]
)
def block_scaled_gemm(
    out: tl.tensor,
    out_strides: tl.tuple,
    a: tl.tensor,
    a_row: tl.int64,
    a_step: tl.int64,
    weights: tl.tensor,
    weight_group: tl.int64,
    weight_row: tl.int64,
    weight_step: tl.int64,
    offsets: tl.tensor,
    offset_stride: tl.int64,
    groups: tl.int32,
    rows: tl.int32,
    feature_units: tl.int32,
    depth: tl.int32,
    depth_units: tl.int32,
    a_scales: tl.tensor,
    weight_scales: tl.tensor,
    lines_apart: tl.int32,
    blocks_apart: tl.int32,
    scale_lines: tl.int32,
    scale_depth: tl.int32,
    a_amax: tl.tensor,
    a_amax_stride: tl.int64,
    amax: tl.tensor,
    amax_stride: tl.int64,
    runs: tl.tuple,
    bias: tl.tuple,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = SHAPE.rows
    FEATURES: tl.constexpr = SHAPE.features
    UNIT: tl.constexpr = SHAPE.unit
    CHUNK: tl.constexpr = SHAPE.chunk
    FEATURE_UNIT: tl.constexpr = SHAPE.feature_unit
    features = feature_units * FEATURE_UNIT
    tiles_n = tl.cdiv(features, FEATURES)
    group, start, end, first_tile = scheduler.locate_tile(
        offsets, offset_stride, groups, rows, tl.program_id(0) // tiles_n, ROWS, CHUNK
    )
    if start == end:
        return
    tile_m, tile_n = scheduler.rasterize(
        tl.program_id(0) - first_tile * tiles_n, tl.cdiv(end - start, ROWS), tiles_n
    )
    row = start + tile_m * ROWS + tl.arange(0, ROWS)
    feature = tile_n * FEATURES + tl.arange(0, FEATURES)
    # The rows after the last group have no depth, and so become 0.
    own_depth = tl.where(group < groups, depth, 0)
    a_rows = tl.minimum(row, end - 1).to(tl.int64)
    a_lines = a_rows
    if SHAPE.grouped:
        place = scheduler.place_group(offsets, offset_stride, group, groups, rows, True, 1, CHUNK)
        a_lines += place[2] - start
    group = tl.minimum(group, groups - 1).to(tl.int64)
    left = Lines(a + a_rows * a_row * UNIT, a_step, a_scales, a_lines, 0, rows, depth)

    weight_rows = _wrapped(feature, features, FEATURE_UNIT)
    weights += group * weight_group * UNIT
    if UNIT > 1 and RIGHT.in_place:
        weights += weight_rows
    else:
        weights += weight_rows.to(tl.int64) * weight_row * UNIT
    line, first_block = group * lines_apart + weight_rows, group * blocks_apart
    right = Lines(
        weights, weight_step * UNIT, weight_scales, line, first_block, scale_lines, scale_depth
    )

    acc = _product(left, right, own_depth, depth_units * UNIT, LEFT, RIGHT, SHAPE)
    tile = epilogue.OutputTile(group, own_depth, row, end, feature, features)
    if SHAPE.tensor_scale:
        acc *= epilogue.gain(a_amax + group * a_amax_stride, own_depth > 0, SHAPE.scaled_mma)
    result = epilogue.apply(acc, tile, amax, amax_stride, False, SHAPE, runs, bias)
    epilogue.store(out, out_strides, tile, result.to(out.dtype.element_ty))


@triton.jit
def _columns(
    data: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    columns: tl.int32,
    place: tl.tuple,
    line_bytes: tl.int32,
    rows: tl.int32,
    capacity: tl.int32,
    FORMAT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> Lines:
    """Some columns of one group, from a tensor's columnwise buffers."""
    LAYOUT: tl.constexpr = FORMAT.scale_layout
    UNIT: tl.constexpr = SHAPE.unit
    column, wide = _wrapped(column, columns, SHAPE.feature_unit), columns.to(tl.int64)
    if FORMAT.in_place:
        data += place[0] * wide + column
    else:
        first_byte = tl.multiple_of(place[4] // FORMAT.per_byte, UNIT)
        data += first_byte * wide + column.to(tl.int64) * line_bytes
    depth = rows
    if SHAPE.grouped:
        first_scale, depth, _ = _scale_place(LAYOUT, True, place, rows, capacity, wide)
        scales += first_scale
    step = wide if FORMAT.in_place else 1
    return Lines(data, step, scales, column.to(tl.int64), 0, columns, depth)


@triton.jit(
    do_not_specialize=[
        *("size_stride", "groups", "rows", "line_units", "capacity", "height_units"),
        *("width_units", "left_amax_stride", "right_amax_stride"),
    ]
)
def quantized_gradient(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    left_scales: tl.tensor,
    right_scales: tl.tensor,
    sizes: tl.tensor,
    size_stride: tl.int64,
    groups: tl.int32,
    rows: tl.int32,
    line_units: tl.int32,
    capacity: tl.int32,
    height_units: tl.int32,
    width_units: tl.int32,
    left_amax: tl.tensor,
    left_amax_stride: tl.int64,
    right_amax: tl.tensor,
    right_amax_stride: tl.int64,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """`line_units` is the length of transposed lines that have no groups."""
    HEIGHT: tl.constexpr = SHAPE.rows
    WIDTH: tl.constexpr = SHAPE.features
    UNIT: tl.constexpr = SHAPE.unit
    height, width = height_units * SHAPE.feature_unit, width_units * SHAPE.feature_unit
    tiles_m, tiles_n = tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH)
    group = tl.program_id(0) // (tiles_m * tiles_n)
    tile_m, tile_n = scheduler.rasterize(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n)
    i, j = tile_m * HEIGHT + tl.arange(0, HEIGHT), tile_n * WIDTH + tl.arange(0, WIDTH)
    if SHAPE.grouped:
        place = scheduler.place_group(
            sizes, size_stride, group, groups, rows, False, SHAPE.packing, SHAPE.chunk
        )
        line_bytes = place[5] // (LEFT.per_byte * UNIT) * UNIT
    else:
        zero = rows * 0
        place, line_bytes = (zero, rows, zero, rows, zero, rows, rows, zero), line_units * UNIT
    x = _columns(left, left_scales, i, height, place, line_bytes, rows, capacity, LEFT, SHAPE)
    y = _columns(right, right_scales, j, width, place, line_bytes, rows, capacity, RIGHT, SHAPE)
    depth = place[1]
    acc = _product(x, y, depth, depth if LEFT.in_place else line_bytes, LEFT, RIGHT, SHAPE)
    if SHAPE.tensor_scale:
        acc *= epilogue.gain(left_amax + group * left_amax_stride, depth > 0, SHAPE.scaled_mma)
        acc *= epilogue.gain(right_amax + group * right_amax_stride, depth > 0, SHAPE.scaled_mma)
    target = out + (group.to(tl.int64) * height + i)[:, None] * width + j[None, :]
    tl.store(target, acc.to(out.dtype.element_ty), (i < height)[:, None] & (j < width)[None, :])
