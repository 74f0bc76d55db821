"""What the commands share."""

import argparse
import importlib.metadata
import platform

import torch

import dualpath

_PACKAGES = ("triton", "nvidia-cutlass-dsl", "apache-tvm-ffi", "numpy")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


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
