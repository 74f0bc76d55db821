"""Runs the kernels that stream weights: on the GPU if there is one, and else on the emulator."""

import pytest

import dualpath
from tests.emulator import SCHEDULES, emulated
from tests.support import HAS_GPU


def case(*values, default=False):
    """The emulator is slow, so without a GPU only a `default` case runs unless selected."""
    return pytest.param(*values, marks=() if default or HAS_GPU else pytest.mark.emulator)


EVERY_SCHEDULE = ["late"] if HAS_GPU else [case(x, default=x == "late") for x in SCHEDULES]


def on(gpu, multiprocessors, schedule="random"):
    """Within the block, calls take the CuTe path. The arguments are for the emulator."""
    return dualpath.force("cute") if HAS_GPU else emulated(gpu, multiprocessors, schedule=schedule)
