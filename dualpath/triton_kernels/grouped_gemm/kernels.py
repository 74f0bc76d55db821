"""The grouped GEMM and its weight gradient. A program computes one tile.

Strides and extents arrive divided by `SHAPE.unit`, so that the compiler knows what is aligned. A
unit above 1 also promises that each operand is contiguous along its last axis, or along N for
weights with `SHAPE.by_column`.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged

from dualpath.triton_kernels.common import encoding
from dualpath.triton_kernels.grouped_gemm import decoding, epilogue, gated, scheduler


@triton.jit
def _offsets(
    index: tl.tensor, stride: tl.int64, UNIT: tl.constexpr, CONTIGUOUS: tl.constexpr
) -> tl.tensor:
    return index if CONTIGUOUS and UNIT > 1 else index.to(tl.int64) * stride * UNIT


@triton.jit
def _load_scales(
    scales: tl.tensor,
    line: tl.tensor,
    step: tl.int32,
    lines: tl.int32,
    depth: tl.int32,
    SHAPE: tl.constexpr,
    shared: tl.tuple = None,
) -> tl.tensor:
    """Loads one step's scales of the weights, as (line, block). Past the last block they are 0.

    Where groups share lines, `shared` has this group's first block, and the lines and their depth.
    """
    BLOCKS: tl.constexpr = SHAPE.depth // SHAPE.block
    LAYOUT: tl.constexpr = SHAPE.scale_layout
    if BLOCKS:
        block = step * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    else:
        block = step // (SHAPE.block // SHAPE.depth) + tl.arange(0, 1)[None, :]
    if shared is None:
        offsets = encoding.scale_offset(LAYOUT, line[:, None], block.to(tl.int64), lines, depth)
    else:
        stored = shared[0] + block
        offsets = encoding.scale_offset(LAYOUT, line[:, None], stored, shared[1], shared[2])
    return tl.load(scales + offsets, block * SHAPE.block < depth, 0)


@triton.jit
def _load_weight_box(
    boxes: tl.tensor_descriptor, group: tl.int32, tile_n: tl.int32, k: tl.int32, SHAPE: tl.constexpr
) -> tl.tensor:
    """Returns features by depth. A box of four axes takes a run from each half of the rows."""
    FEATURES: tl.constexpr = SHAPE.features
    if SHAPE.by_column:
        tile = boxes.load([group, k, tile_n * FEATURES]).reshape(SHAPE.depth, FEATURES).T
    elif len(boxes.block_shape) == 4:
        tile = boxes.load([group, 0, tile_n * (FEATURES // 2), k]).reshape(FEATURES, SHAPE.depth)
    else:
        tile = boxes.load([group, tile_n * FEATURES, k]).reshape(FEATURES, SHAPE.depth)
    return tile


@triton.jit(
    do_not_specialize=[
        *("a_row", "a_step", "weight_group", "weight_row", "weight_step", "offset_stride"),
        *("groups", "rows", "feature_units", "depth_units", "scale_lines", "amax_stride"),
    ]
)
def grouped_gemm(
    out: tl.tensor,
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
    depth_units: tl.int32,
    a_scales: tl.tensor,
    weight_scales: tl.tensor,
    scale_lines: tl.int32,
    amax: tl.tensor,
    amax_stride: tl.int64,
    runs: tl.tuple,
    bias: tl.tuple,
    out_strides: tl.tuple,
    scale_grid: tl.tuple,
    tokens: tl.tensor,
    operands: tl.tuple,
    a_boxes: tl.tensor_descriptor,
    weight_boxes: tl.tensor_descriptor,
    SHAPE: tl.constexpr,
    GATING: tl.constexpr,
) -> None:
    """The arguments from `runs` on may be None, but for `SHAPE`.

    `scale_grid` is the end of a columnwise `ScaleGrid`. `fusion.py` describes those after it.
    """
    ROWS: tl.constexpr = SHAPE.rows
    FEATURES: tl.constexpr = SHAPE.features
    DEPTH: tl.constexpr = SHAPE.depth
    UNIT: tl.constexpr = SHAPE.unit
    BLOCK: tl.constexpr = SHAPE.block
    CHUNK: tl.constexpr = SHAPE.chunk
    BY_COLUMN: tl.constexpr = SHAPE.by_column
    ELEMENT: tl.constexpr = SHAPE.b_element
    PACKED: tl.constexpr = 2 if ELEMENT == "e2m1" else 1
    FP8_MMA: tl.constexpr = SHAPE.a_element != ""
    DECODED: tl.constexpr = BLOCK > 0 and not FP8_MMA
    features, depth = feature_units * UNIT, depth_units * (UNIT if UNIT == 1 else UNIT * PACKED)
    stored_depth = tl.cdiv(depth, PACKED) if UNIT == 1 else depth_units * UNIT
    tiles_n = tl.cdiv(features, FEATURES)
    group, start, end, first_tile = scheduler.locate_tile(
        offsets, offset_stride, groups, rows, tl.program_id(0) // tiles_n, ROWS, CHUNK
    )
    if start == end:
        return
    if SHAPE.skips_tail:  # noqa: SIM102
        if group == groups:
            return
    tile_m, tile_n = scheduler.rasterize(
        tl.program_id(0) - first_tile * tiles_n, tl.cdiv(end - start, ROWS), tiles_n
    )
    row = start + tile_m * ROWS + tl.arange(0, ROWS)
    feature = tile_n * FEATURES + tl.arange(0, FEATURES)
    # The rows after the last group take no steps, and so become 0.
    steps = tl.where(group < groups, tl.cdiv(depth, DEPTH), 0)
    group = tl.minimum(group, groups - 1).to(tl.int64)

    # Rows and features out of bounds repeat valid ones, which spares the mainloop a mask.
    a_rows, weight_rows = tl.minimum(row, end - 1), feature % features
    weight_rows = tl.max_contiguous(tl.multiple_of(weight_rows, UNIT), UNIT)
    if tokens is not None:
        a_rows = tl.load(tokens + a_rows)
    if GATING is not None and not GATING.backward:
        weight_rows = gated.weight_rows(tile_n, features, FEATURES, GATING)
        feature = weight_rows
    k, packed_k = tl.arange(0, DEPTH), tl.arange(0, DEPTH // PACKED)
    a += _offsets(a_rows, a_row, UNIT, False)[:, None] + _offsets(k, a_step, UNIT, True)[None, :]
    weights += (
        group * weight_group * UNIT + _offsets(weight_rows, weight_row, UNIT, BY_COLUMN)[:, None]
    )
    weights += _offsets(packed_k, weight_step, UNIT, not BY_COLUMN)[None, :]
    line = group * scale_lines + weight_rows
    if SHAPE.one_scale:
        line = group * scale_lines + tile_n * FEATURES + tl.arange(0, 1)
    shared = None
    if scale_grid is not None:
        shared = group * scale_grid[0], scale_grid[1], scale_grid[2]
    if BLOCK:
        # Triton doesn't pipeline loads this small, so scales are fetched a step early by hand.
        scales = _load_scales(weight_scales, line, 0, groups * scale_lines, depth, SHAPE, shared)
    if FP8_MMA:
        a_scales += a_rows[:, None]
        row_scales = tl.load(a_scales)

    # Decoded weights are in registers, from which an MMA takes only its left operand.
    acc = tl.zeros((FEATURES, ROWS) if DECODED else (ROWS, FEATURES), tl.float32)
    for step in range(steps):
        if a_boxes is None:
            x = tl.load(a, (k < depth - step * DEPTH)[None, :], 0.0)
        else:
            x = a_boxes.load([start + tile_m * ROWS, step * DEPTH])
        if weight_boxes is None:
            w = tl.load(weights, (packed_k < stored_depth - step * (DEPTH // PACKED))[None, :], 0.0)
        else:
            w = _load_weight_box(weight_boxes, group.to(tl.int32), tile_n, step * DEPTH, SHAPE)
        if DECODED:
            decoded = decoding.decode(w, scales, ELEMENT, SHAPE.tensor_scale)
            acc = tl.dot(decoded.to(x.dtype), x.T, acc)
        elif FP8_MMA:
            if x.dtype == tl.uint8:
                x = encoding.from_fp8(x, SHAPE.a_element == "e5m2").to(tl.float16)
                w = encoding.from_fp8(w, SHAPE.b_element == "e5m2").to(tl.float16)
            if SHAPE.one_scale:
                acc += tl.dot(x, w.T) * (row_scales * scales)
            else:
                acc += tl.dot(x, w.T) * scales.T * row_scales
            a_scales += tl.where(step + 1 < steps, rows, 0)
            row_scales = tl.load(a_scales)
        else:
            acc = tl.dot(x, w.T, acc)
        if BLOCK:
            scales = _load_scales(
                weight_scales, line, step + 1, groups * scale_lines, depth, SHAPE, shared
            )
        a += _offsets(tl.full([], DEPTH, tl.int32), a_step, UNIT, True)
        weights += _offsets(
            tl.full([], DEPTH // PACKED, tl.int32), weight_step, UNIT, not BY_COLUMN
        )

    tile = epilogue.OutputTile(group, steps, row, end, feature, features)
    result = epilogue.apply(acc, tile, amax, amax_stride, DECODED, SHAPE, runs, bias)
    result = result.to(out.dtype.element_ty)
    if DECODED:
        result = result.T
    if GATING is None:
        epilogue.store(out, out_strides, tile, result)
    elif GATING.backward:
        gated.store_gradient(out, operands, tile, tile_n * FEATURES, result, GATING)
    else:
        gated.store(out, operands[0], tile, tile_n, result, GATING)


@triton.jit
def _gather(
    columns: tl.tensor, row_stride: tl.int64, token: tl.tensor, mask: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    return tl.load(columns + _offsets(token, row_stride, UNIT, False)[:, None], mask, 0.0)


@triton.jit(
    do_not_specialize=[
        *("left_row", "left_step", "right_row", "right_step", "offset_stride"),
        *("rows", "height_units", "width_units"),
    ]
)
def weight_gradient(
    out: tl.tensor,
    left: tl.tensor,
    left_row: tl.int64,
    left_step: tl.int64,
    right: tl.tensor,
    right_row: tl.int64,
    right_step: tl.int64,
    offsets: tl.tensor,
    offset_stride: tl.int64,
    rows: tl.int32,
    height_units: tl.int32,
    width_units: tl.int32,
    tokens: tl.tensor,
    boxes: tl.tensor_descriptor,
    SHAPE: tl.constexpr,
) -> None:
    """Row r of the operand that `SHAPE.gathered` names is its row `tokens[r]`.

    The other operand may then have `boxes`.
    """
    HEIGHT: tl.constexpr = SHAPE.rows
    WIDTH: tl.constexpr = SHAPE.features
    DEPTH: tl.constexpr = SHAPE.depth
    UNIT: tl.constexpr = SHAPE.unit
    CHUNK: tl.constexpr = SHAPE.chunk
    height, width = height_units * UNIT, width_units * UNIT
    tiles_m, tiles_n = tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH)
    group = tl.program_id(0) // (tiles_m * tiles_n)
    tile_m, tile_n = scheduler.rasterize(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n)
    start, end = scheduler.rows_of(offsets, offset_stride, group, rows, CHUNK)
    i, j = tile_m * HEIGHT + tl.arange(0, HEIGHT), tile_n * WIDTH + tl.arange(0, WIDTH)
    row = start + tl.arange(0, DEPTH)
    if tokens is not None:
        left_columns = left + _offsets(i, left_step, UNIT, True)[None, :]
        right_columns = right + _offsets(j, right_step, UNIT, True)[None, :]
        # Tokens are fetched a step early by hand, or they would take half of the pipeline's stages.
        token = tl.load(tokens + row, row < end, 0)
    left += (
        _offsets(row, left_row, UNIT, False)[:, None] + _offsets(i, left_step, UNIT, True)[None, :]
    )
    right += _offsets(row, right_row, UNIT, False)[:, None]
    right += _offsets(j, right_step, UNIT, True)[None, :]

    acc = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(tl.cdiv(end - start, DEPTH)):
        in_group = (row < end - step * DEPTH)[:, None]
        if SHAPE.gathered == "left":
            x = _gather(left_columns, left_row, token, in_group & (i < height)[None, :], UNIT)
        elif boxes is None:
            x = tl.load(left, in_group & (i < height)[None, :], 0.0)
        else:
            x = load_ragged(boxes, start, end - start, [step * DEPTH, tile_m * HEIGHT])
        if SHAPE.gathered == "right":
            y = _gather(right_columns, right_row, token, in_group & (j < width)[None, :], UNIT)
        elif boxes is None:
            y = tl.load(right, in_group & (j < width)[None, :], 0.0)
        else:
            y = load_ragged(boxes, start, end - start, [step * DEPTH, tile_n * WIDTH])
        if tokens is not None:
            ahead = row + (step + 1) * DEPTH
            token = tl.load(tokens + ahead, ahead < end, 0)
        acc = tl.dot(x.T, y, acc)
        left += left_row * (DEPTH * UNIT)
        right += right_row * (DEPTH * UNIT)
    target = out + (group.to(tl.int64) * height + i)[:, None] * width + j[None, :]
    tl.store(target, acc.to(out.dtype.element_ty), (i < height)[:, None] & (j < width)[None, :])
