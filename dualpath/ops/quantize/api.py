"""Quantization, alone or fused with an activation: the public functions and their registration."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.quantize import launch as cute
from dualpath.formats import NVFP4, Format, QuantizedTensor
from dualpath.ops.quantize import autograd as calls
from dualpath.ops.quantize import miniature, samples
from dualpath.ops.quantize import tolerance as debug
from dualpath.ops.quantize import validate as arguments
from dualpath.reference import accepts_all
from dualpath.reference import quantize as reference
from dualpath.runtime import registry
from dualpath.runtime.registry import Kernel, Op
from dualpath.specs.encoding import Encoding
from dualpath.specs.quantize import FusedCall, FusedOutputs
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.quantize import launch as triton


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
        with_amax: For FP8 formats, add the largest magnitude as `.amax`.
        amax: For NVFP4, use this instead of finding it. `dualpath.amax` gives its shape; without
            `hadamard`, the first axis may be left out.
        rng_state: For stochastic rounding, an int64 `(seed, offset)` on the device. By default it
            is drawn from torch's generator.
    """
    call = arguments.quantize(x, fmt, group_sizes, with_amax, amax, rng_state)
    result: QuantizedTensor = _fused("quantize", call, x, fmt)
    return result


def amax(x: Tensor, fmt: NVFP4, *, group_sizes: Tensor | None = None) -> Tensor:
    """What `quantize` would find, so that ranks can reduce it and pass it in.

    It is FP32, `(2,)` or `(2, G)`: rowwise, then columnwise. They differ only with `hadamard`.
    """
    found = calls.fused("amax", arguments.amax(x, fmt, group_sizes)).amax
    assert found is not None
    return found


def dequantize(
    qt: QuantizedTensor, dtype: torch.dtype = torch.bfloat16, *, columnwise: bool = False
) -> Tensor:
    """Decodes the rowwise buffers of `qt`, or the columnwise ones, to a tensor of `qt.shape`."""
    return _unfolded(calls.dequantize(arguments.dequantize(qt, dtype, columnwise)), qt.shape)


def fake_quantize(
    x: Tensor, fmt: Format, *, amax: Tensor | None = None, rng_state: Tensor | None = None
) -> Tensor:
    """`dequantize(quantize(x, fmt), x.dtype)` in one pass. The gradient passes straight through.

    It decodes the rowwise direction if the format has one, and otherwise the columnwise.
    """
    result: Tensor = _fused("fake_quantize", arguments.fake_quantize(x, fmt, amax, rng_state), x)
    return result


def activation(x: Tensor, kind: str, fmt: Format | None = None, *, with_amax: bool = False) -> Any:
    """Applies "gelu" (tanh form), "silu", "qgelu", "relu" or "srelu".

    Returns a differentiable tensor, or with `fmt` exactly what quantizing that tensor gives.
    """
    return _fused("activation", arguments.activation(x, kind, fmt, with_amax), x, fmt)


def activation_backward(
    dy: Tensor,
    x: Tensor | None,
    kind: str,
    fmt: Format | None = None,
    *,
    dbias: bool = False,
    with_amax: bool = False,
) -> Any:
    """The gradient `dx` of `activation`, quantized if `fmt` is given.

    With `dbias` it returns `(dx, dbias)`: the column sums of `dx` before rounding, the same on
    every run. For the kind "identity", `dx` is `dy` and `x` may be None.
    """
    return _fused(
        "activation_backward",
        arguments.activation_backward(dy, x, kind, fmt, dbias, with_amax),
        dy,
        fmt,
    )


def gated_activation(
    x: Tensor, kind: str, fmt: Format | None = None, *, with_amax: bool = False, **params: Any
) -> Any:
    """`f(a) * g(b)`, where `a` is the first half of the last axis of `x` and `b` the second.

    Args:
        kind: "swiglu", "geglu", "reglu", "qgeglu", "sreglu", "glu", "clamped_swiglu" or "situ_glu".
        fmt: Quantize the result. Without it, the result is a differentiable tensor.
        **params: `interleave=k` if `a` and `b` alternate in runs of k. For "clamped_swiglu",
            `limit` (7), `alpha` (1.702) and `offset` (1). For "situ_glu", `beta1` (4) and `beta2`
            (25).
    """
    return _fused(
        "gated_activation", arguments.gated_activation(x, kind, fmt, with_amax, params), x, fmt
    )


