"""The calls of `rotary` and `append_kv`, and the launch that both become on either kernel path."""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.tracing import minimum
from dualpath.specs.attention import MAX_ROWS

PADDING = -1  # Engines give this slot to the tokens that pad a batch.
# A negative length or first position counts as this, so that no token after it is in range.
NOWHERE = -2 * MAX_ROWS


class RotaryCall(NamedTuple):
    """The fields are the arguments of `dualpath.rotary`, which describes them."""

    x: Tensor
    cos: Tensor
    sin: Tensor
    positions: Tensor
    interleaved: bool = False
    conjugate: bool = False
    out: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.x.device


class RotaryOutputs(NamedTuple):
    out: Tensor


class AppendCall(NamedTuple):
    """The fields are the arguments of `dualpath.append_kv`, which describes them.

    Kernels get a call in which `positions` and `cu_seqlens_q` have their defaults filled in.
    """

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    slots: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    seqlens: Tensor | None = None
    page_table: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None
    interleaved: bool = False
    q: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    advance_q: bool = True

    @property
    def device(self) -> torch.device:
        return self.k.device

    @property
    def fp8(self) -> bool:
        return self.k_cache.dtype.itemsize == 1


class AppendOutputs(NamedTuple):
    k_cache: Tensor
    v_cache: Tensor
    q: Tensor | None
    seqlens: Tensor | None


class Indices(NamedTuple):
    """An integer for each token: `tensor[entry, token]`, plus `step` for each earlier token.

    A token's entry is its sequence, or its place in a dense batch. A stride may be 0.
    """

    tensor: Tensor
    entry_stride: int
    token_stride: int
    step: int


class Operand(NamedTuple):
    """New tokens, and where they are written: in the same order, or to a cache."""

    source: Tensor
    target: Tensor
    cu_seqlens: Tensor | None = None
    positions: Indices | None = None  # Without them, it is not rotated.
    descale: Tensor | None = None

    @property
    def descale_strides(self) -> tuple[int, int]:
        """Those of its sequences and its heads."""
        if self.descale is None or self.descale.numel() == 1:
            return 0, 0
        sequences, heads = (0, *self.descale.stride())[-2:]
        return sequences, heads


class Launch(NamedTuple):
    """`rotary` is a launch with only `q`.

    Attributes:
        tables: The cosines and sines. It is None if nothing is rotated.
        places: The slots, or with `totals` the rows that the new tokens take in their sequences.
        totals: The output for the sequences' new lengths.
    """

    q: Operand | None
    k: Operand | None
    v: Operand | None
    tables: tuple[Tensor, Tensor] | None
    interleaved: bool
    conjugate: bool = False
    places: Indices | None = None
    page_table: Tensor | None = None
    totals: Tensor | None = None

    @property
    def pairs(self) -> int:
        return 0 if self.tables is None else self.tables[0].shape[1]

    @property
    def batch(self) -> int:
        return 0 if self.totals is None else self.totals.shape[0]

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """The pages, the page size, and the number that places must be below."""
        if self.k is None:
            return 0, 1, 0
        pages, page_size = self.k.target.shape[:2]
        if self.totals is None:
            return pages, page_size, pages * page_size
        columns = 1 if self.page_table is None else self.page_table.shape[1]
        return pages, page_size, columns * page_size


def launch_of(call: RotaryCall | AppendCall, outputs: RotaryOutputs | AppendOutputs) -> Launch:
    tables = tables_of(call)
    if isinstance(call, RotaryCall):
        x, out = call.x, outputs[0]
        if tables is not None and x.data_ptr() == out.data_ptr():
            x = out = x[..., : 2 * call.cos.shape[1]]  # The other features are already there.
        q = Operand(x, out, None, tables and _per_token(call.positions)) if x.numel() else None
        return Launch(q, None, None, tables, call.interleaved, call.conjugate)
    assert isinstance(outputs, AppendOutputs)
    by_slots = call.slots is not None

    def indices(tensor: Tensor | None, step: int = 1) -> Indices:
        assert tensor is not None
        return _per_token(tensor) if by_slots else Indices(tensor, tensor.stride(0), 0, step)

    q_positions = tables and indices(call.positions, int(call.advance_q))
    k_positions = tables and indices(call.positions)
    return Launch(
        None
        if call.q is None or outputs.q is None or call.q.numel() == 0
        else Operand(call.q, outputs.q, call.cu_seqlens_q, q_positions),
        Operand(call.k, outputs.k_cache, call.cu_seqlens, k_positions, call.k_descale),
        Operand(call.v, outputs.v_cache, call.cu_seqlens, None, call.v_descale),
        tables,
        call.interleaved,
        places=indices(call.slots if by_slots else call.seqlens),
        page_table=call.page_table,
        totals=outputs.seqlens,
    )


def tables_of(call: RotaryCall | AppendCall) -> tuple[Tensor, Tensor] | None:
    """Tables without rows rotate nothing."""
    if call.cos is None or call.sin is None or call.cos.shape[0] == 0:
        return None
    return call.cos, call.sin


def _per_token(tensor: Tensor) -> Indices:
    """An axis of size 1 is broadcast."""
    strides = [
        stride * minimum(size - 1, 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    entry_stride, token_stride = (0, 0, *strides)[-2:]
    return Indices(tensor, entry_stride, token_stride, 0)
