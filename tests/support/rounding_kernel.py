"""Attention that rounds as a kernel does, in plain PyTorch. It is quick enough for long inputs."""

import dataclasses
import math

import torch

from dualpath.reference import attention as reference
from dualpath.runtime import registry
from tests.support import HAS_GPU, replace_kernels


def _rounded(weights, call):
    if call.fp8:
        return (weights * 170).to(torch.float8_e4m3fn).float() / 170
    return weights.to(call.q.dtype).float()


def _dropout_factors(call, chunk):
    if not call.dropout:
        return 1
    return reference.dropout_factors(call, chunk.sequence, chunk.queries, chunk.keys, torch.float32)


def forward(arch, call, outputs):
    """In FP8, it rounds P as the CuTe kernel does, but never moves its scale down."""
    reference.run(arch, call, outputs)
    for chunk in reference.chunks(call, torch.float32):
        if len(chunk.k):
            logits, visible = reference.logits_of(call, chunk)
            logits = logits.where(visible, -math.inf)
            largest = logits.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
            probs, sinks = (logits - largest).exp(), reference.sinks_of(call, torch.float32)
            total = probs.sum(-1, keepdim=True) + (sinks[:, None] - largest).exp()
            kept = _rounded(probs, call) * _dropout_factors(call, chunk)
            out = reference.weighted_sum(kept, chunk.v) / total.clamp(min=1e-30)
            outputs.out[chunk.rows] = out.to(outputs.out.dtype)


def backward(arch, call, gradients):
    options = call.forward
    registry.find("attention_backward").reference.run(arch, call, gradients)
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in gradients[:3])
    lse = call.lse if options.lse_token_major else call.lse.mT
    for chunk in reference.chunks(options, torch.float32):
        logits, visible = reference.logits_of(options, chunk)
        probs = (logits - lse[chunk.rows][..., None]).clamp(max=0).exp().where(visible, 0)
        dout = call.dout[chunk.rows].float()
        delta = (dout * call.out[chunk.rows]).sum(-1, keepdim=True)
        slope = 1 - (reference.capped_scores(options, chunk) / (options.cap or math.inf)) ** 2
        factors = _dropout_factors(options, chunk)
        dprobs = reference.products(dout, chunk.v) * factors
        ds = _rounded(probs * (dprobs - delta) * slope, options)
        dq[chunk.rows] = reference.weighted_sum(ds, chunk.k) * options.softmax_scale
        q = chunk.q * options.softmax_scale
        for total, matrix, rows in ((dk, ds, q), (dv, _rounded(probs, options) * factors, dout)):
            grouped = (x.unflatten(1, (chunk.k.shape[1], -1)) for x in (matrix, rows))
            total[chunk.key_rows] += torch.einsum("qhgk,qhgd->khd", *grouped)
    for gradient, total in zip(gradients, (dq, dk, dv), strict=False):
        gradient.copy_(total)


def stand_in_for_triton(monkeypatch):
    """A GPU runs the real kernels instead."""
    for name, op in registry.OPS.items():
        if not HAS_GPU and name.removesuffix("_backward") in ("attention", "varlen_attention"):
            run = backward if name.endswith("backward") else forward
            kernels = [
                dataclasses.replace(k, run=run) if k.path == "triton" else k for k in op.kernels
            ]
            replace_kernels(monkeypatch, op, kernels)
