"""The launch arguments of the quantization kernels."""

from typing import NamedTuple

import torch
from cutlass import Int32, Int64
from torch import Tensor

from dualpath.cute_kernels.jit.launcher import address
from dualpath.specs.groups import Table
from dualpath.specs.quantize import FusedOutputs


class Matrix(NamedTuple):
    address: Int64
    row_stride: Int64  # Strides count elements.
    column_stride: Int64

    @staticmethod
    def of(tensor: Tensor | None) -> "Matrix":
        if tensor is None:
            return Matrix(address=0, row_stride=0, column_stride=0)
        return Matrix(address(tensor), tensor.stride(0), tensor.stride(-1))

    def from_row(self, row: Int32, dtype: torch.dtype) -> "Matrix":
        return self._replace(address=self.address + Int64(row) * self.row_stride * dtype.itemsize)


class Outputs(NamedTuple):
    """The addresses of dense buffers, or 0 where one is absent."""

    values: Int64
    rowwise_data: Int64
    rowwise_scales: Int64
    columnwise_data: Int64
    columnwise_scales: Int64
    amax: Int64
    dbias: Int64

    @staticmethod
    def of(outputs: FusedOutputs) -> "Outputs":
        return Outputs._make(address(getattr(outputs, name)) for name in Outputs._fields)


class Grouping(NamedTuple):
    """Every field is 0 for a call without groups."""

    sizes: Int64
    stride: Int64  # It counts bytes.
    size_bytes: Int32
    count: Int32
    clamped_sizes: Int64  # This is an output, or 0.
    table: Int64
    padded_capacity: Int32
    packed_capacity: Int32

    @staticmethod
    def of(sizes: Tensor | None, clamped_sizes: Tensor | None, table: Table | None) -> "Grouping":
        if sizes is None or table is None:
            return Grouping._make(0 for _ in Grouping._fields)
        return Grouping(
            sizes=address(sizes),
            stride=sizes.stride(0) * sizes.itemsize,
            size_bytes=sizes.itemsize,
            count=sizes.shape[0],
            clamped_sizes=address(clamped_sizes),
            table=address(table.entries),
            padded_capacity=table.padded_rows,
            packed_capacity=table.packed_rows,
        )


class Arguments(NamedTuple):
    x: Matrix
    dy: Matrix
    outputs: Outputs
    row_tile_sums: Int64  # For dbias, it holds each row tile's FP32 column sums.
    rows: Int32
    columns: Int32  # These are the result's.
    run: Int32
    row_tiles: Int32
    tiles_across: Int32
    wave: Int32  # This many blocks run at once.
    grouping: Grouping


class NVFP4Arguments(NamedTuple):
    x: Matrix
    outputs: Outputs
    given_amax: Matrix  # It is (2, groups), or at address 0.
    rng_state: Int64
    rows: Int32
    columns: Int32
    padded_rows: Int32
    groups: Int32  # It is 1 for a call without groups.
    grouping: Grouping


class RoutedArguments(NamedTuple):
    tile: Arguments  # Its `dy` is `dhidden`.
    x_rows: Int32
    x_scales: Matrix
    tokens: Int64
    row_weights: Int64
    dots: Int64
    companion_data: Int64
    companion_scales: Int64
