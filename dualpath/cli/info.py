"""Show the GPU, the versions, and which kernel each op gets and why."""

import argparse
import importlib.metadata
import platform
import warnings

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from dualpath import architectures, dispatch, registry, settings
from dualpath.registry import Op

_PACKAGES = ("triton", "nvidia-cutlass-dsl", "apache-tvm-ffi", "numpy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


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


def run(options: argparse.Namespace) -> int:
    console, device = Console(markup=False, highlight=False), default_device()
    console.print(_system_table(device))
    table = Table("op", "kernel", "verdict", title="Kernels for a typical call in BF16")
    with console.status("Trying each op"):
        for op in registry.OPS.values():
            for i, (kernel, verdict) in enumerate(_verdicts(op, device).items()):
                table.add_row("" if i else op.name, kernel, verdict)
            table.add_section()
    console.print(table)
    return 0


def _system_table(device: torch.device) -> Table:
    arch = architectures.of(device)
    gpu = "none; CPU tensors run the reference"
    if device.type == "cuda":
        gpu = f"{torch.cuda.get_device_name(device)}: {arch.name}, {arch.family.name}"
    rows = {"GPU": gpu} | {name: version or "not installed" for name, version in versions().items()}
    for kernel in (kernel for op in registry.OPS.values() for kernel in op.kernels):
        rows[f"{kernel.path} path"] = kernel.unavailable() or "imports"
    del rows["reference path"]
    rows |= {
        "DUALPATH_FORCE": settings.forced_path(),
        "DUALPATH_DEBUG": "on" if settings.cross_checking() else "off",
        "DUALPATH_ON_FALLBACK": settings.on_fallback(),
        "DUALPATH_DUMP_DIR": str(settings.dump_directory() or "not set"),
        "DUALPATH_CACHE_DIR": str(settings.cache_directory()),
    }
    table = Table(show_header=False, title="System")
    for name, value in rows.items():
        table.add_row(name, value)
    return table


def _verdicts(op: Op, device: torch.device) -> dict[str, str]:
    arguments = op.typical(device)
    try:
        # A toolchain that imports may still fail to build, and only a real call finds out.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", dualpath.FallbackWarning)
            op.function(**arguments)
        explanation = dispatch.explain(op.name, **arguments)
    except dualpath.UnsupportedError as error:
        return {"none": str(error)}
    rejected = {name: "\n".join(reasons) for name, reasons in explanation.rejected.items()}
    return {explanation.kernel: "chosen", **rejected}
