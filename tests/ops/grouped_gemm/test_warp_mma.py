"""The warp-MMA grouped GEMM. `DUALPATH_ARCH=sm_120` runs the rest of the suite on it too."""

import itertools

import pytest
import torch

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from dualpath.cute_kernels.grouped_gemm.sm80 import config as config_sm80
from dualpath.cute_kernels.grouped_gemm.sm80 import launch as launch_sm80
from dualpath.cute_kernels.jit.cache import Build
from dualpath.formats import encoding_of
from dualpath.runtime import architectures
from dualpath.specs.grouped_gemm import Storage
from tests.support import DEVICE, offline, sanitize
from tests.support.gemm import E5M2, SQUARES, Problem, check_gradients

KERNEL = "cute_grouped_gemm_sm80"


@pytest.mark.parametrize(
    "sizes", [[*range(0, 270, 7), 1100], [3, 9, 0, 14, 33] * 60], ids=["tall", "low"]
)
@pytest.mark.parametrize(
    "weights", ["rows", "columns", MXFP8(E5M2, swizzle=True), NVFP4(), SQUARES, BlockFP8()], ids=str
)
def test_every_height_over_several_waves(warp_mma, weights, sizes):
    if isinstance(weights, BlockFP8) and not architectures.of(DEVICE).converts_fp8:
        pytest.skip("FP8 needs sm_89 or later")
    problem = Problem.of(sizes, 544, 1408, weights, tail=700)
    assert dualpath.explain("grouped_gemm", problem.a, problem.b, problem.offsets).kernel == KERNEL
    problem.check()


def test_gradients(warp_mma):
    check_gradients(Problem.of([700, 0, 31, 1, 90] * 4, 1096, 1160))


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.exhaustive
def test_sanitizer(warp_mma, tool):
    sanitize(tool, "grouped_gemm", "cute")


@pytest.mark.parametrize(
    ("name", "weights", "depth", "reason"),
    [
        ("sm_80", MXFP8(), 96, None),
        ("sm_89", SQUARES, 96, None),
        ("sm_86", SQUARES, 96, "FP8 needs sm_89 or later, not sm_86"),
        ("sm_121", "rows", 20, "a has a stride of 40 bytes; it needs a multiple of 16 below 2^34"),
        ("sm_130", "rows", 96, "it is for sm_8x and sm_12x, not sm_130"),
    ],
    ids=str,
)
def test_what_it_takes(pretend, name, weights, depth, reason):
    problem = Problem.of([5, 9], depth, weights=weights)
    pretend(name)
    explanation = dualpath.explain("grouped_gemm", problem.a, problem.b, problem.offsets)
    assert explanation.kernel == ("triton_grouped_gemm" if reason else KERNEL)
    assert explanation.rejected.get(KERNEL, [None])[0] == reason


def test_rows_must_be_whole_copies(pretend):
    problem = Problem.of([5, 9], 24)
    pretend("sm_120")
    given = problem.a[:, :20], problem.b[:, :20], problem.offsets
    reasons = dualpath.explain("grouped_gemm", *given).rejected[KERNEL]
    assert reasons[0] == "a has rows of 40 bytes; it needs a multiple of 16"


_STRIPS = encoding_of(BlockFP8())
_KINDS = [(Storage(), order) for order in ("rows", "columns", "gradient")]
_KINDS += [(Storage(b=encoding_of(fmt)), "rows") for fmt in (MXFP8(), NVFP4())]
_KINDS += [(Storage(_STRIPS, b), "rows") for b in (encoding_of(BlockFP8((128, 128))), _STRIPS)]


@pytest.mark.offline
@pytest.mark.matrix
@pytest.mark.parametrize("tokens", config_sm80.HEIGHTS)
@pytest.mark.parametrize(("kind", "gpu"), list(itertools.product(_KINDS, [89, 120])), ids=str)
def test_it_builds_without_spills(kind, gpu, tokens):
    storage, order = kind
    config = config_sm80.choose(torch.float16, storage, order, storage.b == _STRIPS, tokens)
    assert config.stages >= 2
    assert not offline.cute_kernel(
        Build(launch_sm80.MODULE, config, architectures.named(f"sm_{gpu}"))
    ).spilled
