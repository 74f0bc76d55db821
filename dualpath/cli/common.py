"""What the commands share."""

import argparse
import importlib.metadata
import json
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import dualpath

_PACKAGES = ("triton", "nvidia-cutlass-dsl", "apache-tvm-ffi", "numpy")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    where = "write JSON to FILE, or standard output"
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help=where)


def write_json(destination: str, report: dict[str, Any]) -> None:
    text = json.dumps(report, indent=1) + "\n"
    if destination == "-":
        sys.stdout.write(text)
    else:
        Path(destination).write_text(text)


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def installed_version(*names: str) -> str | None:
    for name in names:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def versions() -> dict[str, str | None]:
    return {
        "dualpath": dualpath.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        # The DSL's code is in its "libs" packages, which may be installed without it.
        **{name: installed_version(name, f"{name}-libs-base") for name in _PACKAGES},
    }
