"""Grouped GEMM calls for `dualpath info` and `dualpath compare`. Rows of no group hold NaN."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import MXFP8, NVFP4, BlockFP8, Format, QuantizedTensor
from dualpath.ops.grouped_gemm.validate import DTYPES
from dualpath.ops.quantize.api import quantize
from dualpath.runtime import settings
from dualpath.specs.buffers import round_up
from dualpath.verify.draw import Draw

_FORMATS = (
    *(None, None, MXFP8(), MXFP8(torch.float8_e5m2, swizzle=True)),
    *(NVFP4(), NVFP4(swizzle=True), BlockFP8((128, 128)), BlockFP8()),
)
_MOST_ROWS = (700, 150, 20)  # Groups of up to this many rows take each of the three tile heights.

VARIANTS: tuple[dict[str, Any], ...] = (
    *(
        {"format": fmt, "most_rows": rows, "by_column": rows == _MOST_ROWS[1]}
        for rows in _MOST_ROWS
        for fmt in (
            None,
            NVFP4(swizzle=rows == _MOST_ROWS[1]),
            MXFP8(swizzle=rows == _MOST_ROWS[2]),
        )
    ),
    {"format": BlockFP8((128, 128)), "most_rows": _MOST_ROWS[0], "features": 128},
    {"format": BlockFP8(), "most_rows": _MOST_ROWS[2]},
)
WEIGHT_GRADIENT_VARIANTS = (
    {"dtype": torch.bfloat16, "most_rows": _MOST_ROWS[0]},
    {"dtype": torch.float16, "most_rows": _MOST_ROWS[2]},
)


def typical(device: torch.device) -> dict[str, Any]:
    a, b = torch.ones(2, 64, 64, dtype=torch.bfloat16, device=device)
    offsets = torch.tensor([20, 64], dtype=torch.int32, device=device)
    return {"a": a, "b": b.expand(2, 64, 64), "offsets": offsets}


def typical_weight_gradient(device: torch.device) -> dict[str, Any]:
    given = typical(device)
    return {"left": given["a"], "right": given["a"], "offsets": given["offsets"]}


def sample(draw: Draw) -> dict[str, Any]:
    offsets, (a,) = _grouped_rows(draw, 1)
    features, fmt = _extent(draw) + 512 * (not draw.small), draw.option("format", _FORMATS)
    shape = len(offsets), round_up(features, draw.option("features", [32, 128])), a.shape[1]
    weights = (draw.normal(*shape) / a.shape[1] ** 0.5).to(a)
    if fmt is None:
        b = weights.mT.contiguous() if draw.flag("by_column") else weights.mT
        return {"a": a, "b": b, "offsets": offsets}
    sizes = torch.full_like(offsets, shape[1]) if draw.flag("grouped", 3) else None
    return {
        "a": _quantized(a, BlockFP8(), None) if isinstance(fmt, BlockFP8) else a,
        "b": _quantized(weights, fmt, sizes),
        "offsets": offsets,
    }


def sample_weight_gradient(draw: Draw) -> dict[str, Any]:
    offsets, (left, right) = _grouped_rows(draw, 2)
    return {"left": left, "right": right, "offsets": offsets}


def _extent(draw: Draw) -> int:
    return 32 * draw.rng.randint(1, 6 if draw.small else 24)


def _grouped_rows(draw: Draw, count: int) -> tuple[Tensor, list[Tensor]]:
    rng, most_rows = draw.rng, 80 if draw.small else draw.option("most_rows", _MOST_ROWS)
    groups = rng.randint(1, 4) if draw.small else rng.randint(20, 40)
    sizes = [max(rng.randint(-most_rows // 4, most_rows), 0) for _ in range(groups)]
    dtype, rows = draw.option("dtype", DTYPES), sum(sizes) + rng.choice([1, 30])
    matrices = [draw.normal(rows, _extent(draw)) for _ in range(count)]
    for matrix in matrices:
        matrix[sum(sizes) :] = math.nan
    offsets = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=draw.device)
    return offsets, [matrix.to(draw.device, dtype) for matrix in matrices]


def _quantized(x: Tensor, fmt: Format, sizes: Tensor | None) -> QuantizedTensor:
    with settings.overridden("reference", False):
        return quantize(x if sizes is None else x.flatten(0, 1), fmt, group_sizes=sizes)
