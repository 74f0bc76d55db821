"""Checks the quantization family's arguments, without reading any tensor's values."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FORMATS, QuantizedTensor, encoding_of
from dualpath.ops import rng
from dualpath.ops.checks import (
    FLOATS,
    INTEGERS,
    check_fixed_dtype,
    check_shape,
    check_tensor,
    integer,
    number,
)
from dualpath.ops.quantize.arguments import (
    ActivationArguments,
    ActivationBackwardArguments,
    AmaxArguments,
    DequantizeArguments,
    FakeQuantizeArguments,
    GatedArguments,
    GatedBackwardArguments,
    QuantizeArguments,
    Quantizing,
    parameters_of,
)
from dualpath.runtime.frontend import autocast_dtype
from dualpath.specs.activations import GATED_KINDS, PARAMETERS, PLAIN_KINDS
from dualpath.specs.buffers import GROUP_PADDING, buffers
from dualpath.specs.encoding import Encoding
from dualpath.specs.quantize import MAX_EXTENT

_STORED_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
# Kernels multiply by 2 * log2(e) / beta and by 2 * beta, in FP32.
_BETA_RANGE = (2.0**-100, 2.0**100)


def quantize(args: QuantizeArguments) -> QuantizeArguments:
    x, fmt, sizes = args.x, args.fmt, args.group_sizes
    _check_input("x", x)
    encoding = _encoding(fmt)
    _check_with_amax(encoding, args.with_amax)
    if encoding.hadamard:
        _check_transformable(x.dtype)
    if sizes is not None:
        check_group_sizes("group_sizes", sizes, math.prod(x.shape[:-1]), x.device, "x")
    _check_nvfp4_inputs(args, encoding, x, sizes)
    return args._replace(with_amax=bool(args.with_amax))


def amax(args: AmaxArguments) -> AmaxArguments:
    parameters = parameters_of(args)
    if args.kind is None:
        for name in ("dy",) if args.dy is not None else parameters:
            raise TypeError(f"{name} was given without a kind of activation")
        quantize(QuantizeArguments(args.x, args.fmt, args.group_sizes))
    else:
        args = args._replace(**_check_activation_of(args, args.kind, parameters))
    if not encoding_of(args.fmt).tensor_scale:
        raise ValueError(
            f"fmt is {args.fmt}; only NVFP4 takes an amax. For this format use with_amax"
        )
    return args


def _check_activation_of(
    args: AmaxArguments, kind: str, parameters: dict[str, Any]
) -> dict[str, Any]:
    """Returns the gated parameters in their declared types."""
    _check_kind(kind, (*PLAIN_KINDS, *GATED_KINDS))
    _encoding(args.fmt)
    if args.group_sizes is not None:
        raise ValueError("group_sizes was given with a kind; an activation takes no groups")
    if kind in GATED_KINDS:
        parameters = parameters_of(
            gated_activation(GatedArguments(args.x, kind, args.fmt, **parameters))
        )
    elif parameters:
        raise TypeError(f"{kind} has no parameter {next(iter(parameters))}; it takes none")
    else:
        activation(ActivationArguments(args.x, kind, args.fmt))
    if args.dy is not None:
        _check_gradient(args.dy, args.x, args.x.shape[-1] // (2 if kind in GATED_KINDS else 1))
    return parameters


def fake_quantize(args: FakeQuantizeArguments) -> FakeQuantizeArguments:
    quantize(QuantizeArguments(args.x, args.fmt, amax=args.amax, rng_state=args.rng_state))
    return args


def activation(args: ActivationArguments) -> ActivationArguments:
    _check_kind(args.kind, PLAIN_KINDS)
    _check_input("x", args.x)
    return args._replace(with_amax=_check_result(args, args.x))


def activation_backward(args: ActivationBackwardArguments) -> ActivationBackwardArguments:
    _check_kind(args.kind, (*PLAIN_KINDS, "identity"))
    if args.kind == "identity" and args.x is None:
        x = _check_input("dy", args.dy)
    else:
        x = _check_input("x", args.x)
        _check_gradient(args.dy, x, x.shape[-1])
    return args._replace(dbias=bool(args.dbias), with_amax=_check_result(args, x))


def gated_activation(args: GatedArguments) -> GatedArguments:
    width = _check_input("x", args.x).shape[-1]
    if width % 2:
        raise ValueError(f"x has {width} columns; a gated activation needs an even number")
    checked = gated_parameters(args, width, "half of x's columns")
    return args._replace(with_amax=_check_result(args, args.x), **checked)


def gated_parameters(args: GatedArguments, width: int, half: str) -> dict[str, Any]:
    """Those that were given, for an input of `width`. `half` says what half of that is."""
    given = parameters_of(args)
    check_parameter_names(args.kind, given)
    return {name: _parameter(name, value, width, half) for name, value in given.items()}


def gated_activation_backward(args: GatedBackwardArguments) -> GatedBackwardArguments:
    forward = gated_activation(args.forward)
    _check_gradient(args.dy, forward.x, forward.x.shape[-1] // 2)
    return args._replace(forward=forward)


def check_parameter_names(kind: str, names: Collection[str]) -> None:
    _check_kind(kind, GATED_KINDS)
    accepted = (*PARAMETERS.get(GATED_KINDS[kind], ()), "interleave")
    for name in names:
        if name not in accepted:
            raise TypeError(f"{kind} has no parameter {name}; it takes {', '.join(accepted)}")


def dequantize(args: DequantizeArguments) -> DequantizeArguments:
    qt, dtype, columnwise = args.qt, args.dtype, bool(args.columnwise)
    if not isinstance(qt, QuantizedTensor):
        raise TypeError(f"qt is a {type(qt).__name__}; it must be a QuantizedTensor")
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; it must be {' or '.join(map(str, FLOATS))}")
    direction, encoding = "columnwise" if columnwise else "rowwise", _encoding(qt.format)
    data, scales = getattr(qt, f"{direction}_data"), getattr(qt, f"{direction}_scales")
    if data is None:
        raise ValueError(f"qt has no {direction} data; pass columnwise={not columnwise}")
    if len(qt.shape) == 0:
        raise ValueError("qt has shape (); it must have at least one dimension")
    rows, groups = math.prod(qt.shape[:-1]), None
    check_extents("qt", rows, qt.shape[-1])
    check_tensor(f"qt.{direction}_data", data, _STORED_DTYPES, None, "")
    if qt.group_sizes is not None:
        check_group_sizes("qt.group_sizes", qt.group_sizes, rows, data.device, "its data")
        groups = qt.group_sizes.shape[0]
    if encoding.tensor_scale:
        name, amax = f"qt.{direction}_amax", getattr(qt, f"{direction}_amax")
        check_fixed_dtype(name, amax, torch.float32, data.device, "its data")
        shape: tuple[int, ...] = () if groups is None else (groups,)
        if groups is None and amax.ndim and len(qt.shape) == 3 and not columnwise:
            # Stacked matrices may have an amax each, or one for each equal run of their rows.
            shape = (qt.shape[0], *amax.shape[1:2])
            if amax.ndim == 2 and (amax.shape[1] == 0 or qt.shape[1] % amax.shape[1]):
                raise ValueError(
                    f"{name} has shape {tuple(amax.shape)}; its columns must divide a matrix's "
                    f"{qt.shape[1]} rows"
                )
        check_shape(name, amax, shape, "one value for each group")
    expected = buffers(encoding, rows, qt.shape[-1], columnwise, groups)
    for part, tensor, buffer in zip(("data", "scales"), (data, scales), expected, strict=True):
        name = f"qt.{direction}_{part}"
        check_fixed_dtype(name, tensor, buffer.dtype, data.device, "its data")
        check_shape(name, tensor, buffer.shape, f"the format's, for shape {tuple(qt.shape)}")
    return args._replace(columnwise=columnwise)


def _check_input(name: str, tensor: Any) -> Tensor:
    check_tensor(name, tensor, FLOATS, None, name)
    if tensor.ndim == 0:
        raise ValueError(f"{name} has shape (); it must have at least one dimension")
    check_extents(name, math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return tensor


def check_extents(name: str, rows: int, columns: int) -> None:
    if rows > MAX_EXTENT or columns > MAX_EXTENT:
        raise ValueError(f"{name} has {rows} rows of {columns}; the most of either is {MAX_EXTENT}")


def _check_gradient(dy: Tensor, x: Tensor, columns: int) -> None:
    check_tensor("dy", dy, (x.dtype,), x.device, "x")
    check_shape("dy", dy, (*x.shape[:-1], columns), "that of the forward result")


def _check_result(args: Quantizing, x: Tensor) -> bool:
    """Checks an activation's optional format. Returns `with_amax` as a bool."""
    encoding = None if args.fmt is None else _encoding(args.fmt)
    _check_with_amax(encoding, args.with_amax)
    if encoding is not None and encoding.hadamard and x.dtype != torch.float32:
        _check_transformable(x.dtype)
    _check_nvfp4_inputs(args, encoding, x, None)
    return bool(args.with_amax)


