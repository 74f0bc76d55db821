"""The streaming GEMM's launch arguments. Strides count bytes."""

from typing import NamedTuple

from cutlass import Int32, Int64

from dualpath.cute_kernels.grouped_gemm.common.arguments import Array, Operand, Runs, Table


class Scratch(NamedTuple):
    """Where the FP32 sums go. `sums.py` describes the three arrays."""

    heads: Int64
    links: Int64
    tails: Int64


class StreamArguments(NamedTuple):
    groups: Int32
    features: Int32
    columns: Int32
    tokens: Array
    weights: Operand
    in_words: Int32  # If it isn't 0, rows of weights are aligned only to 4 bytes.
    scales: Int64
    scale_lines: Int32  # Each group's scales have room for this many rows of weights.
    amax: Array
    amax_runs: Runs
    bias: Table
    scratch: Scratch
    blocks: Int32


class Result(NamedTuple):
    address: Int64
    row_stride: Int64
    column_stride: Int64
    rows: Int32
