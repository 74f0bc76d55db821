"""flash-attn's left padding, chunks and windows, as a range of keys for each query."""

import torch
from torch import Tensor

from dualpath.integrations._flash import rows
from dualpath.integrations._flash.arguments import Bounds
from dualpath.ops.checks import integer
from dualpath.specs.attention import MAX_ROWS


def check_chunk(chunk: int) -> None:
    if integer("attention_chunk", chunk) < 0:
        raise ValueError(f"attention_chunk is {chunk}; it must be positive, or 0 for no chunks")


def key_ranges(
    q: Tensor,
    cu_q: Tensor | None,
    used_q: Tensor | None,
    keys: Tensor,
    leftpad: Tensor | None,
    chunk: int,
) -> Tensor:
    """A query sees the chunk that holds its diagonal. Chunks start after the left padding."""
    check_chunk(chunk)
    rows.check_per_sequence("seqused_k", keys, q, cu_q)
    shape = *q.shape[:-2], 2
    if keys.shape[0] == 0:
        return keys.new_zeros(2).expand(shape)
    sequence, position = rows.places(q, cu_q)
    first = 0 if leftpad is None else leftpad[sequence]
    if chunk:
        chunk = min(chunk, MAX_ROWS)
        diagonal = position + (keys - rows.lengths(q, cu_q, used_q))[sequence]
        start = diagonal - (diagonal - first) % chunk
        ends = start.clamp(min=first), start + chunk
    else:
        ends = torch.as_tensor(first), keys[sequence]
    return torch.stack(ends, -1).int().expand(shape)


def visible_keys(
    q: Tensor,
    cu_q: Tensor | None,
    used_q: Tensor | None,
    keys: Tensor,
    leftpad: Tensor | None,
    chunk: int,
    window: Bounds,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of `q`: its sequence, and where the keys that it sees there start and end."""
    if used_q is not None:
        rows.check_per_sequence("seqused_q", used_q, q, cu_q)
    if leftpad is not None:
        rows.check_per_sequence("cache_leftpad", leftpad, q, cu_q)
    sequence, position = rows.places(q, cu_q)
    queries, end = rows.lengths(q, cu_q, used_q)[sequence], keys[sequence]
    diagonal = position + end - queries
    start, (left, right) = torch.zeros_like(diagonal), window
    if leftpad is not None or chunk:
        start, last = key_ranges(q, cu_q, used_q, keys, leftpad, chunk).unbind(-1)
        start, end = start.clamp(min=0), end.minimum(last)
    if left is not None:
        start = start.maximum(diagonal - min(left, MAX_ROWS))
    if right is not None:
        end = end.minimum(diagonal + 1 + min(right, MAX_ROWS))
    end = end.where((position >= 0) & (position < queries), 0)
    return sequence.expand_as(start).flatten(), start.flatten(), end.flatten()
