"""The three GEMMs of a linear layer, dense or grouped, on quantized operands."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.formats import NVFP4, QuantizedTensor
from dualpath.ops.grouped_gemm.api import sum_groups
from dualpath.ops.quantize.api import activation_backward, quantize
from dualpath.ops.recipes import operands
from dualpath.ops.recipes.composite import Composite, Forward, Gradients
from dualpath.ops.recipes.table import RECIPES
from dualpath.ops.recipes.weights import Weight, plain_part

# Transposed data has lines as long as the row count, and fast kernels need them 16-byte aligned.
_ALIGNED_ROWS = 32


class Arguments(NamedTuple):
    x: Tensor  # (M, K)
    weight: Tensor | QuantizedTensor  # (G, N, K), or (N, K) without offsets
    out_dtype: torch.dtype
    offsets: Tensor | None = None
    bias: Tensor | None = None  # (G, N), or (N,) without offsets


class _Layer(NamedTuple):
    """What the backward pass needs beside tensors."""

    weight: Weight
    needed: Collection[str]
    shape: torch.Size
    dtype: torch.dtype
    is_dense: bool


def one_group(x: Tensor) -> Tensor:
    """The offsets, and the sizes, that put all of a matrix's rows in one group."""
    return x.new_full((1,), x.shape[0], dtype=torch.int32)


def _forward(args: Arguments, name: str, needed: Collection[str]) -> Forward:
    x, recipe, bias, offsets = args.x, RECIPES[name], args.bias, args.offsets
    weight, plain = Weight.of(args.weight, name, "weight" in needed), plain_part(args.weight)
    if offsets is None:
        offsets, bias, rows = one_group(x), None if bias is None else bias[None], x.shape[0]
        # A group's lines are padded. A symbolic count takes that way too, so as to add no guard.
        is_aligned = isinstance(rows, int) and rows % _ALIGNED_ROWS == 0
        sizes = offsets if weight.is_trained and not is_aligned else None
    else:
        sizes = pad(offsets, (1, 0)).cummax(0).values.diff()
    fmt = recipe.activations.pick(True, weight.is_trained)
    quantized = quantize(operands.cast(x, recipe), fmt, group_sizes=sizes)
    out = weight.forward(quantized, plain, offsets, bias, args.out_dtype)
    layer = _Layer(weight, needed, x.shape, x.dtype, args.offsets is None)
    saved = plain if "x" in needed else None, offsets, *operands.columnwise_parts(quantized)
    return Forward(out, saved, functools.partial(_backward, layer))


def _backward(
    layer: _Layer, dout: Tensor, plain: Tensor | None, offsets: Tensor, *parts: Tensor | None
) -> Gradients:
    weight, needed, sizes = layer.weight, layer.needed, parts[-1]
    recipe = RECIPES[weight.recipe]
    # The gradient of a sum is an expanded scalar, which the fast kernels don't read.
    dout, gradients = dout.contiguous(), {}
    if "x" in needed or weight.is_trained:
        fmt = recipe.gradients.pick("x" in needed, weight.is_trained)
        if "bias" in needed and sizes is None and not isinstance(fmt, NVFP4):
            dy, gradients["bias"] = activation_backward(dout, None, "identity", fmt, dbias=True)
        else:
            dy = quantize(operands.cast(dout, recipe), fmt, group_sizes=sizes)
    if "x" in needed:
        gradients["x"] = weight.input_gradient(dy, plain, offsets, layer.dtype)
    if weight.is_trained:
        x = operands.from_columnwise(recipe.activations.columnwise, layer.shape, *parts)
        gradient = weight.gradient(dy, x, layer.dtype)
        gradients["weight"] = gradient[0] if layer.is_dense else gradient
    if "bias" in needed and "bias" not in gradients:
        gradients["bias"] = dout.sum(0) if layer.is_dense else sum_groups(dout, offsets)
    return gradients


multiply = Composite("recipe_gemm", Arguments, ("x", "weight", "bias"), _forward)
