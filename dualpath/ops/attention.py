"""Packed and dense attention: the public functions and their registration."""

from typing import Any

import torch
from torch import Tensor

from dualpath import dispatch, registry, settings
from dualpath.cute_kernels import cache
from dualpath.cute_kernels.attention import launch_sm90
from dualpath.ops import attention_arguments as arguments
from dualpath.ops import attention_backward as backward
from dualpath.ops import attention_debug as debug
from dualpath.ops import attention_samples as samples
from dualpath.ops.tensors import (
    is_intercepted,
    needs_torch_dispatch,
    records_gradients,
    shares_storage,
)
from dualpath.reference import accepts_all
from dualpath.reference import attention as reference
from dualpath.registry import Kernel, Op
from dualpath.specs.attention import AttentionCall, AttentionOutputs
from dualpath.triton_kernels import runtime
from dualpath.triton_kernels.attention import launch as launch_triton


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
) -> Any:
    """Attention over sequences that lie one after another along the token axis.

    Args:
        q, k, v: `(Tq, Hq, D)`, `(Tk, Hkv, D)` and `(Tk, Hkv, Dv)`, in FP16 or BF16.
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
        deterministic: Gradients have the same bits on every run, as the forward pass always has.
        page_table, q_descale, k_descale, v_descale: Not supported; anything but None is refused.

    Returns:
        `out` of shape `(Tq, Hq, Dv)`, or `(out, lse)`. A row that sees no key has output 0.
    """
    given = dict(
        q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, rebase=rebase, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
        causal=causal, align=align, window=window, scale=scale, softcap=softcap, sinks=sinks,
        return_lse=return_lse, lse_layout=lse_layout, out=out, page_table=page_table,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
    )  # fmt: skip
    return _attend(arguments.prepare_packed(given), deterministic)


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
) -> Any:
    """Attention over dense `(B, S, H, D)` tensors, with the options of `varlen_attention`.

    `seqlens_q` and `seqlens_k` give the rows in use at the start of each batch entry. `seqlens_q`
    alone applies to the keys too. The LSE is `(B, Hq, Sq)`, or `(B, Sq, Hq)` if token-major.
    """
    given = dict(
        q=q, k=k, v=v, seqlens_q=seqlens_q, seqlens_k=seqlens_k, causal=causal, align=align,
        window=window, scale=scale, softcap=softcap, sinks=sinks, return_lse=return_lse,
        lse_layout=lse_layout, out=out,
    )  # fmt: skip
    return _attend(arguments.prepare_dense(given), deterministic)


def _attend(call: AttentionCall, deterministic: bool) -> Any:
    inputs = (call.q, call.k, call.v, call.sinks)
    if not needs_torch_dispatch(*inputs, call.out):
        out, lse = _run(call)
        if call.out is not None:
            torch.autograd.graph.increment_version(out)
        return (out, lse) if call.return_lse else out

    # The backward pass needs the LSE.
    with_lse = call.return_lse or records_gradients(*inputs)
    # As arguments, the overrides are traced and guarded, and hold inside compiled code.
    overrides = settings.current_overrides()
    traced = (*call[:-3], with_lse, call.lse_token_major, bool(deterministic), *overrides)
    if call.out is not None:
        out, lse = call.out, _attention_out(call.out, *traced)
    elif is_intercepted(*inputs):
        out, lse = _attention(*traced)
    else:
        out, lse = _EagerAttention.apply(*traced)
    return (out, lse) if call.return_lse else out


def _run(call: AttentionCall) -> AttentionOutputs:
    op = _DENSE if call.dense else _PACKED
    if call.out is not None and shares_storage(call.out, call.q, call.k, call.v):
        # One block could overwrite what another has yet to read.
        out, lse = dispatch.run(op, debug.isolate(call))
        return AttentionOutputs(call.out.copy_(out), lse)
    outputs: AttentionOutputs = dispatch.run(op, call)
    return outputs


def _allocate(call: AttentionCall) -> AttentionOutputs:
    q, out, lse = call.q, call.out, None
    if out is None:
        out = q.new_empty(call.out_shape)
    if call.return_lse:
        lse = q.new_empty(call.lse_shape, dtype=torch.float32)
    return AttentionOutputs(out, lse)


def _as_torch_op(out: Tensor | None, traced: tuple[Any, ...], fake: bool) -> tuple[Tensor, Tensor]:
    *fields, _, path, cross_check = traced
    call = AttentionCall._make((*fields, out))
    with settings.overridden(path, cross_check):
        out, lse = _allocate(call) if fake else _run(call)
    return out, call.q.new_empty(0, dtype=torch.float32) if lse is None else lse


@torch.library.custom_op(
    "dualpath::_attention", mutates_args=(), schema=f"({backward.SCHEMA}) -> (Tensor, Tensor)"
)
def _attention(*traced: Any) -> tuple[Tensor, Tensor]:
    return _as_torch_op(None, traced, fake=False)


@torch.library.custom_op(
    "dualpath::_attention_out",
    mutates_args=("out",),
    schema=f"(Tensor(a!) out, {backward.SCHEMA}) -> Tensor",
)
def _attention_out(out: Tensor, *traced: Any) -> Tensor:
    return _as_torch_op(out, traced, fake=False)[1]


class _EagerAttention(torch.autograd.Function):
    """`_attention` without the cost of torch's dispatcher."""

    @staticmethod
    def forward(context: Any, *traced: Any) -> tuple[Tensor, Tensor]:
        results = _as_torch_op(None, traced, fake=False)
        backward.save(context, traced, results)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return backward.differentiate(context, *gradients)


_attention.register_fake(lambda *traced: _as_torch_op(None, traced, fake=True))
_attention_out.register_fake(lambda out, *traced: _as_torch_op(out, traced, fake=True)[1])
_attention.register_autograd(backward.differentiate, setup_context=backward.save)

_KERNELS = (
    Kernel(
        "cute",
        "cute_attention_sm90",
        launch_sm90.objections,
        launch_sm90.run,
        cache.unavailable,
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
            typical=typical,
            sample=sample,
        )
    )
    for function, prepare, typical, sample in (
        (varlen_attention, arguments.prepare_packed, samples.typical_packed, samples.packed),
        (attention, arguments.prepare_dense, samples.typical_dense, samples.dense),
    )
)
