"""The ways to divide the quantization family's calls among ranks.

Quantized buffers are divided by rows, and only where the ranks' buffers, one after another, are the
whole tensor's. Plain activations can be divided along any axis that keeps an element's operands
together.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FORMATS, QuantizedTensor, encoding_of
from dualpath.ops.quantize.arguments import (
    AmaxArguments,
    DequantizeArguments,
    GatedArguments,
    parameters_of,
)
from dualpath.runtime import frontend
from dualpath.runtime.registry import OPS, Split
from dualpath.specs.encoding import Encoding
from dualpath.specs.scale_layout import TILE_LINES

_INPUTS = "x", "dy", "forward.x"


def fused_splits(args: Any) -> list[Split]:
    """For `quantize` and the activations."""
    forward = getattr(args, "forward", args)
    x = getattr(args, "dy", None) if forward.x is None else forward.x
    if not isinstance(x, Tensor) or getattr(args, "group_sizes", None) is not None:
        return []
    encoding = encoding_of(args.fmt) if isinstance(args.fmt, FORMATS) else None
    if encoding is None:
        return _plain_splits(forward, x.ndim)
    axes = _buffer_axes(encoding)
    if axes is None or encoding.stochastic or x.ndim < 2:
        return []
    outputs: dict[str, int | str] = {**axes, "dbias": "sum"}
    if not encoding.tensor_scale:
        outputs["amax"] = "max"
    return [Split(dict.fromkeys(_INPUTS, 0), outputs, _whole_tiles(encoding, x.shape))]


def value_splits(args: Any) -> list[Split]:
    """For `amax` and `fake_quantize`, whose results have no padding."""
    if not isinstance(args.fmt, FORMATS) or getattr(args, "group_sizes", None) is not None:
        return []
    encoding = encoding_of(args.fmt)
    if args.x.ndim < 2 or (encoding.stochastic and not isinstance(args, AmaxArguments)):
        return []
    outputs: dict[str, int | str] = {"values": 0, "amax": "max"}
    if not (encoding.square or encoding.columnwise):
        return [Split({"x": 0, "dy": 0}, outputs, multiple=0)]
    return [Split({"x": 0, "dy": 0}, outputs, _multiple(encoding.block, args.x.shape))]


def dequantize_splits(args: DequantizeArguments) -> list[Split]:
    inputs = quantized_inputs("qt", args.qt)
    if inputs is None:
        return []
    inputs["qt.rowwise_amax"] = 0
    return [
        Split(inputs, {"values": 0}, localize=lambda own, _, n: own._replace(qt=share(own.qt, n)))
    ]


def with_global_amax(args: Any) -> Any:
    """Reduces NVFP4's amax among the ranks, which spares gathering the whole input."""
    if args.amax is not None or getattr(args, "group_sizes", None) is not None:
        return args
    if not isinstance(args.fmt, FORMATS) or not encoding_of(args.fmt).tensor_scale:
        return args
    return args._replace(amax=frontend.call(OPS["amax"], AmaxArguments(args.x, args.fmt)).amax)


def with_global_result_amax(args: Any) -> Any:
    """As `with_global_amax`, for an activation. Each rank runs the first pass on its own rows."""
    forward, dy = getattr(args, "forward", args), getattr(args, "dy", None)
    if forward.amax is not None or not isinstance(args.fmt, FORMATS):
        return args
    if not encoding_of(args.fmt).tensor_scale or not fused_splits(args):
        return args
    if dy is not None and (forward.kind == "identity" or forward.x is None):
        of = AmaxArguments(dy, args.fmt)
    else:
        of = AmaxArguments(forward.x, args.fmt, None, forward.kind, dy, **parameters_of(forward))
    found = forward._replace(amax=frontend.call(OPS["amax"], of).amax)
    return found if forward is args else args._replace(forward=found)


def quantized_inputs(name: str, qt: QuantizedTensor) -> dict[str, int] | None:
    """The axes that divide `qt`'s buffers by rows, or None if they aren't all sharded that way."""
    encoding = encoding_of(qt.format)
    axes = _buffer_axes(encoding)
    data: Any = qt.rowwise_data if qt.format.rowwise else qt.columnwise_data
    if axes is None or qt.group_sizes is not None or not hasattr(data, "placements"):
        return None
    shares = math.prod(
        [data.device_mesh.size(i) for i, x in enumerate(data.placements) if x.is_shard()]
    )
    if len(qt.shape) < 2 or qt.shape[0] % (shares * _whole_tiles(encoding, qt.shape)):
        return None
    return {f"{name}.{buffer}": axis for buffer, axis in axes.items()}


def share(qt: QuantizedTensor, shares: int) -> QuantizedTensor:
    """`qt`, whose buffers are one rank's, with that rank's shape."""
    return dataclasses.replace(qt, shape=torch.Size((qt.shape[0] // shares, *qt.shape[1:])))


def _buffer_axes(encoding: Encoding) -> dict[str, int] | None:
    """The axis of each buffer that follows the rows. Swizzled columnwise scales have none."""
    if encoding.columnwise and encoding.swizzle:
        return None
    axis = 1 if encoding.transposes else 0
    return {
        "rowwise_data": 0,
        "rowwise_scales": 0,
        "columnwise_data": axis,
        "columnwise_scales": axis,
    }


def _whole_tiles(encoding: Encoding, shape: torch.Size) -> int:
    """A rank's share of the first axis must be a multiple of this, or its scales are padded."""
    if not encoding.columnwise and not encoding.square:
        return _multiple(encoding.padding, shape)
    return _multiple(max(TILE_LINES, encoding.padding * encoding.columnwise), shape)


def _multiple(rows: int, shape: torch.Size) -> int:
    return rows // math.gcd(rows, math.prod(shape[1:-1]))


def _plain_splits(forward: Any, ndim: int) -> list[Split]:
    def along(axis: int, dbias: int | str, multiple: int) -> Split:
        return Split(dict.fromkeys(_INPUTS, axis), {"values": axis, "dbias": dbias}, multiple)

    splits = [along(axis, "sum", multiple=0) for axis in range(ndim - 1)]
    if not isinstance(forward, GatedArguments):
        return [*splits, along(-1, 0, multiple=0)]
    if isinstance(forward.interleave, int) and forward.interleave > 0:
        return [*splits, along(-1, 0, 2 * forward.interleave)]
    return splits