def check_autocast(x: Any) -> None:
    """An activation's FP32 result may be transformed if autocast would round it to BF16 first.

    Only the public functions call this, since a compiled graph runs its ops without autocast.
    """
    if isinstance(x, Tensor) and x.dtype == torch.float32:
        _check_transformable(autocast_dtype(x.device.type))


def _check_transformable(dtype: torch.dtype) -> None:
    if dtype != torch.bfloat16:
        raise TypeError(f"the input has dtype {dtype}; hadamard needs {torch.bfloat16}")


def _check_nvfp4_inputs(
    args: Quantizing, encoding: Encoding | None, x: Tensor, sizes: Tensor | None
) -> None:
    fmt = args.fmt or "a plain result"
    if args.amax is not None:
        if encoding is None or not encoding.tensor_scale:
            raise ValueError(f"amax was given, but {fmt} does not depend on one; only NVFP4 does")
        _check_given_amax(args.amax, encoding, x, sizes)
    if args.rng_state is not None:
        if encoding is None or not encoding.stochastic:
            raise ValueError(f"rng_state was given, but {fmt} does not round stochastically")
        rng.check_state(args.rng_state, x.device, "x")


def _check_with_amax(encoding: Encoding | None, with_amax: object) -> None:
    if with_amax and (encoding is None or encoding.tensor_scale):
        raise ValueError(
            "with_amax needs a format, MXFP8, MXFP4 or BlockFP8. NVFP4 always has .rowwise_amax "
            "or .columnwise_amax"
        )


