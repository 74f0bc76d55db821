"""Turns the family's valid arguments into the calls that its two kernels take, and allocates."""

import math

import torch
from torch import Tensor

from dualpath.formats import Format, encoding_of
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
from dualpath.runtime.tracing import replayed
from dualpath.specs.activations import GATED_KINDS, PARAMETERS, Activation
from dualpath.specs.buffers import GROUP_PADDING, Buffer, buffers, laid_out, round_up
from dualpath.specs.encoding import Encoding
from dualpath.specs.quantize import DequantizeCall, DequantizeOutputs, FusedCall, FusedOutputs
from dualpath.specs.scale_layout import TILE_BLOCKS, TILE_LINES


def quantize(args: QuantizeArguments) -> FusedCall:
    return _call(args.x, args, args.group_sizes)


def amax(args: AmaxArguments) -> FusedCall:
    if args.kind is None:
        function = Activation()
    elif args.kind in GATED_KINDS:
        function = gated(GatedArguments(args.x, args.kind, **parameters_of(args)))
    else:
        function = Activation(args.kind)
    return _call(args.x, QuantizeArguments(args.x, args.fmt), args.group_sizes)._replace(
        dy=None if args.dy is None else _matrix(args.dy),
        activation=function,
        encoding=encoding_of(args.fmt).amax_only,
    )


def fake_quantize(args: FakeQuantizeArguments) -> FusedCall:
    call = quantize(QuantizeArguments(args.x, args.fmt, amax=args.amax, rng_state=args.rng_state))
    return call._replace(encoding=fake_encoding(args.fmt), fake=True)


def fake_encoding(fmt: Format) -> Encoding:
    """The one direction that `fake_quantize` decodes."""
    encoding, columnwise = encoding_of(fmt).unswizzled, not fmt.rowwise
    return encoding._replace(columnwise=columnwise, hadamard=columnwise and encoding.hadamard)


def activation(args: ActivationArguments) -> FusedCall:
    return _call(args.x, args)._replace(activation=Activation(args.kind))


def activation_backward(args: ActivationBackwardArguments) -> FusedCall:
    if args.kind == "identity" or args.x is None:
        return _call(args.dy, args)._replace(dbias=args.dbias)
    call = _call(args.x, args)._replace(activation=Activation(args.kind))
    return call._replace(dy=_matrix(args.dy), dbias=args.dbias)


def gated_activation(args: GatedArguments) -> FusedCall:
    return _call(args.x, args)._replace(activation=gated(args))


def gated(args: GatedArguments) -> Activation:
    function = GATED_KINDS[args.kind]
    given = {name: getattr(args, name) for name in PARAMETERS.get(function, ())}
    parameters = {name: float(value) for name, value in given.items() if value is not None}
    return Activation(function, True, int(args.interleave or 0), **parameters)


def gated_activation_backward(args: GatedBackwardArguments) -> FusedCall:
    return gated_activation(args.forward)._replace(dy=_matrix(args.dy))


def dequantize(args: DequantizeArguments) -> DequantizeCall:
    qt, direction = args.qt, "columnwise" if args.columnwise else "rowwise"
    encoding, rows, columns = encoding_of(qt.format), math.prod(qt.shape[:-1]), qt.shape[-1]
    groups = None if qt.group_sizes is None else qt.group_sizes.shape[0]
    data, scales = buffers(encoding, rows, columns, args.columnwise, groups)
    call = DequantizeCall(
        data=laid_out(getattr(qt, f"{direction}_data"), data),
        scales=laid_out(getattr(qt, f"{direction}_scales"), scales),
        encoding=encoding,
        columnwise=args.columnwise,
        dtype=args.dtype,
        rows=rows,
        columns=columns,
        amax=getattr(qt, f"{direction}_amax").contiguous() if encoding.tensor_scale else None,
        group_sizes=qt.group_sizes,
        leading=tuple(qt.shape[:-1]),
    )
    if call.amax is None or call.amax.ndim == 0 or groups is not None:
        return call
    # The runs of rows that have an amax each are decoded as equal groups.
    runs = call.amax.shape[1] if call.amax.ndim == 2 else 1
    count, height = qt.shape[0] * runs, qt.shape[1] // runs
    shape = buffers(encoding.unswizzled, rows, columns, False, count)[1].shape
    return call._replace(
        scales=_padded_by_group(call.scales, encoding.swizzle, count, height, shape),
        encoding=encoding.unswizzled,
        amax=call.amax.view(count),
        group_sizes=_equal_sizes(call.scales, count, height),
    )


