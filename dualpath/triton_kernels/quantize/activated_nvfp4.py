"""NVFP4's two passes over an activation's result. Each computes it anew from the inputs."""

import triton
import triton.language as tl

from dualpath.triton_kernels.quantize import nvfp4
from dualpath.triton_kernels.quantize.fused import Matrix, activate, first_operand, paired_gradients


@triton.jit
def _finish(
    result: tl.tensor, extent: nvfp4.Input, tile: nvfp4.Tile, amax: tl.tensor, rng_state: tl.tensor,
    by_row: nvfp4.Outputs, by_column: nvfp4.Outputs, ENCODING: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Quantizes a tile of FP32 results. Without a direction, it raises the amaxes instead."""
    row = tile.first_row + tl.arange(0, SHAPE.rows)
    column = tile.first_column + tl.arange(0, SHAPE.columns)
    # An odd line ends in half a byte of padding, where an activation may have put -0.
    result = tl.where(
        (row[:, None] < extent.rows) & (column[None, :] < extent.columns), result, 0.0
    )
    # Quantize the rounded result, so that fusing changes no byte.
    DTYPE: tl.constexpr = tl.bfloat16 if ENCODING.hadamard else extent.pointer.dtype.element_ty
    made = result.to(DTYPE).to(tl.float32)
    if ENCODING.rowwise:
        nvfp4.quantize_direction(
            extent, tile, amax, rng_state, by_row, False, ENCODING, SHAPE, made
        )
    if ENCODING.columnwise:
        nvfp4.quantize_direction(
            extent, tile, amax + 1, rng_state, by_column, True, ENCODING, SHAPE, made
        )
    if not ENCODING.rowwise and not ENCODING.columnwise:
        # Only the transform needs blocks, which cost a change of layout.
        values = nvfp4.blocks_of(made, True) if ENCODING.hadamard else (made,)
        block = tile.first_row // 16 + tl.arange(0, SHAPE.rows // 16)[None, :]
        nvfp4.merge_amax(values, block, extent.rows, amax, 0, 1, ENCODING, SHAPE)


@triton.jit(
    do_not_specialize=["x_row", "dy_row", "rows", "column_units", "pair_units", "tiles_across"]
)
def activated_nvfp4(
    x_data: tl.tensor, x_row: tl.int64, x_column: tl.tensor,
    dy_data: tl.tensor, dy_row: tl.int64, dy_column: tl.tensor,
    row_data: tl.tensor, row_scales: tl.tensor, column_data: tl.tensor, column_scales: tl.tensor,
    amax: tl.tensor, rng_state: tl.tensor, tile_sums: tl.tensor,
    rows: tl.int32, column_units: tl.int32, pair_units: tl.int32, tiles_across: tl.int32,
    ACTIVATION: tl.constexpr, ENCODING: tl.constexpr, SHAPE: tl.constexpr,
    NVFP4_SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """The pass that finds the amax has an encoding with no direction, and runs backwards."""
    STEP: tl.constexpr = 1 if ENCODING.rowwise or ENCODING.columnwise else -1
    extent, tile = nvfp4.locate(
        x_data, x_row, x_column, None, rows, column_units, tiles_across, STEP, NVFP4_SHAPE
    )
    x = Matrix(x_data, extent.row_stride, extent.column_stride)
    dy = Matrix(dy_data, dy_row.to(tl.int64) * SHAPE.unit, tl.cast(dy_column, tl.int64))
    by_row, by_column = (
        nvfp4.Outputs(row_data, row_scales),
        nvfp4.Outputs(column_data, column_scales),
    )
    columns, pairs = extent.columns, pair_units * SHAPE.unit
    run = ACTIVATION.interleave if ACTIVATION.interleave else pairs
    row = tile.first_row + tl.arange(0, SHAPE.rows)
    column = tile.first_column + tl.arange(0, SHAPE.columns)

    if SHAPE.paired:
        gradients = paired_gradients(x, dy, row, column, rows, pairs, run, ACTIVATION, SHAPE)
        first = first_operand(tile.first_column, ACTIVATION.interleave)
        for i in tl.static_range(2):
            own = nvfp4.Tile(tile.first_row, first + i * run, tile.entry)
            result = gradients[i].to(tl.float32)
            _finish(result, extent, own, amax, rng_state, by_row, by_column, ENCODING, NVFP4_SHAPE)
    else:
        across = tile.first_column // SHAPE.columns
        result = activate(x, dy, row, across, rows, columns, pairs, run, ACTIVATION, SHAPE)
        if tile_sums is not None:
            partial_dbias = tile_sums + (tile.first_row // SHAPE.rows).to(tl.int64) * columns
            tl.store(partial_dbias + column, tl.sum(result, 0), column < columns)
        _finish(result, extent, tile, amax, rng_state, by_row, by_column, ENCODING, NVFP4_SHAPE)
