"""Runs a quantization call: allocation, the torch ops that tracing needs, and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath import dispatch, registry, settings
from dualpath.formats import Buffer, Encoding, buffers
from dualpath.ops.tensors import needs_torch_dispatch
from dualpath.reference import activations as reference
from dualpath.specs.activations import Activation
from dualpath.specs.quantize import DequantizeCall, DequantizeOutputs, FusedCall, FusedOutputs

Overrides = tuple[str | None, bool | None]


def fused(name: str, call: FusedCall) -> FusedOutputs:
    if call.encoding is not None and not call.fake and torch.is_grad_enabled():
        with torch.no_grad():  # quantized bytes have no gradient
            return fused(name, call)
    if needs_torch_dispatch(call.x, call.dy):
        return _through_torch(name, call, settings.current_overrides())
    outputs: FusedOutputs = dispatch.run(registry.OPS[name], call)
    return outputs


def dequantize(call: DequantizeCall) -> Tensor:
    values: Tensor
    if needs_torch_dispatch(call.data, call.scales):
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
    return encoding is None, rowwise, rowwise, columnwise, columnwise, call.amax, call.dbias


def allocate_fused(call: FusedCall) -> FusedOutputs:
    x, rows, columns = call.x, call.x.shape[0], call.columns
    plain, rowwise, _, columnwise, *_ = _wanted(call)

    def direction(wanted: bool, is_columnwise: bool) -> tuple[Tensor | None, Tensor | None]:
        if not wanted or call.encoding is None:
            return None, None
        data, scales = buffers(call.encoding, rows, columns, is_columnwise)
        return _empty(x, data), _empty(x, scales)

    return FusedOutputs(
        x.new_empty(rows, columns) if plain else None,
        *direction(rowwise, False),
        *direction(columnwise, True),
        x.new_empty((), dtype=torch.float32) if call.amax else None,
        x.new_empty(columns) if call.dbias else None,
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


@torch.library.custom_op("dualpath::_dequantize", mutates_args=())
def _dequantize(
    data: Tensor,
    scales: Tensor,
    encoding: list[int],
    columnwise: bool,
    dtype: torch.dtype,
    path: str | None,
    cross_check: bool | None,
) -> Tensor:
    call = DequantizeCall(data, scales, _from_ints(encoding), columnwise, dtype)
    with settings.overridden(path, cross_check):
        values: Tensor = dispatch.run(registry.OPS["dequantize"], call).values
    return values


@_dequantize.register_fake
def _(
    data: Tensor, scales: Tensor, encoding: list[int], columnwise: bool, dtype: torch.dtype, *_: Any
) -> Tensor:
    return allocate_dequantized(
        DequantizeCall(data, scales, _from_ints(encoding), columnwise, dtype)
    ).values
