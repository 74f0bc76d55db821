"""Runs every calibration case, prints its errors, and rewrites the file of covered forms."""

import json

from tests.emulator import cases
from tests.emulator.calibration import forms, replay

covered = {}
for name in [*replay.CASES, *forms.HOPPER_CASES]:
    device, errors = replay.run(name) if name in replay.CASES else (cases.CASES[name].run(), [])
    print(name, *(f"{error:.2g}" for error in errors), flush=True)
    covered = dict.fromkeys(forms.used_by(device), name) | covered
forms.FILE.write_text(json.dumps(covered, indent=2, sort_keys=True) + "\n")
