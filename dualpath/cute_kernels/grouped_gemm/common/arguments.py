"""What a grouped GEMM launch passes. Strides count bytes."""

from typing import NamedTuple

from cutlass import Int32, Int64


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
    rows: Int32  # of the operand that the offsets split
    features: Int32  # columns of the result
    columns: Int32  # of `tokens`: the depth of a product, or the rows of a weight gradient


class Arguments(NamedTuple):
    problem: Problem
    tokens: Operand
    weights: Operand  # in a weight gradient, the right operand
    offsets: Array
    token_scales: Array  # the stride leads to the next block along K
    weight_scales: Array  # likewise for BlockFP8 strips; otherwise to the next row of scales
    amax: Array
    scale_lines: Int32  # of weights that the scales have room for in each group
    out: Int64  # contiguous
    counter: Int64  # of tiles claimed
    reordered: Int64  # room for `tokens` in the order that weights are decoded in
    blocks: Int32
