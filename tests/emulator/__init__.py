"""Runs the PTX of CuTe kernels on the CPU, and finds their faults. See docs/emulator.md."""

from tests.emulator.calibration.forms import uncalibrated
from tests.emulator.emulation import emulated
from tests.emulator.faults import Fault
from tests.emulator.schedules import SCHEDULES

__all__ = ["SCHEDULES", "Fault", "emulated", "uncalibrated"]
