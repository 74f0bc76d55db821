"""The forms of tcgen05, of TMA and of sm_12x's own instructions that calibration covers."""

import json
from pathlib import Path

FILE = Path(__file__).with_name("forms.json")
_CHECKED = ("tcgen05", "cp.async.bulk", "cp.reduce", "tensor map")
_CHECKED += ("mma.sync.aligned.kind::mx", "ldmatrix.sync.aligned.m16n16")
# These change no value, so no kernel's result could say anything about them.
_EXEMPT = ("tcgen05.fence", "cp.async.bulk.prefetch")
_HINTS = (".L2::cache_hint", ".collector::a::discard")

# These kernels of ours have run on an H100, so they calibrate TMA too.
HOPPER_CASES = ["sm_90 attention bfloat16-64", "sm_90 attention backward 64", "sm_90 gemm bf16"]
HOPPER_CASES += ["sm_90 gemm bf16 few"]


def used_by(device):
    forms = {x for x in device.forms if x.startswith(_CHECKED) and not x.startswith(_EXEMPT)}
    for hint in _HINTS:
        forms = {form.replace(hint, "") for form in forms}
    return forms


def calibrated():
    """Maps each form to the first case that covers it."""
    return json.loads(FILE.read_text())


def credited_to(case):
    return {form for form, name in calibrated().items() if name == case}


def uncalibrated(device):
    """The forms that a device has run and that no calibration case covers."""
    return sorted(used_by(device) - calibrated().keys())
