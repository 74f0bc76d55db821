"""The small calls on which a grouped GEMM kernel is tried before its first use."""

import math

import torch
from torch import Tensor

from dualpath.formats import BlockFP8
from dualpath.ops.grouped_gemm import validate as arguments
from dualpath.ops.quantize.api import quantize
from dualpath.runtime import settings
from dualpath.specs.grouped_gemm import GemmCall, WeightGradientCall

# Tiles of every height, an empty group, and more steps than there are stages.
_NARROW_SIZES, _SIZES = (30, 0, 5, 40), (250, 0, 70, 40, 9)
_DEPTH, _FEATURES = 800, 384
_SPARE_ROWS = 3


def forward(call: GemmCall) -> GemmCall:
    generator, storage = torch.Generator().manual_seed(0), call.storage
    sizes = _NARROW_SIZES if call.narrow else _SIZES
    offsets, a = _grouped_rows(sizes, _DEPTH, call.dtype, call.a.device, generator)
    # With these few fewer, a group's weights straddle BlockFP8's squares.
    features = _FEATURES - 8 * (call.scale_per_feature or not storage.fp8_mma)
    weights = (_normal((len(sizes), features, _DEPTH), generator) / _DEPTH**0.5).to(a)
    if storage.b is None:
        b = weights.mT.contiguous() if call.by_column else weights.mT
        return arguments.forward(a, b, offsets, None)
    with settings.overridden("reference", False):
        tokens = (
            quantize(a, BlockFP8(dtype=storage.activations.element_type.dtype))
            if storage.fp8_mma
            else a
        )
        quantized = quantize(weights, storage.weights.format)
    return arguments.forward(tokens, quantized, offsets, call.dtype)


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
