"""Mismatch dumps. They hold an op's public arguments, which later releases keep accepting."""

import time
import uuid
from pathlib import Path
from typing import Any

import torch

from dualpath.runtime.files import published

_FORMAT = "dualpath mismatch"
_VERSION = 1


def save(directory: Path, op: str, arguments: dict[str, Any], report: str) -> Path:
    path = directory / f"{op}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.pt"
    # A view is saved with its whole storage, so strides and alignment replay as they were.
    arguments = {
        name: value.detach() if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
    with published(path) as scratch:
        contents = {"op": op, "arguments": arguments, "report": report}
        torch.save({"format": _FORMAT, "version": _VERSION, **contents}, scratch)
    return path


def load(path: Path, device: torch.device) -> tuple[str, dict[str, Any]]:
    """Returns the op's name, and its arguments on `device`."""
    with path.open("rb") as file:
        try:
            dump = torch.load(file, map_location=device, weights_only=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a dualpath mismatch dump") from error
    if not isinstance(dump, dict) or dump.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a dualpath mismatch dump")
    if isinstance(dump.get("version"), int) and dump["version"] > _VERSION:
        raise ValueError(
            f"{path} has format version {dump['version']}, and this dualpath reads up to "
            f"{_VERSION}; upgrade dualpath"
        )
    for field, kind in (("version", int), ("op", str), ("arguments", dict)):
        if not isinstance(dump.get(field), kind):
            raise ValueError(f"{path} is damaged: its {field} field is missing or malformed")
    return dump["op"], dump["arguments"]
