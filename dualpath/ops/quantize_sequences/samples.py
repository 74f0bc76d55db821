"""Calls for the command line and the first-use check. Most are operands of attention's."""

from typing import Any

import torch

from dualpath.formats import FP8_DTYPES
from dualpath.ops.attention import samples as attention
from dualpath.ops.quantize.miniature import testing_values
from dualpath.specs.sequence_scales import SequencesCall
from dualpath.verify.draw import Draw

VARIANTS = tuple(
    attention.variant(size, operand=operand, layout=layout, batch=batch)
    for size, operand, layout, batch in [
        (128, "k", attention.packed, "waves"),
        (128, "v", attention.packed, "mixed"),
        (192, "q", attention.dense, "mixed"),
        (64, "v", attention.dense, "mixed"),
    ]
)
_LENGTHS, _SPARE_ROWS = (150, 1, 5), 3


def typical(device: torch.device) -> dict[str, Any]:
    return attention.operand_of(attention.typical_packed(device), "q")


def sample(draw: Draw) -> dict[str, Any]:
    layout = draw.option("layout", [attention.packed, attention.packed, attention.dense])
    given = attention.operand_of(layout(draw), draw.option("operand", "qkv"))
    x = attention.uneven(draw, given["x"], 8)
    return given | {"x": x, "dtype": draw.option("fp8", FP8_DTYPES)}


def miniature(call: SequencesCall) -> SequencesCall:
    rows, heads, size = sum(_LENGTHS) + _SPARE_ROWS, 2, call.x.shape[-1]
    x = testing_values(rows, heads * size, call.x).view(rows, heads, size)
    return call._replace(x=x, cu_seqlens=None, seqlens=torch.tensor(_LENGTHS, device=x.device))
