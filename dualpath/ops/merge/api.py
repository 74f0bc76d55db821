"""Merging attention results: the public function, its gradients, and their registration."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath import dispatch
from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.merge import launch as cute
from dualpath.ops.merge import samples
from dualpath.ops.merge import tolerance as debug
from dualpath.ops.merge import validate as arguments
from dualpath.ops.tensors import needs_torch_dispatch
from dualpath.reference import accepts_all
from dualpath.reference import merge as reference
from dualpath.runtime import registry, settings
from dualpath.runtime.registry import Kernel, Op
from dualpath.specs.merge import Gradients, MergeBackwardCall, MergeCall, Part
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.merge import launch as triton


def merge_attention(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    lse_layout: str = "head_major",
) -> tuple[Tensor, Tensor]:
    """Joins attention results for the same queries over disjoint keys.

    Args:
        outs: One or more outputs of one shape, `(T, H, D)` or `(B, S, H, D)`, in FP16, BF16 or
            FP32. A single tensor holds them along its first axis.
        lses: Their FP32 LSEs, likewise. Where one is -inf, that row of its output is ignored.
        lse_layout: "head_major" for `(H, T)` or `(B, H, S)`; "token_major" for `(T, H)` or
            `(B, S, H)`.

    Returns:
        `(out, lse)` of attention over all the keys, both differentiable. A row that saw no key in
        any part has output 0 and LSE -inf.
    """
    call = arguments.forward(outs, lses, lse_layout)
    if needs_torch_dispatch(*call.outs, *call.lses):
        path, cross_check = settings.current_overrides()
        out, lse = _merge(list(call.outs), list(call.lses), call.lse_token_major, path, cross_check)
    else:
        out, lse = dispatch.run(_FORWARD, call)
    return out, lse


def merge_attention_backward(
    dout: Tensor,
    dlse: Tensor,
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    lse_layout: str = "head_major",
) -> tuple[Tensor, Tensor]:
    """The stacked gradients of `outs` and `lses`, as the command line and dumps name the pass."""
    douts, dlses = dispatch.run(_BACKWARD, arguments.backward(dout, dlse, outs, lses, lse_layout))
    return douts, dlses


def _allocate(call: MergeCall) -> Part:
    return Part(call.first.new_empty(call.first.shape), call.lses[0].new_empty(call.lses[0].shape))


def _allocate_gradients(call: MergeBackwardCall) -> Gradients:
    return Gradients(*(x.new_empty(len(call.outs), *x.shape) for x in (call.dout, call.dlse)))


@torch.library.custom_op("dualpath::_merge", mutates_args=())
def _merge(
    outs: list[Tensor],
    lses: list[Tensor],
    lse_token_major: bool,
    path: str | None,
    cross_check: bool | None,
) -> tuple[Tensor, Tensor]:
    call = MergeCall(outs[0], tuple(outs), tuple(lses), lse_token_major)
    with settings.overridden(path, cross_check):
        out, lse = dispatch.run(_FORWARD, call)
    return out, lse


@torch.library.custom_op("dualpath::_merge_backward", mutates_args=())
def _merge_backward(
    dout: Tensor,
    dlse: Tensor,
    outs: list[Tensor],
    lses: list[Tensor],
    lse_token_major: bool,
    path: str | None,
    cross_check: bool | None,
) -> tuple[Tensor, Tensor]:
    call = MergeBackwardCall(dout, dlse, tuple(outs), tuple(lses), lse_token_major)
    with settings.overridden(path, cross_check):
        douts, dlses = dispatch.run(_BACKWARD, call)
    return douts, dlses


@_merge.register_fake
def _(outs: list[Tensor], lses: list[Tensor], token_major: bool, *_: Any) -> tuple[Tensor, ...]:
    return tuple(_allocate(MergeCall(outs[0], tuple(outs), tuple(lses), token_major)))


@_merge_backward.register_fake
def _(*traced: Any) -> tuple[Tensor, ...]:
    return tuple(_allocate_gradients(MergeBackwardCall(*traced[:-2])))


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    outs, lses, *ctx.options = inputs
    ctx.save_for_backward(*outs, *lses)


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    count = len(saved) // 2
    douts, dlses = _merge_backward(dout, dlse, saved[:count], saved[count:], *ctx.options)
    return list(douts.unbind()), list(dlses.unbind()), None, None, None


def _no_second_derivative(*_: Any) -> None:
    raise NotImplementedError("dualpath.merge_attention has no second derivative")


_merge.register_autograd(_differentiate, setup_context=_remember)
_merge_backward.register_autograd(_no_second_derivative)


def _kernels(
    name: str, allocate: Callable[..., Any], run_reference: Callable[..., None]
) -> tuple[Kernel, ...]:
    return (
        Kernel(
            "cute",
            f"cute_{name}_sm90",
            cute.objections,
            cute.run,
            cache.unavailable,
            builds=lambda _, call: cute.builds(call, allocate(call)),
        ),
        Kernel("triton", f"triton_{name}", runtime.objections, triton.run, runtime.unavailable),
        Kernel("reference", f"reference_{name}", accepts_all, run_reference),
    )


_FORWARD = registry.register(
    Op(
        function=merge_attention,
        kernels=_kernels("merge", _allocate, reference.run),
        prepare=lambda given: arguments.forward(**given),
        arguments=arguments.public,
        allocate=_allocate,
        differences=debug.differences,
        typical=samples.typical,
        sample=samples.sample,
    )
)
_BACKWARD = registry.register(
    Op(
        function=merge_attention_backward,
        kernels=_kernels("merge_backward", _allocate_gradients, reference.run_backward),
        prepare=lambda given: arguments.backward(**given),
        arguments=arguments.public,
        allocate=_allocate_gradients,
        differences=debug.backward_differences,
        typical=samples.typical_backward,
        sample=samples.sample_backward,
    )
)
