"""Forces a path. A module that takes the two fixtures also runs on the warp-MMA kernels."""

import pytest

import dualpath
from dualpath.cute_kernels.jit.support import FAMILIES
from dualpath.runtime import architectures
from tests.support import DEVICE, HAS_GPU

_PLAYED = ["warp_mma"] * HAS_GPU


def forced(request):
    if request.param == "warp_mma":
        request.getfixturevalue("warp_mma")
        yield "cute"
        return
    if request.param == "cute" and architectures.of(DEVICE).family not in FAMILIES:
        pytest.skip("the CuTe kernels need an NVIDIA GPU, from sm_80 to sm_12x")
    with dualpath.force(request.param):
        yield request.param


@pytest.fixture(params=["cute", *_PLAYED, "triton", "reference"])
def path(request, allocations):
    yield from forced(request)


@pytest.fixture(params=["cute", *_PLAYED, "triton"])
def kernel_path(request):
    yield from forced(request)