@replayed
def _padded_by_group(
    scales: Tensor, swizzled: bool, count: int, height: int, shape: tuple[int, ...]
) -> Tensor:
    lines, blocks = scales.shape
    if swizzled:
        tiles = scales.view(lines // TILE_LINES, blocks // TILE_BLOCKS, 32, 4, TILE_BLOCKS)
        scales = tiles.transpose(1, 3).reshape(lines, blocks)
    padded, grouped = round_up(height, GROUP_PADDING), scales.new_zeros(shape)
    places = grouped[: count * padded].view(count, padded, blocks)[:, :height]
    places.copy_(scales[: count * height].view(count, height, blocks))
    return grouped


@replayed
def _equal_sizes(like: Tensor, count: int, height: int) -> Tensor:
    return like.new_full((count,), height, dtype=torch.int32)


def allocate(call: FusedCall) -> FusedOutputs:
    x, rows, encoding = call.x, call.x.shape[0], None if call.fake else call.encoding
    per_group = () if call.groups is None else (call.groups,)
    (rowwise_data, rowwise_scales), (columnwise_data, columnwise_scales) = (
        empty_direction(x, encoding, rows, call.columns, columnwise, call.groups)
        for columnwise in (False, True)
    )
    amax_shape = (2, *per_group) if call.tensor_scale else per_group
    return FusedOutputs(
        values=x.new_empty(_unfolded(call.leading, rows, call.columns))
        if encoding is None
        else None,
        rowwise_data=rowwise_data,
        rowwise_scales=rowwise_scales,
        columnwise_data=columnwise_data,
        columnwise_scales=columnwise_scales,
        amax=x.new_empty(amax_shape, dtype=torch.float32)
        if call.amax or call.tensor_scale
        else None,
        dbias=x.new_empty((call.columns,)) if call.dbias else None,
        group_sizes=x.new_empty(per_group, dtype=torch.int32) if per_group else None,
    )


def empty_direction(
    like: Tensor,
    encoding: Encoding | None,
    rows: int,
    columns: int,
    columnwise: bool,
    groups: int | None,
) -> list[Tensor | None]:
    """The data and the scales, or None for both if the encoding lacks that direction."""
    if encoding is None or not (encoding.columnwise if columnwise else encoding.rowwise):
        return [None, None]
    return [_empty(like, x) for x in buffers(encoding, rows, columns, columnwise, groups)]


def allocate_dequantized(call: DequantizeCall) -> DequantizeOutputs:
    shape = _unfolded(call.leading, call.rows, call.columns)
    return DequantizeOutputs(call.data.new_empty(shape, dtype=call.dtype))


def _call(x: Tensor, args: Quantizing, group_sizes: Tensor | None = None) -> FusedCall:
    shape = (2,) if group_sizes is None else (2, group_sizes.shape[0])
    return FusedCall(
        _matrix(x),
        encoding=None if args.fmt is None else encoding_of(args.fmt),
        amax=args.with_amax,
        leading=tuple(x.shape[:-1]),
        group_sizes=group_sizes,
        given_amax=None if args.amax is None else args.amax.detach().expand(shape),
        rng_state=None if args.rng_state is None else args.rng_state.contiguous(),
    )


def _matrix(tensor: Tensor) -> Tensor:
    """This copies only if no single stride steps through all the leading dimensions."""
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _unfolded(leading: tuple[int, ...] | None, rows: int, columns: int) -> tuple[int, ...]:
    return (rows, columns) if leading is None else (*leading, columns)


def _empty(like: Tensor, buffer: Buffer) -> Tensor:
    if buffer.column_major:
        return like.new_empty_strided(buffer.shape, (1, buffer.shape[0]), dtype=buffer.dtype)
    return like.new_empty(buffer.shape, dtype=buffer.dtype)
