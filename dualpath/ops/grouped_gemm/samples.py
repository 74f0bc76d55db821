"""Grouped GEMM calls for `dualpath info` and `dualpath compare`. Rows of no group hold NaN."""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import MXFP4, MXFP8, NVFP4, BlockFP8, Format, QuantizedTensor
from dualpath.ops.checks import FLOATS, HALVES
from dualpath.ops.quantize.api import quantize
from dualpath.runtime import settings
from dualpath.specs.buffers import round_up
from dualpath.verify.draw import Draw

_FORMATS = (
    *(None, None, MXFP8(), MXFP8(torch.float8_e5m2, swizzle=True)),
    *(NVFP4(), NVFP4(swizzle=True), BlockFP8((128, 128)), BlockFP8(), MXFP4()),
)
_GRADIENT_FORMATS: tuple[Format, ...] = (
    *(BlockFP8(), BlockFP8(dtype=torch.float8_e5m2), MXFP8(), MXFP8(swizzle=True)),
    *(NVFP4(), NVFP4(columnwise=True, swizzle=True, hadamard=True)),
)
# "weights" has a 16-bit `a`. The other two quantize it, and read that direction of the weights.
_OPERANDS = ("weights", "weights", "rowwise", "columnwise")
_MOST_ROWS = (700, 150, 20)  # Groups of up to this many rows take each of the three tile heights.

_USUAL = {"operands": "weights", "bias": None, "amax_runs": 0}
_TALL = _USUAL | {"most_rows": _MOST_ROWS[0]}

VARIANTS: tuple[dict[str, Any], ...] = (
    *(
        _USUAL | {"format": fmt, "most_rows": rows, "by_column": rows == _MOST_ROWS[1]}
        for rows in _MOST_ROWS
        for fmt in (
            None,
            NVFP4(swizzle=rows == _MOST_ROWS[1]),
            MXFP8(swizzle=rows == _MOST_ROWS[2]),
        )
    ),
    _TALL | {"format": BlockFP8((128, 128)), "operands": "rowwise", "features": 128},
    _USUAL | {"format": BlockFP8(), "operands": "rowwise", "most_rows": _MOST_ROWS[2]},
    _TALL | {"format": MXFP4(), "bias": torch.bfloat16},
    _USUAL | {"format": BlockFP8((128, 128)), "most_rows": _MOST_ROWS[2]},
    _TALL | {"format": BlockFP8((128, 128)), "operands": "columnwise"},
    _TALL | {"format": MXFP8(swizzle=True), "operands": "columnwise"},
    _TALL | {"format": NVFP4(), "operands": "rowwise", "grouped": True, "amax_runs": 2},
)
QUANTIZED_GRADIENT_VARIANTS = tuple(
    {"format": _GRADIENT_FORMATS[i], "grouped": grouped, "most_rows": _MOST_ROWS[0]}
    for i, grouped in ((0, True), (0, False), (3, True), (5, True))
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


def typical_quantized_gradient(device: torch.device) -> dict[str, Any]:
    sizes = torch.tensor([20, 44], dtype=torch.int32, device=device)
    both = _quantized(typical(device)["a"], MXFP8(columnwise=True, swizzle=True), sizes)
    return {"left": both, "right": both}


def sample(draw: Draw) -> dict[str, Any]:
    offsets, (a,) = _grouped_rows(draw, 1)
    features, fmt = _extent(draw) + 512 * (not draw.small), draw.option("format", _FORMATS)
    shape = len(offsets), round_up(features, draw.option("features", [32, 128])), a.shape[1]
    weights = (draw.normal(*shape) / a.shape[1] ** 0.5).to(a)
    given: dict[str, Any] = {"a": a, "b": weights.mT, "offsets": offsets}
    if bias := draw.option("bias", [None, None, None, *FLOATS]):
        given["bias"] = draw.normal(*shape[:2]).to(a.device, bias)
    if fmt is None:
        return given | {"b": weights.mT.contiguous()} if draw.flag("by_column") else given
    operands = "weights" if isinstance(fmt, MXFP4) else draw.option("operands", _OPERANDS)
    grouped = draw.flag("grouped", 3)
    if operands != "weights":
        sizes = _sizes(offsets) if grouped else None
        given["a"] = _quantized(a, BlockFP8() if isinstance(fmt, BlockFP8) else fmt, sizes)
    if operands == "columnwise":
        weights, fmt = weights.mT, dataclasses.replace(fmt, columnwise=True)
        given["columnwise"], grouped = True, grouped or shape[2] % 128 > 0
    b = _quantized(weights, fmt, torch.full_like(offsets, weights.shape[1]) if grouped else None)
    runs = draw.option("amax_runs", [0, 0, 2])
    if runs and b.rowwise_amax is not None:
        amax = b.rowwise_amax.view(-1, 1) * (draw.uniform(shape[0], runs) + 0.5).to(a.device)
        b = dataclasses.replace(b, rowwise_amax=amax)
    return given | {"b": b}


def sample_quantized_gradient(draw: Draw) -> dict[str, Any]:
    offsets, matrices = _grouped_rows(draw, 2)
    fmt, sizes = draw.option("format", _GRADIENT_FORMATS), None
    fmt = dataclasses.replace(fmt, rowwise=False, columnwise=True)
    if draw.flag("grouped"):
        sizes = _sizes(offsets)
    else:
        matrices = [draw.normal(round_up(len(x), 32), x.shape[1]).to(x) for x in matrices]
    left, right = (_quantized(x.bfloat16(), fmt, sizes) for x in matrices)
    return {"left": left, "right": right, "out_dtype": matrices[0].dtype}


def sample_weight_gradient(draw: Draw) -> dict[str, Any]:
    offsets, (left, right) = _grouped_rows(draw, 2)
    return {"left": left, "right": right, "offsets": offsets}


def _sizes(offsets: Tensor) -> Tensor:
    return torch.nn.functional.pad(offsets, (1, 0)).diff()


def _extent(draw: Draw) -> int:
    return 32 * draw.rng.randint(1, 6 if draw.small else 24)


def _grouped_rows(draw: Draw, count: int) -> tuple[Tensor, list[Tensor]]:
    rng, most_rows = draw.rng, 80 if draw.small else draw.option("most_rows", _MOST_ROWS)
    groups = rng.randint(2, 4) if draw.small else rng.randint(20, 40)
    sizes = [max(rng.randint(-most_rows // 4, most_rows), 0) for _ in range(groups)]
    dtype, rows = draw.option("dtype", HALVES), sum(sizes) + rng.choice([1, 30])
    matrices = [draw.normal(rows, _extent(draw)) for _ in range(count)]
    for matrix in matrices:
        matrix[sum(sizes) :] = math.nan
    offsets = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=draw.device)
    return offsets, [matrix.to(draw.device, dtype) for matrix in matrices]


def _quantized(x: Tensor, fmt: Format, sizes: Tensor | None) -> QuantizedTensor:
    with settings.overridden("reference", False):
        return quantize(x if sizes is None else x.flatten(0, -2), fmt, group_sizes=sizes)
