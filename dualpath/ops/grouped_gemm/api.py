"""Grouped GEMM: the public function, its gradients, and their declarations."""

import dataclasses
import math
from collections.abc import Collection

import torch
from torch import Tensor

from dualpath.formats import QuantizedTensor
from dualpath.ops import cut_gradient
from dualpath.ops.grouped_gemm import (
    kernel_lists,
    miniature,
    samples,
    sharding,
    tolerance,
    validate,
)
from dualpath.ops.grouped_gemm.arguments import (
    GemmArguments,
    QuantizedGradientArguments,
    lower,
    lower_gradient,
    stacked_shape,
)
from dualpath.ops.quantize.api import dequantize
from dualpath.runtime import frontend, library
from dualpath.runtime.registry import Checks, Gradient, Op
from dualpath.specs.grouped_gemm import (
    GemmCall,
    GemmOutputs,
    QuantizedGradientCall,
    WeightGradientCall,
)

_ONES = 8  # The fast kernels read rows of at least this many 16-bit values.


def grouped_gemm(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    offsets: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    columnwise: bool = False,
    out: Tensor | None = None,
    recipe: str | None = None,
) -> Tensor:
    """Multiplies each group of `a`'s rows by its own matrix, summing in FP32.

    Args:
        a: `(M, K)`, in BF16 or FP16. Or it is quantized rowwise like `b`, to MXFP8, NVFP4 or
            BlockFP8 with `(1, 128)` blocks.
        b: A tensor `(G, K, N)` of `a`'s dtype, in either memory order. Or weights `(G, N, K)`,
            quantized rowwise to MXFP8, MXFP4, NVFP4 or BlockFP8, which are used transposed.
        offsets: `(G,)` int32, on `a`'s device: the row where each group ends.
        out_dtype: If `a` is quantized, BF16 (the default) or FP16. Otherwise it is `a`'s dtype.
        bias: `(G, N)` in BF16, FP16 or FP32. It is added before the sums are rounded.
        columnwise: Multiplies a quantized `a` by the weights as they are, not transposed, from
            their columnwise buffers. That is the gradient of a layer's input.
        out: A buffer for the result. Such a call has no gradient.
        recipe: "blockfp8", "mxfp8" or "nvfp4". This GEMM and those of both gradients then run on
            operands in that format, each group quantized alone. `b` may then be FP32.

    Returns:
        `(M, N)`, with zeros in the rows past the last offset. Gradients flow to `bias`, and to
        whichever of `a` and `b` is a plain tensor. The backward pass raises if the other was
        quantized from a tensor that requires one.
    """
    args = GemmArguments(a, b, offsets, out_dtype, bias, columnwise, out)
    if recipe is not None:
        from dualpath.ops.recipes import grouped  # It is built on this module.

        return grouped.grouped_gemm(args, recipe)
    result = frontend.call(FORWARD, args).out
    if type(b) is QuantizedTensor and out is None:
        result = cut_gradient.tied(result, b)
        if type(a) is QuantizedTensor:
            result = cut_gradient.tied(result, a)
    return result


