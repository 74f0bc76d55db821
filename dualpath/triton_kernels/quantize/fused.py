"""Activation and quantization in one pass: a program takes one tile of a band of rows."""

import triton
import triton.language as tl

from dualpath.specs import activations as spec
from dualpath.triton_kernels.quantize import groups
from dualpath.triton_kernels.quantize.activations import factor, function
from dualpath.triton_kernels.quantize.tile import write_tile, write_zeros

_first_operand_column = triton.jit(spec.first_operand_column)
_NOWHERE = tl.constexpr(0x7FFF0000)  # a column past every buffer and its padding


@triton.jit
def _load(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Masked inputs read as 0, which every activation maps to 0."""
    pointer, row_stride, column_stride = matrix
    offsets = row.to(tl.int64)[:, None] * row_stride + column.to(tl.int64)[None, :] * column_stride
    tile = tl.load(pointer + offsets, mask, other=0.0)
    # One step of FP32 is out of reach of FP32 arithmetic.
    return tile.to(tl.float64 if tile.dtype == tl.float32 else tl.float32)


@triton.jit
def _load_alternating(
    matrix: tl.tuple, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    """The even and the odd columns. Loaded apart, they would go one element at a time."""
    both = _load(matrix, row, column, (row[:, None] < rows) & (column[None, :] < columns))
    return tl.split(both.reshape(row.shape[0], column.shape[0] // 2, 2))


@triton.jit
def _first_operand(column: tl.tensor, INTERLEAVE: tl.constexpr) -> tl.tensor:
    return _first_operand_column(column, INTERLEAVE) if INTERLEAVE else column


@triton.jit
def _gradient_columns(
    column: tl.tensor,
    pairs: tl.tensor,
    run: tl.tensor,
    INTERLEAVE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> tl.tuple:
    """Where a pair's gradients go. Past the last pair, the first goes on into scale padding."""
    first, inside = _first_operand(column, INTERLEAVE), column < pairs
    second = tl.where(inside, first + run, _NOWHERE + column % NEIGHBOURS)
    first = tl.where(inside, first, pairs + column)
    # Without these hints, the stores go byte by byte.
    return (
        tl.max_contiguous(tl.multiple_of(first, NEIGHBOURS), NEIGHBOURS),
        tl.max_contiguous(tl.multiple_of(second, NEIGHBOURS), NEIGHBOURS),
    )


@triton.jit
def _gated(
    x: tl.tuple,
    row: tl.tensor,
    pair: tl.tensor,
    run: tl.tensor,
    mask: tl.tensor,
    ACTIVATION: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    first = _first_operand(pair, ACTIVATION.interleave)
    f, df = function(_load(x, row, first, mask), ACTIVATION, PTX)
    g, dg = factor(_load(x, row, first + run, mask), ACTIVATION, PTX)
    return f, df, g, dg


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
    band_sums: tl.tensor, table: tl.tensor, capacity: tl.int32,
    row_units: tl.int32, column_units: tl.int32, pair_units: tl.int32, tiles_across: tl.int32,
    ACTIVATION: tl.constexpr, ENCODING: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Extents and strides arrive in units, so the compiler knows their alignment but not them."""
    DTYPE: tl.constexpr = x_data.dtype.element_ty
    BLOCK: tl.constexpr = ENCODING.block
    x = (x_data, x_row.to(tl.int64) * SHAPE.unit, tl.cast(x_column, tl.int64))
    dy = (dy_data, dy_row.to(tl.int64) * SHAPE.unit, tl.cast(dy_column, tl.int64))
    rows, columns = row_units * SHAPE.row_unit, column_units * SHAPE.unit
    run = ACTIVATION.interleave if ACTIVATION.interleave else pair_units * SHAPE.unit

    band, first_column = (
        tl.program_id(0) // tiles_across,
        tl.program_id(0) % tiles_across * SHAPE.columns,
    )
    first_row, live_rows, grouping = band * SHAPE.rows, rows, ()
    if table is not None:
        entry = groups.find(table, first_row, SHAPE.early)
        grouping = (entry, rows, capacity)  # type: ignore[assignment]
        first, rows, padded_first, _, _, _, live_rows, group = entry
        first_row -= padded_first
        x, amax = (x_data + first * x[1], x[1], x[2]), amax + group
    outputs = (values, row_data, row_scales, column_data, column_scales, amax, has_amax, grouping)
    row, column = first_row + tl.arange(0, SHAPE.rows), first_column + tl.arange(0, SHAPE.columns)
    block_column = first_column + BLOCK * tl.arange(0, SHAPE.columns // BLOCK)

    if table is not None:  # noqa: SIM102
        if first_row >= live_rows:
            write_zeros((first_row, column, block_column, rows, columns), outputs, ENCODING, SHAPE)
            return

    if SHAPE.paired:
        pairs = pair_units * SHAPE.unit
        mask = (row[:, None] < rows) & (column[None, :] < pairs)
        upstream = _load(dy, row, column, mask)
        f, df, g, dg = _gated(x, row, column, run, mask, ACTIVATION, SHAPE.ptx)
        places = _gradient_columns(column, pairs, run, ACTIVATION.interleave, SHAPE.run_unit)
        block_places = _gradient_columns(block_column, pairs, run, ACTIVATION.interleave, 1)
        gradients = (df * upstream * g, dg * f * upstream)
        for i in tl.static_range(2):
            where = (first_row, places[i], block_places[i], rows, columns)
            write_tile(gradients[i].to(tl.float32), where, outputs, DTYPE, ENCODING, SHAPE)
    else:
        mask = (row[:, None] < rows) & (column[None, :] < columns)
        if ACTIVATION.function == "identity":
            tile = _load(x, row, column, mask)
        elif not ACTIVATION.gated:
            tile, df = function(_load(x, row, column, mask), ACTIVATION, SHAPE.ptx)
            if SHAPE.backward:
                tile = _load(dy, row, column, mask) * df
        elif ACTIVATION.interleave == 1 and not SHAPE.backward:
            both = 2 * first_column + tl.arange(0, 2 * SHAPE.columns)
            a, b = _load_alternating(x, row, both, rows, 2 * columns)
            tile = function(a, ACTIVATION, SHAPE.ptx)[0] * factor(b, ACTIVATION, SHAPE.ptx)[0]
        elif ACTIVATION.interleave == 1:
            a, b = _load_alternating(x, row, column, rows, columns)
            pair = tl.program_id(0) % tiles_across * (SHAPE.columns // 2)
            pair += tl.arange(0, SHAPE.columns // 2)
            live = (row[:, None] < rows) & (pair[None, :] < pair_units * SHAPE.unit)
            upstream = _load(dy, row, pair, live)
            f, df = function(a, ACTIVATION, SHAPE.ptx)
            g, dg = factor(b, ACTIVATION, SHAPE.ptx)
            tile = tl.interleave(df * upstream * g, dg * f * upstream)
        elif not SHAPE.backward:
            f, df, g, dg = _gated(x, row, column, run, mask, ACTIVATION, SHAPE.ptx)
            tile = f * g
        else:
            # A block mixes both gradients, so each result gathers its own three inputs.
            pair = column // (2 * run) * run + column % run
            f, df, g, dg = _gated(x, row, pair, run, mask, ACTIVATION, SHAPE.ptx)
            upstream = _load(dy, row, pair, mask)
            tile = tl.where((column // run % 2 == 0)[None, :], df * upstream * g, dg * f * upstream)
        tile = tile.to(tl.float32)
        if band_sums is not None:
            tl.store(
                band_sums + band.to(tl.int64) * columns + column, tl.sum(tile, 0), column < columns
            )
        write_tile(
            tile, (first_row, column, block_column, rows, columns), outputs, DTYPE, ENCODING, SHAPE
        )


@triton.jit(do_not_specialize=["bands", "columns"])
def sum_bands(
    band_sums: tl.tensor,
    dbias: tl.tensor,
    bands: tl.int32,
    columns: tl.int32,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up the bands' column sums, in an order that depends only on the shape."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros([64, COLUMNS], tl.float32)
    for first in range(0, bands, 64):
        band = first + tl.arange(0, 64)[:, None]
        mask = (band < bands) & (column[None, :] < columns)
        totals += tl.load(
            band_sums + band.to(tl.int64) * columns + column[None, :], mask, other=0.0
        )
    tl.store(dbias + column, tl.sum(totals, 0).to(dbias.dtype.element_ty), column < columns)
