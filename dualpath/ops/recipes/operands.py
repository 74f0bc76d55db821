"""What the functions that take a recipe share: autocast, checks, and saving quantized tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import Format, QuantizedTensor
from dualpath.ops import cut_gradient
from dualpath.ops.checks import FLOATS, HALVES, check_shape, check_tensor, check_writable
from dualpath.ops.recipes.table import RECIPES, Recipe
from dualpath.runtime import frontend, torch_private
from dualpath.specs.grouped_gemm import GemmOutputs


def autocast(x: Any, weight: Any) -> Any:
    """Only `x` is cast. A weight is quantized from its own dtype, so it stays the parameter."""
    if not torch_private.any_autocast() or not isinstance(x, Tensor) or x.dtype not in FLOATS:
        return x
    if x.dtype in HALVES and getattr(weight, "dtype", x.dtype) == x.dtype:
        return x
    dtype = frontend.autocast_dtype(x.device.type)
    return x if dtype == torch.float32 else x.to(dtype)


def check_input(name: str, x: Any) -> None:
    if isinstance(x, Tensor) and x.dtype == torch.float32:
        raise TypeError(
            f"{name} has dtype {x.dtype}; with a recipe or quantized weights it must be "
            f"{HALVES[0]} or {HALVES[1]}. Cast it, or call under torch.autocast"
        )
    check_tensor(name, x, HALVES, None, name)


def check_weight(name: str, weight: Any, recipe: str, x: Any, like: str) -> None:
    if not isinstance(weight, QuantizedTensor):
        check_tensor(name, weight, FLOATS, x.device, like)
        return
    kind = type(RECIPES[recipe].weights.both)
    if not isinstance(weight.format, kind):
        raise TypeError(
            f"{name} is {type(weight.format).__name__}; with recipe {recipe!r} it must be "
            f"{kind.__name__} or a plain tensor"
        )
    if x.requires_grad and torch.is_grad_enabled() and weight.columnwise_data is None:
        raise ValueError(
            f"{name} has no columnwise data, which the gradient of {like} needs; quantize it with "
            "columnwise=True, or pass no recipe"
        )


def check_bias(name: str, bias: Any, shape: tuple[int, ...], x: Tensor, like: str) -> None:
    if bias is not None:
        check_tensor(name, bias, FLOATS, x.device, like)
        check_shape(name, bias, shape, "one value for each output")


def on_shards(op: Any, args: Any, run: Callable[[Any], Tensor], *tensors: object) -> Tensor:
    """`run(args)`. If one of `tensors` is a DTensor, it runs on shards, by the splits of `op`."""
    for each in tensors:
        if frontend.is_distributed(getattr(each, "rowwise_data", each)):
            from dualpath.runtime import sharding

            out: Tensor = sharding.run(op, args, lambda _, own: GemmOutputs(run(own))).out
            return out
    return run(args)


def finished(result: Tensor, out: Tensor | None, *weights: Tensor | QuantizedTensor) -> Tensor:
    """The result, copied to the caller's buffer if there is one."""
    if out is None:
        for weight in weights:
            if isinstance(weight, QuantizedTensor):
                result = cut_gradient.tied(result, weight)
        return result
    check_tensor("out", out, (result.dtype,), result.device, "the result")
    check_shape("out", out, tuple(result.shape), "that of the result")
    check_writable("out", out)
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out can't be used with gradients; call under torch.no_grad()")
    return out.copy_(result)


def cast(tensor: Tensor, recipe: Recipe) -> Tensor:
    return tensor if recipe.dtype in (None, tensor.dtype) else tensor.to(recipe.dtype)


def columnwise_parts(qt: QuantizedTensor) -> tuple[Tensor | None, ...]:
    """What autograd saves of an operand of the weight gradient."""
    return qt.columnwise_data, qt.columnwise_scales, qt.columnwise_amax, qt.group_sizes


def from_columnwise(fmt: Format, shape: torch.Size, *parts: Tensor | None) -> QuantizedTensor:
    data, scales, amax, sizes = parts
    return QuantizedTensor(
        fmt,
        shape,
        columnwise_data=data,
        columnwise_scales=scales,
        columnwise_amax=amax,
        group_sizes=sizes,
    )
