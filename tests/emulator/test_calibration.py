"""Kernels that work on real Blackwell GPUs must give right results on the emulator."""

import importlib.metadata

import pytest
import torch

from tests.emulator import SCHEDULES, Fault
from tests.emulator.calibration import forms, replay
from tests.emulator.calibration.cases import CASES
from tests.emulator.cases import WITHOUT_GPU, sliced
from tests.emulator.instructions import matrix_descriptors, mma, tcgen05_mma

pytestmark = WITHOUT_GPU


def is_right(name, **options):
    """Returns the device if every output is within half a step of its largest value."""
    case = CASES[name]
    try:
        importlib.metadata.version(case.peer)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {case.peer}, from the `calibration` extra")
    device, errors = replay.run(name, **options)
    # An FP32 output is a long sum, so it gets eight bits less. Attention's second one is the LSE.
    allowed = [max(torch.finfo(case.rounding).eps / 2, 2**-16), 2**-16]
    return all(x <= limit for x, limit in zip(errors, allowed, strict=False)) and device


@pytest.mark.parametrize("name", sliced(CASES, ["triton chained e4m3", "triton scaled"]))
def test_a_peers_kernel_is_right_and_uses_the_forms_credited_to_it(name):
    for schedule in SCHEDULES:
        device = is_right(name, schedule=schedule)
        assert device, schedule
        assert forms.credited_to(name) <= forms.used_by(device)


def test_every_form_is_credited_to_a_case():
    assert set(forms.calibrated().values()) <= {*CASES, *forms.HOPPER_CASES}


def _offsets_swapped(locate):
    def misread(word, *rest):
        return locate(word & 0xFFFF | (word >> 16 & 0xFFFF) << 32 | word >> 32 << 16, *rest)

    return misread


def _shape_with(**changes):
    return lambda shape: lambda *given: shape(*given)._replace(**changes)


MISREADINGS = {
    "no swizzle": (matrix_descriptors, "swizzled", lambda _: lambda offsets, width: offsets),
    "offsets swapped": (matrix_descriptors, "_locate", _offsets_swapped),
    "B is K-major": (tcgen05_mma, "_shape", _shape_with(k_major=(True, True))),
    "one byte of scales": (tcgen05_mma, "_shape", _shape_with(scale_bytes=(0, 0))),
    "scales in E4M3": (tcgen05_mma, "_shape", _shape_with(scale_type="e4m3")),
    "elements in E5M2": (tcgen05_mma, "_shape", _shape_with(types=("e4m3", "e5m2"))),
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_a_misreading_of_the_isa_is_rejected(name, monkeypatch, request):
    module, attribute, distort = MISREADINGS[name]
    forget = matrix_descriptors._locate.cache_clear
    forget()
    request.addfinalizer(forget)
    monkeypatch.setattr(module, attribute, distort(getattr(module, attribute)))
    try:
        accepted = is_right("triton scaled")
    except Fault:
        accepted = False
    assert not accepted


@pytest.mark.emulator
def test_taking_a_warps_scales_from_other_lanes_is_rejected(monkeypatch):
    monkeypatch.setattr(mma, "scale_words", lambda a, b: (a[:16].copy(), b[:8].copy()))
    assert not is_right("quack sm_120 nvfp4")