def check_group_sizes(name: str, sizes: Any, rows: int, device: torch.device, like: str) -> None:
    check_tensor(name, sizes, INTEGERS, device, like)
    if sizes.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(sizes.shape)}; it must have one dimension")
    if rows + GROUP_PADDING * sizes.shape[0] > MAX_EXTENT:
        raise ValueError(
            f"{rows} rows in {sizes.shape[0]} groups are too many; with {GROUP_PADDING} rows of "
            f"padding for each group, the most is {MAX_EXTENT}"
        )


def _check_given_amax(amax: Tensor, encoding: Encoding, x: Tensor, sizes: Tensor | None) -> None:
    check_fixed_dtype("amax", amax, torch.float32, x.device, "x")
    shape = () if sizes is None else (sizes.shape[0],)
    if amax.ndim == len(shape) and not encoding.hadamard:
        check_shape("amax", amax, shape, "one value for each group")
    else:
        check_shape("amax", amax, (2, *shape), "rowwise and columnwise, as dualpath.amax returns")


def _encoding(fmt: Any) -> Encoding:
    if not isinstance(fmt, FORMATS):
        raise TypeError(f"fmt is {fmt!r}; it must be a format, such as MXFP8() or BlockFP8()")
    return encoding_of(fmt)


def _check_kind(kind: Any, kinds: Collection[str]) -> None:
    if not isinstance(kind, str) or kind not in kinds:
        raise ValueError(f"kind is {kind!r}; it must be one of {', '.join(kinds)}")


def _parameter(name: str, value: Any, width: int, half: str) -> Any:
    if name == "interleave":
        interleave = integer(name, value)
        if interleave < 1 or width // 2 % interleave:
            raise ValueError(
                f"interleave is {interleave}; it must be a positive divisor of {width // 2}, "
                f"{half}, or None for two halves"
            )
        return interleave
    parameter = number(name, value, "not be negative" if name == "limit" else None)
    if name.startswith("beta") and not _BETA_RANGE[0] <= parameter <= _BETA_RANGE[1]:
        raise ValueError(f"{name} is {parameter}; it must be positive, from 2^-100 to 2^100")
    return parameter
