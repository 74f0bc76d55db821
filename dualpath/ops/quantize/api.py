"""Quantization, alone or fused with an activation: the public functions and their declarations."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from dualpath.formats import NVFP4, Format, QuantizedTensor
from dualpath.ops import cut_gradient
from dualpath.ops.quantize import autograd, declare, sharding, validate
from dualpath.ops.quantize.arguments import (
    ActivationArguments,
    ActivationBackwardArguments,
    AmaxArguments,
    DequantizeArguments,
    FakeQuantizeArguments,
    GatedArguments,
    GatedBackwardArguments,
    GatedParameters,
    QuantizeArguments,
)
from dualpath.runtime import frontend
from dualpath.specs.quantize import FusedOutputs

Result = Tensor | QuantizedTensor


def quantize(
    x: Tensor,
    fmt: Format,
    *,
    group_sizes: Tensor | None = None,
    with_amax: bool = False,
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
) -> QuantizedTensor:
    """Quantizes a BF16, FP16 or FP32 tensor, in one pass even for both directions.

    Leading dimensions fold into rows. NVFP4 first needs a pass to find the amax.

    Args:
        group_sizes: `(G,)` row counts on the device. Each group is quantized as if alone, and rows
            past the last are never read. `.split()` gives the groups of the result.
        with_amax: Except for NVFP4, add the largest magnitude as `.amax`.
        amax: For NVFP4, use this instead of finding it. `dualpath.amax` gives its shape; without
            `hadamard`, the first axis may be left out.
        rng_state: For stochastic rounding, an int64 `(seed, offset)` on the device. By default it
            is drawn from torch's generator.
    """
    args = QuantizeArguments(x, fmt, group_sizes, with_amax, amax, rng_state)
    quantized = as_quantized(frontend.call(_QUANTIZE, args), fmt, x.shape)
    if x.requires_grad:
        cut_gradient.remember(quantized, x)
    return quantized


def amax(x: Tensor, fmt: NVFP4, *, group_sizes: Tensor | None = None) -> Tensor:
    """What `quantize` would find, so that ranks can reduce it and pass it in.

    It is FP32, `(2,)` or `(2, G)`: rowwise, then columnwise. They differ only with `hadamard`.
    """
    found = frontend.call(_AMAX, AmaxArguments(x, fmt, group_sizes)).amax
    assert found is not None
    return found


def dequantize(
    qt: QuantizedTensor, dtype: torch.dtype = torch.bfloat16, *, columnwise: bool = False
) -> Tensor:
    """Decodes the rowwise buffers of `qt`, or the columnwise ones, to a tensor of `qt.shape`."""
    return frontend.call(_DEQUANTIZE, DequantizeArguments(qt, dtype, columnwise)).values


def fake_quantize(
    x: Tensor, fmt: Format, *, amax: Tensor | None = None, rng_state: Tensor | None = None
) -> Tensor:
    """`dequantize(quantize(x, fmt), x.dtype)` in one pass. The gradient passes straight through.

    It decodes the rowwise direction if the format has one, and otherwise the columnwise.
    """
    values = frontend.call(_FAKE_QUANTIZE, FakeQuantizeArguments(x, fmt, amax, rng_state)).values
    assert values is not None
    return values


@overload
def activation(x: Tensor, kind: str, fmt: None = None, *, with_amax: bool = False) -> Tensor: ...
@overload
def activation(
    x: Tensor, kind: str, fmt: Format, *, with_amax: bool = False
) -> QuantizedTensor: ...
def activation(
    x: Tensor, kind: str, fmt: Format | None = None, *, with_amax: bool = False
) -> Result:
    """Applies "gelu" (tanh form), "silu", "qgelu", "relu" or "srelu".

    Returns a differentiable tensor, or with `fmt` exactly what quantizing that tensor gives.
    """
    return _result(frontend.call(_ACTIVATION, ActivationArguments(x, kind, fmt, with_amax)), fmt, x)


@overload
def activation_backward(
    dy: Tensor,
    x: Tensor | None,
    kind: str,
    fmt: None = None,
    *,
    dbias: Literal[False] = False,
    with_amax: bool = False,
) -> Tensor: ...
@overload
def activation_backward(
    dy: Tensor,
    x: Tensor | None,
    kind: str,
    fmt: Format,
    *,
    dbias: Literal[False] = False,
    with_amax: bool = False,
) -> QuantizedTensor: ...
@overload
def activation_backward(
    dy: Tensor,
    x: Tensor | None,
    kind: str,
    fmt: None = None,
    *,
    dbias: Literal[True],
    with_amax: bool = False,
) -> tuple[Tensor, Tensor]: ...
@overload
def activation_backward(
    dy: Tensor,
    x: Tensor | None,
    kind: str,
    fmt: Format,
    *,
    dbias: Literal[True],
    with_amax: bool = False,
) -> tuple[QuantizedTensor, Tensor]: ...
@overload
def activation_backward(
    dy: Tensor,
    x: Tensor | None,
    kind: str,
    fmt: Format | None = None,
    *,
    dbias: bool,
    with_amax: bool = False,
) -> Result | tuple[Result, Tensor]: ...
def activation_backward(
    dy: Tensor,
    x: Tensor | None,
    kind: str,
    fmt: Format | None = None,
    *,
    dbias: bool = False,
    with_amax: bool = False,
) -> Result | tuple[Result, Tensor]:
    """The gradient `dx` of `activation`, quantized if `fmt` is given.

    With `dbias` it returns `(dx, dbias)`: the column sums of `dx` before rounding, the same on
    every run. For the kind "identity", `dx` is `dy` and `x` may be None.
    """
    args = ActivationBackwardArguments(dy, x, kind, fmt, dbias, with_amax)
    outputs = frontend.call(_ACTIVATION_BACKWARD, args)
    dx = _result(outputs, fmt, dy)
    return dx if outputs.dbias is None else (dx, outputs.dbias)


@overload
def gated_activation(
    x: Tensor,
    kind: str,
    fmt: None = None,
    *,
    with_amax: bool = False,
    **params: Unpack[GatedParameters],
) -> Tensor: ...
@overload
def gated_activation(
    x: Tensor, kind: str, fmt: Format, *, with_amax: bool = False, **params: Unpack[GatedParameters]
) -> QuantizedTensor: ...
def gated_activation(
    x: Tensor,
    kind: str,
    fmt: Format | None = None,
    *,
    with_amax: bool = False,
    **params: Unpack[GatedParameters],
) -> Result:
    """`f(a) * g(b)`, where `a` is the first half of the last axis of `x` and `b` the second.

    Args:
        kind: "swiglu", "geglu", "reglu", "qgeglu", "sreglu", "glu", "clamped_swiglu" or "situ_glu".
        fmt: Quantize the result. Without it, the result is a differentiable tensor.
        **params: `interleave=k` if `a` and `b` alternate in runs of k. For "clamped_swiglu",
            `limit` (7), `alpha` (1.702) and `offset` (1). For "situ_glu", `beta1` (4) and `beta2`
            (25).
    """
    if params:
        validate.check_parameter_names(kind, params)
    outputs = frontend.call(_GATED, GatedArguments(x, kind, fmt, with_amax, **params))
    return _result(outputs, fmt, x, halved=True)


@overload
def gated_activation_backward(
    dy: Tensor,
    x: Tensor,
    kind: str,
    fmt: None = None,
    *,
    with_amax: bool = False,
    **params: Unpack[GatedParameters],
) -> Tensor: ...
@overload
def gated_activation_backward(
    dy: Tensor,
    x: Tensor,
    kind: str,
    fmt: Format,
    *,
    with_amax: bool = False,
    **params: Unpack[GatedParameters],
) -> QuantizedTensor: ...
def gated_activation_backward(
    dy: Tensor,
    x: Tensor,
    kind: str,
    fmt: Format | None = None,
    *,
    with_amax: bool = False,
    **params: Unpack[GatedParameters],
) -> Result:
    """The gradient of `gated_activation`, laid out like `x`, and quantized as one tensor."""
    if params:
        validate.check_parameter_names(kind, params)
    args = GatedBackwardArguments(dy, GatedArguments(x, kind, fmt, with_amax, **params))
    return _result(frontend.call(_GATED_BACKWARD, args), fmt, x)


def _result(
    outputs: FusedOutputs, fmt: Format | None, like: Tensor, halved: bool = False
) -> Result:
    """An activation's result. A format that could not be fused with it is applied here."""
    if fmt is None:
        assert outputs.values is not None
        return outputs.values
    if outputs.values is not None:
        quantized = quantize(outputs.values, fmt)
    else:
        shape = like.shape
        shape = torch.Size((*shape[:-1], shape[-1] // 2)) if halved else shape
        quantized = as_quantized(outputs, fmt, shape)
    if like.requires_grad:
        cut_gradient.remember(quantized, like)
    return quantized


def as_quantized(outputs: FusedOutputs, fmt: Format, shape: torch.Size) -> QuantizedTensor:
    amax, rowwise_amax, columnwise_amax = outputs.amax, None, None
    if isinstance(fmt, NVFP4) and amax is not None:
        rowwise_amax = amax[0] if fmt.rowwise else None
        columnwise_amax = amax[1] if fmt.columnwise else None
        amax = None
    fields: dict[str, Any] = {
        "format": fmt,
        "shape": shape,
        "rowwise_data": outputs.rowwise_data,
        "rowwise_scales": outputs.rowwise_scales,
        "columnwise_data": outputs.columnwise_data,
        "columnwise_scales": outputs.columnwise_scales,
        "amax": amax,
        "rowwise_amax": rowwise_amax,
        "columnwise_amax": columnwise_amax,
        "group_sizes": outputs.group_sizes,
    }
    if torch.compiler.is_compiling():
        return QuantizedTensor(**fields)
    # A frozen dataclass's `__init__` would take a tenth of the call's host time.
    quantized = object.__new__(QuantizedTensor)
    object.__setattr__(quantized, "__dict__", fields)
    return quantized


_QUANTIZE = declare.quantizer(quantize, QuantizeArguments, splits=sharding.fused_splits)
_AMAX = declare.fused(amax, AmaxArguments, splits=sharding.value_splits, autocast=declare.autocast)
_FAKE_QUANTIZE = declare.quantizer(
    fake_quantize,
    FakeQuantizeArguments,
    splits=sharding.value_splits,
    gradient=autograd.FAKE_QUANTIZE,
)
_ACTIVATION = declare.activation(activation, ActivationArguments, autograd.ACTIVATION)
_ACTIVATION_BACKWARD = declare.activation(
    activation_backward, ActivationBackwardArguments, autograd.ACTIVATION_BACKWARD
)
_GATED = declare.activation(gated_activation, GatedArguments, autograd.GATED)
_GATED_BACKWARD = declare.activation(
    gated_activation_backward, GatedBackwardArguments, autograd.GATED_BACKWARD
)
_DEQUANTIZE = declare.dequantize(dequantize)
