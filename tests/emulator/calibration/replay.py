"""Runs a calibration case on the emulator."""

import importlib.metadata
import inspect

import torch

from dualpath.runtime import architectures
from tests.emulator import builds, host
from tests.emulator.calibration.cases import CASES
from tests.emulator.device import Device
from tests.support import python

MULTIPROCESSORS = 2
CALL = "call.pt"


def key(case):
    versions = [importlib.metadata.version(x) for x in (case.peer, "nvidia-cutlass-dsl")]
    return versions, inspect.getsource(case.call), case.options, case.gpu


def run(name, **options):
    """Returns the device, and each output's largest error over its largest exact value."""
    case = CASES[name]
    device = Device(architectures.named(case.gpu, MULTIPROCESSORS), strict=False, **options)
    if case.peer == "triton":
        results = case.call(device=device, **case.options)
    else:
        folder = builds.folder_of(key(case))
        if not folder.exists():
            python("-m", "tests.emulator.calibration.recording", name, CUDA_VISIBLE_DEVICES="")
        arguments, results = torch.load(folder / CALL)
        for output, _ in results:
            output.fill_(torch.nan)
        host.call(device, folder, *arguments)
    return device, [((x - exact).abs().max() / exact.abs().max()).item() for x, exact in results]
