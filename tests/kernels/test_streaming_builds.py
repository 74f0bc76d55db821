"""The kernels that stream weights have main loops that are short, and that don't spill."""

import re

import pytest
import torch

from dualpath import MXFP4, MXFP8, NVFP4
from dualpath.cute_kernels.grouped_gemm.moe.decode import launch
from dualpath.cute_kernels.grouped_gemm.streaming import blocks
from dualpath.cute_kernels.grouped_gemm.streaming.config import FINISH_THREADS
from dualpath.runtime import architectures
from dualpath.specs.buffers import round_up
from tests.support import offline
from tests.support.gemm import SQUARES
from tests.support.moe import GPT_OSS, call_of

pytestmark = [pytest.mark.offline, pytest.mark.matrix]

# In the time that an H100 reads a step of 17 KiB at 3 TB/s, each warp can issue this many.
_STEP_INSTRUCTIONS = 680
LAYERS = {
    "plain": {},
    "mxfp4": GPT_OSS | {"weights": MXFP4()},
    "nvfp4": {"weights": NVFP4(swizzle=True), "dtype": torch.float16},
    "mxfp8": {"weights": MXFP8()},
    "squares": {"weights": SQUARES},
}


def compiled(gpu, layer):
    arch = architectures.named(gpu)
    build = launch.build(arch, call_of("moe", **LAYERS[layer]))
    found = offline.cute_kernel(build)
    assert arch.family.shared_bytes // 2 < max(found.shared) <= arch.family.shared_bytes
    # On Hopper, a block of the next kernel must fit beside the GEMM's.
    *_, finishing, gemm = sorted(round_up(count, 8) for count in found.registers)
    threads, *_ = blocks.of(build.config.up).shape()["block"]
    assert gpu != "sm_90" or threads * gemm + FINISH_THREADS * finishing <= 1 << 16
    return build.config.up, found


@pytest.mark.parametrize(
    ("gpu", "layer"),
    [
        *(("sm_90", x) for x in ("plain", "mxfp8", "squares")),
        ("sm_80", "mxfp4"),
        ("sm_86", "squares"),
    ],
)
def test_a_decode_layer_on_warp_mma(gpu, layer):
    config, found = compiled(gpu, layer)
    assert not found.spilled
    lengths = [loop.total() for loop in offline.mma_loops(found.code)]
    assert len(lengths) >= len(config.heights)
    assert gpu != "sm_90" or max(lengths) <= _STEP_INSTRUCTIONS


@pytest.mark.parametrize("layer", ["mxfp4", "nvfp4"])
def test_a_decode_layer_on_wgmma(layer):
    config, found = compiled("sm_90", layer)
    # L1 then has room for a line of each feature's scales.
    assert config.wgmma and max(found.shared) <= 195 << 10
    # Short of registers, ptxas would wait for each MMA in turn.
    steps = re.findall(r"(?:WARPGROUP.ARRIVE(?:.*?HGMMA){4}.*?DEPBAR.*?){4}", found.code, re.S)
    assert found.code.count("WARPGROUP.ARRIVE") == 4 * len(steps) == 4 * len(config.heights)
    assert not any("LDL" in step or "STL" in step for step in steps)
