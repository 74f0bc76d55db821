"""Packed and dense attention: the public functions and their registration."""

from typing import Any

import torch
from torch import Tensor

from dualpath import dispatch
from dualpath.cute_kernels.attention.sm80 import launch as launch_sm80
from dualpath.cute_kernels.attention.sm90.forward import launch as launch_sm90
from dualpath.cute_kernels.jit import cache
from dualpath.ops.attention import autograd as backward
from dualpath.ops.attention import samples
from dualpath.ops.attention import tolerance as debug
from dualpath.ops.attention import validate as arguments
from dualpath.ops.attention.miniature import miniature
from dualpath.ops.tensors import (
    is_intercepted,
    needs_torch_dispatch,
    records_gradients,
    shares_storage,
)
from dualpath.reference import accepts_all
from dualpath.reference import attention as reference
from dualpath.runtime import registry, settings
from dualpath.runtime.registry import Kernel, Op
from dualpath.specs.attention import AttentionCall, AttentionOutputs, Serving
from dualpath.triton_kernels.attention import launch as launch_triton
from dualpath.triton_kernels.common import runtime


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    rebase: bool = True,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    lse_layout: str = "head_major",
    out: Tensor | None = None,
    deterministic: bool = False,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    return_amax: bool = False,
) -> Any:
    """Attention over sequences that lie one after another along the token axis.

    Args:
        q, k, v: `(Tq, Hq, D)`, `(Tk, Hkv, D)` and `(Tk, Hkv, Dv)`, in FP16, BF16 or FP8.
        cu_seqlens_q, cu_seqlens_k: `(B + 1,)` prefix sums, int32 or int64.
        seqlens_q, seqlens_k: `(B,)` lengths. Beside a prefix, the rows used in each of its slots.
            With neither given for the keys, they lie as the queries do.
        rebase: Subtract each prefix's first entry. If False, entries are absolute rows.
        max_seqlen_q, max_seqlen_k: Optional hints. They never change the result.
        causal: A query sees no key right of its diagonal.
        align: Query i's diagonal is key `i + Sk - Sq` ("bottom_right") or key i ("top_left").
        window: How many keys a query sees left and right of its diagonal. None is unbounded.
        scale: Multiplies `q . k`. The default is `D ** -0.5`.
        softcap: Logits become `softcap * tanh(logit / softcap)`.
        sinks: `(Hq,)` logits that join the softmax denominator and add no value.
        return_lse: Also return the FP32 natural log of each softmax denominator.
        lse_layout: "head_major" for `(Hq, Tq)`, or "token_major" for `(Tq, Hq)`.
        out: Where to write. Its rows that are in no sequence are left as they are.
        deterministic: A sequence's result has the same bits whatever else is in the batch, and
            gradients have the same bits on every run, as the forward pass always has.
        page_table: `(B, pages per sequence)` indices into `k` and `v`, which are then
            `(pages, page size, Hkv, D)`. It needs `seqlens_k`.
        q_descale, k_descale, v_descale: FP32 factors of FP8 inputs: one value, or `(B, Hkv)`. Or
            the bytes that `quantize_sequences` makes, which select MXFP8.
        out_dtype: For FP8 inputs: BF16 (the default), FP16 or FP8.
        out_scale: One FP32 value that multiplies the output before it is rounded to FP8.
        return_amax: For FP8 inputs, also return the output's largest magnitude before scaling.

    Returns:
        `out` of shape `(Tq, Hq, Dv)`, followed by the LSE and the amax if asked for. A row that
        sees no key has output 0.
    """
    given = dict(
        q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, rebase=rebase, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
        causal=causal, align=align, window=window, scale=scale, softcap=softcap, sinks=sinks,
        return_lse=return_lse, lse_layout=lse_layout, out=out, deterministic=deterministic,
        page_table=page_table, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        out_dtype=out_dtype, out_scale=out_scale, return_amax=return_amax,
    )  # fmt: skip
    return _attend(arguments.prepare_packed(given))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    lse_layout: str = "head_major",
    out: Tensor | None = None,
    deterministic: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    return_amax: bool = False,
) -> Any:
    """Attention over dense `(B, S, H, D)` tensors, with the options of `varlen_attention`.

    `seqlens_q` and `seqlens_k` give the rows in use at the start of each batch entry. `seqlens_q`
    alone applies to the keys too. The LSE is `(B, Hq, Sq)`, or `(B, Sq, Hq)` if token-major.
    """
    given = dict(
        q=q, k=k, v=v, seqlens_q=seqlens_q, seqlens_k=seqlens_k, causal=causal, align=align,
        window=window, scale=scale, softcap=softcap, sinks=sinks, return_lse=return_lse,
        lse_layout=lse_layout, out=out, deterministic=deterministic, q_descale=q_descale,
        k_descale=k_descale, v_descale=v_descale, out_dtype=out_dtype, out_scale=out_scale,
        return_amax=return_amax,
    )  # fmt: skip
    return _attend(arguments.prepare_dense(given))


def _attend(call: AttentionCall) -> Any:
    if needs_torch_dispatch(call.q, call.k, call.v, call.sinks, call.out):
        out, lse, amax = _through_torch(call)
    else:
        out, lse, amax = _run(call)
        if call.out is not None:
            torch.autograd.graph.increment_version(out)
    if call.serving and call.serving.return_amax:
        return (out, lse, amax) if call.return_lse else (out, amax)
    return (out, lse) if call.return_lse else out


