"""The warp-MMA attention kernel. `DUALPATH_ARCH=sm_120` runs the rest of the suite on it too."""

import itertools

import pytest
import torch

import dualpath
from dualpath.cli.common import versions
from dualpath.cute_kernels.attention.sm80 import config as config_sm80
from dualpath.cute_kernels.attention.sm80 import launch as launch_sm80
from dualpath.cute_kernels.jit.cache import Build
from dualpath.runtime import architectures
from tests.support import DEVICE, TUNED_HEAD_DIMS, assert_same, offline, sanitize
from tests.support.serving import E4M3, E5M2, FP8, MXFP8, PAGED, PLAIN, WIDE, Flavour, flavours

KERNEL = "cute_attention_sm80"
BF16, FP16 = torch.bfloat16, torch.float16


@flavours(
    [
        PLAIN,
        PAGED._replace(page_size=16),
        FP8,
        Flavour(E5M2, (256, 256), page_size=32),
        Flavour(FP16, (40, 24)),
        Flavour(BF16, (192, 128)),
        Flavour(BF16, (256, 256)),
    ]
)
def test_prefills_decodes_and_empty_sequences(warp_mma, flavour):
    if flavour.dtype.itemsize == 1 and not architectures.of(DEVICE).converts_fp8:
        pytest.skip("FP8 needs sm_89 or later")
    case = flavour.case(
        [1, 300, 4, 70, 2, 0, *[33] * 300], [9001, 1500, 5000, 20, 0, 9, *[50] * 300]
    )
    assert dualpath.explain("varlen_attention", **case.given).kernel == KERNEL
    for options in ({"causal": True}, {}, {"window": (100, 7), "align": "top_left"}):
        assert_same(case.check("cute", **options), case.run(**options))


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("family", ["warp_mma_attention", "attention_backward"])
@pytest.mark.exhaustive
def test_sanitizer(warp_mma, tool, family):
    sanitize(tool, family, "cute")


@pytest.mark.parametrize(
    ("name", "flavour", "reason"),
    [
        ("sm_89", FP8, None),
        ("sm_80", PAGED, None),
        ("sm_86", FP8, "FP8 needs sm_89 or later, not sm_86"),
        ("sm_120", MXFP8, "it takes no MXFP8"),
        ("sm_121", WIDE, "head size is 512; it takes up to 256"),
        ("sm_80", Flavour(BF16, (20, 24)), "q has head size 20; it needs a multiple of 8"),
        ("sm_130", PLAIN, "it is for sm_8x and sm_12x, not sm_130"),
    ],
    ids=str,
)
def test_what_it_takes(pretend, name, flavour, reason):
    pretend(name)
    explanation = dualpath.explain("varlen_attention", **flavour.case([13], [15]).given)
    assert explanation.kernel == ("triton_attention" if reason else KERNEL)
    assert explanation.rejected.get(KERNEL, [None])[0] == reason


def test_every_configuration_fits_the_smallest_multiprocessor():
    sizes = range(8, 257, 8)
    for dtype, head_dim, head_dim_v in itertools.product((FP16, E4M3), sizes, sizes):
        config = config_sm80.choose(dtype, head_dim, head_dim_v, 1, False)
        assert config.shared_bytes <= architectures.ADA.shared_bytes + 1024


@pytest.mark.offline
@pytest.mark.matrix
@pytest.mark.parametrize(
    ("gpu", "dtype", "dims"),
    [
        *itertools.product([80, 89, 120], [BF16], TUNED_HEAD_DIMS),
        *((90, BF16, dims) for dims in TUNED_HEAD_DIMS if dims != (128, 128)),
        pytest.param(
            *(90, BF16, (128, 128)),
            marks=pytest.mark.xfail(
                str(versions()["nvidia-cutlass-dsl"]).startswith("4.9."),
                reason="8 bytes with CuTe DSL 4.9, when Hopper plays a part",
                strict=True,
            ),
        ),
        # FP8 spills up to 40 bytes at head size 256, and on Hopper, which emulates its instruction.
        *itertools.product([89, 120], [E4M3], [(128, 128)]),
    ],
    ids=str,
)
def test_it_builds_without_spills(gpu, dtype, dims):
    config = config_sm80.choose(dtype, *dims, 4, False, BF16)
    assert not offline.cute_kernel(
        Build(launch_sm80.MODULE, config, architectures.named(f"sm_{gpu}"))
    ).spilled
