"""Rotary embeddings, and appending to a KV cache.

Each FP32 step here is rounded on its own, as in the kernels, so all paths give the same bits.
"""

import torch
from torch import Tensor

from dualpath.formats import MXFP8, encoding_of
from dualpath.reference.numbers import encode_elements
from dualpath.runtime.architectures import Architecture
from dualpath.specs.attention import MAX_ROWS
from dualpath.specs.rotary import NOWHERE, AppendCall, AppendOutputs, RotaryCall, RotaryOutputs


@torch.no_grad()
def run(arch: Architecture, call: RotaryCall, outputs: RotaryOutputs) -> None:
    sin = -call.sin if call.conjugate else call.sin
    outputs.out.copy_(_rotated(call.x, call.cos, sin, call.positions, call.interleaved))


@torch.no_grad()
def run_append(arch: Architecture, call: AppendCall, outputs: AppendOutputs) -> None:
    k, (pages, page_size) = call.k, call.k_cache.shape[:2]
    if call.cos is not None and call.sin is not None:
        k = _rotated(k, call.cos, call.sin, key_positions(call), call.interleaved)
        if call.q is not None and outputs.q is not None:
            positions = query_positions(call)
            outputs.q.copy_(_rotated(call.q, call.cos, call.sin, positions, call.interleaved))
    slots = slots_of(call)
    kept = (slots >= 0) & (slots < pages * page_size)
    place = slots[kept] // page_size, slots[kept] % page_size
    sequences = owners(call.k, call.cu_seqlens)[0][kept]
    for cache, new, descale in (
        (outputs.k_cache, k[kept], call.k_descale),
        (outputs.v_cache, call.v[kept], call.v_descale),
    ):
        if descale is None:
            cache[place] = new
        else:
            cache.view(torch.uint8)[place] = _encoded(new, descale, sequences, cache.dtype)
    if call.seqlens is not None and outputs.seqlens is not None:
        added = call.k.shape[1] if call.cu_seqlens is None else _edges(call.cu_seqlens).diff()
        outputs.seqlens.copy_((_starts(call.seqlens) + added).clamp(min=0))


def owners(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, which is -1 for none, and its index within that sequence."""
    index = torch.arange(x.shape[-3], device=x.device)
    if x.ndim == 4:
        entries = torch.arange(len(x), device=x.device)[:, None]
        return entries.expand(x.shape[:2]), index.expand(x.shape[:2])
    if cu_seqlens is None:
        return torch.zeros_like(index), index
    edges = _edges(cu_seqlens)
    sequence = torch.searchsorted(edges, index, right=True) - 1
    return sequence.where(sequence < len(edges) - 1, -1), index - edges[sequence]


def key_positions(call: AppendCall) -> Tensor:
    return _positions(call, call.k, call.cu_seqlens, advance=True)


def query_positions(call: AppendCall) -> Tensor:
    assert call.q is not None
    return _positions(call, call.q, call.cu_seqlens_q, call.advance_q)


def slots_of(call: AppendCall) -> Tensor:
    """The slot of each new token. One that the lengths and pages give no place has -1."""
    if call.slots is not None:
        return call.slots.long()
    assert call.seqlens is not None
    (pages, page_size), table = call.k_cache.shape[:2], call.page_table
    sequence, index = owners(call.k, call.cu_seqlens)
    if table is None:
        table = torch.arange(len(call.seqlens), device=call.device)[:, None]
    row = _counted_on(call.seqlens, sequence, index)
    inside = (row >= 0) & (row < table.shape[1] * page_size)
    page = torch.full_like(row, -1)
    page[inside] = table[sequence[inside], row[inside] // page_size].long()
    return (page * page_size + row % page_size).where((page >= 0) & (page < pages), -1)


def _positions(call: AppendCall, x: Tensor, cu_seqlens: Tensor | None, advance: bool) -> Tensor:
    assert call.positions is not None
    if call.slots is not None:
        return call.positions.long()
    sequence, index = owners(x, cu_seqlens)
    return _counted_on(call.positions, sequence, index * advance)


def _edges(cu_seqlens: Tensor) -> Tensor:
    return cu_seqlens.long().clamp(0, MAX_ROWS).contiguous()


def _starts(given: Tensor) -> Tensor:
    return given.long().clamp(max=MAX_ROWS).where(given >= 0, NOWHERE)


def _counted_on(starts: Tensor, sequence: Tensor, index: Tensor) -> Tensor:
    """The last entry added here is that of sequence -1."""
    return torch.nn.functional.pad(_starts(starts), (0, 1), value=NOWHERE)[sequence] + index


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    rows, pairs = cos.shape
    if rows == 0:
        return x.clone()
    positions = positions.long().expand(x.shape[:-2])
    inside = (positions >= 0) & (positions < rows)
    cos, sin = (table[positions.where(inside, 0)].float().unsqueeze(-2) for table in (cos, sin))
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    a, b = x[..., : 2 * pairs].float().unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    whole = torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)
    return whole.where(inside[..., None, None], x)


def _encoded(new: Tensor, descale: Tensor, sequences: Tensor, dtype: torch.dtype) -> Tensor:
    per_sequence = descale.ndim == 2 and descale.numel() != 1
    divisor = descale[sequences] if per_sequence else descale.reshape(1, -1)
    return encode_elements(new.float() / divisor[..., None], encoding_of(MXFP8(dtype)))
