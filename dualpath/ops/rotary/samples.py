"""Calls of `rotary` and `append_kv` for `dualpath info` and `dualpath compare`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.ops.checks import FLOATS, HALVES, INTEGERS
from dualpath.specs.buffers import ceil_div
from dualpath.specs.rotary import PADDING
from dualpath.verify.draw import Draw

VARIANTS = (
    {"dtype": torch.bfloat16, "sizes": (128, 128), "interleaved": False, "out": None},
    {"dtype": torch.float16, "sizes": (72, 32), "interleaved": True, "out": "x"},
    {"dtype": torch.float32, "sizes": (20, 6), "conjugate": True},
)
APPEND_VARIANTS = (
    {"place": "slots", "cache": None, "sizes": (128, 128), "rotates": True, "dense": False},
    {"place": "pages", "cache": FP8_DTYPES[0], "sizes": (72, 32), "rotates": True, "dense": False},
    {
        "place": "entries",
        "cache": FP8_DTYPES[1],
        "sizes": (64, 64),
        "dense": True,
        "rotates": False,
    },
    {"place": "pages", "sizes": (64, 64), "dense": True, "rotates": True, "advance": False},
    {"sizes": (20, 6), "rotates": True, "interleaved": True},
)

_SIZES = [(128, 128), (64, 64), (72, 32), (256, 64), (20, 6)]  # Head size, and rotated features.


def tables(positions: int, width: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The usual cosines and sines, for `width` rotated features."""
    angles = torch.outer(torch.arange(positions), 10000 ** -(torch.arange(0, width, 2) / width))
    return angles.cos().to(dtype), angles.sin().to(dtype)


def typical(device: torch.device) -> dict[str, Any]:
    cos, sin = (table.to(device) for table in tables(16, 128))
    x = torch.ones(16, 8, 128, dtype=torch.bfloat16, device=device)
    return {"x": x, "cos": cos, "sin": sin, "positions": torch.arange(16, device=device)}


def typical_append(device: torch.device) -> dict[str, Any]:
    given = typical(device)
    q = given.pop("x")
    k, v = q.new_ones(2, 16, 2, 128)
    k_cache, v_cache = q.new_zeros(2, 4, 16, 2, 128)
    slots = torch.arange(16, device=device) * 3
    return {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots, "q": q, **given}


def sample(draw: Draw) -> dict[str, Any]:
    rng, dtype, (size, width) = draw.rng, draw.option("dtype", FLOATS), draw.option("sizes", _SIZES)
    tokens = (*draw.option("batch", [(), (3,)]), rng.randint(1, 12 if draw.small else 700))
    heads = rng.choice([1, 3, 8, 20])
    x = draw.normal(*tokens, heads + 2, size).to(draw.device, dtype)[..., 1:-1, :]
    positions = draw.integers(PADDING, 300, *rng.choice([tokens, tokens[-1:]]))
    return {
        "x": x,
        **_rotation(draw, 300, width, dtype),
        "positions": positions.to(draw.device, draw.option("integers", INTEGERS)),
        "conjugate": draw.flag("conjugate"),
        "out": {None: None, "x": x, "new": torch.zeros_like(x)}[
            draw.option("out", [None, None, "x", "new"])
        ],
    }


def sample_append(draw: Draw) -> dict[str, Any]:
    rng, dtype, (size, width) = draw.rng, draw.option("dtype", HALVES), draw.option("sizes", _SIZES)
    place = draw.option("place", ["slots", "pages", "entries"])
    dense, rotates = draw.flag("dense"), draw.option("rotates", [True, True, True, False])
    batch, heads = rng.randint(1, 4 if draw.small else 70), rng.choice([1, 2, 5])
    added = [rng.randint(0, 5) for _ in range(batch)]
    tokens = (batch, added[0] + 1) if dense else (sum(added) + 2,)
    room = 40
    page_size = room if place == "entries" else rng.choice([1, 7, 16])
    columns = ceil_div(room, page_size)
    pages = batch * columns + 2

    v_size = draw.option("v size", [size, size, 48])
    k, v = (
        draw.normal(*tokens, heads, size + v_size).to(draw.device, dtype).split([size, v_size], -1)
    )
    cache_dtype = draw.option("cache", [None, None, *FP8_DTYPES]) or dtype
    # This is how vLLM keeps both caches in one buffer.
    both = draw.normal(pages, heads, page_size, size + v_size).to(draw.device, cache_dtype)
    k_cache, v_cache = both.transpose(1, 2).split([size, v_size], -1)
    given: dict[str, Any] = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}

    indices: dict[str, Tensor] = {}
    if place == "slots":
        slots = torch.randperm(pages * page_size, generator=draw.generator)[: k[..., 0, 0].numel()]
        indices["slots"] = slots.view(tokens).where(draw.uniform(*tokens) > 0.2, PADDING)
        if rotates:
            indices["positions"] = draw.integers(0, room, *tokens)
    else:
        indices["seqlens"] = draw.integers(0, room - 5, batch)
        if place == "pages":
            order = torch.randperm(pages, generator=draw.generator)
            indices["page_table"] = order[: batch * columns].view(batch, columns)
        if not dense:
            indices["cu_seqlens"] = torch.tensor([*itertools.accumulate(added, initial=1)])
        if rotates:
            given["advance_q"] = draw.option("advance", [True, True, False])
            if draw.flag("own positions", 3):
                indices["positions"] = draw.integers(0, room - 5, batch)
    integers = draw.option("integers", INTEGERS)
    given |= {name: x.to(draw.device, integers) for name, x in indices.items()}
    if rotates:
        given |= _rotation(draw, room, width, dtype)
        given["q"] = draw.normal(*tokens, 4 * heads, size).to(draw.device, dtype)
    if cache_dtype != dtype:
        shapes = [(), (heads,), *[(batch, heads)] * (dense or place != "slots")]
        for name in ("k_descale", "v_descale"):
            given[name] = (0.002 + draw.uniform(*rng.choice(shapes)) ** 4).to(draw.device)
    return given


def _rotation(draw: Draw, positions: int, width: int, dtype: torch.dtype) -> dict[str, Any]:
    table_dtype = torch.float32 if draw.flag("FP32 tables") else dtype
    cos, sin = (table.to(draw.device) for table in tables(positions, width, table_dtype))
    return {"cos": cos, "sin": sin, "interleaved": draw.flag("interleaved")}
