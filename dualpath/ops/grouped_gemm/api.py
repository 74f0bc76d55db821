"""Grouped GEMM: the public function, its gradients, and their registration."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath import dispatch
from dualpath.cute_kernels.grouped_gemm.sm80 import launch as launch_sm80
from dualpath.cute_kernels.grouped_gemm.sm90 import launch as launch_sm90
from dualpath.cute_kernels.jit import cache
from dualpath.formats import QuantizedTensor
from dualpath.ops.grouped_gemm import miniature, samples
from dualpath.ops.grouped_gemm import tolerance as debug
from dualpath.ops.grouped_gemm import validate as arguments
from dualpath.ops.quantize.api import dequantize
from dualpath.ops.tensors import needs_torch_dispatch
from dualpath.reference import accepts_all
from dualpath.reference import grouped_gemm as reference
from dualpath.runtime import registry, settings
from dualpath.runtime.registry import Kernel, Op
from dualpath.runtime.settings import Overrides
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs, Storage, WeightGradientCall
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.grouped_gemm import launch as triton


def grouped_gemm(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    offsets: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiplies each group of `a`'s rows by its own matrix, summing in FP32.

    Args:
        a: `(M, K)`, in BF16 or FP16; or BlockFP8 with `(1, 128)` blocks, if `b` is BlockFP8.
        b: A tensor `(G, K, N)` of `a`'s dtype, in either memory order. Or weights `(G, N, K)`,
            quantized rowwise to MXFP8, NVFP4 or BlockFP8, which are used transposed.
        offsets: `(G,)` int32, on `a`'s device: the row where each group ends.
        out_dtype: For BlockFP8, BF16 (the default) or FP16. Otherwise the result has `a`'s dtype.

    Returns:
        `(M, N)`, with zeros in the rows past the last offset. Gradients flow to whichever of `a`
        and `b` is a plain tensor.
    """
    call = arguments.forward(a, b, offsets, out_dtype)
    if needs_torch_dispatch(call.a, call.weights, call.offsets):
        return _through_torch(call, settings.current_overrides())
    out: Tensor = dispatch.run(_FORWARD, call).out
    return out


