"""Attention's gradients, from their formulas and the forward results that the call brings."""

import math

import torch
from torch import Tensor

from dualpath.reference import attention, widest_dtype
from dualpath.runtime.architectures import Architecture
from dualpath.specs.attention_backward import LSE_MARGIN, BackwardCall, Gradients

_LARGE_LSE = 64  # Below this, FP32 holds an LSE to 4e-6.


@torch.no_grad()
def run(arch: Architecture, call: BackwardCall, gradients: Gradients) -> None:
    forward, dtype = call.forward, widest_dtype(call.device)
    shapes = (forward.q.shape, forward.k.shape, forward.v.shape, forward.q.shape[-2:-1])
    sums = [forward.q.new_zeros(shape, dtype=dtype) for shape in shapes]
    for chunk in attention.chunks(forward, dtype):
        _add_chunk(call, chunk, *sums)
    for gradient, total in zip(gradients, sums, strict=True):
        if gradient is not None:
            gradient.copy_(total)


def _add_chunk(
    call: BackwardCall, chunk: attention.Chunk, dq: Tensor, dk: Tensor, dv: Tensor, dsinks: Tensor
) -> None:
    """Matrices are (query, head, key)."""
    forward, dtype = call.forward, dq.dtype

    def per_row(tensor: Tensor) -> Tensor:
        token_major = tensor if forward.lse_token_major else tensor.mT
        return token_major.detach()[chunk.rows].to(dtype)[..., None]

    dout, out = (x.detach()[chunk.rows].to(dtype) for x in (call.dout, call.out))
    delta = (dout * out).sum(-1, keepdim=True)
    if call.dlse is not None:
        delta -= per_row(call.dlse)
    logits, visible = attention.logits_of(forward, chunk)
    sinks = attention.sinks_of(forward, dtype)[:, None]
    lse = _unrounded(per_row(call.lse), logits.where(visible, -math.inf), sinks)
    probs = (logits - lse).clamp(max=0).exp().where(visible, 0)
    slope: Tensor | float = forward.softmax_scale
    if forward.cap:
        slope = slope * (1 - (attention.capped_scores(forward, chunk) / forward.cap) ** 2)
    dprobs, kept = attention.products(dout, chunk.v), probs
    if forward.dropout:
        place = chunk.sequence, chunk.queries, chunk.keys
        factors = attention.dropout_factors(forward, *place, dtype)
        dprobs, kept = dprobs * factors, probs * factors
    ds = (probs * (dprobs - delta) * slope).where(visible, 0)

    dq[chunk.rows] += attention.weighted_sum(ds, chunk.k)
    for total, matrix, rows in ((dk, ds, chunk.q), (dv, kept, dout)):
        grouped = (x.unflatten(1, (chunk.k.shape[1], -1)) for x in (matrix, rows))
        total[chunk.key_rows] += torch.einsum("qhgk,qhgd->khd", *grouped)
    dsinks -= ((sinks - lse).exp().where(lse != -math.inf, 0) * delta).sum((0, 2))


def _unrounded(given: Tensor, logits: Tensor, sinks: Tensor) -> Tensor:
    """FP32 is too coarse for the LSE of large logits, so the exact one replaces its rounded form.

    An LSE that is further off covers more keys than the call has, and is kept.
    """
    exact = torch.logaddexp(logits.logsumexp(-1, keepdim=True), sinks)
    is_rounded = (given - exact).abs() <= exact.abs() * (2 * LSE_MARGIN)
    return exact.where(is_rounded & (exact.abs() > _LARGE_LSE), given)
