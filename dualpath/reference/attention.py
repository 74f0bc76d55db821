"""Attention, one sequence at a time. Unlike the kernels, it reads the lengths on the host."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.reference import dropout, sequence_scales, widest_dtype
from dualpath.reference.spans import spans
from dualpath.runtime.architectures import Architecture
from dualpath.specs.attention import AttentionCall, AttentionOutputs
from dualpath.specs.dropout import rate

_SCORES_AT_ONCE = 1 << 25
_QUERIES_AT_ONCE = 512  # With more, a narrow window would mask most of a chunk's scores.

Index = tuple[int | slice | Tensor, ...]


class Sequence(NamedTuple):
    entry: int  # Its place in the batch.
    q_start: int
    queries: int
    k_start: int
    keys: int
    diagonal: int  # The first query's diagonal.
    q_tile: int  # Its MXFP8 scales start at these tiles.
    k_tile: int


class Chunk(NamedTuple):
    """Consecutive queries of one sequence, and the keys that any of them sees."""

    rows: Index
    key_rows: Index  # Without pages, the keys lie here.
    q: Tensor
    k: Tensor
    v: Tensor
    sequence: Sequence
    queries: Tensor  # These two are positions within the sequence.
    keys: Tensor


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
        probs = logits.softmax(-1)[..., :-1].where(visible, 0)
        if call.dropout:
            probs *= dropout_factors(call, chunk.sequence, chunk.queries, chunk.keys, dtype)
        result = weighted_sum(probs, chunk.v)
        if amax is not None and result.numel():
            amax.clamp_(min=result.abs().nan_to_num(0, math.inf).max())
        if call.out_scale is not None:
            largest = torch.finfo(out.dtype).max
            result = (result * call.out_scale.reshape(())).clamp(-largest, largest)
        out[chunk.rows] = result.to(out.dtype)
        if lse is not None:
            lse[chunk.rows] = logits.logsumexp(-1)


def sequences(call: AttentionCall) -> Iterator[Sequence]:
    q_spans = spans(call, call.cu_seqlens_q, call.with_query_lengths().seqlens_q, call.q.shape[-3])
    k_spans = spans(
        call, call.cu_seqlens_k, call.seqlens_k, call.key_rows, call.page_table is not None
    )
    q_tile = k_tile = 0
    for entry, ((q_start, queries), (k_start, keys)) in enumerate(
        zip(q_spans, k_spans, strict=True)
    ):
        diagonal = keys - queries if call.bottom_right else 0
        yield Sequence(entry, q_start, queries, k_start, keys, diagonal, q_tile, k_tile)
        q_tile += sequence_scales.tiles_of(queries)
        k_tile += sequence_scales.tiles_of(keys)


def chunks(call: AttentionCall, dtype: torch.dtype) -> Iterator[Chunk]:
    for sequence in sequences(call):
        q, k, v = (read(call, name, sequence, dtype) for name in "qkv")
        most_keys = min(sequence.keys, _QUERIES_AT_ONCE + call.left + call.right)
        step = max(1, min(_SCORES_AT_ONCE // max(1, most_keys * q.shape[1]), _QUERIES_AT_ONCE))
        for first in range(0, sequence.queries, step):
            end = min(first + step, sequence.queries)
            queries = torch.arange(first, end, device=call.device)
            k_first, k_end = hull(*key_bounds(call, sequence, queries))
            yield Chunk(
                _rows(call, sequence, sequence.q_start + first, sequence.q_start + end),
                _rows(call, sequence, sequence.k_start + k_first, sequence.k_start + k_end),
                q[first:end],
                k[k_first:k_end],
                v[k_first:k_end],
                sequence,
                queries,
                torch.arange(k_first, k_end, device=call.device),
            )


def key_bounds(call: AttentionCall, sequence: Sequence, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Each of these queries sees the keys from its start up to its end."""
    diagonals = queries + sequence.diagonal
    starts = (diagonals - call.left).clamp(min=0)
    ends = (diagonals + call.right + 1).clamp(max=sequence.keys)
    if call.key_ranges is None:
        return starts, ends
    given = call.key_ranges[query_rows(call, sequence)][queries]
    return starts.maximum(given[:, 0]), ends.minimum(given[:, 1])


def hull(starts: Tensor, ends: Tensor) -> tuple[int, int]:
    """The smallest range that holds all of these that aren't empty."""
    some = starts < ends
    return (int(starts[some].min()), int(ends[some].max())) if some.any() else (0, 0)


def _rows(call: AttentionCall, sequence: Sequence, first: int, end: int) -> Index:
    return (sequence.entry, slice(first, end)) if call.dense else (slice(first, end),)


def query_rows(call: AttentionCall, sequence: Sequence) -> Index:
    return _rows(call, sequence, sequence.q_start, sequence.q_start + sequence.queries)


def _key_rows(call: AttentionCall, sequence: Sequence) -> Index:
    if call.page_table is None:
        return _rows(call, sequence, sequence.k_start, sequence.k_start + sequence.keys)
    key, (available, page_size) = torch.arange(sequence.keys, device=call.device), call.k.shape[:2]
    return call.page_table[sequence.entry, key // page_size].clamp(
        0, available - 1
    ), key % page_size


def read(call: AttentionCall, name: str, sequence: Sequence, dtype: torch.dtype) -> Tensor:
    """The values that one sequence of the operand `name` stands for."""
    rows = query_rows(call, sequence) if name == "q" else _key_rows(call, sequence)
    values, descale = getattr(call, name).detach()[rows], getattr(call, f"{name}_descale")
    if descale is None:
        return values.to(dtype)
    if call.microscaled:
        tile = sequence.q_tile if name == "q" else sequence.k_tile
        return sequence_scales.decode(values, descale, tile, name == "v").to(dtype)
    values = values.to(dtype)
    factors = descale if descale.numel() == 1 else descale[sequence.entry]
    return (values.unflatten(1, (call.k.shape[-2], -1)) * factors.reshape(-1, 1, 1)).flatten(1, 2)


def logits_of(call: AttentionCall, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Returns the logits as (query, head, key), and which of them the mask lets through."""
    logits = capped_scores(call, chunk)
    if call.alibi_slopes is not None:
        logits += alibi_bias(call, chunk.sequence, chunk.queries, chunk.keys, logits.dtype)
    starts, ends = (x[:, None, None] for x in key_bounds(call, chunk.sequence, chunk.queries))
    return logits, (chunk.keys >= starts) & (chunk.keys < ends)


def capped_scores(call: AttentionCall, chunk: Chunk) -> Tensor:
    scores = products(chunk.q, chunk.k) * call.softmax_scale
    return call.cap * torch.tanh(scores / call.cap) if call.cap else scores


def alibi_bias(
    call: AttentionCall, sequence: Sequence, queries: Tensor, keys: Tensor, dtype: torch.dtype
) -> Tensor:
    assert call.alibi_slopes is not None
    slopes = call.alibi_slopes.detach().expand(call.batch, -1)[sequence.entry].to(dtype)
    return -slopes[:, None] * (keys - (queries + sequence.diagonal)[:, None, None]).abs()


def dropout_factors(
    call: AttentionCall, sequence: Sequence, queries: Tensor, keys: Tensor, dtype: torch.dtype
) -> Tensor:
    assert call.rng_state is not None
    heads = torch.arange(call.q.shape[-2], device=call.device)
    kept = dropout.kept(call.rng_state, call.dropout, sequence.entry, heads, queries, keys)
    return kept.to(dtype) * rate(call.dropout).keep_scale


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