def grouped_gemm_weight_gradient(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over each group's rows, as the command line and dumps name this pass."""
    call = arguments.weight_gradient(left, right, offsets)
    out: Tensor = dispatch.run(_WEIGHT_GRADIENT, call).out
    return out


def _allocate(call: GemmCall) -> GemmOutputs:
    return GemmOutputs(call.a.new_empty(call.extents[1:3], dtype=call.dtype))


def _allocate_gradient(call: WeightGradientCall) -> GemmOutputs:
    left, right, offsets = call
    return GemmOutputs(left.new_empty(offsets.shape[0], left.shape[1], right.shape[1]))


def _through_torch(call: GemmCall, overrides: Overrides) -> Tensor:
    out: Tensor = _grouped_gemm(*call[:3], *call[5:], call.dtype, *call.storage, *overrides)
    return out


def _unpack(traced: Sequence[Any]) -> tuple[GemmCall, Overrides]:
    dtype, *storage, path, cross_check = traced[7:]
    a, weights, offsets = traced[:3]
    call = GemmCall(a, weights, offsets, dtype, Storage(*storage), *traced[3:7])
    return call, (path, cross_check)


@torch.library.custom_op(
    "dualpath::_grouped_gemm",
    mutates_args=(),
    schema=(
        "(Tensor a, Tensor weights, Tensor offsets, Tensor? a_scales, Tensor? weight_scales, "
        "Tensor? amax, Tensor? group_sizes, ScalarType dtype, str kind, bool swizzled, "
        "bool a_e5m2, bool b_e5m2, str? path, bool? cross_check) -> Tensor"
    ),
)
def _grouped_gemm(*traced: Any) -> Tensor:
    call, overrides = _unpack(traced)
    with settings.overridden(*overrides):
        out: Tensor = dispatch.run(_FORWARD, call).out
    return out


@torch.library.custom_op("dualpath::_grouped_gemm_weight_gradient", mutates_args=())
def _weight_gradient(
    left: Tensor, right: Tensor, offsets: Tensor, path: str | None, cross_check: bool | None
) -> Tensor:
    with settings.overridden(path, cross_check):
        return grouped_gemm_weight_gradient(left, right, offsets)


_grouped_gemm.register_fake(lambda *traced: _allocate(_unpack(traced)[0]).out)
_weight_gradient.register_fake(
    lambda *traced: _allocate_gradient(WeightGradientCall(*traced[:3])).out
)


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


def _differentiate(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
    call, overrides = _unpack((*ctx.saved_tensors, *ctx.options))
    # The gradient of a sum is an expanded scalar, which the fast kernels don't read.
    a, weights, offsets, dout = *call[:3], dout.contiguous()
    da = dweights = None
    if ctx.needs_input_grad[0]:
        if call.storage.decoded:
            with settings.overridden(*overrides):
                weights = dequantize(arguments.quantized_weights(call), call.dtype)
        da = _through_torch(GemmCall(dout, weights.mT, offsets, call.dtype), overrides)
    if ctx.needs_input_grad[1]:
        # In the weights' own memory order, or autograd would copy it into that.
        if call.by_column:
            dweights = _weight_gradient(a, dout, offsets, *overrides).mT
        else:
            dweights = _weight_gradient(dout, a, offsets, *overrides)
    return da, dweights, *[None] * 12


def _remember_operands(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.overrides = tuple(inputs[3:])


def _differentiate_gradient(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    (left, right, offsets), upstream = ctx.saved_tensors, upstream.contiguous()
    calls = (
        GemmCall(right, upstream, offsets, left.dtype),
        GemmCall(left, upstream.mT, offsets, left.dtype),
    )
    gradients = (
        _through_torch(call, ctx.overrides) if needed else None
        for call, needed in zip(calls, ctx.needs_input_grad, strict=False)
    )
    return *gradients, None, None, None


_grouped_gemm.register_autograd(_differentiate, setup_context=_remember)
_weight_gradient.register_autograd(_differentiate_gradient, setup_context=_remember_operands)


def _kernels(
    name: str, run_triton: Callable[..., None], run_reference: Callable[..., None]
) -> tuple[Kernel, ...]:
    def cute(suffix: str, launch: Any, mma: str | None = None) -> Kernel:
        rules = launch.objections, launch.run, cache.unavailable
        return Kernel("cute", f"cute_{name}_{suffix}", *rules, mma, launch.build, launch.builds)

    return (
        cute("sm90", launch_sm90),
        cute("sm80", launch_sm80, "mma.sync"),
        Kernel("triton", f"triton_{name}", runtime.objections, run_triton, runtime.unavailable),
        Kernel("reference", f"reference_{name}", accepts_all, run_reference),
    )


_FORWARD = registry.register(
    Op(
        function=grouped_gemm,
        kernels=_kernels("grouped_gemm", triton.run, reference.run),
        prepare=lambda given: arguments.forward(**given),
        arguments=arguments.public,
        allocate=_allocate,
        differences=debug.differences,
        miniature=miniature.forward,
        typical=samples.typical,
        sample=samples.sample,
        check_values=debug.check_values,
    )
)
_WEIGHT_GRADIENT = registry.register(
    Op(
        function=grouped_gemm_weight_gradient,
        kernels=_kernels("weight_gradient", triton.run_weight_gradient, reference.run),
        prepare=lambda given: arguments.weight_gradient(**given),
        arguments=WeightGradientCall._asdict,
        allocate=_allocate_gradient,
        differences=debug.differences,
        miniature=miniature.weight_gradient,
        typical=samples.typical_weight_gradient,
        sample=samples.sample_weight_gradient,
        check_values=debug.check_values,
    )
)
