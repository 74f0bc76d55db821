"""The files that keep what a first-use check found."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dualpath.runtime.files import published

_VERSION = 2  # Version 1 has no times.


class Times(NamedTuple):
    """Microseconds for one workload."""

    cute: float
    triton: float


class Verdict(NamedTuple):
    fault: str  # It is empty for a pass.
    times: Mapping[str, Times] = {}


def read(path: Path) -> Verdict | None:
    """A damaged verdict, or one from a later release, counts as none."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(path.read_bytes())
        if stored["version"] in (1, _VERSION) and isinstance(stored["fault"], str):
            times = {} if stored["version"] == 1 else stored["microseconds"]
            return Verdict(
                stored["fault"],
                {name: Times(float(x["cute"]), float(x["triton"])) for name, x in times.items()},
            )
    return None


def write(path: Path, verdict: Verdict) -> None:
    """A cache that can't be written keeps nothing."""
    times = {name: each._asdict() for name, each in verdict.times.items()}
    with contextlib.suppress(OSError), published(path) as scratch:
        stored = {"version": _VERSION, "fault": verdict.fault, "microseconds": times}
        scratch.write_text(json.dumps(stored))
