"""A mixture-of-experts layer: the public function, its backward pass, and their declarations."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from dualpath.cute_kernels.grouped_gemm.moe.decode import launch as decode
from dualpath.cute_kernels.grouped_gemm.moe.sm80 import launch as sm80
from dualpath.cute_kernels.grouped_gemm.moe.sm90 import launch as sm90
from dualpath.formats import QuantizedTensor
from dualpath.ops import cut_gradient, kernels
from dualpath.ops.grouped_gemm.api import dequantize_stack
from dualpath.ops.moe import samples, sharding, tolerance, validate
from dualpath.ops.moe.arguments import (
    MoeArguments,
    MoeBackwardArguments,
    Weights,
    lower,
    lower_backward,
)
from dualpath.ops.moe.miniature import miniature, other_sizes
from dualpath.ops.moe.workloads import WORKLOADS
from dualpath.ops.quantize.arguments import GatedParameters
from dualpath.reference import moe as reference
from dualpath.runtime import frontend, library, records
from dualpath.runtime.autograd import no_second_derivative
from dualpath.runtime.registry import Checks, Gradient, Kernel, Op
from dualpath.specs.moe import MoeBackwardCall, MoeCall, MoeGradients, MoeOutputs, Projection
from dualpath.triton_kernels.grouped_gemm.moe import launch as triton_launch

DIFFERENTIABLE = ("x", "up", "down", "expert_weights", "up_bias", "down_bias")


def moe(
    x: Tensor,
    up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recipe: str | None = None,
    out: Tensor | None = None,
    **params: Unpack[GatedParameters],
) -> Tensor:
    """Sends each token through its chosen experts, and adds up their weighted results.

    An expert computes `gated_activation(x @ up.T + up_bias) @ down.T + down_bias`. The result is
    the same on every run, and nothing is read on the host.

    Args:
        x: `(T, H)`, in BF16 or FP16.
        up, down: `(E, 2I, H)` and `(E, H, I)`. Each has `x`'s dtype, in either memory order, or is
            quantized rowwise and decoded on chip.
        expert_ids: `(T, K)`, int32 or int64. An id outside 0..E-1 adds nothing, as for an expert
            on another rank. A repeated id counts each time.
        expert_weights: `(T, K)`, in FP32, BF16 or FP16.
        activation: A kind of `gated_activation`. The gate is the first half of `up`'s rows.
        up_bias, down_bias: `(E, 2I)` and `(E, H)`, in FP32, BF16 or FP16.
        recipe: "blockfp8", "mxfp8" or "nvfp4". Both passes' GEMMs then run on operands in that
            format, and the preactivation is saved in FP8. `up` and `down` may then be FP32.
        out: Where to write. A call that needs gradients can't have it.
        **params: As for `gated_activation`. `interleave=1` is for a gate in the even rows.

    Returns:
        `(T, H)`. Gradients flow to every plain floating-point argument.
    """
    args = MoeArguments(
        x, up, down, expert_ids, expert_weights, activation, up_bias, down_bias, out, **params
    )
    if recipe is not None:
        from dualpath.ops.recipes import moe as with_recipe  # It is built on this module.

        return with_recipe.moe(args, recipe)
    result = frontend.call(FORWARD, args).out
    if type(up) is QuantizedTensor and out is None:
        result = cut_gradient.tied(result, up)
    if type(down) is QuantizedTensor and out is None:
        result = cut_gradient.tied(result, down)
    return result


def moe_backward(dout: Tensor, preactivation: Tensor, **arguments: Any) -> MoeGradients:
    """The gradients of `moe(**arguments)`, as the command line and dumps name this pass."""
    given = {"dout": dout, "preactivation": preactivation, **arguments}
    return frontend.call(BACKWARD, records.from_arguments(MoeBackwardArguments, given))


def _allocate(call: MoeCall) -> MoeOutputs:
    x = call.x
    return MoeOutputs(
        x.new_empty(x.shape) if call.out is None else call.out,
        x.new_empty((call.rows, 2 * call.inner)) if call.keeps_preactivation else None,
    )


def _allocate_gradients(call: MoeBackwardCall) -> MoeGradients:
    forward, wanted = call.forward, call.wanted
    return MoeGradients(
        dx=_like(forward.x) if wanted.dx else None,
        dup=_like_weights(forward.up) if wanted.dup else None,
        ddown=_like_weights(forward.down) if wanted.ddown else None,
        dexpert_weights=forward.expert_weights.new_empty(forward.expert_weights.shape),
        dup_bias=_like(forward.up.bias) if wanted.dbiases else None,
        ddown_bias=_like(forward.down.bias) if wanted.dbiases else None,
    )


def _like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)


def _like_weights(projection: Projection) -> Tensor:
    """It has the weights' own memory order, or autograd would copy it into that."""
    weights, (experts, rows, columns) = projection.weights, projection.weights.shape
    if projection.by_column:
        return weights.new_empty_strided(weights.shape, (rows * columns, 1, rows))
    return weights.new_empty((experts, rows, columns))


