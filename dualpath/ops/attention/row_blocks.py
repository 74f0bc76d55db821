"""Gathers chosen rows of an attention call, with all that they attend to, into dense blocks."""

from collections.abc import Iterator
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
    by_keys: bool  # The keys were chosen, and the queries are those that see them.


class _Part(NamedTuple):
    """Some of a sequence's tokens."""

    sequence: reference.Sequence
    queries: np.ndarray
    keys: np.ndarray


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
    for sequence in reference.sequences(call) if len(rows) else ():
        own, other = sequence.queries, sequence.keys
        before, after = call.left - sequence.diagonal, call.right + sequence.diagonal
        if by_keys:
            own, other, before, after = other, own, after, before
        first = first_row(call, sequence, by_keys)
        tokens = rows[slice(*rows.searchsorted([first, first + own]))] - first
        step = max(1, _SCORES_AT_ONCE // max(1, _values_per_row(call, other) * call.q.shape[-2]))
        for at in range(0, len(tokens), step):
            some = tokens[at : at + step]
            seen = np.arange(max(some[0] - before, 0), min(some[-1] + after + 1, other))
            if len(seen):
                yield _Part(sequence, seen, some) if by_keys else _Part(sequence, some, seen)


def _gathered(call: AttentionCall, parts: list[_Part], by_keys: bool) -> Block:
    def side(of_keys: bool) -> Tensor:
        """Each token's row, its part, and its position among the keys."""
        columns = []
        for index, (sequence, queries, keys) in enumerate(parts):
            tokens, offset = (keys, 0) if of_keys else (queries, sequence.diagonal)
            first = first_row(call, sequence, of_keys)
            columns.append(np.stack([tokens + first, np.full_like(tokens, index), tokens + offset]))
        return torch.from_numpy(np.concatenate(columns, 1)).to(call.device)

    (q_rows, q_part, diagonal), (k_rows, k_part, key) = side(False), side(True)
    offset = key - diagonal[:, None]
    visible = (q_part[:, None] == k_part) & (offset >= -call.left) & (offset <= call.right)

    def operand(name: str) -> Tensor:
        if call.page_table is None and not call.fp8:
            values = take(call, getattr(call, name), q_rows if name == "q" else k_rows)
        else:
            values = torch.cat([_read(call, name, part) for part in parts])
        # One sequence's NaN must not reach the tolerance of another.
        return values.nan_to_num(0.0, 0.0, 0.0)

    return Block(q_rows, k_rows, operand("q"), operand("k"), operand("v"), visible, by_keys)


def _read(call: AttentionCall, name: str, part: _Part) -> Tensor:
    values = reference.read(call, name, part.sequence, widest_dtype(call.device))
    return values[torch.from_numpy(part.queries if name == "q" else part.keys)]
