"""Grouped GEMM: the public function, its gradients, and their declarations."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from dualpath.cute_kernels.grouped_gemm.sm80 import launch as sm80
from dualpath.cute_kernels.grouped_gemm.sm90 import launch as sm90
from dualpath.formats import QuantizedTensor
from dualpath.ops import cut_gradient, kernels
from dualpath.ops.grouped_gemm import miniature, samples, sharding, tolerance, validate
from dualpath.ops.grouped_gemm.arguments import GemmArguments, lower
from dualpath.ops.quantize.api import dequantize
from dualpath.reference import grouped_gemm as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.registry import Checks, Gradient, Kernel, Op
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs, WeightGradientCall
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
        and `b` is a plain tensor. The backward pass raises if the other was quantized from a tensor
        that requires one.
    """
    out = frontend.call(FORWARD, GemmArguments(a, b, offsets, out_dtype)).out
    if type(b) is QuantizedTensor:
        out = cut_gradient.tied(out, b)
        if type(a) is QuantizedTensor:
            out = cut_gradient.tied(out, a)
    return out


def grouped_gemm_weight_gradient(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over each group's rows, as the command line and dumps name this pass."""
    return frontend.call(WEIGHT_GRADIENT, WeightGradientCall(left, right, offsets)).out


def _allocate(call: GemmCall) -> GemmOutputs:
    _, rows, features, _ = call.extents
    return GemmOutputs(call.a.new_empty((rows, features), dtype=call.dtype))


def _allocate_gradient(call: WeightGradientCall) -> GemmOutputs:
    left, right, offsets = call
    return GemmOutputs(left.new_empty((offsets.shape[0], left.shape[1], right.shape[1])))


def _differentiate(
    args: GemmArguments, _: GemmOutputs, upstream: GemmOutputs, needed: Collection[str]
) -> dict[str, Tensor]:
    # The gradient of a sum is an expanded scalar, which the fast kernels don't read.
    a, b, offsets, dout, gradients = args.a, args.b, args.offsets, upstream.out.contiguous(), {}
    if "a" in needed:
        if isinstance(b, QuantizedTensor):
            weights = dequantize(b, dout.dtype).view(args.weight_shape)
        else:
            weights = b.mT
        gradients["a"] = grouped_gemm(dout, weights, offsets)
    if "b" in needed and isinstance(a, Tensor):
        # It is made in the weights' own memory order, or autograd would copy it into that.
        if lower(args).by_column:
            gradients["b"] = grouped_gemm_weight_gradient(a, dout, offsets)
        else:
            gradients["b"] = grouped_gemm_weight_gradient(dout, a, offsets).mT
    return gradients


def _differentiate_gradient(
    call: WeightGradientCall, _: GemmOutputs, upstream: GemmOutputs, needed: Collection[str]
) -> dict[str, Tensor]:
    dout = upstream.out.contiguous()
    operands = {"left": (call.right, dout.mT), "right": (call.left, dout)}
    return {name: grouped_gemm(*operands[name], call.offsets) for name in needed}


def _kernels(
    name: str, run_triton: Callable[..., None], run_reference: Callable[..., None]
) -> tuple[Kernel, ...]:
    return (
        kernels.cute(f"{name}_sm90", sm90, kernels.ON_HOPPER),
        kernels.cute(f"{name}_sm80", sm80, kernels.ON_WARP_MMA_GPUS, mma="mma.sync"),
        kernels.triton(name, run_triton),
        kernels.reference(name, run_reference),
    )


FORWARD = library.register(
    Op[GemmArguments, GemmCall, GemmOutputs](
        grouped_gemm,
        arguments=GemmArguments,
        outputs=GemmOutputs,
        validate=validate.forward,
        lower=lower,
        allocate=_allocate,
        kernels=_kernels("grouped_gemm", triton.run, reference.run),
        gradient=Gradient(("a", "b"), _differentiate),
        autocast=lambda _: ("a", "b"),
        flops=lambda call: 2 * call.a.numel() * call.weights.shape[1],
        splits=sharding.splits,
        prepare_shards=sharding.prepare,
        checks=Checks(
            tolerance.differences,
            samples.typical,
            samples.sample,
            samples.VARIANTS,
            tolerance.check_values,
            miniature.forward,
        ),
    )
)
WEIGHT_GRADIENT = library.register(
    Op[WeightGradientCall, WeightGradientCall, GemmOutputs](
        grouped_gemm_weight_gradient,
        arguments=WeightGradientCall,
        outputs=GemmOutputs,
        validate=validate.weight_gradient,
        allocate=_allocate_gradient,
        kernels=_kernels("weight_gradient", triton.run_weight_gradient, reference.run),
        gradient=Gradient(("left", "right"), _differentiate_gradient),
        flops=lambda call: 2 * call.left.numel() * call.right.shape[1],
        checks=Checks(
            tolerance.differences,
            typical=samples.typical_weight_gradient,
            sample=samples.sample_weight_gradient,
            variants=samples.WEIGHT_GRADIENT_VARIANTS,
            values=tolerance.check_values,
            miniature=miniature.weight_gradient,
        ),
    )
)
