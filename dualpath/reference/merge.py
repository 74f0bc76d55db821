"""Merging attention results, and its gradients."""

import math

import torch
from torch import Tensor

from dualpath.reference import widest_dtype
from dualpath.runtime.architectures import Architecture
from dualpath.specs.merge import Gradients, MergeBackwardCall, MergeCall, Part


@torch.no_grad()
def run(arch: Architecture, call: MergeCall, outputs: Part) -> None:
    outs, lses = stacked(call)
    shares, lse = weights(lses)
    outputs.out.copy_((shares[..., None] * outs).sum(0))
    by_token(call, outputs.lse).copy_(lse)


@torch.no_grad()
def run_backward(arch: Architecture, call: MergeBackwardCall, outputs: Gradients) -> None:
    forward = call.forward
    outs, lses = stacked(forward)
    shares, live = weights(lses)[0], lses != -math.inf
    dout, dlse = call.dout.to(outs.dtype), by_token(forward, call.dlse).to(outs.dtype)
    dots = (outs * dout).sum(-1).where(live, 0)
    dlses = shares * (dots - (shares * dots).sum(0) + dlse)
    outputs.douts.copy_((shares[..., None] * dout).where(live[..., None], 0))
    by_token(forward, outputs.dlses).copy_(dlses.where(live, 0))


def by_token(call: MergeCall, lse: Tensor) -> Tensor:
    """A token-major view of an LSE in the call's layout, or the reverse."""
    return lse if call.lse_token_major else lse.mT


def stacked(call: MergeCall) -> tuple[Tensor, Tensor]:
    """The outs, with 0 in rows that saw no key, and the token-major LSEs."""
    dtype = widest_dtype(call.device)
    outs, lses = (
        torch.stack(list(call.outs)).to(dtype),
        by_token(call, torch.stack(list(call.lses))).to(dtype),
    )
    return outs.where(lses[..., None] != -math.inf, 0), lses


def weights(lses: Tensor) -> tuple[Tensor, Tensor]:
    """Each part's share of the result, and the merged LSE."""
    largest = lses.amax(0)
    shift = largest.where(largest != -math.inf, 0)
    terms = (lses - shift).exp()
    total = terms.sum(0)
    return terms / total.where(total != 0, 1), shift + total.log()
