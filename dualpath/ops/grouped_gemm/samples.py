"""Grouped GEMM calls for `dualpath info` and `dualpath compare`. Rows of no group hold NaN."""

import itertools
import math
import random
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import MXFP8, NVFP4, BlockFP8, Format, QuantizedTensor
from dualpath.ops.grouped_gemm.validate import DTYPES
from dualpath.ops.quantize.api import quantize
from dualpath.runtime import settings

_FORMATS = (
    *(None, None, MXFP8(), MXFP8(torch.float8_e5m2, swizzle=True)),
    *(NVFP4(), NVFP4(swizzle=True), BlockFP8((128, 128)), BlockFP8()),
)


def typical(device: torch.device) -> dict[str, Any]:
    a, b = torch.ones(2, 64, 64, dtype=torch.bfloat16, device=device)
    offsets = torch.tensor([20, 64], dtype=torch.int32, device=device)
    return {"a": a, "b": b.expand(2, 64, 64), "offsets": offsets}


def typical_weight_gradient(device: torch.device) -> dict[str, Any]:
    given = typical(device)
    return {"left": given["a"], "right": given["a"], "offsets": given["offsets"]}


def sample(rng: random.Random, device: torch.device) -> dict[str, Any]:
    offsets, (a,), generator = _grouped_rows(rng, device, 1)
    shape, fmt = (len(offsets), _extent(rng, device), a.shape[1]), rng.choice(_FORMATS)
    weights = (torch.randn(shape, generator=generator) / a.shape[1] ** 0.5).to(a)
    if fmt is None:
        b = weights.mT.contiguous() if rng.random() < 0.5 else weights.mT
        return {"a": a, "b": b, "offsets": offsets}
    sizes = torch.full_like(offsets, shape[1]) if rng.random() < 0.3 else None
    return {
        "a": _quantized(a, BlockFP8(), None) if isinstance(fmt, BlockFP8) else a,
        "b": _quantized(weights, fmt, sizes),
        "offsets": offsets,
    }


def sample_weight_gradient(rng: random.Random, device: torch.device) -> dict[str, Any]:
    offsets, (left, right), _ = _grouped_rows(rng, device, 2)
    return {"left": left, "right": right, "offsets": offsets}


def _extent(rng: random.Random, device: torch.device) -> int:
    most = 6 if device.type == "cpu" else 24  # Triton's interpreter has to keep up.
    return 32 * rng.randint(1, most)


def _grouped_rows(
    rng: random.Random, device: torch.device, count: int
) -> tuple[Tensor, list[Tensor], torch.Generator]:
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    most_groups, most_rows = (4, 80) if device.type == "cpu" else (40, rng.choice([20, 700]))
    sizes = [
        max(rng.randint(-most_rows // 4, most_rows), 0) for _ in range(rng.randint(1, most_groups))
    ]
    dtype, rows = rng.choice(DTYPES), sum(sizes) + rng.choice([1, 30])
    matrices = [torch.randn(rows, _extent(rng, device), generator=generator) for _ in range(count)]
    for matrix in matrices:
        matrix[sum(sizes) :] = math.nan
    offsets = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)
    return offsets, [matrix.to(device, dtype) for matrix in matrices], generator


def _quantized(x: Tensor, fmt: Format, sizes: Tensor | None) -> QuantizedTensor:
    with settings.overridden("reference", False):
        return quantize(x if sizes is None else x.flatten(0, 1), fmt, group_sizes=sizes)
