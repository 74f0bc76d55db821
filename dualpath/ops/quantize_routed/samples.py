"""Made-up calls, for `dualpath compare` and the first-use check."""

from typing import Any

import torch
from torch import Tensor

from dualpath.formats import MXFP8, NVFP4, BlockFP8
from dualpath.ops.checks import HALVES
from dualpath.ops.quantize_routed.arguments import RoutedArguments, has_companion
from dualpath.specs.activations import GATED_KINDS
from dualpath.specs.buffers import ceil_div, round_up
from dualpath.specs.routed import SAVED_BLOCK, TILE_COLUMNS, RoutedCall
from dualpath.verify.draw import Draw

_STRIPS, _MXFP8 = BlockFP8(columnwise=True), MXFP8(columnwise=True, swizzle=True)
_NVFP4 = NVFP4(columnwise=True, swizzle=True, hadamard=True, stochastic=True)
_USUAL: dict[str, Any] = {
    "kind": "swiglu",
    "interleave": None,
    "dtype": torch.bfloat16,
    "ragged": False,
    "whole_runs": False,
    "companion": False,
}
VARIANTS: list[dict[str, Any]] = [
    _USUAL | {"mode": "gathered", "fmt": _STRIPS, "weighted": False},
    _USUAL | {"mode": "gradient", "fmt": _STRIPS},
    _USUAL | {"mode": "hidden", "fmt": BlockFP8(rowwise=False, columnwise=True)},
    _USUAL | {"mode": "gradient", "fmt": _MXFP8, "kind": "clamped_swiglu", "interleave": 1},
    _USUAL | {"mode": "hidden", "fmt": None, "interleave": 1, "dtype": torch.float16},
    _USUAL | {"mode": "gathered", "fmt": None, "weighted": True},
    _USUAL | {"mode": "gradient", "fmt": _MXFP8, "ragged": True},
    _USUAL | {"mode": "gradient", "fmt": _NVFP4},
    _USUAL | {"mode": "hidden", "fmt": NVFP4(rowwise=False, columnwise=True, hadamard=True)},
    _USUAL | {"mode": "activated", "fmt": NVFP4(swizzle=True), "interleave": 1},
    _USUAL | {"mode": "gathered", "fmt": _NVFP4, "weighted": False},
    _USUAL | {"mode": "gradient", "fmt": _STRIPS, "whole_runs": True, "companion": True},
    _USUAL | {"mode": "activated", "fmt": BlockFP8(), "whole_runs": True, "companion": True},
]


def typical(device: torch.device) -> dict[str, Any]:
    return sample(Draw(0, device, fixed=VARIANTS[0], small=True))


def sample(draw: Draw) -> dict[str, Any]:
    rng, mode = draw.rng, draw.option("mode", ("gathered", "activated", "hidden", "gradient"))
    sizes = [rng.choice((0, 1, rng.randrange(150 if draw.small else 900))) for _ in range(3)]
    sizes.insert(rng.randrange(4), rng.randrange(30, 60))
    fmt = draw.option("fmt", (_STRIPS, _MXFP8, BlockFP8(), _NVFP4, None))
    unit = 16 if isinstance(fmt, NVFP4) else 8
    width = unit * rng.randint(2, (160 if draw.small else 1600) // unit) + draw.flag("ragged", 5)
    width = round_up(width, TILE_COLUMNS) if draw.flag("whole_runs", 4) else width
    dtype = torch.bfloat16 if unit == 16 else draw.option("dtype", HALVES)
    given = _operands(draw, mode, sum(sizes) + rng.randrange(9), width, dtype)
    if mode == "gathered" and not draw.flag("weighted"):
        del given["row_weights"]
    if mode != "gathered":
        given["kind"] = draw.option("kind", list(GATED_KINDS))
        given["interleave"] = draw.option("interleave", (None, 1))
        given["gradient"] = mode == "gradient"
    if fmt == _NVFP4:
        given["rng_state"] = draw.integers(0, 1 << 40, 2).to(draw.device)
    if fmt is not None:
        given |= {"fmt": fmt, "group_sizes": torch.tensor(sizes, device=draw.device)}
    if draw.flag("companion") and has_companion(RoutedArguments(**given)):
        given["companion"] = True
    return given


def miniature(call: RoutedCall) -> RoutedCall:
    run = call.activation.interleave or 1
    width = 16 * run * ceil_div(10, run)
    width = round_up(width, TILE_COLUMNS) if call.whole_runs else width
    draw, sizes = Draw(0, call.device), torch.tensor((131, 0, 20), device=call.device)
    given = _operands(draw, call.mode, 160, width, call.dtype)
    small = call._replace(**given, group_sizes=None if call.encoding is None else sizes)
    if call.rng_state is not None:
        small = small._replace(rng_state=torch.tensor([1, 2], device=call.device))
    return small if call.row_weights is not None else small._replace(row_weights=None)


def _operands(draw: Draw, mode: str, rows: int, width: int, dtype: torch.dtype) -> dict[str, Any]:
    given: dict[str, Tensor] = {"row_weights": draw.normal(rows)}
    if mode == "gathered":
        given["x"] = draw.normal(50, width).to(dtype)
        given["tokens"] = draw.integers(-1, 51, rows).int()
    elif mode == "activated":
        given = {"x": (3 * draw.normal(rows, 2 * width)).to(dtype)}
    else:
        given["x"] = (100 * draw.normal(rows, 2 * width)).clamp(-448, 448).to(torch.float8_e4m3fn)
        given["x_scales"] = draw.uniform(ceil_div(2 * width, SAVED_BLOCK), rows).T / 16
        given["dhidden"] = draw.normal(rows, width).to(dtype)
    return {name: tensor.to(draw.device) for name, tensor in given.items()}
