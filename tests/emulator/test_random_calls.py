"""The soak's random calls on the emulator, which also sees races and has Blackwell's kernels."""

import pytest

import dualpath
from dualpath.runtime import registry
from tests.emulator import SCHEDULES, emulated
from tests.emulator.cases import WITHOUT_GPU, against_reference
from tests.support.random_calls import KINDS, random_call

pytestmark = [pytest.mark.emulator, *WITHOUT_GPU]


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("name", registry.OPS)
def test_random_calls(name, gpu):
    op, launches = registry.find(name), 0
    for kind in range(KINDS):
        for index, schedule in enumerate(SCHEDULES):
            given = random_call(op, kind, index)
            with emulated(gpu, schedule=schedule) as device, against_reference():
                try:
                    op.function(**given)
                except dualpath.UnsupportedError as error:
                    # The samples also have sizes and strides that are left to Triton.
                    assert "can't take the forced cute path" in str(error)
                    assert "failed to" not in str(error)
            launches += len(device.launches)
    assert launches
