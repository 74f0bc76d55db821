"""Makes a tile of an expert layer's rows, as `specs.routed` defines them, and quantizes it."""

import triton
import triton.language as tl

from dualpath.specs import routed as spec
from dualpath.triton_kernels.common import encoding
from dualpath.triton_kernels.common.activations import factor, function
from dualpath.triton_kernels.quantize import groups, nvfp4
from dualpath.triton_kernels.quantize.fused import Matrix, first_operand, load_tile
from dualpath.triton_kernels.quantize.tile import (
    Grouping,
    Outputs,
    Position,
    write_tile,
    write_zeros,
)

_SAVED_BLOCK = tl.constexpr(spec.SAVED_BLOCK)


@triton.jit
def _decoded(
    x: Matrix,
    scales: Matrix,
    row: tl.tensor,
    column: tl.tensor,
    live_row: tl.tensor,
    live_column: tl.tensor,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Each `RUN` of `column` is adjacent and aligned, so it is one vector and has one scale."""
    ROWS: tl.constexpr = row.shape[0]
    RUNS: tl.constexpr = column.shape[0] // RUN
    column = tl.max_contiguous(tl.multiple_of(column, RUN), RUN)
    live = live_row[:, None] & live_column[None, :]
    wide_row = row.to(tl.int64)[:, None]
    offsets = wide_row * x.row_stride + column.to(tl.int64)[None, :] * x.column_stride
    elements = encoding.from_fp8(tl.load(x.pointer + offsets, live, other=0), False)
    block = tl.max(tl.where(live_column, column // _SAVED_BLOCK, -1).reshape(RUNS, RUN), 1)[None, :]
    offsets = wide_row * scales.row_stride + block.to(tl.int64) * scales.column_stride
    scale = tl.load(scales.pointer + offsets, live_row[:, None] & (block >= 0), other=0.0)
    return (elements.reshape(ROWS, RUNS, RUN) * scale[:, :, None]).reshape(ROWS, RUNS * RUN)


@triton.jit(
    do_not_specialize=[
        "x_row",
        "x_rows",
        "scales_row",
        "scales_column",
        "dhidden_row",
        "rows",
        "column_units",
        "pair_units",
        "tiles_across",
        "capacity",
        "group_count",
    ]
)
def quantize_routed(
    x_data: tl.tensor, x_row: tl.int64, x_column: tl.tensor, x_rows: tl.int32,
    scales_data: tl.tensor, scales_row: tl.int64, scales_column: tl.int64,
    dhidden_data: tl.tensor, dhidden_row: tl.int64, dhidden_column: tl.tensor,
    tokens: tl.tensor, row_weights: tl.tensor,
    values: tl.tensor, row_data: tl.tensor, row_scales: tl.tensor,
    column_data: tl.tensor, column_scales: tl.tensor, dots: tl.tensor,
    table: tl.tensor, capacity: tl.int32,
    amax: tl.tensor, group_count: tl.int32, rng_state: tl.tensor,
    rows: tl.int32, column_units: tl.int32, pair_units: tl.int32, tiles_across: tl.int32,
    ACTIVATION: tl.constexpr, ENCODING: tl.constexpr, SHAPE: tl.constexpr,
    NVFP4_SHAPE: tl.constexpr, FINDS_AMAX: tl.constexpr,
) -> None:  # fmt: skip
    """Extents and strides arrive in units, as in `fused_quantize`.

    NVFP4 takes two launches, of which the first only `FINDS_AMAX`.
    """
    DTYPE: tl.constexpr = dhidden_data.dtype.element_ty
    BLOCK: tl.constexpr = ENCODING.block
    x = Matrix(x_data, x_row.to(tl.int64) * SHAPE.unit, tl.cast(x_column, tl.int64))
    columns, part = column_units * SHAPE.unit, tl.program_id(0) % tiles_across
    first_row, first_column = tl.program_id(0) // tiles_across * SHAPE.rows, part * SHAPE.columns
    start, live_rows = 0, rows
    grouping: tl.tuple = ()
    if table is not None:
        entry = groups.find(table, first_row, SHAPE.early)
        grouping = Grouping(entry, rows, capacity)
        start, rows, live_rows = entry.first, entry.rows, entry.live_rows
        first_row -= entry.padded_first
    outputs = Outputs(values, row_data, row_scales, column_data, column_scales, values, 0, grouping)
    in_group = first_row + tl.arange(0, SHAPE.rows)
    column = first_column + tl.arange(0, SHAPE.columns)
    block_column = first_column + BLOCK * tl.arange(0, SHAPE.columns // BLOCK)
    position = Position(first_row, column, block_column, rows, columns)
    row, live_row, live_column = start + in_group, in_group < live_rows, column < columns
    if dots is not None:
        dots += row.to(tl.int64) * tiles_across + part

    if FINDS_AMAX:
        if first_row >= live_rows:
            return
    elif table is not None and amax is None:  # noqa: SIM102
        if first_row >= live_rows:
            write_zeros(position, outputs, ENCODING, SHAPE)
            if dots is not None:
                tl.store(dots, 0.0, in_group < rows)
            return

    live = live_row[:, None] & live_column[None, :]
    if row_weights is not None:
        weight = tl.load(row_weights + row, live_row, other=0.0)[:, None]
    if tokens is not None:
        token = tl.load(tokens + row, live_row, other=-1)
        tile = load_tile(x, token, column, ((token >= 0) & (token < x_rows))[:, None] & live)
        if row_weights is not None:
            tile *= weight
    else:
        RUN: tl.constexpr = SHAPE.run_unit
        dhidden_strides = dhidden_row.to(tl.int64) * SHAPE.unit, tl.cast(dhidden_column, tl.int64)
        dhidden = Matrix(dhidden_data, dhidden_strides[0], dhidden_strides[1])
        run = ACTIVATION.interleave if ACTIVATION.interleave else pair_units * SHAPE.unit
        # Each of a pair's two gradients loads all three inputs.
        pair = column // (2 * run) * run + column % run if SHAPE.backward else column
        pair = tl.max_contiguous(tl.multiple_of(pair, RUN), RUN)
        first = first_operand(pair, ACTIVATION.interleave)
        if scales_data is None:
            first = tl.max_contiguous(tl.multiple_of(first, RUN), RUN)
            second = tl.max_contiguous(tl.multiple_of(first + run, RUN), RUN)
            a, b = load_tile(x, row, first, live), load_tile(x, row, second, live)
        else:
            scales = Matrix(scales_data, scales_row, scales_column)
            a = _decoded(x, scales, row, first, live_row, live_column, RUN)
            b = _decoded(x, scales, row, first + run, live_row, live_column, RUN)
            upstream = load_tile(dhidden, row, pair, live)
        f, df = function(a, ACTIVATION, SHAPE.ptx)
        g, dg = factor(b, ACTIVATION, SHAPE.ptx)
        if SHAPE.backward:
            upstream *= weight
            tile = tl.where((column // run % 2 == 0)[None, :], df * upstream * g, dg * f * upstream)
        else:
            tile = f * g
            if dots is not None:
                tl.store(dots, tl.sum(tile * upstream, 1), in_group < rows)
            if row_weights is not None:
                tile *= weight
    tile = tl.where(live, tile, 0.0)

    if amax is None:
        write_tile(tile, position, outputs, DTYPE, ENCODING, SHAPE)
    elif FINDS_AMAX:
        blocks = nvfp4.blocks_of(tile.to(DTYPE).to(tl.float32), True)
        block = first_row // 16 + tl.arange(0, SHAPE.rows // 16)[None, :]
        nvfp4.merge_amax(blocks, block, rows, amax, entry.group, group_count, ENCODING, SHAPE)
    else:
        made = tile.to(DTYPE).to(tl.float32)
        extent = nvfp4.Input(x_data, x.row_stride, x.column_stride, live_rows, columns)
        place = nvfp4.Tile(first_row, first_column, entry)
        if ENCODING.rowwise:
            by_row = nvfp4.Outputs(row_data, row_scales)
            nvfp4.quantize_direction(
                extent, place, amax, rng_state, by_row, False, ENCODING, NVFP4_SHAPE, made
            )
        if ENCODING.columnwise:
            by_column, amax = nvfp4.Outputs(column_data, column_scales), amax + group_count
            nvfp4.quantize_direction(
                extent, place, amax, rng_state, by_column, True, ENCODING, NVFP4_SHAPE, made
            )
