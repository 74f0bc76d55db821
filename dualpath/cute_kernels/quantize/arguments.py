"""Launch arguments of the fused kernel. The host passes plain tuples in this order."""

from typing import NamedTuple

from cutlass import Int32, Int64


class Matrix(NamedTuple):
    address: Int64
    row_stride: Int64  # in elements
    column_stride: Int64


class Outputs(NamedTuple):
    """Addresses of dense buffers, 0 where absent."""

    values: Int64
    rowwise_data: Int64
    rowwise_scales: Int64
    columnwise_data: Int64
    columnwise_scales: Int64
    amax: Int64
    dbias: Int64


class Arguments(NamedTuple):
    x: Matrix
    dy: Matrix
    outputs: Outputs
    band_sums: Int64  # FP32 (bands, columns), for dbias
    rows: Int32
    columns: Int32  # of the result
    run: Int32
    bands: Int32
    tiles_across: Int32
    wave: Int32  # blocks that run at once
