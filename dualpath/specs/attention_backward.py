"""The call of attention's backward pass, and the steps that both kernel paths share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.tracing import maximum, minimum, replayed
from dualpath.specs.attention import AttentionCall, total_rows
from dualpath.specs.buffers import ceil_div

# A part of fewer query rows than this costs more in partial sums than it gains.
_FEWEST_ROWS_IN_PART = 512
_WORK_TILES_WANTED_PER_BLOCK = 2
# Under a causal mask, the last head's longest work tile can end long after all others. With grouped
# heads such a tile is long and the partial sums are small, so many parts pay.
_FEWEST_ROWS_IN_CAUSAL_PART, _CAUSAL_WORK_TILES_WANTED_PER_BLOCK = 8192, 16
# An FP32 LSE of 10^7 is only good to 1, which would put P off by a factor of e. So kernels lower
# the LSE by this share of itself, and cap P at 1. A key that dominates its row then gets exactly 1.
LSE_MARGIN = 2**-21


class BackwardCall(NamedTuple):
    """The forward call, its results, and their gradients."""

    dout: Tensor
    out: Tensor
    lse: Tensor
    forward: AttentionCall
    dlse: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.forward.device


class Gradients(NamedTuple):
    """Each is contiguous, and 0 in rows that are in no sequence."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor | None


def query_parts(call: AttentionCall, tile_keys: int, blocks: int) -> int:
    """How many work tiles share a key tile's queries. It is 1 unless blocks would stand idle."""
    batch = maximum(call.batch, 1)
    work_tiles = maximum(ceil_div(total_rows(call.k), tile_keys), batch) * call.k.shape[-2]
    tokens = minimum(total_rows(call.q) // batch, call.left + call.right + tile_keys)

    def parts(wanted_per_block: int, fewest_rows: int) -> int:
        return minimum(wanted_per_block * blocks // work_tiles, tokens * call.group // fewest_rows)

    found = maximum(1, parts(_WORK_TILES_WANTED_PER_BLOCK, _FEWEST_ROWS_IN_PART))
    if call.group == 1 or call.right > 0:
        return found
    return maximum(found, parts(_CAUSAL_WORK_TILES_WANTED_PER_BLOCK, _FEWEST_ROWS_IN_CAUSAL_PART))


def hull_words(call: AttentionCall, tile_keys: int) -> int:
    """The size of the table that says, with `key_ranges`, which queries see each key tile.

    A sequence starts at entry `its first row in K // tile_keys + its place in the batch`.
    An entry is two words, which start at 0 and only grow: the distance from the first such query to
    the sequence's end, and one past the last such query.
    """
    return 2 * (total_rows(call.k) // tile_keys + call.batch)


def partial_gradients(gradients: Gradients, parts: int) -> list[Tensor]:
    """Buffers for dK and dV, with `parts` heads for each of theirs."""
    totals = [gradients.dk, gradients.dv]
    if parts == 1:
        return totals
    return [x.new_empty((*x.shape[:-2], x.shape[-2] * parts, x.shape[-1])) for x in totals]


@replayed
def add_parts(partials: list[Tensor], gradients: Gradients, parts: int) -> None:
    for partial, total in zip(partials, (gradients.dk, gradients.dv), strict=True):
        torch.sum(partial.unflatten(-2, (-1, parts)), -2, out=total)


def new_delta(call: BackwardCall) -> Tensor:
    """A head-major buffer for each row's `dout . out - dlse`. Then dS is P * (dP - delta)."""
    *batch, rows, heads, _ = call.out.shape
    return call.out.new_empty((*batch, heads, rows), dtype=torch.float32)


@replayed
@torch.no_grad()
def write_sink_gradient(call: BackwardCall, delta: Tensor, dsinks: Tensor) -> None:
    """A sink is a logit whose value is 0. `delta` may hold anything in rows of no sequence."""
    sinks = call.forward.sinks
    assert sinks is not None
    lse = call.lse.mT if call.forward.lse_token_major else call.lse
    terms = ((sinks[:, None] - lse).exp_() * delta).masked_fill_(lse == -math.inf, 0)
    dsinks.copy_(terms.sum((0, 2) if call.forward.dense else 1).neg_())


def is_empty(call: AttentionCall) -> bool:
    """Whether shapes alone show that no query sees a key."""
    return call.batch == 0 or call.q.numel() == 0 or call.k.numel() == 0


@replayed
@torch.no_grad()
def write_empty(call: BackwardCall, gradients: Gradients) -> None:
    for gradient in (gradients.dq, gradients.dk, gradients.dv):
        gradient.zero_()
    if gradients.dsinks is not None:
        delta = new_delta(call).zero_()
        if call.dlse is not None:
            delta -= call.dlse.mT if call.forward.lse_token_major else call.dlse
        write_sink_gradient(call, delta, gradients.dsinks)
