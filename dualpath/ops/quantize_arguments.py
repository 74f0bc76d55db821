"""Turns the quantization family's public arguments into validated calls, and back."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.formats import MXFP8, BlockFP8, Encoding, QuantizedTensor, buffers
from dualpath.ops.checks import check_shape, check_tensor, integer, number
from dualpath.specs.activations import GATED_KINDS, PARAMETERS, PLAIN_KINDS, Activation
from dualpath.specs.quantize import MAX_EXTENT, DequantizeCall, FusedCall

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_IDENTITY = Activation()
# Kernels multiply by 2 * log2(e) / beta and by 2 * beta, in FP32.
_BETA_RANGE = (2.0**-100, 2.0**100)


def quantize(x: Any, fmt: Any, group_sizes: Any, with_amax: Any) -> FusedCall:
    if group_sizes is not None:
        raise UnsupportedError("group_sizes was given, but grouped quantization is not supported")
    return _call(_matrix("x", x), None, _IDENTITY, _encoding(fmt), with_amax)


def fake_quantize(x: Any, fmt: Any) -> FusedCall:
    encoding = _encoding(fmt)
    encoding = encoding._replace(columnwise=not encoding.rowwise, swizzle=False)
    return FusedCall(_matrix("x", x), None, _IDENTITY, encoding, True, False, False)


def activation(x: Any, kind: Any, fmt: Any, with_amax: Any) -> FusedCall:
    _check_kind(kind, PLAIN_KINDS)
    return _call(_matrix("x", x), None, Activation(kind), _optional(fmt), with_amax)


def activation_backward(
    dy: Any, x: Any, kind: Any, fmt: Any, dbias: Any, with_amax: Any
) -> FusedCall:
    _check_kind(kind, (*PLAIN_KINDS, "identity"))
    if kind == "identity" and x is None:
        x = dy
    matrix = _matrix("dy" if x is dy else "x", x)
    gradient = _gradient(dy, x, x.shape[-1])
    if kind == "identity":
        return _call(gradient, None, _IDENTITY, _optional(fmt), with_amax, bool(dbias))
    return _call(matrix, gradient, Activation(kind), _optional(fmt), with_amax, bool(dbias))


def gated_activation(
    x: Any, kind: Any, fmt: Any, with_amax: Any, params: dict[str, Any]
) -> FusedCall:
    matrix = _matrix("x", x)
    return _call(matrix, None, _gated(kind, params, x.shape[-1]), _optional(fmt), with_amax)


def gated_activation_backward(
    dy: Any, x: Any, kind: Any, fmt: Any, with_amax: Any, params: dict[str, Any]
) -> FusedCall:
    matrix = _matrix("x", x)
    gated = _gated(kind, params, x.shape[-1])
    return _call(matrix, _gradient(dy, x, x.shape[-1] // 2), gated, _optional(fmt), with_amax)


def dequantize(qt: Any, dtype: Any, columnwise: Any) -> DequantizeCall:
    if not isinstance(qt, QuantizedTensor):
        raise TypeError(f"qt is a {type(qt).__name__}; it must be a QuantizedTensor")
    if dtype not in DTYPES:
        raise TypeError(f"dtype is {dtype}; it must be {' or '.join(map(str, DTYPES))}")
    direction, encoding = "columnwise" if columnwise else "rowwise", _encoding(qt.format)
    data, scales = getattr(qt, f"{direction}_data"), getattr(qt, f"{direction}_scales")
    if data is None:
        raise ValueError(f"qt has no {direction} data; pass columnwise={not columnwise}")
    rows = math.prod(qt.shape[:-1])
    _check_extents("qt", rows, qt.shape[-1])
    expected, dense = buffers(encoding, rows, qt.shape[-1], bool(columnwise)), []
    for part, tensor, buffer in zip(("data", "scales"), (data, scales), expected, strict=True):
        name = f"qt.{direction}_{part}"
        check_tensor(
            name, tensor, (buffer.dtype,), getattr(data, "device", None), "a quantized one"
        )
        check_shape(name, tensor, buffer.shape, f"the format's, for shape {tuple(qt.shape)}")
        dense.append(tensor.T.contiguous().T if buffer.column_major else tensor.contiguous())
    return DequantizeCall(dense[0].detach(), dense[1].detach(), encoding, bool(columnwise), dtype)


def public(name: str, call: FusedCall) -> dict[str, Any]:
    """Arguments of the function called `name` that give `call`."""
    function, given = call.activation.function, dict[str, Any](x=call.x)
    if call.encoding is not None:
        given["fmt"] = call.encoding.format
    if name.endswith("backward"):
        given["dy"] = call.x if call.dy is None else call.dy
    if call.activation.gated:
        given["kind"] = next(kind for kind, first in GATED_KINDS.items() if first == function)
        given |= {key: getattr(call.activation, key) for key in PARAMETERS.get(function, ())}
        given["interleave"] = call.activation.interleave or None
    elif "activation" in name:
        given["kind"] = function
    return given | {
        key: True for key, wanted in (("dbias", call.dbias), ("with_amax", call.amax)) if wanted
    }


def public_dequantize(call: DequantizeCall) -> dict[str, Any]:
    tensors = (None, None, call.data, call.scales) if call.columnwise else (call.data, call.scales)
    qt = QuantizedTensor(call.encoding.format, torch.Size(call.shape), *tensors)
    return {"qt": qt, "dtype": call.dtype, "columnwise": call.columnwise}


def _call(
    x: Tensor,
    dy: Tensor | None,
    function: Activation,
    encoding: Encoding | None,
    with_amax: Any,
    dbias: bool = False,
) -> FusedCall:
    if with_amax and encoding is None:
        raise ValueError("with_amax needs a format, because the amax is part of a QuantizedTensor")
    return FusedCall(x, dy, function, encoding, False, bool(with_amax), dbias)


def _matrix(name: str, tensor: Any) -> Tensor:
    check_tensor(name, tensor, DTYPES, None, name)
    if tensor.ndim == 0:
        raise ValueError(f"{name} has shape (); it must have at least one dimension")
    # This copies only if no single stride steps through all the leading dimensions.
    matrix: Tensor = tensor if tensor.ndim == 2 else tensor[None].flatten(0, -2)
    _check_extents(name, *matrix.shape)
    return matrix


def _check_extents(name: str, rows: int, columns: int) -> None:
    if rows > MAX_EXTENT or columns > MAX_EXTENT:
        raise ValueError(f"{name} has {rows} rows of {columns}; the most of either is {MAX_EXTENT}")


def _gradient(dy: Any, x: Tensor, columns: int) -> Tensor:
    check_tensor("dy", dy, (x.dtype,), x.device, "x")
    check_shape("dy", dy, (*x.shape[:-1], columns), "that of the forward result")
    return _matrix("dy", dy)


def _encoding(fmt: Any) -> Encoding:
    if not isinstance(fmt, (MXFP8, BlockFP8)):
        raise TypeError(f"fmt is {fmt!r}; it must be a format, such as MXFP8() or BlockFP8()")
    return Encoding.of(fmt)


def _optional(fmt: Any) -> Encoding | None:
    return None if fmt is None else _encoding(fmt)


def _check_kind(kind: Any, kinds: Collection[str]) -> None:
    if not isinstance(kind, str) or kind not in kinds:
        raise ValueError(f"kind is {kind!r}; it must be one of {', '.join(kinds)}")


def _gated(kind: Any, params: dict[str, Any], width: int) -> Activation:
    _check_kind(kind, GATED_KINDS)
    if width % 2:
        raise ValueError(f"x has {width} columns; a gated activation needs an even number")
    function, values = GATED_KINDS[kind], {}
    accepted = (*PARAMETERS.get(function, ()), "interleave")
    for name, value in params.items():
        if name not in accepted:
            raise TypeError(f"{kind} has no parameter {name}; it takes {', '.join(accepted)}")
        if name != "interleave":
            values[name] = _parameter(name, value)
    interleave = params.get("interleave")
    if interleave is not None:
        interleave = integer("interleave", interleave)
        if interleave < 1 or width // 2 % interleave:
            raise ValueError(
                f"interleave is {interleave}; it must be a positive divisor of {width // 2}, "
                "half of x's columns, or None for two halves"
            )
    return Activation(function, True, int(interleave or 0), **values)


def _parameter(name: str, value: Any) -> float:
    parameter = number(name, value)
    if name == "limit" and parameter < 0:
        raise ValueError(f"limit is {parameter}; it must not be negative")
    if name.startswith("beta") and not _BETA_RANGE[0] <= parameter <= _BETA_RANGE[1]:
        raise ValueError(f"{name} is {parameter}; it must be positive, from 2^-100 to 2^100")
    return parameter
