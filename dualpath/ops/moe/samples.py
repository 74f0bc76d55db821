"""Expert layers for `dualpath info` and `dualpath compare`. Unused routing weights hold NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import MXFP4, MXFP8, NVFP4, BlockFP8
from dualpath.ops.checks import INTEGERS
from dualpath.ops.quantize.api import quantize
from dualpath.runtime import settings
from dualpath.specs.activations import GATED_KINDS
from dualpath.specs.moe import DECODE_ROWS
from dualpath.verify.draw import Draw

_FORMATS = (None, None, None, MXFP4(), NVFP4(), MXFP8(swizzle=True), BlockFP8((128, 128)))
_BF16, _FP16 = torch.bfloat16, torch.float16
_PLAIN: dict[str, Any] = {
    "format": None,
    "dtype": _BF16,
    "activation": "swiglu",
    "interleave": None,
}
_PLAIN |= {"biases": False, "by_column": False, "decode": False, "keeps": False}
_GPT_OSS = _PLAIN | {"activation": "clamped_swiglu", "interleave": 1, "biases": True}

BACKWARD_VARIANTS: tuple[dict[str, Any], ...] = (
    _PLAIN,
    _GPT_OSS | {"by_column": True, "dtype": _FP16},
)
VARIANTS: tuple[dict[str, Any], ...] = (
    *(each | {"keeps": True} for each in BACKWARD_VARIANTS),
    _PLAIN | {"decode": True},
    _GPT_OSS | {"format": MXFP4()},
    _GPT_OSS | {"format": MXFP4(), "decode": True},
    _PLAIN | {"format": NVFP4(), "activation": "geglu", "interleave": 32},
    _PLAIN | {"format": BlockFP8((128, 128)), "decode": True},
)


def typical(device: torch.device) -> dict[str, Any]:
    tokens = 4 * DECODE_ROWS
    x, up, down = (
        torch.ones(shape, dtype=_BF16, device=device) / 8
        for shape in ((tokens, 64), (2, 128, 64), (2, 64, 64))
    )
    ids = torch.arange(tokens, device=device)[:, None] % 2
    return {"x": x, "up": up, "down": down, "expert_ids": ids, "expert_weights": x[:, :1].float()}


def typical_backward(device: torch.device) -> dict[str, Any]:
    given = typical(device)
    return given | {"dout": given["x"].clone(), "preactivation": given["x"].repeat(1, 2)}


def sample(draw: Draw) -> dict[str, Any]:
    given = _layer(draw)
    if (fmt := draw.option("format", _FORMATS)) is not None:
        with settings.overridden("reference", False):
            given |= {name: quantize(given[name].contiguous(), fmt) for name in ("up", "down")}
    return given | ({"keeps_preactivation": True} if draw.flag("keeps") else {})


def sample_backward(draw: Draw) -> dict[str, Any]:
    given = _layer(draw)
    x, ids, (experts, width, _) = given["x"], given["expert_ids"], given["up"].shape
    preactivation = 2 * draw.normal(ids.numel(), width)
    preactivation[int(((ids >= 0) & (ids < experts)).sum()) :] = math.nan
    return given | {"dout": draw.normal(*x.shape).to(x), "preactivation": preactivation.to(x)}


def _layer(draw: Draw) -> dict[str, Any]:
    rng, dtype = draw.rng, draw.option("dtype", (_BF16, _FP16))
    experts = rng.randint(2, 3) if draw.small else rng.randint(8, 40)
    hidden, inner = (32 * rng.randint(1, 4 if draw.small else 24) for _ in range(2))
    top_k, few = rng.randint(2, 4), DECODE_ROWS * experts
    if draw.flag("decode", 3):
        tokens = rng.randint(1, few // top_k)
    else:
        tokens = rng.randint(few // top_k + 1, few * (2 if draw.small else 12) // top_k)

    def placed(values: Tensor) -> Tensor:
        return values.to(draw.device, dtype)

    given: dict[str, Any] = {"x": placed(draw.normal(tokens, hidden))}
    for name, rows, columns in (("up", 2 * inner, hidden), ("down", hidden, inner)):
        weights = placed(2 * draw.normal(experts, rows, columns) / columns**0.5)
        given[name] = weights.mT.contiguous().mT if draw.flag("by_column", 3) else weights
        if draw.flag("biases"):
            given[f"{name}_bias"] = placed(draw.normal(experts, rows))
    given["activation"] = draw.option("activation", list(GATED_KINDS))
    given["interleave"] = draw.option("interleave", (None, None, 1, 32))
    return given | _routing(draw, tokens, top_k, experts)


def _routing(draw: Draw, tokens: int, top_k: int, experts: int) -> dict[str, Tensor]:
    """The first experts are the busiest. Some ids repeat, and some are of no expert."""
    ids = (draw.uniform(tokens, top_k).square() * (experts + 1)).long()
    ids[draw.uniform(tokens, top_k) < 0.05] = -1
    weights = draw.uniform(tokens, top_k).where((ids >= 0) & (ids < experts), math.nan)
    return {
        "expert_ids": ids.to(draw.device, draw.rng.choice(INTEGERS)),
        "expert_weights": weights.to(draw.device, draw.rng.choice((torch.float32, _BF16, _FP16))),
    }
