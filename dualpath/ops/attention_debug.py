"""What debug mode needs from attention: checks of tensor values, and the tolerance."""

import itertools

import torch
from torch import Tensor

from dualpath import comparison
from dualpath.comparison import Difference, Result
from dualpath.reference import attention_backward as reference
from dualpath.reference.attention import products
from dualpath.specs.attention import AttentionCall
from dualpath.specs.attention_backward import BackwardCall, Gradients

_FP32_SUM_ERROR = 2**-20  # of a dot product, against that of its operands' magnitudes


def isolate(call: AttentionCall) -> AttentionCall:
    return call if call.out is None else call._replace(out=call.out.clone())


def check_values(call: AttentionCall) -> None:
    """Names the first length that kernels would have to clamp."""
    _check_side(call, "q", call.cu_seqlens_q, call.seqlens_q, call.q.shape[-3])
    _check_side(call, "k", call.cu_seqlens_k, call.seqlens_k, call.k.shape[-3])


def _check_side(
    call: AttentionCall, side: str, cu_seqlens: Tensor | None, seqlens: Tensor | None, rows: int
) -> None:
    prefix_name = "cu_seqlens_q" if cu_seqlens is call.cu_seqlens_q else "cu_seqlens_k"
    name = "seqlens_q" if seqlens is call.seqlens_q else "seqlens_k"
    room = [rows] * call.batch
    if cu_seqlens is not None:
        prefix = cu_seqlens.tolist()
        base = prefix[0] if call.rebase else 0
        for i, entry in enumerate(prefix):
            if i and entry < prefix[i - 1]:
                raise ValueError(
                    f"{prefix_name}[{i}] is {entry}, after {prefix[i - 1]}; it must not decrease"
                )
            if not 0 <= entry - base <= rows:
                raise ValueError(
                    f"{prefix_name}[{i}] is {entry}, which is row {entry - base}; "
                    f"{side} has {rows} rows"
                )
        room = [end - start for start, end in itertools.pairwise(prefix)]
    total = 0
    for i, length in enumerate([] if seqlens is None else seqlens.tolist()):
        total += length
        if length < 0:
            raise ValueError(f"{name}[{i}] is {length}; it must not be negative")
        if cu_seqlens is None and not call.dense and total > rows:
            raise ValueError(
                f"{name}[{i}] is {length}, which brings the total to {total}; "
                f"{side} has {rows} rows"
            )
        if length > room[i]:
            raise ValueError(f"{name}[{i}] is {length}; its slot in {side} has {room[i]} rows")


def differences(call: AttentionCall, first: Result, second: Result) -> list[Difference]:
    """Allows the rounding that any right kernel does, so cancellation raises no false alarm.

    Each side rounds its weights, which moves a sum by at most half a step of `sum(p * |v|)`, and
    then rounds the output. That sum is itself an attention, over `|v|`.
    """
    probe = call._replace(v=call.v.abs(), out=None, return_lse=True, lse_token_major=True)
    magnitude, lse = second.rerun(probe)
    magnitude, info = magnitude.float(), torch.finfo(call.q.dtype)
    logit_error = _logit_error(call, lse)
    # FP16 weights underflow, by an amount that follows the row and not the element.
    underflow = info.eps * (magnitude.nan_to_num(0.0, 0.0).amax(-1, keepdim=True) / 16 + info.tiny)
    out_error = (
        magnitude * (info.eps + 2 * logit_error.unsqueeze(-1))
        + second.outputs.out.float().abs() * info.eps
        + underflow
    )
    lse_error = logit_error if call.lse_token_major else logit_error.mT
    return [
        *comparison.differences("out", first.outputs.out, second.outputs.out, out_error),
        *comparison.differences("lse", first.outputs.lse, second.outputs.lse, lse_error),
    ]


def _logit_error(call: AttentionCall, lse: Tensor) -> Tensor:
    """Logits differ by FP32 summation order, and more under a hardware tanh."""
    return (lse.nan_to_num(0.0, 0.0, 0.0).abs() + 8) * (2**-15 if call.softcap else 2**-18)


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
        # One rounding of the weights on each side, and one of a partial sum.
        relative = 2 * info.eps + logit_error
        underflow = terms.visible * (info.tiny * info.eps)
        delta = (dout * terms.out.abs()).sum(-1, keepdim=True) + terms.delta.abs()
        cancelled = terms.weights * (products(dout, chunk.v.abs()) + delta) * _FP32_SUM_ERROR
        dscores = (terms.dlogits.abs() * relative + cancelled + underflow) * abs(forward.scale)
        weights = terms.weights * relative + underflow
        reference.accumulate(errors, chunk, dscores, weights, (chunk.q.abs(), chunk.k.abs(), dout))
        errors[3] += (terms.sink_weights * delta * logit_error).sum((0, 2))
    return errors
