"""Argument checks that the op families share. Each names the argument, its value and the need."""

import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from dualpath.runtime.schema import SymbolicFloat
from dualpath.runtime.stand_ins import TracedNumber
from dualpath.specs.activations import FLOAT32_MAX

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INTEGERS = (torch.int32, torch.int64)


def check_tensor(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None, like: str
) -> None:
    """`like` names the tensor that decides the device, and the dtype if only one is allowed."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.dtype not in dtypes:
        needed = " or ".join(str(dtype) for dtype in dtypes) + (
            f", like {like}" if len(dtypes) == 1 else ""
        )
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {needed}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}, like {like}")


def check_fixed_dtype(
    name: str, value: Any, dtype: torch.dtype, device: torch.device | None, like: str
) -> None:
    """For a tensor that has the device of `like`, but a dtype of its own."""
    if isinstance(value, Tensor) and value.dtype != dtype:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {dtype}")
    check_tensor(name, value, (dtype,), device, like)


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], why: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}: {why}")


def check_writable(name: str, buffer: Tensor) -> None:
    """Like torch, this finds an expanded view and no subtler overlap."""
    for size, stride in zip(buffer.shape, buffer.stride(), strict=True):
        if stride == 0 and size > 1 and buffer.numel() > 0:
            raise ValueError(
                f"{name} has strides {buffer.stride()}; its elements must not share memory"
            )


def check_out_like(out: Any, name: str, x: Tensor) -> None:
    """For a result with the shape and dtype of the operand `x`, which is called `name`."""
    check_tensor("out", out, (x.dtype,), x.device, name)
    check_shape("out", out, tuple(x.shape), f"that of {name}")
    check_writable("out", out)


def check_page_table(table: Any, batch: int, device: torch.device, like: str) -> None:
    check_tensor("page_table", table, INTEGERS, device, like)
    if table.ndim != 2 or table.shape[0] != batch:
        raise ValueError(
            f"page_table has shape {tuple(table.shape)}; it must be ({batch}, pages per sequence)"
        )


def refuse_gradients(call: object, names: tuple[str, ...], why: str) -> None:
    """Fields that hold None or a `QuantizedTensor` pass."""
    for name in names if torch.is_grad_enabled() else ():
        tensor = getattr(call, name)
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise ValueError(
                f"{name} requires grad, but {why}; detach it, or call under torch.no_grad()"
            )


def check_choice(name: str, value: Any, choices: tuple[str, str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be {choices[0]!r} or {choices[1]!r}")


def integer(name: str, value: Any) -> Any:
    if isinstance(value.value if isinstance(value, TracedNumber) else value, (int, torch.SymInt)):
        return value
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be an int or None")
    return operator.index(value)


def number(name: str, value: Any, negative: str | None = None) -> Any:
    """`value` as a float. If it may not be negative, `negative` says what it must be instead."""
    if isinstance(value, SymbolicFloat):
        return value  # It is checked when the compiled code runs.
    if not isinstance(value, (float, int, torch.SymFloat, TracedNumber, numbers.Real)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a Python number")
    converted = value * 1.0 if isinstance(value, TracedNumber) else float(value)
    if not -FLOAT32_MAX <= converted <= FLOAT32_MAX:
        raise ValueError(f"{name} is {converted}; it must be finite in FP32")
    if negative and converted < 0:
        raise ValueError(f"{name} is {converted}; it must {negative}")
    return converted
