"""When two attention results agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath.reference import attention_backward as reference
from dualpath.reference.attention import products
from dualpath.specs.attention import AttentionCall
from dualpath.specs.attention_backward import BackwardCall, Gradients
from dualpath.verify import comparison
from dualpath.verify.comparison import Difference, Result

_FP32_SUM_ERROR = 2**-20  # This is relative to the dot product of the magnitudes.
# Where the CuTe kernel multiplies in FP8, it rounds P to E4M3 with a row's largest at 256 or
# more, and tensor cores cut each product to this share of the sum.
_FP8_SUM_STEP = 2**-13
_FP8_WEIGHT_ERROR = 2**-4 + 128 * _FP8_SUM_STEP
_FP8_UNDERFLOW = 2**-10 / 128

Rerun = Callable[[AttentionCall], Any]


def differences(call: AttentionCall, first: Result, second: Result) -> list[Difference]:
    """Allows the rounding that any right kernel does, so cancellation raises no false alarm.

    Each side rounds its weights, which moves a sum by at most half a step of `sum(p * |v|)`, and
    then rounds the output. That sum is itself an attention, over `|v|`. The wider bounds for
    products in FP8 apply only if one of the two results has them.
    """
    fp8_products = _multiplies_in_fp8(call, first) or _multiplies_in_fp8(call, second)
    rerun = first.rerun if _multiplies_in_fp8(call, second) else second.rerun
    probe = _over_magnitudes(call)
    magnitude, lse, _ = rerun(probe)
    magnitude, info = magnitude.float(), torch.finfo(magnitude.dtype)
    logit_error = _logit_error(call, lse)
    # FP16 probabilities underflow, by an amount that follows the row and not the element.
    underflow = info.eps * (magnitude.nan_to_num(0.0, 0.0).amax(-1, keepdim=True) / 16 + info.tiny)
    weight_error = info.eps
    if fp8_products:
        logit_error = logit_error + _fp8_logit_error(probe, rerun)
        underflow = underflow + _fp8_underflow(probe, lse, rerun)
        weight_error += _FP8_WEIGHT_ERROR
    sum_error = magnitude * (weight_error + 2 * logit_error.unsqueeze(-1)) + underflow
    amax_error = sum_error.nan_to_num(0.0, 0.0).max() if sum_error.numel() else None
    if call.out_scale is not None:
        sum_error = sum_error * call.out_scale.reshape(()).abs()
    outs, step = (
        [x.outputs.out.float() for x in (first, second)],
        torch.finfo(first.outputs.out.dtype),
    )
    out_error = sum_error + (outs[1].abs() + step.tiny) * step.eps
    lse_error = logit_error if call.lse_token_major else logit_error.mT
    return [
        *comparison.differences("out", outs[0], outs[1], out_error),
        *comparison.differences("lse", first.outputs.lse, second.outputs.lse, lse_error),
        *comparison.differences("amax", first.outputs.amax, second.outputs.amax, amax_error),
    ]


def _over_magnitudes(call: AttentionCall) -> AttentionCall:
    probe = call._replace(out=None, return_lse=True, lse_layout="token_major")
    if call.v_descale is None:
        return probe._replace(v=call.v.abs())
    return probe._replace(
        v=_fp8_magnitudes(call.v),
        v_descale=call.v_descale.abs(),
        out_scale=None,
        out_dtype=torch.bfloat16,
    )


def _fp8_magnitudes(codes: Tensor) -> Tensor:
    return (codes.view(torch.uint8) & 0x7F).view(codes.dtype)


def _multiplies_in_fp8(call: AttentionCall, result: Result) -> bool:
    return result.path == "cute" and call.q.itemsize == 1 and not call.microscaled


def _fp8_logit_error(probe: AttentionCall, rerun: Rerun) -> Tensor:
    """Hopper cuts each of D products to 13 bits of the sum so far.

    At worst they share a sign. Then the sum is on average half its final value, a step is on
    average less than 2^-13 of that, and many products lose nothing: D / 8 steps cover it. An LSE
    over magnitudes is at least the largest `scale * |q| . |k|`.
    """
    assert probe.q_descale is not None and probe.k_descale is not None
    largest = probe._replace(
        q=_fp8_magnitudes(probe.q),
        k=_fp8_magnitudes(probe.k),
        scale=abs(probe.softmax_scale),
        softcap=0.0,
        sinks=None,
        q_descale=probe.q_descale.abs(),
        k_descale=probe.k_descale.abs(),
    )
    lse: Tensor = rerun(largest).lse
    return lse.nan_to_num(0.0, 0.0, 0.0) * (probe.q.shape[-1] / 8 * _FP8_SUM_STEP)


def _fp8_underflow(probe: AttentionCall, lse: Tensor, rerun: Rerun) -> Tensor:
    """Each probability may lose a fixed share of the row's largest, which their norm bounds."""
    mean, log_count, _ = rerun(probe._replace(scale=0.0, sinks=None))
    sinks = None if probe.sinks is None else 2 * probe.sinks.float()
    doubled = probe._replace(scale=2 * probe.softmax_scale, softcap=2 * probe.cap, sinks=sinks)
    log_norm = rerun(doubled).lse / 2 - lse
    lost: Tensor = (log_count + log_norm).exp().nan_to_num(0.0) * _FP8_UNDERFLOW
    return lost.unsqueeze(-1).mul(mean)


def _logit_error(call: AttentionCall, lse: Tensor) -> Tensor:
    """Logits differ by FP32 summation order, and more under a hardware tanh."""
    return (lse.nan_to_num(0.0, 0.0, 0.0).abs() + 8) * (2**-15 if call.cap else 2**-18)


def gradient_differences(call: BackwardCall, first: Result, second: Result) -> list[Difference]:
    """As `differences`. No kernel gives the sums of magnitudes here, so the reference does."""
    found = []
    for name, a, b, error in zip(
        Gradients._fields, first.outputs, second.outputs, _sum_errors(call), strict=True
    ):
        if b is not None:
            info = torch.finfo(b.dtype)
            allowed = error.float() + (b.float().abs() + info.tiny) * info.eps
            found += comparison.differences(name, a, b, allowed)
    return found


def _sum_errors(call: BackwardCall) -> list[Tensor]:
    forward, errors = call.forward, reference.zeros(call)
    info = torch.finfo(forward.q.dtype)
    for terms in reference.all_terms(call):
        chunk, dout = terms.chunk, terms.dout.abs()
        logit_error = 2 * _logit_error(forward, terms.lse)
        # This allows one rounding of P on each side, and one of a partial sum.
        relative = 2 * info.eps + logit_error
        underflow = terms.visible * (info.tiny * info.eps)
        delta = (dout * terms.out.abs()).sum(-1, keepdim=True) + terms.delta.abs()
        cancelled = terms.weights * (products(dout, chunk.v.abs()) + delta) * _FP32_SUM_ERROR
        dscores = (terms.dlogits.abs() * relative + cancelled + underflow) * abs(
            forward.softmax_scale
        )
        weights = terms.weights * relative + underflow
        reference.accumulate(errors, chunk, dscores, weights, (chunk.q.abs(), chunk.k.abs(), dout))
        errors[3] += (terms.sink_weights * delta * logit_error).sum((0, 2))
    return errors
