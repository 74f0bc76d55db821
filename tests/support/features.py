"""Key ranges and ALiBi slopes, and a fixture that takes them to every attention kernel."""

import pytest
import torch

import dualpath
from tests.emulator import emulated
from tests.emulator.calibration import forms
from tests.support import DEVICE, HAS_GPU

_EMULATED = [pytest.param(x, marks=pytest.mark.emulator) for x in ("sm_90", "sm_100", "sm_120")]


@pytest.fixture(params=["reference", "triton", *(["cute", "sm_120"] if HAS_GPU else _EMULATED)])
def path(request, allocations):
    """A GPU's name stands for its CuTe kernel, on the emulator or played by Hopper."""
    if not request.param.startswith("sm_"):
        with dualpath.force(request.param):
            yield request.param
    elif HAS_GPU:
        request.getfixturevalue("warp_mma")
        yield "cute"
    else:
        with emulated(request.param, multiprocessors=2, schedule="random") as device:
            yield "cute"
        assert request.param != "sm_100" or not forms.uncalibrated(device)


def ranges_of(batch, rule):
    """`rule(positions, keys)` gives a sequence's starts and ends. Other rows hold junk."""
    ranges = torch.full((len(batch.q), 2), -(2**31), dtype=torch.int32, device=DEVICE)
    for (start, queries), (_, keys) in zip(batch.q_spans, batch.k_spans, strict=True):
        for side, values in enumerate(rule(torch.arange(queries, device=DEVICE), keys)):
            ranges[start : start + queries, side] = values
    return ranges


def anywhere(i, keys):
    starts = torch.randint_like(i, -20, keys + 20)
    return starts, starts + torch.randint_like(i, -30, 200)


RULES = {
    "prefix": lambda i, keys: (0, (i + 1 + keys - len(i)).clamp(min=keys // 4)),
    "chunks": lambda i, keys: (i // 70 * 70, i // 70 * 70 + 70),
    "left padding": lambda i, keys: (keys // 2, 2**31 - 1),
    "reversed": lambda i, keys: (keys - 2 * i - 30, keys - 2 * i),
    "empty": lambda i, keys: (2**31 - 1, -(2**31)),
    "anywhere": anywhere,
}


def slopes_of(*shape):
    return 2 ** (-8 * torch.rand(shape, device=DEVICE))
