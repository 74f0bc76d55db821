"""Turns a mask over the whole batch into one between two ranks' shards, on the device."""

from typing import Any

import torch
from torch import Tensor

from dualpath.distributed import shards
from dualpath.specs.attention import UNBOUNDED


class RingMask:
    """What one rank's queries see. At each step, the keys are those of rank `rank - step`.

    `left` and `right` are as in `AttentionCall`, so a causal mask has `right == 0`.
    """

    def __init__(
        self, cu_seqlens: Tensor, key_ranges: Tensor | None, left: int, right: int,
        rows: int, rank: int, ranks: int,
    ) -> None:  # fmt: skip
        self.left, self.causal, self.rank, self.ranks = left, right == 0, rank, ranks
        # Under a causal mask, the nearest key of a step lies `step` tokens before its query.
        self.steps = min(ranks, left + 1) if self.causal else ranks
        self.edges = shards.edges_of(cu_seqlens, rows * ranks)
        self.cu_seqlens_q = shards.rows_before(self.edges, rank, ranks)
        self.bounds: Tensor | None = None
        if key_ranges is not None or (not self.causal and min(left, right) < UNBOUNDED):
            # Each row has its sequence's first token, then the start and end of those that it sees.
            own, first = shards.locate(self.edges, rows, rank, ranks)
            start, end = own - left, own + (right + 1)
            if key_ranges is not None:
                given = key_ranges.long().clamp(0, rows * ranks) + first[:, None]
                start, end = start.maximum(given[:, 0]), end.minimum(given[:, 1])
            self.bounds = torch.stack([first, start, end], 1)

    def options(self, step: int) -> dict[str, Any]:
        """The lengths and mask of that step, as `varlen_attention` takes them."""
        owner = (self.rank - step) % self.ranks
        cu_seqlens_k = shards.rows_before(self.edges, owner, self.ranks)
        options: dict[str, Any] = {"cu_seqlens_q": self.cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        if self.bounds is not None:
            rows = shards.rows_before(self.bounds, owner, self.ranks)
            options["key_ranges"] = rows[:, 1:] - rows[:, :1]
        elif self.causal:
            # Row i sees the owner's rows up to i, or up to i - 1 if the owner is a later rank. With
            # the keys cut after the last that is seen, that is the bottom-right diagonal.
            ends = self.cu_seqlens_q[1:] - int(owner > self.rank)
            options |= {"seqlens_k": (ends - cu_seqlens_k[:-1]).clamp(min=0), "causal": True}
            if self.left < UNBOUNDED:
                options["window"] = (self.left - step) // self.ranks, None
        return options
