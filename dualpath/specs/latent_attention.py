"""Latent attention's call, and the schedule that both kernel paths follow.

A *row* is one head of one query token. All rows of a sequence read the same keys, so they are cut
into *row tiles* whatever their tokens. A *team* of blocks takes neighbouring row tiles over the
same keys at the same time, so that L2 serves all but one of them. One such run over a sequence's
keys is a *pass*.

A setup kernel lays all passes end to end on a line, measured in *steps* of 64 keys. Team t takes
the steps from `t * quota` up to `(t + 1) * quota`, as in Stream-K. A pass that a border cuts is
done in *splits*, which a last kernel merges. The line has one of two forms:

- Each pass is padded to whole quotas, if the teams suffice for a quota that is nearly the least.
  A team then has one split, and an even batch has as few splits as it can.
- Otherwise each pass starts with `LEAD` idle steps, which stand for its prologue and epilogue.

The workspace is int32: the header, a span for each sequence, a merge record for each block, and
each sequence's end on the line as int64. Each block has two slots for partial results: the first
for a split that it continues, and the second for one that starts a pass.
"""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.tracing import maximum, minimum
from dualpath.specs.attention import AttentionCall
from dualpath.specs.buffers import ceil_div
from dualpath.specs.fields import Runtime

LATENT_SIZE, ROPE_SIZE = 512, 64  # These are the usual sizes, and the largest.

STEP_KEYS = 64
LEAD = 2
LEAST_QUOTA = 2
SLACK = 2  # A quota may be this much larger, if every team then has one split.

# A record has four words. The header's last is unused, and so is a merge record's.
RECORD_WORDS = 4
QUOTA, LEAD_STEPS, HAS_PADDING = range(3)
Q_START, Q_LENGTH, K_START, K_LENGTH = range(4)
FIRST_ROW, ROWS, SPLITS = range(3)  # Of the pass that the block starts but doesn't finish.

# A partial row has the normalised output in FP32, then its LSE, and fills whole sectors.
PARTIAL_WORDS = LATENT_SIZE + 8

_MOST_TEAM_ROWS = 256


class LatentCall(NamedTuple):
    """The fields are the arguments of `dualpath.latent_attention`, which describes them."""

    q_latent: Tensor
    q_rope: Tensor
    latent: Tensor
    k_rope: Tensor
    scale: Annotated[float | None, Runtime]
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None
    rebase: bool = True
    page_table: Tensor | None = None
    causal: bool = False
    return_lse: bool = False
    out: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.q_latent.device

    @property
    def batch(self) -> int:
        if self.seqlens_k is not None:
            return self.seqlens_k.shape[0]
        return 0 if self.cu_seqlens_k is None else self.cu_seqlens_k.shape[0] - 1

    @property
    def equal_queries(self) -> int:
        """Each sequence's number of query tokens, if the call gives no lengths for them."""
        return self.q_latent.shape[0] // maximum(self.batch, 1)

    @property
    def key_rows(self) -> int:
        """The number that the keys' lengths are clamped to."""
        if self.page_table is None:
            return self.latent.shape[0]
        pages, page_size, _ = self.latent.shape
        return self.page_table.shape[1] * page_size * minimum(pages, 1)

    def as_attention(self, joined: bool = True) -> AttentionCall:
        """The same call, as attention with one KV head.

        Unless `joined`, it leaves out the rotary features, and so copies nothing.
        """
        q, k, seqlens_q = self.q_latent, self.latent, self.seqlens_q
        if joined:
            q, k = torch.cat([q, self.q_rope], -1), torch.cat([k, self.k_rope], -1)
        if seqlens_q is None and self.cu_seqlens_q is None:
            seqlens_q = q.new_full((self.batch,), self.equal_queries, dtype=torch.int32)
        return AttentionCall(
            q,
            k.unsqueeze(-2),
            self.latent.unsqueeze(-2),
            cu_seqlens_q=self.cu_seqlens_q,
            cu_seqlens_k=self.cu_seqlens_k,
            seqlens_q=seqlens_q,
            seqlens_k=self.seqlens_k,
            rebase=self.rebase,
            page_table=self.page_table,
            causal=self.causal,
            scale=self.scale,
            return_lse=self.return_lse,
            out=self.out,
        )


class LatentOutputs(NamedTuple):
    out: Tensor
    lse: Tensor | None


class Grid(NamedTuple):
    """What the host decides of the schedule, from shapes alone."""

    teams: int
    team_size: int
    slot_rows: int
    workspace: Tensor
    partials: Tensor

    @property
    def blocks(self) -> int:
        return self.teams * self.team_size


def grid_of(call: LatentCall, tile_rows: int, resident_blocks: int) -> Grid:
    """A team has the row tiles of an average sequence, or an even share of them."""
    q, batch, (tokens, heads, _) = call.q_latent, call.batch, call.q_latent.shape
    row_tiles = ceil_div(maximum(call.equal_queries, 1) * heads, tile_rows)
    largest = min(_MOST_TEAM_ROWS // tile_rows, resident_blocks)
    team_size = ceil_div(row_tiles, ceil_div(row_tiles, largest))
    teams, slot_rows = resident_blocks // team_size, minimum(tokens * heads, tile_rows)
    words = RECORD_WORDS * (1 + batch + teams * team_size) + 2 * batch
    partial_words = 2 * teams * team_size * slot_rows * PARTIAL_WORDS
    return Grid(
        teams,
        team_size,
        slot_rows,
        q.new_empty((words,), dtype=torch.int32),
        q.new_empty((partial_words,), dtype=torch.float32),
    )


def start_outputs(call: LatentCall, outputs: LatentOutputs) -> bool:
    """Says whether the kernels have work to do. If not, writes the outputs."""
    if call.batch and outputs.out.numel():
        return True
    if call.out is None:
        outputs.out.zero_()
    if outputs.lse is not None:
        outputs.lse.fill_(float("-inf"))
    return False
