"""Attention, one sequence at a time. Unlike the kernels, it reads the lengths on the host."""

import itertools
import math

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.reference import widest_dtype
from dualpath.specs.attention import AttentionCall, AttentionOutputs

_SCORES_AT_ONCE = 1 << 25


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
    q_spans = spans(call, call.cu_seqlens_q, call.seqlens_q, call.q.shape[-3])
    k_spans = spans(call, call.cu_seqlens_k, call.seqlens_k, call.k.shape[-3])
    for sequence, ((q_start, queries), (k_start, keys)) in enumerate(
        zip(q_spans, k_spans, strict=True)
    ):
        entry = (sequence,) if call.dense else ()
        k, v = (x[entry][k_start : k_start + keys].to(dtype) for x in (call.k, call.v))
        step = max(1, _SCORES_AT_ONCE // max(1, keys * call.q.shape[-2]))
        for first in range(0, queries, step):
            rows = (*entry, slice(q_start + first, q_start + min(first + step, queries)))
            diagonal = first + (keys - queries if call.bottom_right else 0)
            out[rows], row_lse = _attend(call, call.q[rows].to(dtype), k, v, diagonal)
            if lse is not None:
                lse[rows] = row_lse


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


def _attend(
    call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, diagonal: int
) -> tuple[Tensor, Tensor]:
    """Output and token-major LSE of consecutive queries, the first of them on `diagonal`."""
    (queries, heads, _), (keys, kv_heads, _) = q.shape, k.shape
    grouped = (kv_heads, heads // kv_heads)
    logits = torch.einsum("qhgd,khd->qhgk", q.unflatten(1, grouped), k).flatten(1, 2) * call.scale
    if call.softcap:
        logits = call.softcap * torch.tanh(logits / call.softcap)
    diagonals = diagonal + torch.arange(queries, device=q.device)
    offset = torch.arange(keys, device=q.device) - diagonals[:, None, None]
    visible = (offset >= -call.left) & (offset <= call.right)
    sinks = q.new_full((heads,), -math.inf) if call.sinks is None else call.sinks.to(q.dtype)
    logits = torch.cat(
        [logits.where(visible, -math.inf), sinks.expand(queries, heads)[..., None]], -1
    )
    weights = logits.softmax(-1)[..., :-1].where(visible, 0)
    out = torch.einsum("qhgk,khd->qhgd", weights.unflatten(1, grouped), v).flatten(1, 2)
    return out, logits.logsumexp(-1)
