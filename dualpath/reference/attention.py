"""Attention, one sequence at a time. Unlike the kernels, it reads the lengths on the host."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.reference import widest_dtype
from dualpath.specs.attention import AttentionCall, AttentionOutputs

_SCORES_AT_ONCE = 1 << 25


class Chunk(NamedTuple):
    """Consecutive queries of one sequence, and all its keys."""

    rows: tuple[int | slice, ...]
    key_rows: tuple[int | slice, ...]
    q: Tensor
    k: Tensor
    v: Tensor
    diagonal: int  # of the first query


def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    compute(call, outputs, widest_dtype(call.q.device))


@torch.no_grad()
def compute(call: AttentionCall, outputs: AttentionOutputs, dtype: torch.dtype) -> None:
    """Does all arithmetic in `dtype`, and rounds to the outputs' dtypes at the end."""
    out, lse = outputs
    if call.out is None:
        out.zero_()
    if lse is not None:
        lse = (lse if call.lse_token_major else lse.mT).fill_(-math.inf)
    for chunk in chunks(call, dtype):
        logits, visible = logits_of(call, chunk)
        sinks = sinks_of(call, dtype).expand(logits.shape[:2])[..., None]
        logits = torch.cat([logits.where(visible, -math.inf), sinks], -1)
        out[chunk.rows] = weighted_sum(logits.softmax(-1)[..., :-1].where(visible, 0), chunk.v)
        if lse is not None:
            lse[chunk.rows] = logits.logsumexp(-1)


def chunks(call: AttentionCall, dtype: torch.dtype) -> Iterator[Chunk]:
    q_spans = spans(call, call.cu_seqlens_q, call.seqlens_q, call.q.shape[-3])
    k_spans = spans(call, call.cu_seqlens_k, call.seqlens_k, call.k.shape[-3])
    for sequence, ((q_start, queries), (k_start, keys)) in enumerate(
        zip(q_spans, k_spans, strict=True)
    ):
        entry = (sequence,) if call.dense else ()
        key_rows = (*entry, slice(k_start, k_start + keys))
        k, v = (x.detach()[key_rows].to(dtype) for x in (call.k, call.v))
        step = max(1, _SCORES_AT_ONCE // max(1, keys * call.q.shape[-2]))
        for first in range(0, queries, step):
            rows = (*entry, slice(q_start + first, q_start + min(first + step, queries)))
            diagonal = first + (keys - queries if call.bottom_right else 0)
            yield Chunk(rows, key_rows, call.q.detach()[rows].to(dtype), k, v, diagonal)


def spans(
    call: AttentionCall, cu_seqlens: Tensor | None, seqlens: Tensor | None, rows: int
) -> list[tuple[int, int]]:
    """(first row, length) of each sequence, clamped so that they are disjoint and in the buffer."""

    def clamp(value: int) -> int:
        return min(max(value, 0), rows)

    lengths = [rows] * call.batch if seqlens is None else [clamp(n) for n in seqlens.tolist()]
    if call.dense:
        return [(0, length) for length in lengths]
    if cu_seqlens is None:
        edges = [clamp(total) for total in itertools.accumulate(lengths, initial=0)]
    else:
        prefix = cu_seqlens.long()
        prefix = prefix - prefix[0] if call.rebase else prefix
        edges = list(itertools.accumulate(map(clamp, prefix.tolist()), max))
    slots = zip(itertools.pairwise(edges), lengths, strict=True)
    return [(start, min(length, end - start)) for (start, end), length in slots]


def logits_of(call: AttentionCall, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """(query, head, key) logits, and which of them the mask lets through."""
    q, k = chunk.q, chunk.k
    logits = products(q, k) * call.scale
    if call.softcap:
        logits = call.softcap * torch.tanh(logits / call.softcap)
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
