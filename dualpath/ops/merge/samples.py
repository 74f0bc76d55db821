"""Merge calls for the command line and the first-use check. Rows that saw no key hold NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from dualpath.ops.checks import FLOATS
from dualpath.runtime import records
from dualpath.specs import merge as spec
from dualpath.specs.attention import LSE_LAYOUTS
from dualpath.specs.merge import MergeBackwardCall, MergeCall
from dualpath.verify.draw import Draw

# They take the kernels for 2, 4 and 8 parts, the merging of groups, and accesses of one element.
VARIANTS = (
    {"parts": 2, "size": 128, "dtype": torch.bfloat16},
    {"parts": 3, "size": 20, "dtype": torch.float16},
    {"parts": 11, "size": 64},
)


def typical(device: torch.device) -> dict[str, Any]:
    outs = torch.ones(2, 16, 8, 128, dtype=torch.bfloat16, device=device)
    return {"outs": outs, "lses": torch.zeros(2, 8, 16, device=device)}


def typical_backward(device: torch.device) -> dict[str, Any]:
    given = typical(device)
    return {"dout": given["outs"][0], "dlse": given["lses"][0], **given}


def sample(draw: Draw) -> dict[str, Any]:
    rng, device, dtype = draw.rng, draw.device, draw.option("dtype", FLOATS)
    tokens = draw.fixed.get("tokens", rng.randint(1, 20 if draw.small else 700))
    rows = (*draw.option("batch", [(), (2,)]), tokens, draw.option("heads", [1, 3, 8]))
    size, layout = draw.option("size", [20, 64, 72, 128]), draw.option("layout", LSE_LAYOUTS)
    spread, offset = rng.choice([1, 30]), rng.choice([0, 0, 500])

    def part(index: int) -> tuple[Tensor, Tensor]:
        skipped = draw.option(f"skipped {index}", [0, 0, 8])
        out, lse = draw.normal(*rows, size + skipped), draw.normal(*rows) * spread + offset
        no_keys = draw.uniform(*rows) < 0.3
        out[no_keys], lse[no_keys] = math.nan, -math.inf
        lse = lse if layout == "token_major" else lse.mT.contiguous()
        return out.to(device, dtype)[..., skipped:], lse.to(device)

    outs, lses = zip(*map(part, range(draw.option("parts", [1, 2, 2, 2, 3, 8, 11]))), strict=True)
    return {"outs": outs, "lses": lses, "lse_layout": layout}


def sample_backward(draw: Draw) -> dict[str, Any]:
    given = sample(draw)
    dout, dlse = (draw.normal(*x.shape).to(x) for x in (given["outs"][0], given["lses"][0]))
    return {"dout": dout, "dlse": dlse, **given}


def miniature(call: MergeCall) -> MergeCall:
    return MergeCall(**sample(_like(call)))


def miniature_backward(call: MergeBackwardCall) -> MergeBackwardCall:
    small: MergeBackwardCall = records.from_arguments(
        MergeBackwardCall, sample_backward(_like(call))
    )
    return small


def _like(call: MergeCall | MergeBackwardCall) -> Draw:
    """It keeps what picks a kernel. The rows take several blocks, and a row several rounds."""
    outs, size = spec.forward_of(call).outs, 72 if spec.first_group(call).width > 1 else 21
    fixed = {"parts": len(outs), "dtype": outs[0].dtype, "size": size}
    return Draw(0, call.device, fixed=fixed | {"batch": (2,), "tokens": 13, "heads": 3})
