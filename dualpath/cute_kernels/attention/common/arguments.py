"""Launch arguments: their layout in a kernel, and how the host packs a call into it.

Addresses stand in for tensors so that rank, length dtypes and optional inputs are run-time facts
and one compiled kernel serves them all.
"""

from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.specs.attention import AttentionCall, AttentionOutputs, lse_strides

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
    """One side's sequences."""

    cu_seqlens: Vector
    seqlens: Vector
    rows: Int32  # of one batch entry when dense or paged, else of the whole buffer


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
    clear_out: Int32  # write zeros to output rows that are in no sequence
    scale: Float32
    softcap: Float32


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


class PageTable(NamedTuple):
    first_row: Vector
    row_bytes: Int64
    pages: Int32
    page_bits: Int32  # log2 of the page size


class Descale(NamedTuple):
    """FP32 by (sequence, KV head), or MXFP8 scales by (head, tile). Strides count bytes."""

    address: Int64
    outer_stride: Int64
    inner_stride: Int64


class Scaling(NamedTuple):
    q: Descale
    k: Descale
    v: Descale
    out_scale: Int64
    amax: Int64  # 0: not wanted


class Splitting(NamedTuple):
    slots: Int32  # 0: no sequence is split
    address: Int64
    deterministic: Int32


class Serving(NamedTuple):
    """What only the forward kernel takes."""

    table: PageTable
    scaling: Scaling
    splitting: Splitting


_NO_TABLE, _NO_SCALING = ((0, 0, 0), 0, 0, 0), (*[(0, 0, 0)] * 3, 0, 0)


def pack_serving(
    call: AttentionCall, amax: torch.Tensor | None, slots: int, slots_address: int
) -> tuple[Any, ...]:
    serving, splitting = call.serving, (slots, slots_address, int(call.deterministic))
    if serving is None:
        return _NO_TABLE, _NO_SCALING, splitting
    table, (pages, page_size, *_) = serving.page_table, call.k.shape
    paging = _NO_TABLE
    if table is not None:
        first_row = (table.data_ptr(), table.stride(1), _DTYPE_CODES[table.dtype])
        paging = (first_row, table.stride(0) * table.itemsize, pages, page_size.bit_length() - 1)
    descales = map(_descale, (serving.q_descale, serving.k_descale, serving.v_descale))
    addresses = (0 if x is None else x.data_ptr() for x in (serving.out_scale, amax))
    return paging, (*descales, *addresses), splitting


def _descale(tensor: torch.Tensor | None) -> tuple[int, int, int]:
    if tensor is None:
        return 0, 0, 0
    outer, inner = (0, 0) if tensor.numel() == 1 else tensor.stride()[:2]
    return tensor.data_ptr(), outer * tensor.itemsize, inner * tensor.itemsize


def pack(
    call: AttentionCall, outputs: AttentionOutputs, workspace: torch.Tensor, blocks: int
) -> tuple[Any, ...]:
    """`Arguments`, as plain tuples: building named ones would double the host time."""
    q, k, v = call.q, call.k, call.v
    q_shape, v_shape = q.shape, v.shape
    out, lse, _ = outputs
    q_address = q.data_ptr()
    return (
        pack_operand(q, q_address),
        # An empty buffer has a null address, which no TMA descriptor takes. It is never read.
        pack_operand(k, k.data_ptr() or q_address),
        pack_operand(v, v.data_ptr() or q_address),
        pack_operand(out, out.data_ptr()),
        pack_per_row(lse, call.lse_token_major),
        _vector(call.sinks),
        (_vector(call.cu_seqlens_q), _vector(call.seqlens_q), q_shape[-3]),
        (
            _vector(call.cu_seqlens_k),
            _vector(call.seqlens_k),
            call.key_rows if call.serving else v_shape[-3],
        ),
        (
            call.batch,
            len(q_shape) - 3,
            q_shape[-2],
            v_shape[-2],
            q_shape[-1],
            v_shape[-1],
            int(call.rebase),
            int(call.bottom_right),
            call.left,
            call.right,
            int(call.out is None),
            call.scale,
            call.softcap,
        ),
        workspace.data_ptr(),
        blocks,
    )


def pack_operand(tensor: torch.Tensor, address: int) -> tuple[int, ...]:
    strides = tensor.stride()
    batch = strides[0] if len(strides) == 4 else 0
    # The support rule lets an odd stride through only where its extent is 1. TMA still checks it.
    whole = -16 // tensor.itemsize
    return address, batch & whole, strides[-3] & whole, strides[-2] & whole


def pack_per_row(tensor: torch.Tensor | None, token_major: bool) -> tuple[int, ...]:
    return (
        (0, 0, 0, 0) if tensor is None else (tensor.data_ptr(), *lse_strides(tensor, token_major))
    )


def _vector(tensor: torch.Tensor | None) -> tuple[int, int, int]:
    if tensor is None:
        return 0, 0, 0
    return tensor.data_ptr(), tensor.stride(0), _DTYPE_CODES[tensor.dtype]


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