def gated_activation_backward(
    dy: Tensor,
    x: Tensor,
    kind: str,
    fmt: Format | None = None,
    *,
    with_amax: bool = False,
    **params: Any,
) -> Any:
    """The gradient of `gated_activation`, laid out like `x`, and quantized as one tensor."""
    call = arguments.gated_activation_backward(dy, x, kind, fmt, with_amax, params)
    return _fused("gated_activation_backward", call, x, fmt)


def _fused(name: str, call: FusedCall, unfolded: Tensor, fmt: Format | None = None) -> Any:
    """`fmt` is an activation's format. NVFP4 can't be fused with it, and comes after."""
    if isinstance(fmt, NVFP4) and torch.is_grad_enabled():
        with torch.no_grad():
            return _fused(name, call, unfolded, fmt)
    outputs = calls.fused(name, call)
    shape = torch.Size((*unfolded.shape[:-1], call.columns))
    result: Any
    if outputs.values is not None:
        result = _unfolded(outputs.values, shape)
        if isinstance(fmt, NVFP4):
            result = quantize(result, fmt)
    else:
        assert call.encoding is not None
        result = _quantized(call.encoding, fmt, shape, outputs)
    return (result, outputs.dbias) if call.dbias else result


def _quantized(
    encoding: Encoding, fmt: Any, shape: torch.Size, outputs: FusedOutputs
) -> QuantizedTensor:
    amax, rowwise, columnwise = outputs.amax, None, None
    if encoding.tensor_scale and amax is not None:
        rowwise = amax[0] if encoding.rowwise else None
        columnwise = amax[1] if encoding.columnwise else None
        amax = None
    return QuantizedTensor(
        fmt, shape, *outputs[1:5], amax, rowwise, columnwise, outputs.group_sizes
    )


def _unfolded(matrix: Tensor, shape: torch.Size) -> Tensor:
    return matrix if len(shape) == 2 else matrix.view(shape)


def _register(function: Callable[..., Any], kernels: tuple[Kernel, ...], **parts: Any) -> None:
    name = function.__name__
    prepare = getattr(arguments, name)
    registry.register(
        Op(
            function,
            kernels,
            prepare=lambda given: prepare(**given),
            check_values=debug.check_values,
            typical=functools.partial(samples.typical, name),
            sample=functools.partial(samples.sample, name),
            **parts,
        )
    )


_FUSED_KERNELS = (
    Kernel(
        "cute",
        "cute_quantize",
        cute.vector_objections,
        cute.run_vector,
        cache.unavailable,
        build=cute.vector_build,
    ),
    Kernel(
        "cute",
        "cute_quantize_general",
        cute.general_objections,
        cute.run_general,
        cache.unavailable,
        build=cute.general_build,
    ),
    Kernel("triton", "triton_quantize", runtime.objections, triton.run_fused, runtime.unavailable),
    Kernel("reference", "reference_quantize", accepts_all, reference.run_fused),
)
_DEQUANTIZE_KERNELS = (
    Kernel(
        "cute",
        "cute_dequantize",
        cute.dequantize_objections,
        cute.run_dequantize,
        cache.unavailable,
        build=cute.dequantize_build,
    ),
    Kernel(
        "triton",
        "triton_dequantize",
        runtime.objections,
        triton.run_dequantize,
        runtime.unavailable,
    ),
    Kernel("reference", "reference_dequantize", accepts_all, reference.run_dequantize),
)
_FUSED: tuple[Callable[..., Any], ...] = (
    quantize,
    amax,
    fake_quantize,
    activation,
    activation_backward,
    gated_activation,
    gated_activation_backward,
)
for _function in _FUSED:
    _register(
        _function,
        _FUSED_KERNELS,
        arguments=functools.partial(arguments.public, _function.__name__),
        allocate=calls.allocate_fused,
        differences=debug.fused_differences,
        miniature=miniature.fused,
    )
_register(
    dequantize,
    _DEQUANTIZE_KERNELS,
    arguments=arguments.public_dequantize,
    allocate=calls.allocate_dequantized,
    differences=debug.dequantize_differences,
    miniature=miniature.dequantize,
)
