"""The calls on made-up values on which a grouped GEMM kernel is tried before its first use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.ops.grouped_gemm.arguments import as_matrices
from dualpath.ops.quantize.lower import allocate
from dualpath.reference import quantize as reference
from dualpath.runtime import architectures
from dualpath.specs.buffers import GROUP_PADDING
from dualpath.specs.encoding import Encoding
from dualpath.specs.grouped_gemm import (
    LEAST_SPLIT_DEPTH,
    GemmCall,
    QuantizedGradientCall,
    WeightGradientCall,
)
from dualpath.specs.quantize import FusedCall

# Tiles of every height, an empty group, and more steps than there are stages.
_NARROW_SIZES, SIZES = (30, 0, 5, 40), (250, 0, 70, 40, 9)
DEPTH, FEATURES = 800, 384
GRADIENT_SHAPE = 144, 272
SPARE_ROWS = 3


def forward(call: GemmCall) -> GemmCall:
    depth = LEAST_SPLIT_DEPTH + 32 if call.wants_split_k else DEPTH
    return made_up(call, _NARROW_SIZES if call.narrow else SIZES, FEATURES, depth)


def other_sizes(call: GemmCall) -> list[GemmCall]:
    """The call with so few rows that it may split K, and with too many. Only shapes are valid."""
    if not call.storage.decoded:
        return []
    groups, _, _, depth = call.extents
    resized = (call.a.new_empty(rows, depth) for rows in (1, 32 * groups + 4096))
    return [call._replace(a=a, out=None) for a in resized]


def weight_gradient(call: WeightGradientCall) -> WeightGradientCall:
    return made_up_gradient(call, SIZES, 136, 264)


def quantized_gradient(call: QuantizedGradientCall) -> QuantizedGradientCall:
    return made_up_quantized_gradient(call, (700, *SIZES), *GRADIENT_SHAPE)


def made_up(call: GemmCall, sizes: Sequence[int], features: int, depth: int) -> GemmCall:
    """A call with the same operand types and about these extents, which are multiples of 32.

    `features` must be a multiple of 128.
    """
    generator, storage, device = torch.Generator().manual_seed(0), call.storage, call.device
    groups, columnwise = len(sizes), storage.b is not None and storage.b.columnwise
    # With a few features less, tiles are ragged and a group's weights straddle BlockFP8's squares.
    if call.scale_per_feature or not storage.fp8_mma:
        features -= 16 if columnwise else 8
    if columnwise and call.group_sizes is None:
        depth += -depth % GROUP_PADDING  # Each matrix then starts on a tile of scales.
    offsets, a = _grouped_rows(sizes, depth, call.dtype, device, generator)
    weights = (_normal((groups, features, depth), generator) / depth**0.5).to(a)
    small = GemmCall(a, weights, offsets, call.dtype, storage)
    if storage.bias is not None:
        small = small._replace(bias=_normal((groups, features), generator).to(device, storage.bias))
    if storage.b is None:
        return small._replace(weights=weights.mT.contiguous().mT) if call.by_column else small
    if storage.a is not None:
        rows = _quantized(a, storage.a, sizes if storage.grouped_a else None)
        small = small._replace(
            a=rows.data, a_scales=rows.scales, a_amax=rows.amax, a_sizes=rows.sizes
        )
    stored = weights.mT if columnwise else weights
    grouped = columnwise and call.group_sizes is not None
    data, scales, amax, equal = _quantized(
        stored.flatten(0, 1), storage.b, [depth] * groups if grouped else None
    )
    if amax is not None and storage.split_amax:
        amax = amax * torch.linspace(0.5, 2, 2 * groups, device=device).view(groups, 2)
    matrices = as_matrices(data, storage.b, tuple(stored.shape), grouped, columnwise)
    return small._replace(weights=matrices, weight_scales=scales, amax=amax, group_sizes=equal)


def made_up_gradient(
    call: WeightGradientCall, sizes: Sequence[int], height: int, width: int
) -> WeightGradientCall:
    made = call.left.dtype, call.device, torch.Generator().manual_seed(0)
    offsets, left = _grouped_rows(sizes, height, *made)
    return WeightGradientCall(left, _grouped_rows(sizes, width, *made)[1], offsets)


def made_up_quantized_gradient(
    call: QuantizedGradientCall, sizes: Sequence[int], height: int, width: int
) -> QuantizedGradientCall:
    """If the call has no groups, their rows become one group, of a length that every path takes."""
    made = call.dtype, call.device, torch.Generator().manual_seed(0)
    grouped = call.group_sizes is not None
    if not grouped:
        sizes = [sum(sizes) + -sum(sizes) % 32]
    rows = sum(sizes) + SPARE_ROWS * grouped
    left, right = (
        _quantized(_grouped_rows(sizes, columns, *made)[1][:rows], each, sizes if grouped else None)
        for columns, each in ((height, call.storage.activations), (width, call.storage.weights))
    )
    return call._replace(
        left=left.data,
        right=right.data,
        left_scales=left.scales,
        right_scales=right.scales,
        rows=rows,
        height=height,
        width=width,
        left_amax=left.amax,
        right_amax=right.amax,
        group_sizes=left.sizes,
        right_sizes=right.sizes,
    )


class _Direction(NamedTuple):
    data: Tensor
    scales: Tensor
    amax: Tensor | None
    sizes: Tensor | None


def _quantized(x: Tensor, encoding: Encoding, sizes: Sequence[int] | None) -> _Direction:
    """The encoding's one direction, by the reference."""
    group_sizes = None if sizes is None else torch.tensor(sizes, device=x.device).int()
    call = FusedCall(x, encoding=encoding, group_sizes=group_sizes)
    outputs = allocate(call)
    reference.run_fused(architectures.real(x.device), call, outputs)
    _, data, scales = outputs.directions[encoding.columnwise]
    assert data is not None and scales is not None
    amax = None if outputs.amax is None else outputs.amax[int(encoding.columnwise)]
    return _Direction(data, scales, amax, group_sizes)


def _normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _grouped_rows(
    sizes: Sequence[int],
    columns: int,
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    rows = _normal((sum(sizes) + SPARE_ROWS, columns), generator)
    rows[-SPARE_ROWS:] = math.nan
    offsets = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    return offsets, rows.to(device, dtype)
