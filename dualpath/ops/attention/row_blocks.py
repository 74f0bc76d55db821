"""Gathers chosen rows of an attention call, with all that they attend to, into dense blocks."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualpath.reference import attention as reference
from dualpath.reference import widest_dtype
from dualpath.specs.attention import AttentionCall
from dualpath.verify.rounded_sums import POSITION_BLOCKS

_SCORES_AT_ONCE = 1 << 24


class Block(NamedTuple):
    """Rows count through a dense batch's entries. Several sequences may share a block."""

    q_rows: Tensor
    k_rows: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    visible: Tensor  # Queries by keys.
    bias: Tensor | None  # These two are (query, head, key).
    dropout_factors: Tensor | None
    by_keys: bool  # The keys were chosen, and the queries are those that see them.


class _Part(NamedTuple):
    """Some of a sequence's tokens."""

    sequence: reference.Sequence
    queries: np.ndarray
    keys: np.ndarray
    bounds: np.ndarray  # Each of these queries sees `keys[start:end]`, for a column (start, end).


def take(call: AttentionCall, tensor: Tensor, rows: Tensor) -> Tensor:
    """Those rows of a tensor that is laid out as Q or K is, in the widest dtype."""
    tensor = tensor.detach()
    index = (rows // tensor.shape[1], rows % tensor.shape[1]) if call.dense else (rows,)
    return tensor[index].to(widest_dtype(tensor.device))


def blocks(call: AttentionCall, chosen: Tensor, by_keys: bool) -> Iterator[Block]:
    """`chosen` marks rows of Q, or with `by_keys` of K. Rows that see nothing are left out."""
    parts: list[_Part] = []
    queries = keys = 0
    for part in _parts(call, chosen.flatten().nonzero().flatten().cpu().numpy(), by_keys):
        queries, keys = queries + len(part.queries), keys + len(part.keys)
        own, other = (keys, queries) if by_keys else (queries, keys)
        size = own * _values_per_row(call, other) + other * call.q.shape[-1]
        if parts and size * call.q.shape[-2] > _SCORES_AT_ONCE:
            yield _gathered(call, parts, by_keys)
            parts, queries, keys = [], len(part.queries), len(part.keys)
        parts.append(part)
    if parts:
        yield _gathered(call, parts, by_keys)


def first_row(call: AttentionCall, sequence: reference.Sequence, of_keys: bool) -> int:
    start, rows = (sequence.k_start, call.k) if of_keys else (sequence.q_start, call.q)
    return start + (sequence.entry * rows.shape[1] if call.dense else 0)


def _values_per_row(call: AttentionCall, terms: int) -> int:
    """A row's tolerance takes a weight for each term, and partial sums of its features."""
    return max(terms, min(terms * call.group, POSITION_BLOCKS) * max(call.head_dims))


def _parts(call: AttentionCall, rows: np.ndarray, by_keys: bool) -> Iterator[_Part]:
    """Works on the host, since a batch may have thousands of sequences."""
    if len(rows) and call.key_ranges is not None:
        call = call._replace(key_ranges=call.key_ranges.cpu())
    for sequence in reference.sequences(call) if len(rows) else ():
        own, other = sequence.queries, sequence.keys
        if by_keys:
            own, other = other, own
        first = first_row(call, sequence, by_keys)
        tokens = rows[slice(*rows.searchsorted([first, first + own]))] - first
        if not len(tokens):
            continue
        bounds = reference.key_bounds(call, sequence, torch.arange(sequence.queries, device="cpu"))
        starts, ends = (x.numpy() for x in bounds)
        step = max(1, _SCORES_AT_ONCE // max(1, _values_per_row(call, other) * call.q.shape[-2]))
        for at in range(0, len(tokens), step):
            some = tokens[at : at + step]
            if by_keys:
                reach = np.maximum(starts, some[0]) < np.minimum(ends, some[-1] + 1)
                queries, keys = np.flatnonzero(reach), some
            else:
                seeing = some[starts[some] < ends[some]]
                hull = starts[seeing].min(initial=other), ends[seeing].max(initial=0)
                queries, keys = some, np.arange(*hull)
            if len(queries) and len(keys):
                seen = keys.searchsorted([starts[queries], ends[queries]])
                yield _Part(sequence, queries, keys, seen)


def _gathered(call: AttentionCall, parts: list[_Part], by_keys: bool) -> Block:
    dtype = widest_dtype(call.device)

    def side(of_keys: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Each token's row, and each part's positions within its sequence."""
        tokens = [part.keys if of_keys else part.queries for part in parts]
        rows = [
            x + first_row(call, part[0], of_keys) for x, part in zip(tokens, parts, strict=True)
        ]
        both = torch.from_numpy(np.stack([np.concatenate(x) for x in (rows, tokens)]))
        both = both.to(call.device)
        return both[0], both[1].split([len(x) for x in tokens])

    (q_rows, queries), (k_rows, keys) = side(False), side(True)

    def per_head(part_of: Callable[..., Tensor]) -> Tensor:
        """Fills in each part's own queries and keys."""
        whole = q_rows.new_zeros((len(q_rows), call.q.shape[-2], len(k_rows)), dtype=dtype)
        row = column = 0
        for part, own_queries, own_keys in zip(parts, queries, keys, strict=True):
            target = whole.narrow(0, row, len(own_queries)).narrow(-1, column, len(own_keys))
            target.copy_(part_of(call, part.sequence, own_queries, own_keys, dtype))
            row, column = row + len(own_queries), column + len(own_keys)
        return whole

    def operand(name: str) -> Tensor:
        if call.page_table is None and call.k.itemsize == 2:
            values = take(call, getattr(call, name), q_rows if name == "q" else k_rows)
        else:
            values = torch.cat([_read(call, name, part) for part in parts])
        # One sequence's NaN must not reach the tolerance of another.
        return values.nan_to_num(0.0, 0.0, 0.0)

    return Block(
        q_rows,
        k_rows,
        operand("q"),
        operand("k"),
        operand("v"),
        _visible(parts, call.device),
        per_head(reference.alibi_bias) if call.features.alibi else None,
        per_head(reference.dropout_factors) if call.features.dropout else None,
        by_keys,
    )


def _visible(parts: list[_Part], device: torch.device) -> Tensor:
    *firsts, keys = itertools.accumulate((len(part.keys) for part in parts), initial=0)
    bounds = np.hstack([part.bounds + first for part, first in zip(parts, firsts, strict=True)])
    starts, ends = torch.from_numpy(bounds).to(device)[..., None]
    columns = torch.arange(keys, device=device)
    return (columns >= starts) & (columns < ends)


def _read(call: AttentionCall, name: str, part: _Part) -> Tensor:
    values = reference.read(call, name, part.sequence, widest_dtype(call.device))
    return values[torch.from_numpy(part.queries if name == "q" else part.keys)]
