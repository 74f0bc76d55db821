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
from dualpath.specs.sequence_scales import SequencesCall

_FP32_SUM_ERROR = 2**-20  # of a dot product, against that of its operands' magnitudes


def isolate(call: AttentionCall) -> AttentionCall:
    return call if call.out is None else call._replace(out=call.out.clone())


def check_values(call: AttentionCall) -> None:
    """Names the first length or page that kernels would have to clamp."""
    of_q = ("cu_seqlens_q", call.cu_seqlens_q), ("seqlens_q", call.seqlens_q)
    of_k = ("cu_seqlens_k", call.cu_seqlens_k), ("seqlens_k", call.seqlens_k)
    prefix, lengths = (q if q[1] is k[1] else k for q, k in zip(of_q, of_k, strict=True))
    check_side(call, "q", *of_q, call.q.shape[-3], not call.dense)
    check_side(
        call, "k", prefix, lengths, call.key_rows, not call.dense and call.page_table is None
    )
    if call.page_table is not None and call.seqlens_k is not None:
        _check_pages(call.page_table, call.seqlens_k, *call.k.shape[:2])


def _check_pages(table: Tensor, lengths: Tensor, pages: int, page_size: int) -> None:
    used = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    for sequence, slot in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
        raise ValueError(
            f"page_table[{sequence}, {slot}] is {int(table[sequence, slot])}; k has {pages} pages"
        )


def check_side(
    call: AttentionCall | SequencesCall,
    side: str,
    named_prefix: tuple[str, Tensor | None],
    named_lengths: tuple[str, Tensor | None],
    rows: int,
    shares_rows: bool,
) -> None:
    """Without `shares_rows`, each sequence has `rows` rows of its own."""
    (prefix_name, cu_seqlens), (name, seqlens) = named_prefix, named_lengths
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
        if cu_seqlens is None and shares_rows and total > rows:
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
    magnitude, lse, _ = second.rerun(_over_magnitudes(call))
    magnitude, info = magnitude.float(), torch.finfo(magnitude.dtype)
    logit_error = _logit_error(call, lse)
    # FP16 weights underflow, by an amount that follows the row and not the element.
    underflow = info.eps * (magnitude.nan_to_num(0.0, 0.0).amax(-1, keepdim=True) / 16 + info.tiny)
    sum_error = magnitude * (info.eps + 2 * logit_error.unsqueeze(-1)) + underflow
    amax_error = sum_error.nan_to_num(0.0, 0.0).max() if sum_error.numel() else None
    if call.serving and call.serving.out_scale is not None:
        sum_error = sum_error * call.serving.out_scale.reshape(()).abs()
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
    probe, serving = call._replace(out=None, return_lse=True, lse_token_major=True), call.serving
    if serving is None or serving.v_descale is None:
        return probe._replace(v=call.v.abs())
    return probe._replace(
        v=(call.v.view(torch.uint8) & 0x7F).view(call.v.dtype),
        serving=serving._replace(
            v_descale=serving.v_descale.abs(), out_scale=None, out_dtype=torch.bfloat16
        ),
    )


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
