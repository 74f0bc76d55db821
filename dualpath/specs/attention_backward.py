"""The validated call of attention's backward pass, and the parts that both kernel paths share."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs.attention import AttentionCall, total_rows

# A part of fewer query rows than this costs more in partial sums than it gains.
_FEWEST_ROWS_IN_PART = 512
_UNITS_WANTED_PER_BLOCK = 2


class BackwardCall(NamedTuple):
    dout: Tensor
    out: Tensor
    lse: Tensor
    dlse: Tensor | None
    forward: AttentionCall
    deterministic: bool


class Gradients(NamedTuple):
    """Contiguous, and 0 in rows that are in no sequence."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor | None


def query_parts(call: AttentionCall, tile_keys: int, blocks: int) -> int:
    """How many units share a key tile's queries. More than 1 only if blocks would stand idle."""
    kv_heads = call.k.shape[-2]
    units = max(-(-total_rows(call.k) // tile_keys), call.batch, 1) * kv_heads
    tokens = min(total_rows(call.q) // max(call.batch, 1), call.left + call.right + tile_keys)
    rows = tokens * (call.q.shape[-2] // kv_heads)
    return max(1, min(_UNITS_WANTED_PER_BLOCK * blocks // units, rows // _FEWEST_ROWS_IN_PART))


@contextlib.contextmanager
def partial_sums(gradients: Gradients, parts: int) -> Iterator[list[Tensor]]:
    """dK and dV with `parts` heads for each of theirs. Leaving the block adds those up."""
    totals = [gradients.dk, gradients.dv]
    if parts == 1:
        yield totals
        return
    partials = [x.new_empty(*x.shape[:-2], x.shape[-2] * parts, x.shape[-1]) for x in totals]
    yield partials
    for partial, total in zip(partials, totals, strict=True):
        torch.sum(partial.unflatten(-2, (-1, parts)), -2, out=total)


def new_delta(call: BackwardCall) -> Tensor:
    """For each row's `dout . out - dlse`, head-major. A logit's gradient is p * (dp - delta)."""
    *batch, rows, heads, _ = call.out.shape
    return call.out.new_empty(*batch, heads, rows, dtype=torch.float32)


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


def write_empty(call: BackwardCall, gradients: Gradients) -> None:
    for gradient in gradients[:3]:
        gradient.zero_()
    if gradients.dsinks is not None:
        delta = new_delta(call).zero_()
        if call.dlse is not None:
            delta -= call.dlse.mT if call.forward.lse_token_major else call.dlse
        write_sink_gradient(call, delta, gradients.dsinks)
