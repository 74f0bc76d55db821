"""Merging attention results: the public function, its gradients, and their declarations."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.merge import launch as cute
from dualpath.ops import kernels
from dualpath.ops.merge import samples, tolerance, validate
from dualpath.reference import merge as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.autograd import no_second_derivative
from dualpath.runtime.registry import Checks, Gradient, Kernel, Op, Split
from dualpath.specs.merge import Gradients, MergeBackwardCall, MergeCall, Part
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
    out, lse = frontend.call(FORWARD, MergeCall(outs, lses, lse_layout))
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
    call = MergeBackwardCall(dout, dlse, MergeCall(outs, lses, lse_layout))
    douts, dlses = frontend.call(BACKWARD, call)
    return douts, dlses


def _allocate(call: MergeCall) -> Part:
    return Part._make(parts[0].new_empty(parts[0].shape) for parts in (call.outs, call.lses))


def _allocate_gradients(call: MergeBackwardCall) -> Gradients:
    count = len(call.forward.outs)
    return Gradients._make(x.new_empty((count, *x.shape)) for x in (call.dout, call.dlse))


def _differentiate(
    call: MergeCall, _: Part, upstream: Part, paths: Collection[str]
) -> dict[str, Tensor]:
    dout = torch.zeros_like(call.outs[0]) if upstream.out is None else upstream.out
    dlse = torch.zeros_like(call.lses[0]) if upstream.lse is None else upstream.lse
    douts, dlses = frontend.call(BACKWARD, MergeBackwardCall(dout, dlse, call))
    stacks = {"outs": douts, "lses": dlses}
    return {
        f"{name}[{i}]": x for name, stack in stacks.items() for i, x in enumerate(stack.unbind())
    }


def _splits(call: MergeCall) -> list[Split]:
    """Rows are independent, so the heads, the tokens and a batch can each be divided."""
    heads, tokens = (-1, -2) if call.lse_token_major else (-2, -1)
    axes = [(-2, heads), (-3, tokens), (-4, -3)]
    return [Split({"outs": a, "lses": b}, {"out": a, "lse": b}, multiple=0) for a, b in axes]


def _kernels(
    name: str, allocate: Callable[..., Any], run_reference: Callable[..., None]
) -> tuple[Kernel, ...]:
    def builds(arch: Architecture, call: Any) -> Any:
        return cute.builds(arch, call, allocate(call))

    return (
        kernels.cute(name, cute, kernels.ON_NVIDIA_GPUS, builds=builds, may_hang=False),
        kernels.triton(name, triton.run),
        kernels.reference(name, run_reference),
    )


FORWARD = library.register(
    Op[MergeCall, MergeCall, Part](
        merge_attention,
        arguments=MergeCall,
        outputs=Part,
        validate=validate.forward,
        allocate=_allocate,
        kernels=_kernels("merge", _allocate, reference.run),
        gradient=Gradient(("outs", "lses"), _differentiate),
        splits=_splits,
        prepare_shards=validate.unstacked,
        checks=Checks(
            tolerance.differences,
            samples.typical,
            samples.sample,
            samples.VARIANTS,
            miniature=samples.miniature,
        ),
    )
)
BACKWARD = library.register(
    Op[MergeBackwardCall, MergeBackwardCall, Gradients](
        merge_attention_backward,
        arguments=MergeBackwardCall,
        outputs=Gradients,
        validate=validate.backward,
        allocate=_allocate_gradients,
        kernels=_kernels("merge_backward", _allocate_gradients, reference.run_backward),
        gradient=Gradient(
            ("dout", "dlse", "forward.outs", "forward.lses"),
            no_second_derivative("merge_attention"),
        ),
        checks=Checks(
            tolerance.backward_differences,
            samples.typical_backward,
            samples.sample_backward,
            samples.VARIANTS,
            miniature=samples.miniature_backward,
        ),
    )
)
