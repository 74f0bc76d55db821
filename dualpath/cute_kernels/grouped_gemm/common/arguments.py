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


class Problem(NamedTuple):
    groups: Int32
    rows: Int32  # These are the rows of the operand that the offsets split.
    features: Int32  # These are the columns of the result.
    columns: Int32  # Those of `tokens` are a GEMM's depth, or a weight gradient's rows.


class Arguments(NamedTuple):
    problem: Problem
    tokens: Operand
    weights: Operand  # In a weight gradient, this is the right operand.
    offsets: Array
    token_scales: Array  # The stride leads to the next block along K.
    weight_scales: Array  # It does for strips too. Otherwise it leads to the next row of scales.
    amax: Array
    scale_lines: Int32  # Each group's scales have room for this many rows of weights.
    out: Int64  # It is contiguous.
    counter: Int64  # It counts the tiles claimed.
    reordered: Int64  # This holds `tokens` in the order that weights are decoded in.
    blocks: Int32


def array_of(tensor: Tensor | None, axis: int) -> Array:
    if tensor is None:
        return Array(address=0, stride=0)
    return Array(tensor.data_ptr(), tensor.stride(axis) * tensor.itemsize if tensor.ndim else 0)
