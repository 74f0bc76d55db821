"""The small calls on which a grouped GEMM kernel is tried before its first use."""

import math

import torch
from torch import Tensor

from dualpath.ops.quantize.lower import allocate
from dualpath.reference import quantize as reference
from dualpath.runtime import architectures
from dualpath.specs.encoding import Encoding
from dualpath.specs.grouped_gemm import GemmCall, WeightGradientCall
from dualpath.specs.quantize import FusedCall

# Tiles of every height, an empty group, and more steps than there are stages.
_NARROW_SIZES, _SIZES = (30, 0, 5, 40), (250, 0, 70, 40, 9)
_DEPTH, _FEATURES = 800, 384
_SPARE_ROWS = 3


def forward(call: GemmCall) -> GemmCall:
    generator, storage = torch.Generator().manual_seed(0), call.storage
    sizes = _NARROW_SIZES if call.narrow else _SIZES
    offsets, a = _grouped_rows(sizes, _DEPTH, call.dtype, call.a.device, generator)
    # With this many features fewer, a group's weights straddle BlockFP8's squares.
    features = _FEATURES - 8 * (call.scale_per_feature or not storage.fp8_mma)
    weights = (_normal((len(sizes), features, _DEPTH), generator) / _DEPTH**0.5).to(a)
    small = GemmCall(a, weights, offsets, call.dtype, storage)
    if storage.b is None:
        return small._replace(weights=weights.mT.contiguous().mT) if call.by_column else small
    if storage.a is not None:
        data, scales, _ = _quantized(a, storage.a)
        small = small._replace(a=data, a_scales=scales)
    data, scales, amax = _quantized(weights.flatten(0, 1), storage.b)
    return small._replace(
        weights=data.unflatten(0, (len(sizes), features)), weight_scales=scales, amax=amax
    )


def _quantized(x: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rowwise data, scales and amax, by the reference."""
    call = FusedCall(x, encoding=encoding)
    outputs = allocate(call)
    reference.run_fused(architectures.real(x.device), call, outputs)
    assert outputs.rowwise_data is not None and outputs.rowwise_scales is not None
    amax = None if outputs.amax is None else outputs.amax[0]
    return outputs.rowwise_data, outputs.rowwise_scales, amax


def weight_gradient(call: WeightGradientCall) -> WeightGradientCall:
    made = call.left.dtype, call.left.device, torch.Generator().manual_seed(0)
    offsets, left = _grouped_rows(_SIZES, 136, *made)
    return WeightGradientCall(left, _grouped_rows(_SIZES, 264, *made)[1], offsets)


def _normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _grouped_rows(
    sizes: tuple[int, ...],
    columns: int,
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    rows = _normal((sum(sizes) + _SPARE_ROWS, columns), generator)
    rows[-_SPARE_ROWS:] = math.nan
    offsets = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    return offsets, rows.to(device, dtype)
