"""The latent attention kernels build for Hopper on a machine with no GPU."""

import re

import pytest
import torch

from dualpath.cute_kernels.attention.latent_attention import launch
from dualpath.cute_kernels.attention.latent_attention.config import BOX_ROWS, GATHERED, LatentConfig
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import SM90
from tests.support import offline

pytestmark = [pytest.mark.offline, pytest.mark.matrix]


@pytest.mark.parametrize("box_rows", [*BOX_ROWS, GATHERED])
def test_it_has_no_spills_and_its_wgmmas_run_back_to_back(box_rows):
    build = Build(launch.MODULE, LatentConfig(torch.bfloat16, box_rows), SM90)
    code, _, spilled, _ = offline.cute_kernel(build)
    assert not spilled
    assert ("UTMALDG" in code) == (box_rows != GATHERED)
    # ptxas may wait after every wgmma. The GEMMs are QK for each stage, and each half of PV.
    assert len(re.findall(r"HGMMA.*gsb0", code)) == 4
