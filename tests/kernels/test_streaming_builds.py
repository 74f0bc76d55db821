"""The kernels that stream weights build without spills, and decode FP4 at the speed of memory."""

import pytest
import torch

from dualpath import MXFP4, MXFP8, NVFP4
from dualpath.cute_kernels.grouped_gemm.moe.decode import launch
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS
from dualpath.cute_kernels.grouped_gemm.streaming.config import FINISH_THREADS
from dualpath.runtime import architectures
from dualpath.specs.buffers import round_up
from tests.kernels.test_moe_builds import call_of
from tests.support import offline
from tests.support.gemm import SQUARES
from tests.support.moe import GPT_OSS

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


@pytest.mark.parametrize(
    ("gpu", "layer"), [*(("sm_90", x) for x in LAYERS), ("sm_80", "mxfp4"), ("sm_86", "squares")]
)
def test_a_decode_layer(gpu, layer):
    arch = architectures.named(gpu)
    build = launch.build(arch, call_of("moe", **LAYERS[layer]))
    code, registers, spilled, shared = offline.cute_kernel(build)
    assert not spilled
    assert arch.family.shared_bytes // 2 < max(shared) <= arch.family.shared_bytes
    # On Hopper, a block of the next kernel must fit beside the GEMM's.
    *_, finishing, gemm = sorted(round_up(count, 8) for count in registers)
    assert gpu != "sm_90" or THREADS * gemm + FINISH_THREADS * finishing <= 1 << 16
    lengths = [loop.total() for loop in offline.mma_loops(code)]
    assert len(lengths) >= len(build.config.up.heights)
    assert gpu != "sm_90" or max(lengths) <= _STEP_INSTRUCTIONS
