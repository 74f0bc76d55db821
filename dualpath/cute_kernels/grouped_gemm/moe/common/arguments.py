"""The expert layer's launch arguments. Strides count bytes, and an absent tensor's address is 0."""

from typing import Any, NamedTuple

import torch
from cutlass import Int32, Int64
from torch import Tensor

from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments

KINDS = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64)


class Table(NamedTuple):
    """A small matrix. Its type is known only at run time, so that it picks no compiled kernel."""

    address: Int64
    row_stride: Int64
    column_stride: Int64
    kind: Int32  # This is an index into `KINDS`.


class Routing(NamedTuple):
    ids: Table
    weights: Table
    tokens: Int32
    top_k: Int32
    experts: Int32
    # An id of no expert counts as this one. If it is among `experts`, such choices get rows too.
    no_expert: Int32
    chunks: Int32
    offsets: Int64
    row_of_choice: Int64  # It is -1 for a choice without a row.
    token_of_row: Int64
    weight_of_row: Int64
    counts: Int64  # A row for each chunk has the number of its choices of each expert.

    @property
    def choices(self) -> Int32:
        return self.tokens * self.top_k


class Rows(NamedTuple):
    """A matrix of 16-bit values whose rows are contiguous."""

    address: Int64
    stride: Int64


class Hidden(NamedTuple):
    """The contiguous matrices that the activation reads and writes, with a row for each row."""

    inner: Int32
    preactivation: Int64
    hidden: Int64  # In the backward pass, it is multiplied by the routing weights.
    dpreactivation: Int64
    dots: Int64  # These are the parts of each row's `dhidden . hidden`, in FP32.
    spare_rows: Int32  # The next GEMM may read this many rows past the last, so they are zeroed.


class ForwardArguments(NamedTuple):
    routing: Routing
    hidden: Hidden
    up: Arguments
    down: Arguments
    out: Rows


class BackwardArguments(NamedTuple):
    """A GEMM has the name of the gradient that it makes. It is skipped if its `out` is absent."""

    routing: Routing
    hidden: Hidden
    dpreactivation: Arguments
    dx: Arguments
    dup: Arguments
    ddown: Arguments
    down_bias: Table
    summed_dx: Rows
    dweights: Table
    dup_bias: Table
    ddown_bias: Table


def table_of(tensor: Tensor | None) -> Table:
    if tensor is None:
        return Table(address=0, row_stride=0, column_stride=0, kind=0)
    (row, column), size = tensor.stride(), tensor.itemsize
    return Table(tensor.data_ptr(), row * size, column * size, KINDS.index(tensor.dtype))


def rows_of(tensor: Tensor | None) -> Rows:
    return Rows(0, 0) if tensor is None else Rows(tensor.data_ptr(), 2 * tensor.stride(0))


def _zeros(kind: Any) -> Any:
    is_record = issubclass(kind, tuple)
    return kind._make(map(_zeros, kind.__annotations__.values())) if is_record else 0


ABSENT_GEMM: Arguments = _zeros(Arguments)
