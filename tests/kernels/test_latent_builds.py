"""The latent attention kernels build on a machine with no GPU."""

import re

import pytest
import torch

from dualpath.cute_kernels.attention.latent_attention.sm80 import launch as launch_sm80
from dualpath.cute_kernels.attention.latent_attention.sm90 import launch
from dualpath.cute_kernels.attention.latent_attention.sm90.config import (
    BOX_ROWS,
    NO_BOXES,
    LatentConfig,
)
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime import architectures
from tests.support import offline

pytestmark = [pytest.mark.offline, pytest.mark.matrix]


@pytest.mark.parametrize("box_rows", [*BOX_ROWS, NO_BOXES])
def test_it_has_no_spills_and_its_wgmmas_run_back_to_back(box_rows):
    build = Build(launch.MODULE, LatentConfig(torch.bfloat16, box_rows), SM90)
    code, _, spilled, _ = offline.cute_kernel(build)
    assert not spilled
    assert ("UTMALDG" in code) == (box_rows != NO_BOXES)
    # ptxas may wait after every wgmma. The GEMMs are QK for each stage, and each half of PV.
    assert len(re.findall(r"HGMMA.*gsb0", code)) == 4


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90", "sm_120"])
def test_the_warp_mma_kernel_has_no_spills_in_its_main_loop(gpu):
    build = Build(launch_sm80.MODULE, torch.bfloat16, architectures.named(gpu))
    (loop,) = offline.mma_loops(offline.cute_kernel(build).code)
    assert not loop["LDL"] + loop["STL"]
