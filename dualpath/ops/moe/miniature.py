"""Expert layers on made-up values, on which a kernel is tried before its first use.

Each has the dtypes, layouts and options of the user's call, and so takes the same compiled kernel.
"""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dualpath.specs.buffers import buffers, ceil_div, laid_out, round_up
from dualpath.specs.encoding import Encoding
from dualpath.specs.moe import DECODE_ROWS, MoeBackwardCall, MoeCall, Projection, Wanted

Call = TypeVar("Call", MoeCall, MoeBackwardCall)

_TOP_K = 2


class Size(NamedTuple):
    experts: int
    rows: int  # An average expert has this many. A forward pass may get fewer, to keep its tiles.
    hidden: int
    inner: int
    skewed: bool = False  # The mean is then `rows` for any call, and tiles have every height.


def miniature(call: Call) -> Call:
    """Partial tiles, an expert with no rows, ids of no expert, and more steps than stages."""
    if isinstance(call, MoeCall) and call.is_decode and not call.keeps_preactivation:
        return made_up(call, Size(8, 24, 416, 160, skewed=True))
    return made_up(call, Size(4, 110, 416, 160))


def other_sizes(call: MoeCall) -> list[MoeCall]:
    """The same layer as a decode and as a prefill. Only the shapes are valid."""

    def with_tokens(count: int) -> MoeCall:
        by_token = call.x, call.expert_ids, call.expert_weights
        x, ids, weights = (each.new_empty((count, each.shape[1])) for each in by_token)
        return call._replace(x=x, expert_ids=ids, expert_weights=weights, out=None)

    return [with_tokens(1), with_tokens(DECODE_ROWS * call.experts + 1)]


def made_up(call: Call, size: Size) -> Call:
    """One verdict serves every call of a compiled kernel, so this asks for all that it can do."""
    generator = torch.Generator(call.device).manual_seed(0)
    if isinstance(call, MoeCall):
        if size.skewed:
            return _forward(call, size, generator)
        mean = max(ceil_div(call.rows, max(call.experts, 1)), DECODE_ROWS + 1)
        made = _forward(call, size._replace(rows=min(mean, size.rows)), generator)
        return made._replace(keeps_preactivation=True)
    up, down = (_with_bias(each, call.dout) for each in (call.forward.up, call.forward.down))
    forward = _forward(call.forward._replace(up=up, down=down), size, generator)
    dout, preactivation = (
        _normal(shape, generator).to(forward.x.dtype)
        for shape in (forward.x.shape, (forward.rows, 2 * forward.inner))
    )
    return MoeBackwardCall(dout, preactivation, forward, Wanted())


def _with_bias(like: Projection, bias: Tensor) -> Projection:
    return like._replace(bias=bias, storage=like.storage._replace(bias=bias.dtype))


def _forward(call: MoeCall, size: Size, generator: torch.Generator) -> MoeCall:
    experts, rows, hidden, inner, _ = size
    inner = round_up(inner, math.lcm(32, call.activation.interleave or 1))
    shape = max(experts * rows // _TOP_K, 1), _TOP_K
    ids = _integers(-1, experts, (3 if size.skewed else 1, *shape), generator).amax(0)
    ids = ids.masked_fill(ids == 1, experts)
    x = _normal((shape[0], hidden), generator).to(call.x.dtype)
    return call._replace(
        x=x,
        up=_projection(call.up, (experts, 2 * inner, hidden), x.dtype, generator),
        down=_projection(call.down, (experts, hidden, inner), x.dtype, generator),
        expert_ids=ids.to(call.expert_ids.dtype),
        expert_weights=_normal(shape, generator).to(call.expert_weights.dtype),
        out=None,
    )


def _projection(
    like: Projection, shape: tuple[int, int, int], dtype: torch.dtype, generator: torch.Generator
) -> Projection:
    (experts, rows, depth), encoding = shape, like.storage.b
    bias = None if like.bias is None else _normal((experts, rows), generator).to(like.bias.dtype)
    if encoding is None:
        weights = (_normal(shape, generator) / depth**0.5).to(dtype)
        weights = weights.mT.contiguous().mT if like.by_column else weights
        return Projection(weights, like.storage, bias=bias)
    data, scales = buffers(encoding, experts * rows, depth, False, None)
    amax = None
    if encoding.tensor_scale:
        amax_shape = (experts, 2) if like.storage.split_amax else (experts,)
        amax = _integers(20, 40, amax_shape, generator).float()
    return Projection(
        _elements(encoding, data.shape, generator).view(data.dtype).unflatten(0, (experts, rows)),
        like.storage,
        laid_out(_scales(encoding, scales.shape, generator).to(scales.dtype), scales),
        amax,
        bias=bias,
    )


def _elements(encoding: Encoding, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if encoding.per_byte > 1:
        return _integers(0, 256, shape, generator).byte()
    return _normal(shape, generator).to(encoding.element_type.dtype)


def _scales(encoding: Encoding, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """They keep the weights small enough for FP16 sums."""
    if encoding.scale == "fp32":
        return _integers(8, 32, shape, generator) / 1024
    low, end = (119, 122) if encoding.scale == "e8m0" else (0x30, 0x40)
    return _integers(low, end, shape, generator)


def _normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)


def _integers(low: int, end: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(low, end, shape, generator=generator, device=generator.device)
