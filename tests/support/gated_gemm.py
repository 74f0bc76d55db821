"""Checks the fusion that makes an expert layer's hidden rows in BlockFP8."""

import pytest
import torch

import dualpath
from dualpath.ops.moe.route import moe_route
from dualpath.ops.recipes import gated_gemm
from dualpath.runtime import plans
from tests.support import DEVICE, assert_same
from tests.support.recipes import relative_error

_CLAMPED = {"kind": "clamped_swiglu", "interleave": 1, "limit": 3.0, "offset": 1.0}
CASES = {
    "halves": {"sizes": [200, 0, 1, 330], "inner": 256},
    "deep": {"sizes": [150, 200, 9, 70], "hidden": 640},
    "shallow": {"sizes": [9, 70, 3, 140, 1, 1], "hidden": 16, "top_k": 1},
    "runs": {"sizes": [150, 20], "inner": 256, "interleave": 128, "bias": torch.float32},
    "pairs": {"sizes": [260, 9], "inner": 176, "bias": torch.bfloat16, "top_k": 9, **_CLAMPED},
    "columns": {"sizes": [70, 140], "by_column": True, "dtype": torch.float16, "kind": "geglu"},
    "unsaved": {"sizes": [140, 5], "saves": False},
}


def arguments(
    sizes, hidden=272, inner=128, top_k=2, by_column=False, bias=None, dtype=torch.bfloat16, **gate
):
    """Some choices have no expert. Tokens and blocks of weights differ widely in size."""
    tokens, shape = sum(sizes) // top_k + 20, (len(sizes), 2 * inner, hidden)
    counts = torch.tensor([*sizes, tokens * top_k - sum(sizes)])
    ids = torch.repeat_interleave(counts)[torch.randperm(tokens * top_k)].view(tokens, top_k)
    with dualpath.force("reference"):
        routing = moe_route(ids.to(DEVICE), torch.ones(ids.shape, device=DEVICE), len(sizes))
    x = torch.randn(tokens, hidden + 8) * (8 * torch.rand(tokens, 1) - 5).exp2()
    x[::11] = 0
    gains = torch.rand(shape[0], shape[1] // 16).repeat_interleave(16, 1) + 0.1
    weight = (torch.randn(shape) * gains[..., None] / hidden**0.5).to(DEVICE, dtype)
    return gated_gemm.Arguments(
        x=x.to(DEVICE, dtype)[:, :hidden],
        weight=weight.mT.contiguous().mT if by_column else weight,
        bias=bias and torch.randn(shape[:2], device=DEVICE).to(bias),
        offsets=routing.offsets,
        sizes=counts[:-1].to(DEVICE, torch.int32),
        tokens=routing.tokens,
        is_trained=False,
        **{"saves": True} | gate,
    )


def as_bytes(outputs):
    return [x.flatten().view(torch.uint8) for x in outputs if x is not None]


def apart(args):
    with dualpath.dispatch.watching(lambda *_: None):
        return gated_gemm.hidden_rows(args)


def check(args):
    """The fusion runs, and writes the bytes of their ops."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gated_gemm, "grouped_gemm", lambda *_, **__: pytest.fail("not fused"))
        plans.clear()
        fused = gated_gemm.hidden_rows(args)
    assert_same(as_bytes(fused), as_bytes(apart(args)))
    assert len(as_bytes(fused)) == 2 + 2 * args.saves


def check_case(name):
    check(arguments(**CASES[name]))


def check_against_reference(name):
    """Only the fusion is launched. A sum that rounds the other way may change a few codes."""
    args = arguments(**CASES[name])
    with dualpath.force("reference"):
        args = args._replace(weight=dualpath.quantize(args.weight, dualpath.BlockFP8((128, 128))))
        expected = gated_gemm.hidden_rows(args)
        rows = dualpath.quantize(args.x[args.tokens.long()], dualpath.BlockFP8())
    for ours, right in zip(gated_gemm._activated(args, rows), expected, strict=True):
        assert relative_error(ours.float(), right.float()) < 0.01
