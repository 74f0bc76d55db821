"""Every family of CuTe kernels runs on the emulator, with no fault and with right results."""

import pytest

from tests.emulator import SCHEDULES
from tests.emulator.calibration import forms
from tests.emulator.cases import CASES, WITHOUT_GPU, sliced

pytestmark = WITHOUT_GPU

# One kernel of each family. Blackwell's attention has its own, in tests/ops/attention.
_BY_DEFAULT = [
    "sm_90 attention bfloat16-64",
    "sm_120 attention bfloat16-64",
    "sm_90 attention backward 64",
    "sm_90 merge",
    "sm_90 gemm bf16",
    "sm_120 gemm bf16 few",
    "sm_100 mxfp8 every pattern",
    "sm_100 nvfp4 every pattern",
    "sm_120 mxfp8 every pattern",
    "sm_120 nvfp4 every pattern",
    "sm_100 sequences",
]


@pytest.mark.parametrize("name", sliced(CASES, _BY_DEFAULT))
@pytest.mark.parametrize("schedule", sliced(SCHEDULES, ["late"]))
def test_case(name, schedule):
    device = CASES[name].run(schedule=schedule)
    assert device.launches
    assert forms.credited_to(name) <= forms.used_by(device)
    if name.startswith(("sm_100", "sm_103")):
        assert not forms.uncalibrated(device)
    if name.endswith("every pattern"):
        conversion = "ue8m0x2" if "mxfp8" in name else "e2m1x2"
        assert any(conversion in opcode for opcode in device.counts)
