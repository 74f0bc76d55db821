"""Turns the quantization family's public arguments into validated calls, and back."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FORMATS, NVFP4, Format, QuantizedTensor, encoding_of
from dualpath.ops.checks import check_shape, check_tensor, integer, number
from dualpath.specs.activations import GATED_KINDS, PARAMETERS, PLAIN_KINDS, Activation
from dualpath.specs.buffers import GROUP_PADDING, buffers, laid_out
from dualpath.specs.encoding import Encoding
from dualpath.specs.quantize import MAX_EXTENT, DequantizeCall, FusedCall

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_STORED_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_IDENTITY = Activation()
# Kernels multiply by 2 * log2(e) / beta and by 2 * beta, in FP32.
_BETA_RANGE = (2.0**-100, 2.0**100)


def quantize(
    x: Any, fmt: Any, group_sizes: Any, with_amax: Any, amax: Any, rng_state: Any
) -> FusedCall:
    call = _call(_matrix("x", x), None, _IDENTITY, _encoding(fmt), with_amax)
    if group_sizes is not None:
        _check_group_sizes("group_sizes", group_sizes, call.x.shape[0], call.x.device, "x")
        call = call._replace(group_sizes=group_sizes)
    if amax is not None:
        call = call._replace(given_amax=_given_amax(amax, call, fmt))
    if rng_state is not None:
        if not encoding_of(fmt).stochastic:
            raise ValueError(f"rng_state was given, but {fmt} does not round stochastically")
        check_tensor("rng_state", rng_state, (torch.int64,), call.x.device, "x")
        check_shape("rng_state", rng_state, (2,), "a seed and an offset")
        call = call._replace(rng_state=rng_state.contiguous())
    return call


def amax(x: Any, fmt: Any, group_sizes: Any) -> FusedCall:
    call, encoding = quantize(x, fmt, group_sizes, False, None, None), _encoding(fmt)
    if not encoding.tensor_scale:
        raise ValueError(f"fmt is {fmt}; only NVFP4 takes an amax. For this format use with_amax")
    return call._replace(encoding=encoding.amax_only)


def fake_quantize(x: Any, fmt: Any, amax: Any, rng_state: Any) -> FusedCall:
    call, encoding = quantize(x, fmt, None, False, amax, rng_state), _encoding(fmt)
    columnwise = not encoding.rowwise
    encoding = encoding.unswizzled._replace(
        columnwise=columnwise, hadamard=columnwise and encoding.hadamard
    )
    return call._replace(encoding=encoding, fake=True)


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
    check_tensor(f"qt.{direction}_data", data, _STORED_DTYPES, None, "")
    sizes, groups, amax = qt.group_sizes, None, None
    if sizes is not None:
        _check_group_sizes("qt.group_sizes", sizes, rows, data.device, "its data")
        groups = sizes.shape[0]
    if encoding.tensor_scale:
        name, amax = f"qt.{direction}_amax", getattr(qt, f"{direction}_amax")
        check_tensor(name, amax, (torch.float32,), data.device, "a quantized one")
        check_shape(name, amax, () if groups is None else (groups,), "one value for each group")
        amax = amax.detach().contiguous()
    expected, dense = buffers(encoding, rows, qt.shape[-1], bool(columnwise), groups), []
    for part, tensor, buffer in zip(("data", "scales"), (data, scales), expected, strict=True):
        name = f"qt.{direction}_{part}"
        check_tensor(name, tensor, (buffer.dtype,), data.device, "a quantized one")
        check_shape(name, tensor, buffer.shape, f"the format's, for shape {tuple(qt.shape)}")
        dense.append(laid_out(tensor, buffer).detach())
    return DequantizeCall(
        dense[0], dense[1], encoding, bool(columnwise), dtype, rows, qt.shape[-1], amax, sizes
    )


def public(name: str, call: FusedCall) -> dict[str, Any]:
    """Arguments of the function called `name` that give `call`."""
    function, given = call.activation.function, dict[str, Any](x=call.x)
    if call.encoding is not None:
        both = call.encoding._replace(rowwise=True, columnwise=True)
        given["fmt"] = (both if name == "amax" else call.encoding).format
    tensors = dict(group_sizes=call.group_sizes, amax=call.given_amax, rng_state=call.rng_state)
    given |= {key: tensor for key, tensor in tensors.items() if tensor is not None}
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
    direction = "columnwise" if call.columnwise else "rowwise"
    parts = {"data": call.data, "scales": call.scales, "amax": call.amax}
    qt = QuantizedTensor(
        call.encoding.format,
        torch.Size(call.shape),
        group_sizes=call.group_sizes,
        **{f"{direction}_{part}": tensor for part, tensor in parts.items()},
    )
    return {"qt": qt, "dtype": call.dtype, "columnwise": call.columnwise}


def _call(
    x: Tensor,
    dy: Tensor | None,
    function: Activation,
    encoding: Encoding | None,
    with_amax: Any,
    dbias: bool = False,
) -> FusedCall:
    if with_amax and (encoding is None or encoding.tensor_scale):
        raise ValueError(
            "with_amax needs a format, MXFP8 or BlockFP8. NVFP4 always has .rowwise_amax or "
            ".columnwise_amax"
        )
    if encoding is not None and encoding.hadamard and x.dtype != torch.bfloat16:
        raise TypeError(f"the input has dtype {x.dtype}; hadamard needs {torch.bfloat16}")
    return FusedCall(x, dy, function, encoding, False, bool(with_amax), dbias)


def _check_group_sizes(name: str, sizes: Any, rows: int, device: torch.device, like: str) -> None:
    check_tensor(name, sizes, (torch.int32, torch.int64), device, like)
    if sizes.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(sizes.shape)}; it must have one dimension")
    if rows + GROUP_PADDING * sizes.shape[0] > MAX_EXTENT:
        raise ValueError(
            f"{rows} rows in {sizes.shape[0]} groups are too many; with {GROUP_PADDING} rows of "
            f"padding for each group, the most is {MAX_EXTENT}"
        )


def _given_amax(amax: Any, call: FusedCall, fmt: Format) -> Tensor:
    if not call.tensor_scale:
        raise ValueError(f"amax was given, but {fmt} does not depend on one; only NVFP4 does")
    check_tensor("amax", amax, (torch.float32,), call.x.device, "the amax of x")
    shape = () if call.groups is None else (call.groups,)
    if amax.ndim == len(shape) and not encoding_of(fmt).hadamard:
        check_shape("amax", amax, shape, "one value for each group")
    else:
        check_shape("amax", amax, (2, *shape), "rowwise and columnwise, as dualpath.amax returns")
    expanded: Tensor = amax.detach().expand(2, *shape)
    return expanded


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
    if not isinstance(fmt, FORMATS):
        raise TypeError(f"fmt is {fmt!r}; it must be a format, such as MXFP8() or BlockFP8()")
    return encoding_of(fmt)


def _optional(fmt: Any) -> Encoding | None:
    """NVFP4 needs the whole result's amax first, so it is a second call, to `quantize`."""
    return None if fmt is None or isinstance(fmt, NVFP4) else _encoding(fmt)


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
