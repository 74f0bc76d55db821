"""Merge calls for `dualpath info` and `dualpath compare`. Rows that saw no key hold NaN."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from dualpath.ops.merge.validate import DTYPES
from dualpath.specs.attention import LSE_LAYOUTS


def typical(device: torch.device) -> dict[str, Any]:
    outs = torch.ones(2, 16, 8, 128, dtype=torch.bfloat16, device=device)
    return {"outs": outs, "lses": torch.zeros(2, 8, 16, device=device)}


def typical_backward(device: torch.device) -> dict[str, Any]:
    given = typical(device)
    return {"dout": given["outs"][0], "dlse": given["lses"][0], **given}


def sample(rng: random.Random, device: torch.device) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    most_tokens = 20 if device.type == "cpu" else 700  # Triton's interpreter has to keep up.
    rows = (*rng.choice([(), (2,)]), rng.randint(1, most_tokens), rng.choice([1, 3, 8]))
    dtype, size, layout = rng.choice(DTYPES), rng.choice([20, 64, 72, 128]), rng.choice(LSE_LAYOUTS)
    spread, offset = rng.choice([1, 30]), rng.choice([0, 0, 500])

    def part() -> tuple[Tensor, Tensor]:
        skipped = rng.choice([0, 0, 8])
        out = torch.randn(*rows, size + skipped, generator=generator)
        lse = torch.randn(rows, generator=generator) * spread + offset
        no_keys = torch.rand(rows, generator=generator) < 0.3
        out[no_keys], lse[no_keys] = math.nan, -math.inf
        lse = lse if layout == "token_major" else lse.mT.contiguous()
        return out.to(device, dtype)[..., skipped:], lse.to(device)

    outs, lses = zip(*(part() for _ in range(rng.choice([1, 2, 2, 2, 3, 8, 11]))), strict=True)
    return {"outs": outs, "lses": lses, "lse_layout": layout}


def sample_backward(rng: random.Random, device: torch.device) -> dict[str, Any]:
    given, generator = sample(rng, device), torch.Generator().manual_seed(rng.getrandbits(32))
    dout, dlse = (
        torch.randn(like.shape, generator=generator).to(like)
        for like in (given["outs"][0], given["lses"][0])
    )
    return {"dout": dout, "dlse": dlse, **given}
