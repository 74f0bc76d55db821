"""Runs a quantization call: allocation, the torch ops that tracing needs, and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath import dispatch
from dualpath.ops.tensors import needs_torch_dispatch
from dualpath.reference import activations as reference
from dualpath.reference.nvfp4 import hadamard
from dualpath.runtime import registry, settings
from dualpath.runtime.settings import Overrides
from dualpath.specs.activations import Activation
from dualpath.specs.buffers import Buffer, buffers
from dualpath.specs.encoding import Encoding
from dualpath.specs.quantize import DequantizeCall, DequantizeOutputs, FusedCall, FusedOutputs


def fused(name: str, call: FusedCall) -> FusedOutputs:
    if call.encoding is not None and not call.fake and torch.is_grad_enabled():
        with torch.no_grad():  # quantized bytes have no gradient
            return fused(name, call)
    if call.encoding is not None and call.encoding.stochastic and call.rng_state is None:
        # torch's generator makes this follow `manual_seed`, and differ on each replay of a graph.
        call = call._replace(rng_state=torch.randint(1 << 62, (2,), device=call.x.device))
    if call.tensor_scale or call.group_sizes is not None:
        if needs_torch_dispatch(call.x, call.group_sizes, call.given_amax, call.rng_state):
            return _quantize_through_torch(name, call, settings.current_overrides())
    elif needs_torch_dispatch(call.x, call.dy):
        return _through_torch(name, call, settings.current_overrides())
    outputs: FusedOutputs = dispatch.run(registry.OPS[name], call)
    return outputs


def dequantize(call: DequantizeCall) -> Tensor:
    values: Tensor
    if needs_torch_dispatch(call.data, call.scales, call.amax, call.group_sizes):
        values = _dequantize(
            call.data,
            call.scales,
            _as_ints(call.encoding),
            *call[3:],
            *settings.current_overrides(),
        )
    else:
        values = dispatch.run(registry.OPS["dequantize"], call).values
    return values


def _wanted(call: FusedCall) -> tuple[bool, ...]:
    """Which of `FusedOutputs` the call has."""
    encoding = None if call.fake else call.encoding
    rowwise, columnwise = (encoding.rowwise, encoding.columnwise) if encoding else (False, False)
    amax, grouped = call.amax or call.tensor_scale, call.group_sizes is not None
    return encoding is None, rowwise, rowwise, columnwise, columnwise, amax, call.dbias, grouped


def allocate_fused(call: FusedCall) -> FusedOutputs:
    x, rows, columns = call.x, call.x.shape[0], call.columns
    plain, rowwise, _, columnwise, _, amax, _, grouped = _wanted(call)
    per_group = (call.groups,) if call.groups is not None else ()

    def direction(wanted: bool, is_columnwise: bool) -> tuple[Tensor | None, Tensor | None]:
        if not wanted or call.encoding is None:
            return None, None
        data, scales = buffers(call.encoding, rows, columns, is_columnwise, call.groups)
        return _empty(x, data), _empty(x, scales)

    return FusedOutputs(
        x.new_empty(rows, columns) if plain else None,
        *direction(rowwise, False),
        *direction(columnwise, True),
        x.new_empty((2, *per_group) if call.tensor_scale else per_group, dtype=torch.float32)
        if amax
        else None,
        x.new_empty(columns) if call.dbias else None,
        x.new_empty(per_group, dtype=torch.int32) if grouped else None,
    )


def allocate_dequantized(call: DequantizeCall) -> DequantizeOutputs:
    return DequantizeOutputs(call.data.new_empty(*call.shape, dtype=call.dtype))


def _empty(like: Tensor, buffer: Buffer) -> Tensor:
    if buffer.column_major:
        return like.new_empty(*buffer.shape[::-1], dtype=buffer.dtype).T
    return like.new_empty(*buffer.shape, dtype=buffer.dtype)


def _as_ints(encoding: Encoding | None) -> list[int]:
    return [] if encoding is None else [int(field) for field in encoding]


def _from_ints(fields: Sequence[int]) -> Encoding:
    return Encoding(fields[0], *map(bool, fields[1:]))


def _through_torch(name: str, call: FusedCall, overrides: Overrides) -> FusedOutputs:
    flags = (call.fake, call.amax, call.dbias)
    tensors = iter(
        _fused(call.x, call.dy, *call.activation, _as_ints(call.encoding), *flags, name, *overrides)
    )
    return FusedOutputs(*[next(tensors) if wanted else None for wanted in _wanted(call)])


def _unpack(traced: Sequence[Any]) -> tuple[str, FusedCall, Overrides]:
    x, dy, *activation, encoding, fake, amax, dbias, name, path, cross_check = traced
    call = FusedCall(
        x,
        dy,
        Activation(*activation),
        _from_ints(encoding) if encoding else None,
        fake,
        amax,
        dbias,
    )
    return name, call, (path, cross_check)


def _present(outputs: FusedOutputs) -> list[Tensor]:
    return [output for output in outputs if output is not None]


@torch.library.custom_op(
    "dualpath::_fused",
    mutates_args=(),
    schema=(
        "(Tensor x, Tensor? dy, str function, bool gated, int interleave, float limit, "
        "float alpha, float offset, float beta1, float beta2, int[] encoding, bool fake, "
        "bool amax, bool dbias, str name, str? path, bool? cross_check) -> Tensor[]"
    ),
)
def _fused(*traced: Any) -> list[Tensor]:
    name, call, overrides = _unpack(traced)
    with settings.overridden(*overrides):
        return _present(dispatch.run(registry.OPS[name], call))


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.options = inputs[2:]
    identity = _unpack(inputs)[1].activation.function == "identity"
    ctx.save_for_backward(*((None, None) if identity else inputs[:2]))


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    name, call, overrides = _unpack((*ctx.saved_tensors, *ctx.options))
    upstream = gradients[0] + gradients[1] if call.dbias else gradients[0]
    dx: Tensor | None
    if call.activation.function == "identity":
        dx, ddy = upstream, None
    elif call.dy is None:
        dx, ddy = (
            _through_torch(f"{name}_backward", call._replace(dy=upstream), overrides).values,
            None,
        )
    else:
        # Second derivatives are rare enough to come from the reference's formulas.
        def first_derivative(x: Tensor, dy: Tensor) -> Tensor:
            return reference.apply(call.activation, x.float(), dy.float()).to(x.dtype)

        dx, ddy = torch.func.vjp(first_derivative, call.x, call.dy)[1](upstream)
    # torch takes an empty list for a list of tensors, and wants one back.
    return dx, ddy, *([] if option == [] else None for option in ctx.options)


_fused.register_fake(lambda *traced: _present(allocate_fused(_unpack(traced)[1])))
_fused.register_autograd(_backward, setup_context=_remember)


def _quantize_through_torch(name: str, call: FusedCall, overrides: Overrides) -> FusedOutputs:
    inputs = (call.x, call.group_sizes, call.given_amax, call.rng_state)
    tensors = iter(
        _quantize(*inputs, _as_ints(call.encoding), call.fake, call.amax, name, *overrides)
    )
    return FusedOutputs(*[next(tensors) if wanted else None for wanted in _wanted(call)])


def _unpack_quantize(traced: Sequence[Any]) -> tuple[str, FusedCall, Overrides]:
    x, *tensors, encoding, fake, amax, name, path, cross_check = traced
    call = FusedCall(x, None, Activation(), _from_ints(encoding), fake, amax, False, *tensors)
    return name, call, (path, cross_check)


@torch.library.custom_op(
    "dualpath::_quantize",
    mutates_args=(),
    schema=(
        "(Tensor x, Tensor? group_sizes, Tensor? given_amax, Tensor? rng_state, int[] encoding, "
        "bool fake, bool amax, str name, str? path, bool? cross_check) -> Tensor[]"
    ),
)
def _quantize(*traced: Any) -> list[Tensor]:
    """NVFP4 or groups. They take more tensors than `_fused`, and no activation."""
    name, call, overrides = _unpack_quantize(traced)
    with settings.overridden(*overrides):
        return _present(dispatch.run(registry.OPS[name], call))


def _remember_transform(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.others, ctx.hadamard = len(inputs) - 1, _from_ints(inputs[4]).hadamard


def _straight_through(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    """Straight through the rounding, but not through a transform that comes before it."""
    dx = gradients[0]
    if ctx.hadamard:
        dx = hadamard(dx.T.float(), inverse=True).T.to(dx.dtype)
    return dx, *[None] * ctx.others


_quantize.register_fake(lambda *traced: _present(allocate_fused(_unpack_quantize(traced)[1])))
_quantize.register_autograd(_straight_through, setup_context=_remember_transform)


@torch.library.custom_op("dualpath::_dequantize", mutates_args=())
def _dequantize(
    data: Tensor,
    scales: Tensor,
    encoding: list[int],
    columnwise: bool,
    dtype: torch.dtype,
    rows: int,
    columns: int,
    amax: Tensor | None,
    group_sizes: Tensor | None,
    path: str | None,
    cross_check: bool | None,
) -> Tensor:
    call = DequantizeCall(
        data, scales, _from_ints(encoding), columnwise, dtype, rows, columns, amax, group_sizes
    )
    with settings.overridden(path, cross_check):
        values: Tensor = dispatch.run(registry.OPS["dequantize"], call).values
    return values


@_dequantize.register_fake
def _(data: Tensor, scales: Tensor, encoding: list[int], *others: Any) -> Tensor:
    return allocate_dequantized(
        DequantizeCall(data, scales, _from_ints(encoding), *others[:-2])
    ).values