def _differentiate(
    args: MoeArguments, saved: MoeOutputs, upstream: MoeOutputs, needed: Collection[str]
) -> dict[str, Tensor | None]:
    assert saved.preactivation is not None
    backward = MoeBackwardArguments(
        # The gradient of a sum is an expanded scalar, which the fast kernels don't read.
        dout=upstream.out.contiguous(),
        preactivation=saved.preactivation,
        forward=args._replace(up=_plain(args, args.up), down=_plain(args, args.down)),
        dx="x" in needed,
        dup="up" in needed,
        ddown="down" in needed,
        dbiases="up_bias" in needed or "down_bias" in needed,
    )
    return dict(zip(DIFFERENTIABLE, frontend.call(BACKWARD, backward), strict=True))


def _plain(args: MoeArguments, weights: Weights) -> Tensor:
    return weights if isinstance(weights, Tensor) else dequantize_stack(weights, args.x.dtype)


def _flops(call: MoeCall) -> int:
    """Those of a GEMM with `down`. One with `up` has twice as many."""
    return 2 * call.rows * call.x.shape[1] * call.inner


def _backward_flops(call: MoeBackwardCall) -> int:
    wanted = call.wanted
    return _flops(call.forward) * (1 + wanted.ddown + 2 * wanted.dx + 2 * wanted.dup)


def _for_many_tokens(name: str) -> tuple[Kernel, Kernel]:
    return (
        kernels.cute(f"{name}_sm90", sm90, kernels.ON_HOPPER),
        kernels.cute(f"{name}_sm80", sm80, kernels.OF_WARP_MMA, workloads=WORKLOADS),
    )


FORWARD = library.register(
    Op[MoeArguments, MoeCall, MoeOutputs](
        moe,
        arguments=MoeArguments,
        outputs=MoeOutputs,
        validate=validate.forward,
        lower=lower,
        allocate=_allocate,
        kernels=(
            kernels.cute("moe_decode", decode, kernels.ON_NVIDIA_GPUS, may_hang=False),
            *_for_many_tokens("moe"),
            kernels.triton("moe", triton_launch.run),
            kernels.reference("moe", reference.run),
        ),
        writes="out",
        gradient=Gradient(DIFFERENTIABLE, _differentiate, {"preactivation": "keeps_preactivation"}),
        autocast=lambda _: ("x", "up", "down"),
        flops=lambda call: 3 * _flops(call),
        splits=sharding.splits,
        other_sizes=other_sizes,
        checks=Checks(
            tolerance.differences,
            typical=samples.typical,
            sample=samples.sample,
            variants=samples.VARIANTS,
            values=validate.check_values,
            miniature=miniature,
        ),
    )
)
BACKWARD = library.register(
    Op[MoeBackwardArguments, MoeBackwardCall, MoeGradients](
        moe_backward,
        arguments=MoeBackwardArguments,
        outputs=MoeGradients,
        validate=validate.backward,
        lower=lower_backward,
        allocate=_allocate_gradients,
        kernels=(
            *_for_many_tokens("moe_backward"),
            kernels.triton("moe_backward", triton_launch.run_backward),
            kernels.reference("moe_backward", reference.run_backward),
        ),
        gradient=Gradient(
            ("dout", "preactivation", *(f"forward.{name}" for name in DIFFERENTIABLE)),
            no_second_derivative("moe"),
        ),
        flops=_backward_flops,
        checks=Checks(
            tolerance.gradient_differences,
            typical=samples.typical_backward,
            sample=samples.sample_backward,
            variants=samples.BACKWARD_VARIANTS,
            miniature=miniature,
        ),
    )
)
