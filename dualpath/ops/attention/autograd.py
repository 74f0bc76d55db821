"""Attention's backward pass: an op of its own, which autograd calls.

Its two functions aren't exported. Their arguments are what a mismatch dump stores.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath import dispatch
from dualpath.cute_kernels.attention.sm90.backward import launch as launch_sm90
from dualpath.cute_kernels.jit import cache
from dualpath.ops.attention import samples
from dualpath.ops.attention import tolerance as debug
from dualpath.ops.attention import validate as arguments
from dualpath.ops.tensors import needs_torch_dispatch
from dualpath.reference import accepts_all
from dualpath.reference import attention_backward as reference
from dualpath.runtime import registry, settings
from dualpath.runtime.registry import Kernel, Op
from dualpath.runtime.settings import Overrides
from dualpath.specs.attention import AttentionCall
from dualpath.specs.attention_backward import BackwardCall, Gradients
from dualpath.triton_kernels.attention import launch_backward as launch_triton
from dualpath.triton_kernels.common import runtime

# The arguments of the forward torch ops, which the backward one takes too.
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqlens_q, "
    "Tensor? seqlens_k, Tensor? sinks, SymInt batch, bool rebase, bool bottom_right, SymInt left, "
    "SymInt right, float scale, float softcap, bool return_lse, bool lse_token_major, "
    "bool deterministic, str? path, bool? cross_check"
)
_TENSORS = 8


def varlen_attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    rebase: bool = True,
    causal: bool = False,
    align: str = "bottom_right",
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    lse_layout: str = "head_major",
    deterministic: bool = False,
) -> Gradients:
    """The gradients of the `varlen_attention` call that gave `out` and `lse`."""
    given = dict(
        dout=dout, q=q, k=k, v=v, out=out, lse=lse, dlse=dlse, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, seqlens_q=seqlens_q, seqlens_k=seqlens_k, rebase=rebase,
        causal=causal, align=align, window=window, scale=scale, softcap=softcap, sinks=sinks,
        lse_layout=lse_layout, deterministic=deterministic,
    )  # fmt: skip
    return _gradients(arguments.prepare_backward(given, dense=False), settings.current_overrides())


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    lse_layout: str = "head_major",
    deterministic: bool = False,
) -> Gradients:
    """The gradients of the `attention` call that gave `out` and `lse`."""
    given = dict(
        dout=dout, q=q, k=k, v=v, out=out, lse=lse, dlse=dlse, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, causal=causal, align=align, window=window, scale=scale,
        softcap=softcap, sinks=sinks, lse_layout=lse_layout, deterministic=deterministic,
    )  # fmt: skip
    return _gradients(arguments.prepare_backward(given, dense=True), settings.current_overrides())


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    call, overrides = _untraced((dout, out, lse, dlse, *tensors, *ctx.options))
    dq, dk, dv, dsinks = _gradients(call, overrides)
    return dq, dk, dv, None, None, None, None, dsinks, *[None] * len(ctx.options)


def _untraced(traced: tuple[Any, ...]) -> tuple[BackwardCall, Overrides]:
    dout, out, lse, dlse, *fields, path, cross_check = traced
    forward = AttentionCall._make((*fields, None, None))
    return BackwardCall(dout, out, lse, dlse, forward, forward.deterministic), (path, cross_check)


def _gradients(call: BackwardCall, overrides: Overrides) -> Gradients:
    forward = call.forward
    if not needs_torch_dispatch(*call[:4], *forward[:3], forward.sinks):
        return _run(call, overrides)
    dq, dk, dv, dsinks = _backward(*call[:4], *forward[:-2], *overrides)
    return Gradients(dq, dk, dv, None if forward.sinks is None else dsinks)


def _run(call: BackwardCall, overrides: Overrides) -> Gradients:
    if torch.are_deterministic_algorithms_enabled():
        call = call._replace(deterministic=True)
    with settings.overridden(*overrides):
        gradients: Gradients = dispatch.run(_DENSE if call.forward.dense else _PACKED, call)
    return gradients


def _allocate(call: BackwardCall) -> Gradients:
    forward = call.forward
    inputs = (*forward[:3], forward.sinks)
    return Gradients._make(None if x is None else x.new_empty(x.shape) for x in inputs)


def _as_torch_op(traced: tuple[Any, ...], fake: bool) -> tuple[Tensor, ...]:
    call, overrides = _untraced(traced)
    dq, dk, dv, dsinks = _allocate(call) if fake else _run(call, overrides)
    return dq, dk, dv, dq.new_empty(0) if dsinks is None else dsinks


@torch.library.custom_op(
    "dualpath::_attention_backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor out, Tensor lse, Tensor? dlse, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
def _backward(*traced: Any) -> tuple[Tensor, ...]:
    return _as_torch_op(traced, fake=False)


def _no_second_derivative(*_: Any) -> None:
    raise NotImplementedError("dualpath's attention has no second derivative")


_backward.register_fake(lambda *traced: _as_torch_op(traced, fake=True))
_backward.register_autograd(_no_second_derivative)

_KERNELS = (
    Kernel(
        "cute",
        "cute_attention_backward_sm90",
        launch_sm90.objections,
        launch_sm90.run,
        cache.unavailable,
        build=launch_sm90.build,
        slower=launch_sm90.slower,
    ),
    Kernel(
        "triton",
        "triton_attention_backward",
        runtime.objections,
        launch_triton.run,
        runtime.unavailable,
    ),
    Kernel("reference", "reference_attention_backward", accepts_all, reference.run),
)


def _register(
    function: Callable[..., Any], typical: Callable[..., Any], sample: Callable[..., Any]
) -> Op:
    with_results = functools.partial(samples.of_backward, function.__name__[: -len("_backward")])
    return registry.register(
        Op(
            function=function,
            kernels=_KERNELS,
            prepare=lambda given: arguments.prepare_backward(given, function is attention_backward),
            arguments=arguments.public_backward,
            allocate=_allocate,
            check_values=lambda call: debug.check_values(call.forward),
            differences=debug.gradient_differences,
            typical=lambda device: with_results(typical(device), random.Random(0)),
            sample=lambda rng, device: with_results(sample(rng, device), rng),
        )
    )


_PACKED = _register(varlen_attention_backward, samples.typical_packed, samples.packed)
_DENSE = _register(attention_backward, samples.typical_dense, samples.dense)
