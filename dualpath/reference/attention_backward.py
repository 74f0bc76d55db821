"""Attention's gradients, from their formulas and the forward results that the call brings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dualpath.reference import attention, widest_dtype
from dualpath.runtime.architectures import Architecture
from dualpath.specs.attention_backward import BackwardCall, Gradients


@dataclass(frozen=True)
class Terms:
    """What some queries of one sequence add to the gradients. Matrices are (query, head, key)."""

    chunk: attention.Chunk
    dout: Tensor
    out: Tensor
    lse: Tensor  # Its shape is (query, head, 1), as is `delta`'s.
    delta: Tensor
    visible: Tensor
    weights: Tensor
    dlogits: Tensor
    slope: Tensor | float  # The derivative of a logit with respect to `q . k`.
    sink_weights: Tensor


@torch.no_grad()
def run(arch: Architecture, call: BackwardCall, gradients: Gradients) -> None:
    sums = zeros(call)
    for terms in all_terms(call):
        dscores = (terms.dlogits * terms.slope).where(terms.visible, 0)
        chunk = terms.chunk
        accumulate(sums, chunk, dscores, terms.weights, (chunk.q, chunk.k, terms.dout))
        sums[3] -= (terms.sink_weights * terms.delta).sum((0, 2))
    for gradient, total in zip(gradients, sums, strict=True):
        if gradient is not None:
            gradient.copy_(total)


def zeros(call: BackwardCall) -> list[Tensor]:
    q, k, v = call.forward.q, call.forward.k, call.forward.v
    shapes = (q.shape, k.shape, v.shape, q.shape[-2:-1])
    return [q.new_zeros(shape, dtype=widest_dtype(q.device)) for shape in shapes]


def all_terms(call: BackwardCall) -> Iterator[Terms]:
    forward, dtype = call.forward, widest_dtype(call.dout.device)

    def per_row(tensor: Tensor, chunk: attention.Chunk) -> Tensor:
        token_major = tensor if forward.lse_token_major else tensor.mT
        return token_major.detach()[chunk.rows].to(dtype)[..., None]

    for chunk in attention.chunks(forward, dtype):
        dout, out = (x.detach()[chunk.rows].to(dtype) for x in (call.dout, call.out))
        lse, delta = per_row(call.lse, chunk), (dout * out).sum(-1, keepdim=True)
        if call.dlse is not None:
            delta -= per_row(call.dlse, chunk)
        logits, visible = attention.logits_of(forward, chunk)
        weights = (logits - lse).exp().where(visible, 0)
        dlogits = (weights * (attention.products(dout, chunk.v) - delta)).where(visible, 0)
        slope = forward.softmax_scale * (1 - (logits / forward.cap) ** 2 if forward.cap else 1)
        sinks = attention.sinks_of(forward, dtype)[:, None]
        sink_weights = (sinks - lse).exp().where(lse != -math.inf, 0)
        yield Terms(chunk, dout, out, lse, delta, visible, weights, dlogits, slope, sink_weights)


def accumulate(
    sums: list[Tensor],
    chunk: attention.Chunk,
    dscores: Tensor,
    weights: Tensor,
    factors: tuple[Tensor, Tensor, Tensor],
) -> None:
    """Runs the three GEMMs that give dQ, dK and dV."""
    q, k, dout = factors
    sums[0][chunk.rows] += attention.weighted_sum(dscores, k)
    for total, matrix, rows in ((sums[1], dscores, q), (sums[2], weights, dout)):
        grouped = (x.unflatten(1, (k.shape[1], -1)) for x in (matrix, rows))
        total[chunk.key_rows] += torch.einsum("qhgk,qhgd->khd", *grouped)
