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
from dualpath.runtime.registry import AnyOp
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


def amax(
    x: Tensor,
    fmt: NVFP4,
    *,
    group_sizes: Tensor | None = None,
    kind: str | None = None,
    dy: Tensor | None = None,
    **params: Unpack[GatedParameters],
) -> Tensor:
    """What `quantize` would find, so that ranks can reduce it and pass it in.

    It is FP32, `(2,)` or `(2, G)`: rowwise, then columnwise. They differ only with `hadamard`.

    Args:
        kind: Find the amax of this activation of `x`, plain or gated, without writing its result.
        dy: With a `kind`, find the amax of the activation's gradient instead.
        **params: Those of `gated_activation`.
    """
    if kind is not None and type(fmt) is NVFP4 and fmt.hadamard:
        validate.check_autocast(x)
    found = frontend.call(_AMAX, AmaxArguments(x, fmt, group_sizes, kind, dy, **params)).amax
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
    x: Tensor,
    kind: str,
    fmt: Format,
    *,
    with_amax: bool = False,
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
) -> QuantizedTensor: ...
def activation(
    x: Tensor,
    kind: str,
    fmt: Format | None = None,
    *,
    with_amax: bool = False,
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
) -> Result:
    """Applies "gelu" (tanh form), "silu", "qgelu", "relu" or "srelu".

    Returns a differentiable tensor, or with `fmt` exactly what quantizing that tensor gives.
    `with_amax`, `amax` and `rng_state` are as in `quantize`, for all four activation functions.
    """
    args = ActivationArguments(x, kind, fmt, with_amax, amax, rng_state)
    result: Result = _activate(_ACTIVATION, args, fmt, x)
    return result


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
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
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
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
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
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
) -> Result | tuple[Result, Tensor]: ...
def activation_backward(
    dy: Tensor,
    x: Tensor | None,
    kind: str,
    fmt: Format | None = None,
    *,
    dbias: bool = False,
    with_amax: bool = False,
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
) -> Result | tuple[Result, Tensor]:
    """The gradient `dx` of `activation`, quantized if `fmt` is given.

    With `dbias` it returns `(dx, dbias)`: the column sums of `dx` before rounding, the same on
    every run. For the kind "identity", `dx` is `dy` and `x` may be None.
    """
    args = ActivationBackwardArguments(dy, x, kind, fmt, dbias, with_amax, amax, rng_state)
    result: Result | tuple[Result, Tensor] = _activate(_ACTIVATION_BACKWARD, args, fmt, dy)
    return result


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
    x: Tensor,
    kind: str,
    fmt: Format,
    *,
    with_amax: bool = False,
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
    **params: Unpack[GatedParameters],
) -> QuantizedTensor: ...
def gated_activation(
    x: Tensor,
    kind: str,
    fmt: Format | None = None,
    *,
    with_amax: bool = False,
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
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
    args = GatedArguments(x, kind, fmt, with_amax, amax=amax, rng_state=rng_state, **params)
    result: Result = _activate(_GATED, args, fmt, x, halved=True)
    return result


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
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
    **params: Unpack[GatedParameters],
) -> QuantizedTensor: ...
def gated_activation_backward(
    dy: Tensor,
    x: Tensor,
    kind: str,
    fmt: Format | None = None,
    *,
    with_amax: bool = False,
    amax: Tensor | None = None,
    rng_state: Tensor | None = None,
    **params: Unpack[GatedParameters],
) -> Result:
    """The gradient of `gated_activation`, laid out like `x`, and quantized as one tensor."""
    if params:
        validate.check_parameter_names(kind, params)
    forward = GatedArguments(x, kind, fmt, with_amax, amax=amax, rng_state=rng_state, **params)
    result: Result = _activate(_GATED_BACKWARD, GatedBackwardArguments(dy, forward), fmt, x)
    return result


def _activate(op: AnyOp, args: Any, fmt: Format | None, like: Tensor, halved: bool = False) -> Any:
    """Runs an activation. The result has the shape of `like`, unless it is `halved`."""
    if type(fmt) is NVFP4 and fmt.hadamard:
        validate.check_autocast(like)
    outputs = frontend.call(op, args)
    result = outputs.values
    if fmt is not None:
        shape = like.shape
        shape = torch.Size((*shape[:-1], shape[-1] // 2)) if halved else shape
        result = as_quantized(outputs, fmt, shape)
        if like.requires_grad:
            cut_gradient.remember(result, like)
    return result if outputs.dbias is None else (result, outputs.dbias)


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
