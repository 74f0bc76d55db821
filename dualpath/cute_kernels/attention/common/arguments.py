"""The attention kernels' launch arguments: their records, and how a call fills them.

Addresses stand in for tensors, so that rank, length dtypes and optional inputs are run-time facts
and one compiled kernel serves them all.
"""

from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute
from torch import Tensor

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit.launcher import address
from dualpath.specs.attention import (
    AttentionCall,
    dense_strides,
    lse_strides,
    page_divisor,
    range_strides,
    slope_strides,
)
from dualpath.specs.dropout import rate

_DTYPE_CODES = {
    dtype: code
    for code, dtype in enumerate(
        (torch.int32, torch.int64, torch.float32, torch.float16, torch.bfloat16)
    )
}


class Operand(NamedTuple):
    """A (batch, token, head, ...) tensor. Address 0 means absent; strides count elements."""

    address: Int64
    batch_stride: Int64
    token_stride: Int64
    head_stride: Int64


class Vector(NamedTuple):
    """A strided 1-D tensor. Address 0 means absent."""

    address: Int64
    stride: Int64
    dtype: Int32


class Lengths(NamedTuple):
    """Where the sequences of the queries, or of the keys, lie."""

    cu_seqlens: Vector
    seqlens: Vector
    rows: Int32  # This counts one batch entry when dense or paged, and else the whole buffer.
    default: Int32  # A sequence's length without `seqlens`.


class Problem(NamedTuple):
    batch: Int32
    dense: Int32
    heads_q: Int32
    heads_kv: Int32
    head_dim: Int32
    head_dim_v: Int32
    rebase: Int32
    bottom_right: Int32
    left: Int32
    right: Int32
    clear_out: Int32  # Output rows that are in no sequence get zeros.
    scale: Float32
    softcap: Float32


class Dropout(NamedTuple):
    rng_state: Int64
    threshold: Int32
    keep_scale: Float32


