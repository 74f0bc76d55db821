"""What a recipe must compute, from one matrix at a time through `fake_quantize`."""

import torch

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from dualpath.ops import rng
from dualpath.runtime import tracing
from tests.support import DEVICE

RECIPES = ["blockfp8", "mxfp8", "nvfp4"]
_COLUMNS = {"rowwise": False, "columnwise": True}
# By role, the format of each direction.
_FORMATS = {
    "blockfp8": {
        "x": (BlockFP8(), BlockFP8(**_COLUMNS)),
        "w": (BlockFP8((128, 128)), BlockFP8((128, 128), **_COLUMNS)),
        "dy": (BlockFP8(), BlockFP8(**_COLUMNS)),
    },
    "mxfp8": dict.fromkeys(("x", "w", "dy"), (MXFP8(), MXFP8(**_COLUMNS))),
    "nvfp4": {
        "x": (NVFP4(), NVFP4(hadamard=True, **_COLUMNS)),
        "w": (NVFP4(block_2d=True), NVFP4(block_2d=True, **_COLUMNS)),
        "dy": (NVFP4(stochastic=True), NVFP4(hadamard=True, stochastic=True, **_COLUMNS)),
    },
}
RNG_STATE = (5, 7)


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype).requires_grad_()


def fix_random_state(monkeypatch):
    """Like the real one, it is `replayed`. Otherwise a plan would keep a freed address."""
    fixed = tracing.replayed(lambda device: torch.tensor(RNG_STATE, device=device))
    monkeypatch.setattr(rng, "draw_state", fixed)


def rounded(matrix, recipe, role, columnwise=False, group=0):
    """The values that a GEMM multiplies, in FP64."""
    fmt, state = _FORMATS[recipe][role][columnwise], {}
    if recipe == "nvfp4" and role != "w":
        matrix = matrix.bfloat16()
    if getattr(fmt, "stochastic", False):
        state["rng_state"] = torch.tensor([RNG_STATE[0], RNG_STATE[1] + group], device=DEVICE)
    with dualpath.force("reference"), torch.no_grad():
        quantized = dualpath.quantize(matrix, fmt, **state)
        return dualpath.dequantize(quantized, torch.float32, columnwise=columnwise).double()


def three_gemms(x, weight, dy, recipe, group=0):
    """The result, the input's gradient and the weight's."""
    return (
        rounded(x, recipe, "x") @ rounded(weight, recipe, "w").T,
        rounded(dy, recipe, "dy", False, group) @ rounded(weight, recipe, "w", True),
        rounded(dy, recipe, "dy", True, group).T @ rounded(x, recipe, "x", True),
    )


def assert_near(ours, exact):
    """Within one rounding to BF16, plus what tensor cores lose as they add."""
    assert ours.shape == exact.shape
    bound = 2**-9 * exact.abs().max().item() if exact.numel() else 0
    torch.testing.assert_close(ours.double(), exact, rtol=2**-8, atol=bound)


def relative_error(ours, exact):
    return ((ours.double() - exact.double()).norm() / exact.double().norm()).item()


def saved_by(function):
    """The result, and the tensors that autograd saved for it."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(), saved
