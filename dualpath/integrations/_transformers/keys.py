"""Which keys each query of a batch sees, in the terms of `dualpath.attention`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

Window = tuple[int | None, int | None]


class Keys(NamedTuple):
    """A query sees the keys that every field allows."""

    causal: bool = False
    window: Window = (None, None)
    lengths: Tensor | None = None  # (B,) slots of a static cache that are filled.
    ranges: Tensor | None = None  # (B, Sq, 2)
    real: Tensor | None = None  # (B, Sk) flags of the keys that aren't padding, if any are.
    # (B, Sk) indices that put the real keys first. The ranges then count in that order.
    order: Tensor | None = None
    # These cover the flattened batch, and exclude the four fields above.
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None

    def changed(self, **fields: Any) -> "Keys":
        """torch 2.11 can't carry what `_replace` returns across a graph break."""
        return Keys(**{**self._asdict(), **fields})

    def to(self, device: torch.device) -> "Keys":
        tensors = {name: x for name, x in self._asdict().items() if isinstance(x, Tensor)}
        return self.changed(**{name: x.to(device) for name, x in tensors.items()})


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may read it, which it can't while a graph is traced or captured."""
    return not (_is_traced(tensor) or tensor.is_meta)


def _is_traced(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if type(tensor) is not Tensor:  # This check is slow, and only stand-ins need it.
        return bool(is_tracing(tensor))
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def without_padding(
    keys: Keys, real: Tensor, queries: int, diagonal: int | Tensor, may_skip: bool
) -> Keys:
    """Hides the keys that `real` doesn't flag. `diagonal` is the first query's.

    Without `may_skip` there are ranges even if they hide nothing, so that a compiled step always
    gets the same kind of input.
    """
    if is_readable(real):
        flags = real.cpu().numpy()
        if may_skip and flags.all():
            return keys
        first, count = flags.argmax(1), flags.sum(1)
        end = flags.shape[1] - flags[:, ::-1].argmax(1)
        if ((first + count == end) | (count == 0)).all():
            spans = np.stack([first, first + count], 1).astype(np.int32)[:, None]
            ranges = torch.from_numpy(spans).to(real.device).expand(-1, queries, -1)
            return keys.changed(ranges=ranges, real=real)
    start, stop = _band(keys, diagonal + torch.arange(queries, device=real.device), real.shape[1])
    # Keys only move left, so the causal flag still holds, and it lets the kernels plan their work.
    return closing_gaps(keys.changed(window=(None, None)), real, start, stop)


def closing_gaps(keys: Keys, real: Tensor, start: Tensor, end: Tensor) -> Keys:
    """Each query sees the real keys from `start` to `end`. Put together, those are one range."""
    order = (~real).to(torch.uint8).argsort(dim=1, stable=True)
    ranges = torch.stack([real_before(real, start), real_before(real, end)], -1)
    return keys.changed(ranges=ranges, real=real, order=order)


def real_before(real: Tensor, slots: Tensor) -> Tensor:
    """How many real keys lie left of each of `slots`, which is (Sq,) or (B, Sq)."""
    counts = pad(real.cumsum(1, dtype=torch.int32), (1, 0))
    return counts.gather(1, slots.long().expand(real.shape[0], -1))


def _band(keys: Keys, diagonals: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    left, right = keys.window[0], 0 if keys.causal else keys.window[1]
    start = torch.zeros_like(diagonals) if left is None else diagonals - left
    end = torch.full_like(diagonals, slots) if right is None else diagonals + (right + 1)
    return start.clamp(0, slots), end.clamp(0, slots)


def visible(keys: Keys, batch: int, queries: int, slots: int, device: torch.device) -> Tensor:
    """The same as a boolean mask that broadcasts to (B, H, Sq, Sk)."""
    i, j = torch.arange(queries, device=device)[:, None], torch.arange(slots, device=device)
    seen = torch.ones((1, 1, 1), dtype=torch.bool, device=device)
    diagonals = i + (slots - queries)
    if keys.lengths is not None:
        diagonals = i + (keys.lengths[:, None, None] - queries)
    if keys.cu_seqlens_q is not None:
        cu_q = keys.cu_seqlens_q
        cu_k = cu_q if keys.cu_seqlens_k is None else keys.cu_seqlens_k
        entry = torch.arange(batch, device=device)[:, None, None]
        i, j = entry * queries + i, entry * slots + j
        following = torch.searchsorted(cu_q, i, right=True).clamp(max=len(cu_q) - 1)
        seen = (j >= cu_k[following - 1]) & (j < cu_k[following])
        diagonals = i + cu_k[following] - cu_q[following]
    left, right = keys.window[0], 0 if keys.causal else keys.window[1]
    if left is not None:
        seen = seen & (j >= diagonals - left)
    if right is not None:
        seen = seen & (j <= diagonals + right)
    if keys.ranges is not None:
        places = j if keys.order is None else keys.order.argsort(1)[:, None]
        seen = seen & (places >= keys.ranges[..., :1]) & (places < keys.ranges[..., 1:])
    return seen[:, None].expand(-1, -1, queries, slots)
