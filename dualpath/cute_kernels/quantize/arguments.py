"""Launch arguments of the quantization kernels. The host passes plain tuples in this order."""

from typing import NamedTuple

import torch
from cutlass import Int32, Int64


class Matrix(NamedTuple):
    address: Int64
    row_stride: Int64  # in elements
    column_stride: Int64

    def from_row(self, row: Int32, dtype: torch.dtype) -> "Matrix":
        return self._replace(address=self.address + Int64(row) * self.row_stride * dtype.itemsize)


class Outputs(NamedTuple):
    """Addresses of dense buffers, 0 where absent."""

    values: Int64
    rowwise_data: Int64
    rowwise_scales: Int64
    columnwise_data: Int64
    columnwise_scales: Int64
    amax: Int64
    dbias: Int64


class Grouping(NamedTuple):
    """All 0 for an ungrouped call."""

    sizes: Int64
    stride: Int64  # in bytes
    size_bytes: Int32
    count: Int32
    clamped_sizes: Int64  # an output, or 0
    table: Int64
    padded_capacity: Int32
    packed_capacity: Int32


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
    grouping: Grouping


class NVFP4Arguments(NamedTuple):
    x: Matrix
    outputs: Outputs
    given_amax: Matrix  # (2, groups), or at address 0
    rng_state: Int64
    rows: Int32
    columns: Int32
    padded_rows: Int32
    groups: Int32  # 1 for an ungrouped call
    grouping: Grouping