def grouped_gemm_weight_gradient(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over each group's rows, as the command line and dumps name this pass."""
    return frontend.call(WEIGHT_GRADIENT, WeightGradientCall(left, right, offsets)).out


def quantized_weight_gradient(
    left: QuantizedTensor, right: QuantizedTensor, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`left.T @ right` over each group's rows, from columnwise buffers of the same kind.

    The groups are the operands' own. Without any, the result is `(1, N, K)`.
    """
    return frontend.call(QUANTIZED_GRADIENT, QuantizedGradientArguments(left, right, out_dtype)).out


def sum_groups(rows: Tensor, offsets: Tensor) -> Tensor:
    """Each group's sum of 16-bit rows, which is the gradient of a bias.

    As a product with ones it has a fixed order of sums, and takes about the time to read the rows.
    """
    return grouped_gemm_weight_gradient(rows.new_ones(rows.shape[0], _ONES), rows, offsets)[:, 0]


def dequantize_stack(weights: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """Valid weights as `(G, N, K)`. They may have amaxes that `dequantize` alone doesn't take."""
    shape, amax = stacked_shape(weights), weights.rowwise_amax
    if amax is not None and weights.group_sizes is not None and amax.ndim == 2:
        # A group is decoded with one amax, so each run of its rows takes a pass.
        height, runs = shape[1] // amax.shape[1], []
        for index, column in enumerate(amax.unbind(1)):
            whole = dequantize(dataclasses.replace(weights, rowwise_amax=column), dtype)
            runs.append(whole.view(shape).narrow(1, index * height, height).clone())
        return torch.cat(runs, 1)
    if amax is not None and amax.ndim and weights.group_sizes is None and len(weights.shape) == 2:
        weights = dataclasses.replace(weights, shape=torch.Size(shape))
    return dequantize(weights, dtype).view(shape)


def _allocate(call: GemmCall) -> GemmOutputs:
    if call.out is not None:
        return GemmOutputs(call.out)
    _, rows, features, _ = call.extents
    return GemmOutputs(call.a.new_empty((rows, features), dtype=call.dtype))


def _allocate_quantized_gradient(call: QuantizedGradientCall) -> GemmOutputs:
    shape = call.groups, call.height, call.width
    return GemmOutputs(call.left.new_empty(shape, dtype=call.dtype))


def _allocate_gradient(call: WeightGradientCall) -> GemmOutputs:
    left, right, offsets = call
    return GemmOutputs(left.new_empty((offsets.shape[0], left.shape[1], right.shape[1])))


def _differentiate(
    args: GemmArguments, _: GemmOutputs, upstream: GemmOutputs, needed: Collection[str]
) -> dict[str, Tensor]:
    # The gradient of a sum is an expanded scalar, which the fast kernels don't read.
    a, b, offsets, dout, gradients = args.a, args.b, args.offsets, upstream.out.contiguous(), {}
    if "a" in needed:
        weights = dequantize_stack(b, dout.dtype) if isinstance(b, QuantizedTensor) else b.mT
        gradients["a"] = grouped_gemm(dout, weights, offsets)
    if "b" in needed and isinstance(a, Tensor):
        # It is made in the weights' own memory order, or autograd would copy it into that.
        if lower(args).by_column:
            gradients["b"] = grouped_gemm_weight_gradient(a, dout, offsets)
        else:
            gradients["b"] = grouped_gemm_weight_gradient(dout, a, offsets).mT
    if "bias" in needed and args.bias is not None:
        gradients["bias"] = sum_groups(dout, offsets).to(args.bias.dtype)
    return gradients


def _differentiate_gradient(
    call: WeightGradientCall, _: GemmOutputs, upstream: GemmOutputs, needed: Collection[str]
) -> dict[str, Tensor]:
    dout = upstream.out.contiguous()
    operands = {"left": (call.right, dout.mT), "right": (call.left, dout)}
    return {name: grouped_gemm(*operands[name], call.offsets) for name in needed}


FORWARD = library.register(
    Op[GemmArguments, GemmCall, GemmOutputs](
        grouped_gemm,
        arguments=GemmArguments,
        outputs=GemmOutputs,
        validate=validate.forward,
        lower=lower,
        allocate=_allocate,
        kernels=kernel_lists.FORWARD,
        writes="out",
        gradient=Gradient(("a", "b", "bias"), _differentiate),
        autocast=lambda _: ("a", "b"),
        flops=lambda call: 2 * math.prod(call.extents[1:]),
        splits=sharding.splits,
        prepare_shards=sharding.prepare,
        other_sizes=miniature.other_sizes,
        checks=Checks(
            tolerance.differences,
            samples.typical,
            samples.sample,
            samples.VARIANTS,
            tolerance.check_values,
            miniature=miniature.forward,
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
        kernels=kernel_lists.WEIGHT_GRADIENT,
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
QUANTIZED_GRADIENT = library.register(
    Op[QuantizedGradientArguments, QuantizedGradientCall, GemmOutputs](
        quantized_weight_gradient,
        arguments=QuantizedGradientArguments,
        outputs=GemmOutputs,
        validate=validate.quantized_gradient,
        lower=lower_gradient,
        allocate=_allocate_quantized_gradient,
        kernels=kernel_lists.QUANTIZED_GRADIENT,
        flops=lambda call: 2 * call.rows * call.height * call.width,
        checks=Checks(
            tolerance.differences,
            typical=samples.typical_quantized_gradient,
            sample=samples.sample_quantized_gradient,
            variants=samples.QUANTIZED_GRADIENT_VARIANTS,
            values=tolerance.check_gradient_values,
            miniature=miniature.quantized_gradient,
        ),
    )
)
