"""What the commands share."""

import argparse
import contextlib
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


def check_destination(destination: str | Path | None, name: str = "--json") -> None:
    """Raises unless a report can go there and lose nothing. Only a report may be replaced."""
    if destination in (None, "-"):
        return
    path = Path(str(destination))
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{name} is {path}; it must name a file in a folder that exists")
    if path.is_file() and path.stat().st_size and not _is_report(path):
        raise ValueError(
            f"{name} would replace {path}, which is not a report of dualpath's; name another file"
        )


def _is_report(path: Path) -> bool:
    with path.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        return file.read(1) == b"{" and "dualpath" in json.loads(path.read_bytes())["versions"]
    return False


def write_json(destination: str, report: dict[str, Any]) -> None:
    text = json.dumps(report, indent=1) + "\n"
    if destination == "-":
        sys.stdout.write(text)
    else:
        check_destination(destination)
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
