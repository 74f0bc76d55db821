"""Keeps apart the sequences that share a row of the batch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.integrations._transformers.keys import Keys, is_readable, real_before


def by_positions(
    keys: Keys, positions: Tensor, batch: int, may_read: bool, on_host: Tensor | None
) -> Keys:
    """A real token starts a sequence if its position is no higher than the previous one's."""
    device, readable = positions.device, positions
    if may_read and is_readable(positions):
        readable = positions.cpu() if on_host is None else on_host
        values = readable.long().numpy()
        if (values[:, 1:] > values[:, :-1]).all():
            return keys
    if keys.real is None:
        starts = pad(readable.diff() <= 0, (1, 0), value=True)
        return by_starts(keys, starts.expand(batch, -1), device)
    tokens = torch.arange(positions.shape[1], device=device)
    previous = pad(tokens.where(keys.real, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    falls = positions <= positions.expand(batch, -1).gather(1, previous.clamp(min=0))
    return _as_ranges(keys, falls & keys.real & (previous >= 0))


def by_prefix(keys: Keys, cu_seqlens: Tensor, batch: int, tokens: int) -> Keys:
    """`cu_seqlens` covers the flattened batch."""
    places = torch.arange(batch * tokens, device=cu_seqlens.device).view(batch, tokens)
    sequence = torch.searchsorted(cu_seqlens, places, right=True)
    return _as_ranges(keys, pad(sequence.diff() != 0, (1, 0)))


def by_starts(keys: Keys, starts: Tensor, device: torch.device) -> Keys:
    """`starts` flags each sequence's first token, as (B, S), on the host or on `device`."""
    if keys.ranges is not None:
        return _as_ranges(keys, starts.to(device))
    if starts.is_cpu and is_readable(starts):
        prefix = pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
        return keys.changed(cu_seqlens_q=prefix.int().to(device))
    # Only the device knows how many there are, so empty ones pad the count to one per token.
    begun = starts.flatten().cumsum(0)
    sequences = torch.arange(begun.shape[0] + 1, device=device)
    prefix = torch.searchsorted(begun, sequences, right=True, out_int32=True)
    return keys.changed(cu_seqlens_q=prefix)


def _as_ranges(keys: Keys, starts: Tensor) -> Keys:
    sequence = starts.cumsum(1)
    start, end = (
        torch.searchsorted(sequence, sequence, right=right, out_int32=True)
        for right in (False, True)
    )
    if keys.order is not None:
        assert keys.real is not None
        start, end = real_before(keys.real, start), real_before(keys.real, end)
    if keys.ranges is not None:
        start, end = start.maximum(keys.ranges[..., 0]), end.minimum(keys.ranges[..., 1])
    return keys.changed(ranges=torch.stack([start, end], -1), cu_seqlens_q=None)