def _through_torch(call: AttentionCall) -> Any:
    inputs = (call.q, call.k, call.v, call.sinks)
    # The backward pass needs the LSE.
    with_lse = call.return_lse or records_gradients(*inputs)
    # As arguments, the overrides are traced and guarded, and hold inside compiled code.
    overrides = settings.current_overrides()
    traced = (*call[:-5], with_lse, call.lse_token_major, call.deterministic, *overrides)
    if call.out is not None:
        return call.out, *_attention_out(call.out, *traced, *(call.serving or _NOT_SERVING))
    if call.serving:
        return _attention_serving(*traced, *call.serving)
    return *(_attention if is_intercepted(*inputs) else _EagerAttention.apply)(*traced), None


def _run(call: AttentionCall) -> AttentionOutputs:
    op = _DENSE if call.dense else _PACKED
    if call.out is not None and shares_storage(call.out, call.q, call.k, call.v):
        # One block could overwrite what another has yet to read.
        out, *others = dispatch.run(op, debug.isolate(call))
        return AttentionOutputs(call.out.copy_(out), *others)
    outputs: AttentionOutputs = dispatch.run(op, call)
    return outputs


def _allocate(call: AttentionCall) -> AttentionOutputs:
    q, out, serving, lse, amax = call.q, call.out, call.serving, None, None
    if out is None:
        out = q.new_empty(call.out_shape, dtype=serving.out_dtype if serving else None)
    if call.return_lse:
        lse = q.new_empty(call.lse_shape, dtype=torch.float32)
    if serving and serving.return_amax:
        amax = q.new_empty((), dtype=torch.float32)
    return AttentionOutputs(out, lse, amax)


_SERVING_SCHEMA = (
    f"{backward.SCHEMA}, Tensor? page_table, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, Tensor? out_scale, ScalarType? out_dtype, bool return_amax"
)
_NOT_SERVING = (None, None, None, None, None, None, False)


def _as_torch_op(out: Tensor | None, traced: tuple[Any, ...], fake: bool) -> tuple[Tensor, ...]:
    """`traced` follows `_SERVING_SCHEMA`. Results that weren't asked for are empty."""
    *fields, path, cross_check = traced[: -len(_NOT_SERVING)]
    serving = Serving._make(traced[-len(_NOT_SERVING) :])
    call = AttentionCall._make((*fields, out, None if serving.out_dtype is None else serving))
    with settings.overridden(path, cross_check):
        outputs = _allocate(call) if fake else _run(call)
    return tuple(call.q.new_empty(0, dtype=torch.float32) if x is None else x for x in outputs)


def _trainable(traced: tuple[Any, ...], fake: bool) -> tuple[Tensor, Tensor]:
    out, lse, _ = _as_torch_op(None, (*traced, *_NOT_SERVING), fake)
    return out, lse


@torch.library.custom_op(
    "dualpath::_attention", mutates_args=(), schema=f"({backward.SCHEMA}) -> (Tensor, Tensor)"
)
def _attention(*traced: Any) -> tuple[Tensor, Tensor]:
    return _trainable(traced, fake=False)


@torch.library.custom_op(
    "dualpath::_attention_serving",
    mutates_args=(),
    schema=f"({_SERVING_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def _attention_serving(*traced: Any) -> tuple[Tensor, ...]:
    return _as_torch_op(None, traced, fake=False)


@torch.library.custom_op(
    "dualpath::_attention_out",
    mutates_args=("out",),
    schema=f"(Tensor(a!) out, {_SERVING_SCHEMA}) -> (Tensor, Tensor)",
)
def _attention_out(out: Tensor, *traced: Any) -> tuple[Tensor, ...]:
    return _as_torch_op(out, traced, fake=False)[1:]


class _EagerAttention(torch.autograd.Function):
    """`_attention` without the cost of torch's dispatcher."""

    @staticmethod
    def forward(context: Any, *traced: Any) -> tuple[Tensor, Tensor]:
        results = _trainable(traced, fake=False)
        backward.save(context, traced, results)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return backward.differentiate(context, *gradients)


_attention.register_fake(lambda *traced: _trainable(traced, fake=True))
_attention_serving.register_fake(lambda *traced: _as_torch_op(None, traced, fake=True))
_attention_out.register_fake(lambda out, *traced: _as_torch_op(out, traced, fake=True)[1:])
_attention.register_autograd(backward.differentiate, setup_context=backward.save)

_KERNELS = (
    Kernel(
        "cute",
        "cute_attention_sm90",
        launch_sm90.objections,
        launch_sm90.run,
        cache.unavailable,
        build=launch_sm90.build,
    ),
    Kernel(
        "cute",
        "cute_attention_sm80",
        launch_sm80.objections,
        launch_sm80.run,
        cache.unavailable,
        mma="mma.sync",
        build=launch_sm80.build,
    ),
    Kernel(
        "triton",
        "triton_attention",
        runtime.objections,
        launch_triton.run,
        runtime.unavailable,
    ),
    Kernel("reference", "reference_attention", accepts_all, reference.run),
)
_PACKED, _DENSE = (
    registry.register(
        Op(
            function=function,
            kernels=_KERNELS,
            prepare=prepare,
            arguments=arguments.public,
            allocate=_allocate,
            isolate=debug.isolate,
            check_values=debug.check_values,
            differences=debug.differences,
            miniature=miniature,
            typical=typical,
            sample=sample,
        )
    )
    for function, prepare, typical, sample in (
        (varlen_attention, arguments.prepare_packed, samples.typical_packed, samples.any_packed),
        (attention, arguments.prepare_dense, samples.typical_dense, samples.any_dense),
    )
)
