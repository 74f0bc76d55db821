"""Attention's backward pass, which is an op of its own that autograd calls.

Only the packed function is exported. The arguments of both are what a mismatch dump stores.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from dualpath.cute_kernels.attention.sm80.backward import launch as sm80
from dualpath.cute_kernels.attention.sm90.backward import launch as sm90
from dualpath.ops import kernels
from dualpath.ops.attention import flops, samples, tolerance, validate, values
from dualpath.ops.attention.miniature import backward_miniature
from dualpath.ops.attention.workloads import BACKWARD_WORKLOADS
from dualpath.reference import attention_backward as reference
from dualpath.runtime import frontend, library, tracing
from dualpath.runtime.autograd import no_second_derivative
from dualpath.runtime.records import keywords_of
from dualpath.runtime.registry import Checks, Gradient, Op
from dualpath.specs.attention import AttentionCall, AttentionOutputs, BackwardOptions
from dualpath.specs.attention_backward import BackwardCall, Gradients
from dualpath.triton_kernels.attention import launch_backward as triton
from dualpath.verify.draw import Draw


@keywords_of(AttentionCall)
def varlen_attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *,
    dlse: Tensor | None = None, **options: Unpack[BackwardOptions],
) -> Gradients:  # fmt: skip
    """The gradients of a `varlen_attention` call, for code that runs its own backward pass.

    `out` and `lse` may be those of attention over more keys than `k` has, as `merge_attention`
    returns them. `dk` and `dv` are then these keys' gradients, and `dq` is their term of a sum.

    Args:
        dout, dlse: The gradients of `out` and, if it has one, of `lse`.
        q, k, v: The forward call's operands, in FP16 or BF16.
        out, lse: Its results. `lse` is FP32, and laid out as `lse_layout` says.
        options: The forward call's. With `dropout`, they must include its `rng_state`.

    Returns:
        `(dq, dk, dv, dsinks)`, each contiguous and in its input's dtype. They are 0 in rows of no
        sequence. `dsinks` is None without `sinks`.
    """
    forward = AttentionCall(q, k, v, **options)
    return frontend.call(PACKED, BackwardCall(dout, out, lse, forward, dlse))


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *,
    dlse: Tensor | None = None, **options: Any,
) -> Gradients:  # fmt: skip
    """The gradients of the `attention` call with these options that gave `out` and `lse`."""
    forward = AttentionCall(q, k, v, **options)
    return frontend.call(DENSE, BackwardCall(dout, out, lse, forward, dlse))


def differentiate(
    forward: AttentionCall, saved: AttentionOutputs, upstream: AttentionOutputs, _: Collection[str]
) -> dict[str, Tensor | None]:
    assert saved.lse is not None
    dout = torch.zeros_like(saved.out) if upstream.out is None else upstream.out
    call = BackwardCall(dout, saved.out, saved.lse, forward, upstream.lse)
    gradients = frontend.call(DENSE if forward.dense else PACKED, call)
    return {"q": gradients.dq, "k": gradients.dk, "v": gradients.dv, "sinks": gradients.dsinks}


def _lower(call: BackwardCall) -> BackwardCall:
    forward = validate.lower(call.forward)
    if not forward.deterministic and tracing.replayed(torch.are_deterministic_algorithms_enabled)():
        forward = forward._replace(deterministic=True)
    return call._replace(forward=forward)


def _allocate(call: BackwardCall) -> Gradients:
    inputs = call.forward.q, call.forward.k, call.forward.v, call.forward.sinks
    return Gradients._make(None if x is None else x.new_empty(x.shape) for x in inputs)


_KERNELS = (
    kernels.cute("attention_backward_sm90", sm90, kernels.ON_HOPPER),
    kernels.cute(
        "attention_backward_sm80", sm80, kernels.OF_WARP_MMA, workloads=BACKWARD_WORKLOADS
    ),
    kernels.triton("attention_backward", triton.run),
    kernels.reference("attention_backward", reference.run),
)
_DIFFERENTIABLE = (
    "dout",
    "out",
    "lse",
    "dlse",
    "forward.q",
    "forward.k",
    "forward.v",
    "forward.sinks",
)


def _register(
    function: Callable[..., Gradients],
    validate_forward: Callable[[AttentionCall], AttentionCall],
    typical: Callable[..., dict[str, Any]],
    sample: Callable[[Draw], dict[str, Any]],
    variants: Sequence[dict[str, Any]],
) -> Op[BackwardCall, BackwardCall, Gradients]:
    with_results = functools.partial(
        samples.of_backward, function.__name__.removesuffix("_backward")
    )
    return library.register(
        Op(
            function,
            arguments=BackwardCall,
            outputs=Gradients,
            validate=lambda call: validate.backward(call, validate_forward),
            lower=_lower,
            allocate=_allocate,
            kernels=_KERNELS,
            gradient=Gradient(_DIFFERENTIABLE, no_second_derivative("attention")),
            flops=flops.backward,
            checks=Checks(
                tolerance.gradient_differences,
                typical=lambda device: with_results(typical(device), Draw(0, device)),
                sample=lambda draw: with_results(sample(draw), draw),
                variants=variants,
                values=lambda call: values.check(call.forward),
                miniature=backward_miniature,
            ),
        )
    )


PACKED = _register(
    varlen_attention_backward,
    validate.packed,
    samples.typical_packed,
    samples.packed,
    samples.PACKED_BACKWARD_VARIANTS,
)
DENSE = _register(
    attention_backward,
    validate.dense,
    samples.typical_dense,
    samples.dense,
    samples.DENSE_BACKWARD_VARIANTS,
)