class Arguments(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    out: Operand
    lse: Operand
    sinks: Vector
    queries: Lengths
    keys: Lengths
    problem: Problem
    workspace: Int64
    blocks: Int32
    key_ranges: Operand  # A token's "heads" are its start and its end.
    alibi_slopes: Operand
    dropout: Dropout


class PageTable(NamedTuple):
    first_row: Vector
    row_bytes: Int64
    pages: Int32
    size: Int32
    factor: Int32  # These two are from `specs.attention.page_divisor`.
    shift: Int32


class Descale(NamedTuple):
    """Descales by sequence and KV head, or MXFP8 scales by head and tile. Strides count bytes."""

    address: Int64
    outer_stride: Int64
    inner_stride: Int64


class Scaling(NamedTuple):
    q: Descale
    k: Descale
    v: Descale
    out_scale: Int64
    amax: Int64  # It is 0 if the amax is not wanted.


class Splitting(NamedTuple):
    slots: Int32  # It is 0 if no sequence is split.
    address: Int64
    deterministic: Int32


class Serving(NamedTuple):
    """The arguments that only the forward kernel takes."""

    table: PageTable
    scaling: Scaling
    splitting: Splitting


def arguments_of(
    call: AttentionCall, out: Tensor, lse: Tensor | None, workspace: Tensor, blocks: int
) -> Arguments:
    head_dim, head_dim_v = call.head_dims
    problem = Problem(
        batch=call.batch,
        dense=call.dense,
        heads_q=call.q.shape[-2],
        heads_kv=call.k.shape[-2],
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        rebase=call.rebase,
        bottom_right=call.bottom_right,
        left=call.left,
        right=call.right,
        clear_out=call.out is None,
        scale=call.softmax_scale,
        softcap=call.cap,
    )
    # An empty buffer has a null address, which no TMA descriptor takes. It is never read.
    k, v = (operand_of(x)._replace(address=address(x) or address(call.q)) for x in (call.k, call.v))
    return Arguments(
        q=operand_of(call.q),
        k=k,
        v=v,
        out=operand_of(out),
        lse=per_row_operand(lse, call.lse_token_major),
        sinks=vector_of(call.sinks),
        queries=Lengths(
            vector_of(call.cu_seqlens_q),
            vector_of(call.seqlens_q),
            call.q.shape[-3],
            call.default_queries,
        ),
        keys=Lengths(
            vector_of(call.cu_seqlens_k), vector_of(call.seqlens_k), call.key_rows, call.key_rows
        ),
        problem=problem,
        workspace=address(workspace),
        blocks=blocks,
        key_ranges=_key_ranges(call.key_ranges),
        alibi_slopes=_slopes(call.alibi_slopes),
        dropout=_dropout(call),
    )


def serving_of(call: AttentionCall, amax: Tensor | None, slots: int, slots_address: int) -> Serving:
    scaling = Scaling(
        q=_descale(call.q_descale),
        k=_descale(call.k_descale),
        v=_descale(call.v_descale),
        out_scale=address(call.out_scale),
        amax=address(amax),
    )
    splitting = Splitting(slots, slots_address, call.deterministic)
    return Serving(page_table_of(call.page_table, call.k), scaling, splitting)


def page_table_of(table: Tensor | None, cache: Tensor) -> PageTable:
    if table is None:
        return PageTable(vector_of(None), 0, 0, 0, 0, 0)
    size = int(cache.shape[1])
    factor, shift = page_divisor(size)
    return PageTable(
        first_row=Vector(address(table), table.stride(1), _DTYPE_CODES[table.dtype]),
        row_bytes=table.stride(0) * table.itemsize,
        pages=cache.shape[0],
        size=size,
        factor=factor,
        shift=shift,
    )


def operand_of(tensor: Tensor) -> Operand:
    batch, token, head, _ = dense_strides(tensor)
    # The support rule lets an odd stride through only where its extent is 1. TMA still checks it.
    whole = -16 // tensor.itemsize
    return Operand(address(tensor), batch & whole, token & whole, head & whole)


def per_row_operand(tensor: Tensor | None, token_major: bool) -> Operand:
    """For a tensor that has one value for each token and head, as the LSE does."""
    return Operand(address(tensor), *lse_strides(tensor, token_major))


def _key_ranges(tensor: Tensor | None) -> Operand:
    return (
        Operand(0, 0, 0, 0) if tensor is None else Operand(address(tensor), *range_strides(tensor))
    )


def _slopes(tensor: Tensor | None) -> Operand:
    sequence, head = (0, 0) if tensor is None else slope_strides(tensor)
    return Operand(address(tensor), sequence, 0, head)


def _dropout(call: AttentionCall) -> Dropout:
    return (
        Dropout(address(call.rng_state), *rate(call.dropout)) if call.dropout else Dropout(0, 0, 0)
    )


def vector_of(tensor: Tensor | None) -> Vector:
    if tensor is None:
        return Vector(address=0, stride=0, dtype=0)
    return Vector(address(tensor), tensor.stride(0), _DTYPE_CODES[tensor.dtype])


def _descale(tensor: Tensor | None) -> Descale:
    if tensor is None or tensor.numel() == 1:
        return Descale(address(tensor), outer_stride=0, inner_stride=0)
    size = tensor.itemsize
    return Descale(address(tensor), tensor.stride(0) * size, tensor.stride(1) * size)


def all_query_rows(args: Arguments) -> Int32:
    """Counts the rows of the whole buffer, over every entry of a dense batch."""
    return args.queries.rows * ptx.select(args.problem.dense != 0, args.problem.batch, 1)


def element_address(
    operand: Operand, entry: Int32, token: Int32, head: Int32, element_bytes: int
) -> Int64:
    offset = (
        Int64(entry) * operand.batch_stride
        + Int64(token) * operand.token_stride
        + Int64(head) * operand.head_stride
    )
    return operand.address + offset * element_bytes


def descale_address(descale: Descale, outer: Int32, inner: Int32) -> Int64:
    return (
        descale.address + Int64(outer) * descale.outer_stride + Int64(inner) * descale.inner_stride
    )


def _element(vector: Vector, index: Int32, dtype: Any) -> Any:
    address = vector.address + Int64(index) * vector.stride * (dtype.width // 8)
    return ptx.global_array(dtype, address)[0]


@cute.jit
def load_integer(vector: Vector, index: Int32) -> Int64:
    value = Int64(0)
    if vector.dtype == _DTYPE_CODES[torch.int64]:
        value = _element(vector, index, Int64)
    else:
        value = Int64(_element(vector, index, Int32))
    return value


def load_integer_if(condition: Boolean, vector: Vector, index: Int32) -> Int64:
    """Returns 0 otherwise. It has no branch, so the latencies of several such loads overlap."""
    wide = vector.dtype == _DTYPE_CODES[torch.int64]
    address = vector.address + Int64(index) * vector.stride * Int64(ptx.select(wide, Int32(8), 4))
    (low,), (high,) = (
        ptx.load_cached_if(condition, address, 4),
        ptx.load_cached_if(condition & wide, address + 4, 4),
    )
    return Int64(ptx.select(wide, high, low >> 31)) << 32 | Int64(low) & 0xFFFFFFFF


@cute.jit
def load_float(vector: Vector, index: Int32) -> Float32:
    value = Float32(0)
    if vector.dtype == _DTYPE_CODES[torch.float32]:
        value = _element(vector, index, Float32)
    elif vector.dtype == _DTYPE_CODES[torch.float16]:
        value = Float32(_element(vector, index, cutlass.Float16))
    else:
        value = Float32(_element(vector, index, cutlass.BFloat16))
    return value
