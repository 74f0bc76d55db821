"""The grouped GEMM's launch arguments. Strides count bytes."""

from typing import NamedTuple

from cutlass import Int32, Int64
from torch import Tensor


class Operand(NamedTuple):
    """Matrices whose rows are contiguous."""

    address: Int64
    row_stride: Int64
    group_stride: Int64


class Array(NamedTuple):
    address: Int64
    stride: Int64


class Table(NamedTuple):
    """A value for each group and feature."""

    address: Int64
    group_stride: Int64
    feature_stride: Int64


class Runs(NamedTuple):
    """Runs of features that each have an amax."""

    features: Int32
    stride: Int64


class Grid(NamedTuple):
    """The last fields of a `ScaleGrid`. In a weight gradient, `depth` is the capacity."""

    blocks_apart: Int32
    lines: Int32
    depth: Int32


class Problem(NamedTuple):
    groups: Int32
    rows: Int32  # These are the rows of the operand that the offsets split.
    features: Int32  # These are the columns of the result.
    columns: Int32  # Those of `tokens` are a GEMM's depth, or a weight gradient's rows.


class Arguments(NamedTuple):
    problem: Problem
    tokens: Operand
    weights: Operand  # In a weight gradient, this is the right operand.
    offsets: Array  # In a quantized weight gradient, these are the groups' sizes.
    # For strips the stride leads to the next block along K, and otherwise to the next row.
    token_scales: Array
    weight_scales: Array
    amax: Array
    scale_lines: Int32  # Each group's scales have room for this many rows of weights.
    out: Int64  # It is contiguous.
    counter: Int64  # It counts the tiles claimed.
    # This scratch holds `tokens` in the order that weights are decoded in, or TMA descriptors.
    reordered: Int64
    blocks: Int32
    bias: Table = Table(0, 0, 0)
    amax_runs: Runs = Runs(0, 0)
    token_amax: Array = Array(0, 0)
    scale_grid: Grid = Grid(0, 0, 0)


class Strips(NamedTuple):
    """A result in rowwise BlockFP8. Its scales are column-major."""

    data: Int64
    scales: Int64


class GateArguments(NamedTuple):
    hidden: Strips
    saved: Strips
    run: Int32


def array_of(tensor: Tensor | None, axis: int) -> Array:
    if tensor is None:
        return Array(address=0, stride=0)
    return Array(tensor.data_ptr(), tensor.stride(axis) * tensor.itemsize if tensor.ndim else 0)


def table_of(tensor: Tensor | None) -> Table:
    if tensor is None:
        return Table(0, 0, 0)
    return Table(tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()))


def runs_of(amax: Tensor | None, features: int) -> Runs:
    if amax is None or amax.ndim < 2:
        return Runs(0, 0)
    return Runs(features // amax.shape[1], amax.stride(1) * amax.itemsize)
