"""Attention, one sequence at a time. Unlike the kernels, it reads the lengths on the host."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.reference import sequence_scales, widest_dtype
from dualpath.reference.spans import spans
from dualpath.runtime.architectures import Architecture
from dualpath.specs.attention import AttentionCall, AttentionOutputs

_SCORES_AT_ONCE = 1 << 25

Index = tuple[int | slice | Tensor, ...]


class Chunk(NamedTuple):
    """Consecutive queries of one sequence, and all its keys."""

    rows: Index
    key_rows: Index
    q: Tensor
    k: Tensor
    v: Tensor
    diagonal: int  # The first query's diagonal.


def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    compute(call, outputs, widest_dtype(call.q.device))


@torch.no_grad()
def compute(call: AttentionCall, outputs: AttentionOutputs, dtype: torch.dtype) -> None:
    """Does all arithmetic in `dtype`, and rounds to the outputs' dtypes at the end."""
    out, lse, amax = outputs
    if call.out is None:
        out.zero_()
    if amax is not None:
        amax.zero_()
    if lse is not None:
        lse = (lse if call.lse_token_major else lse.mT).fill_(-math.inf)
    for chunk in chunks(call, dtype):
        logits, visible = logits_of(call, chunk)
        sinks = sinks_of(call, dtype).expand(logits.shape[:2])[..., None]
        logits = torch.cat([logits.where(visible, -math.inf), sinks], -1)
        result = weighted_sum(logits.softmax(-1)[..., :-1].where(visible, 0), chunk.v)
        if amax is not None and result.numel():
            amax.clamp_(min=result.abs().nan_to_num(0, math.inf).max())
        if call.out_scale is not None:
            largest = torch.finfo(out.dtype).max
            result = (result * call.out_scale.reshape(())).clamp(-largest, largest)
        out[chunk.rows] = result.to(out.dtype)
        if lse is not None:
            lse[chunk.rows] = logits.logsumexp(-1)


def chunks(call: AttentionCall, dtype: torch.dtype) -> Iterator[Chunk]:
    q_spans = spans(call, call.cu_seqlens_q, call.seqlens_q, call.q.shape[-3])
    k_spans = spans(
        call, call.cu_seqlens_k, call.seqlens_k, call.key_rows, call.page_table is not None
    )
    q_tile = k_tile = 0
    for sequence, ((q_start, queries), (k_start, keys)) in enumerate(
        zip(q_spans, k_spans, strict=True)
    ):
        entry = (sequence,) if call.dense else ()
        key_rows: Index = (*entry, slice(k_start, k_start + keys))
        if call.page_table is not None:
            key_rows = _paged_rows(call.page_table[sequence], keys, call.k)
        q = _read(call, "q", (*entry, slice(q_start, q_start + queries)), sequence, q_tile, dtype)
        k, v = (_read(call, name, key_rows, sequence, k_tile, dtype) for name in "kv")
        q_tile += sequence_scales.tiles_of(queries)
        k_tile += sequence_scales.tiles_of(keys)
        step = max(1, _SCORES_AT_ONCE // max(1, keys * call.q.shape[-2]))
        for first in range(0, queries, step):
            rows = (*entry, slice(q_start + first, q_start + min(first + step, queries)))
            diagonal = first + (keys - queries if call.bottom_right else 0)
            yield Chunk(rows, key_rows, q[first : first + step], k, v, diagonal)


def _paged_rows(pages: Tensor, count: int, cache: Tensor) -> Index:
    key, (available, page_size) = torch.arange(count, device=cache.device), cache.shape[:2]
    return pages[key // page_size].clamp(0, available - 1), key % page_size


def _read(
    call: AttentionCall, name: str, rows: Index, sequence: int, tile: int, dtype: torch.dtype
) -> Tensor:
    """One sequence of the operand `name`, times its descale, or its scales from `tile` on."""
    values = getattr(call, name).detach()[rows]
    descale = getattr(call, f"{name}_descale")
    if descale is None:
        return values.to(dtype)
    if call.microscaled:
        return sequence_scales.decode(values, descale, tile, name == "v").to(dtype)
    values = values.to(dtype)
    factors = descale if descale.numel() == 1 else descale[sequence]
    return (values.unflatten(1, (call.k.shape[-2], -1)) * factors.reshape(-1, 1, 1)).flatten(1, 2)


def logits_of(call: AttentionCall, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Returns the logits as (query, head, key), and which of them the mask lets through."""
    q, k = chunk.q, chunk.k
    logits = products(q, k) * call.softmax_scale
    if call.cap:
        logits = call.cap * torch.tanh(logits / call.cap)
    diagonals = chunk.diagonal + torch.arange(len(q), device=q.device)
    offset = torch.arange(len(k), device=q.device) - diagonals[:, None, None]
    return logits, (offset >= -call.left) & (offset <= call.right)


def sinks_of(call: AttentionCall, dtype: torch.dtype) -> Tensor:
    if call.sinks is None:
        return call.q.new_full(call.q.shape[-2:-1], -math.inf, dtype=dtype)
    return call.sinks.detach().to(dtype)


def products(queries: Tensor, keys: Tensor) -> Tensor:
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    return torch.einsum("qhgd,khd->qhgk", grouped, keys).flatten(1, 2)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    grouped = weights.unflatten(1, (values.shape[1], -1))
    return torch.einsum("qhgk,khd->qhgd", grouped, values).flatten(1, 2)
