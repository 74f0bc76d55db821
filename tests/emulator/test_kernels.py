"""Every family of CuTe kernels runs on the emulator, with no fault and with right results."""

import pytest

from dualpath import dispatch
from dualpath.runtime import architectures, registry
from tests.emulator import SCHEDULES, builds, ptx
from tests.emulator.calibration import forms
from tests.emulator.cases import CASES, WITHOUT_GPU, sliced
from tests.support import offline
from tests.support.kernel_families import CALLS

pytestmark = WITHOUT_GPU

# One kernel of each family. Blackwell's attention has its own, in tests/ops/attention.
_BY_DEFAULT = [
    "sm_90 attention bfloat16-64",
    "sm_120 attention bfloat16-64",
    "sm_90 attention backward 64",
    "sm_120 attention backward 64",
    "sm_90 decode",
    "sm_120 latent",
    "sm_80 merge",
    "sm_90 gemm bf16",
    "sm_120 gemm bf16 few",
    "sm_90 gemm fp8 gradient",
    "sm_100 mxfp8 every pattern",
    "sm_100 nvfp4 every pattern",
    "sm_120 mxfp8 every pattern",
    "sm_120 nvfp4 every pattern",
    "sm_90 activated nvfp4 paired",
    "sm_100 sequences",
    "sm_100 append",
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


@pytest.mark.emulator
@pytest.mark.parametrize("gpu", ["sm_90", "sm_100"])
def test_line_information_changes_no_instruction(gpu):
    (name, given), arch = CALLS["attention 64"], architectures.named(gpu)
    op = registry.find(name)
    call = dispatch.prepare(op, **given)
    kernel = next(x for x in op.kernels if x.is_listed(arch) and not x.objections(arch, call))
    build = kernel.build(arch, call)
    texts = offline.cute_kernel(build, sass=False).code, (builds.of(build) / builds.PTX).read_text()
    shipped, emulated = (
        [x[:3] for function in ptx.parse(text).values() for x in function.statements]
        for text in texts
    )
    assert shipped == emulated
