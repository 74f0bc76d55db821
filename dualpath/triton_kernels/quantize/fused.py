"""Applies an activation and quantizes in one pass. A program takes one tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs import activations as spec
from dualpath.triton_kernels.common.activations import factor, function
from dualpath.triton_kernels.quantize import groups
from dualpath.triton_kernels.quantize.tile import (
    Grouping,
    Outputs,
    Position,
    write_tile,
    write_zeros,
)

_first_operand_column = triton.jit(spec.first_operand_column)
_NOWHERE = tl.constexpr(0x7FFF0000)  # This column is past every buffer and its padding.


class Matrix(NamedTuple):
    pointer: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


@triton.jit
def load_tile(matrix: Matrix, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Masked inputs read as 0, which every activation maps to 0."""
    pointer, row_stride, column_stride = matrix
    offsets = row.to(tl.int64)[:, None] * row_stride + column.to(tl.int64)[None, :] * column_stride
    tile = tl.load(pointer + offsets, mask, other=0.0)
    # FP32 arithmetic can't keep an FP32 result within one ulp.
    return tile.to(tl.float64 if tile.dtype == tl.float32 else tl.float32)


@triton.jit
def _load_alternating(
    matrix: Matrix, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    """Returns the even and the odd columns. Separate loads would go one element at a time."""
    both = load_tile(matrix, row, column, (row[:, None] < rows) & (column[None, :] < columns))
    return tl.split(both.reshape(row.shape[0], column.shape[0] // 2, 2))


@triton.jit
def first_operand(column: tl.tensor, INTERLEAVE: tl.constexpr) -> tl.tensor:
    return _first_operand_column(column, INTERLEAVE) if INTERLEAVE else column


@triton.jit
def _gradient_columns(
    column: tl.tensor,
    pairs: tl.tensor,
    run: tl.tensor,
    INTERLEAVE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> tl.tuple:
    """Returns the columns of a pair's two gradients.

    Past the last pair, the first continues into the scales' padding.
    """
    first, inside = first_operand(column, INTERLEAVE), column < pairs
    second = tl.where(inside, first + run, _NOWHERE + column % NEIGHBOURS)
    first = tl.where(inside, first, pairs + column)
    # Without these hints, the stores go byte by byte.
    return (
        tl.max_contiguous(tl.multiple_of(first, NEIGHBOURS), NEIGHBOURS),
        tl.max_contiguous(tl.multiple_of(second, NEIGHBOURS), NEIGHBOURS),
    )


@triton.jit
def _gated(
    x: Matrix,
    row: tl.tensor,
    first: tl.tensor,
    run: tl.tensor,
    mask: tl.tensor,
    ACTIVATION: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    f, df = function(load_tile(x, row, first, mask), ACTIVATION, PTX)
    g, dg = factor(load_tile(x, row, first + run, mask), ACTIVATION, PTX)
    return f, df, g, dg


@triton.jit
def paired_gradients(
    x: Matrix, dy: Matrix, row: tl.tensor, pair: tl.tensor, rows: tl.tensor, pairs: tl.tensor,
    run: tl.tensor, ACTIVATION: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns a tile of each of a gated backward's two gradients."""
    mask = (row[:, None] < rows) & (pair[None, :] < pairs)
    upstream = load_tile(dy, row, pair, mask)
    first = first_operand(pair, ACTIVATION.interleave)
    f, df, g, dg = _gated(x, row, first, run, mask, ACTIVATION, SHAPE.ptx)
    return df * upstream * g, dg * f * upstream


@triton.jit
def activate(
    x: Matrix, dy: Matrix, row: tl.tensor, across: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    pairs: tl.tensor, run: tl.tensor, ACTIVATION: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns a tile of the result in FP32. `across` counts the tiles to its left."""
    first_column = across * SHAPE.columns
    column = first_column + tl.arange(0, SHAPE.columns)
    mask = (row[:, None] < rows) & (column[None, :] < columns)
    if ACTIVATION.function == "identity":
        tile = load_tile(x, row, column, mask)
    elif not ACTIVATION.gated:
        tile, df = function(load_tile(x, row, column, mask), ACTIVATION, SHAPE.ptx)
        if SHAPE.backward:
            tile = load_tile(dy, row, column, mask) * df
    elif ACTIVATION.interleave == 1 and not SHAPE.backward:
        both = 2 * first_column + tl.arange(0, 2 * SHAPE.columns)
        a, b = _load_alternating(x, row, both, rows, 2 * columns)
        f, df = function(a, ACTIVATION, SHAPE.ptx)
        g, dg = factor(b, ACTIVATION, SHAPE.ptx)
        tile = f * g
    elif ACTIVATION.interleave == 1:
        a, b = _load_alternating(x, row, column, rows, columns)
        pair = across * (SHAPE.columns // 2) + tl.arange(0, SHAPE.columns // 2)
        live = (row[:, None] < rows) & (pair[None, :] < pairs)
        upstream = load_tile(dy, row, pair, live)
        f, df = function(a, ACTIVATION, SHAPE.ptx)
        g, dg = factor(b, ACTIVATION, SHAPE.ptx)
        tile = tl.interleave(df * upstream * g, dg * f * upstream)
    elif not SHAPE.backward:
        first = first_operand(column, ACTIVATION.interleave)
        f, df, g, dg = _gated(x, row, first, run, mask, ACTIVATION, SHAPE.ptx)
        tile = f * g
    else:
        # A block mixes both gradients, so each result gathers its own three inputs.
        pair = column // (2 * run) * run + column % run
        # From `pair`, the compiler would not see that a run's operands are adjacent.
        first = column - column // run % 2 * run if ACTIVATION.interleave else pair
        f, df, g, dg = _gated(x, row, first, run, mask, ACTIVATION, SHAPE.ptx)
        upstream = load_tile(dy, row, pair, mask)
        tile = tl.where((column // run % 2 == 0)[None, :], df * upstream * g, dg * f * upstream)
    return tile.to(tl.float32)


@triton.jit(
    do_not_specialize=[
        "x_row",
        "dy_row",
        "row_units",
        "column_units",
        "pair_units",
        "tiles_across",
        "has_amax",
        "capacity",
    ]
)
def fused_quantize(
    x_data: tl.tensor, x_row: tl.int64, x_column: tl.tensor,
    dy_data: tl.tensor, dy_row: tl.int64, dy_column: tl.tensor,
    values: tl.tensor, row_data: tl.tensor, row_scales: tl.tensor,
    column_data: tl.tensor, column_scales: tl.tensor, amax: tl.tensor, has_amax: tl.int32,
    tile_sums: tl.tensor, table: tl.tensor, capacity: tl.int32,
    row_units: tl.int32, column_units: tl.int32, pair_units: tl.int32, tiles_across: tl.int32,
    ACTIVATION: tl.constexpr, ENCODING: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Extents and strides arrive in units, so a kernel is compiled for their alignment alone."""
    DTYPE: tl.constexpr = x_data.dtype.element_ty
    BLOCK: tl.constexpr = ENCODING.block
    x = Matrix(x_data, x_row.to(tl.int64) * SHAPE.unit, tl.cast(x_column, tl.int64))
    dy = Matrix(dy_data, dy_row.to(tl.int64) * SHAPE.unit, tl.cast(dy_column, tl.int64))
    rows, columns = row_units * SHAPE.row_unit, column_units * SHAPE.unit
    pairs = pair_units * SHAPE.unit
    run = ACTIVATION.interleave if ACTIVATION.interleave else pairs

    row_tile, across = tl.program_id(0) // tiles_across, tl.program_id(0) % tiles_across
    first_column = across * SHAPE.columns
    first_row, live_rows = row_tile * SHAPE.rows, rows
    grouping: tl.tuple = ()
    if table is not None:
        entry = groups.find(table, first_row, SHAPE.early)
        grouping = Grouping(entry, rows, capacity)
        rows, live_rows = entry.rows, entry.live_rows
        first_row -= entry.padded_first
        x = Matrix(x_data + entry.first * x.row_stride, x.row_stride, x.column_stride)
        amax += entry.group
    outputs = Outputs(
        values, row_data, row_scales, column_data, column_scales, amax, has_amax, grouping
    )
    row, column = first_row + tl.arange(0, SHAPE.rows), first_column + tl.arange(0, SHAPE.columns)
    block_column = first_column + BLOCK * tl.arange(0, SHAPE.columns // BLOCK)
    position = Position(first_row, column, block_column, rows, columns)

    if table is not None:  # noqa: SIM102
        if first_row >= live_rows:
            write_zeros(position, outputs, ENCODING, SHAPE)
            return

    if SHAPE.paired:
        gradients = paired_gradients(x, dy, row, column, rows, pairs, run, ACTIVATION, SHAPE)
        targets = _gradient_columns(column, pairs, run, ACTIVATION.interleave, SHAPE.run_unit)
        block_targets = _gradient_columns(block_column, pairs, run, ACTIVATION.interleave, 1)
        for i in tl.static_range(2):
            position = Position(first_row, targets[i], block_targets[i], rows, columns)
            write_tile(gradients[i].to(tl.float32), position, outputs, DTYPE, ENCODING, SHAPE)
    else:
        tile = activate(x, dy, row, across, rows, columns, pairs, run, ACTIVATION, SHAPE)
        if tile_sums is not None:
            partial_dbias = tile_sums + row_tile.to(tl.int64) * columns + column
            tl.store(partial_dbias, tl.sum(tile, 0), column < columns)
        write_tile(tile, position, outputs, DTYPE, ENCODING, SHAPE)


@triton.jit(do_not_specialize=["row_tiles", "columns"])
def sum_row_tiles(
    tile_sums: tl.tensor,
    dbias: tl.tensor,
    row_tiles: tl.int32,
    columns: tl.int32,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up the column sums of the row tiles, in an order that depends only on the shape."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    acc = tl.zeros([64, COLUMNS], tl.float32)
    for first in range(0, row_tiles, 64):
        row_tile = first + tl.arange(0, 64)[:, None]
        mask = (row_tile < row_tiles) & (column[None, :] < columns)
        acc += tl.load(
            tile_sums + row_tile.to(tl.int64) * columns + column[None, :], mask, other=0.0
        )
    tl.store(dbias + column, tl.sum(acc, 0).to(dbias.dtype.element_ty), column < columns)
