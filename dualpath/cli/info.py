"""Show the GPU, the versions, and which kernel each op gets and why."""

import argparse
import warnings

import torch
from rich.console import Console
from rich.table import Column, Table

import dualpath
from dualpath import dispatch
from dualpath.cli.common import default_device, versions
from dualpath.runtime import architectures, registry, settings
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import AnyOp


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", help="answer for this GPU, such as sm_120, instead of the one present"
    )


def run(options: argparse.Namespace) -> int:
    console, device = Console(markup=False, highlight=False), default_device()
    name = settings.architecture()
    if options.arch is not None:
        name = settings.parse_architecture("--arch", options.arch)
    supposed = architectures.supposed(name, device) if name else None
    console.print(_system_table(device, supposed))
    title = "Kernels for a typical call in BF16" + (f" on {name}" if name else "")
    table = Table(Column("op, and its kernels", no_wrap=True), "verdict", title=title)
    with console.status("Trying each op"):
        for op in registry.OPS.values():
            table.add_row(op.name, style="bold")
            for kernel, verdict in verdicts(op, device, supposed).items():
                table.add_row(f"  {kernel}", verdict)
            table.add_section()
    console.print(table)
    return 0


def _system_table(device: torch.device, supposed: Architecture | None) -> Table:
    arch = architectures.real(device)
    gpu = "none; CPU tensors run the reference"
    if device.type == "cuda":
        gpu = f"{torch.cuda.get_device_name(device)}: {arch.name}, {arch.family.name}"
    rows = {"GPU": gpu}
    if supposed:
        rows["Answering for"] = f"{supposed.name}, {supposed.family.name}; nothing is run"
    if (supposed or arch).family.mma:
        rows["Features"] = _features(supposed or arch)
    rows |= {name: version or "not installed" for name, version in versions().items()}
    for kernel in (kernel for op in registry.OPS.values() for kernel in op.kernels):
        rows[f"{kernel.path} path"] = kernel.unavailable() or "imports"
    del rows["reference path"]
    rows |= {
        "DUALPATH_FORCE": settings.forced_path(),
        "DUALPATH_ARCH": settings.architecture() or "not set",
        "DUALPATH_DEBUG": "on" if settings.cross_checking() else "off",
        "DUALPATH_ON_FALLBACK": settings.on_fallback(),
        "DUALPATH_DUMP_DIR": str(settings.dump_directory() or "not set"),
        "DUALPATH_CACHE_DIR": str(settings.cache_directory()),
    }
    table = Table(show_header=False, title="System")
    for name, value in rows.items():
        table.add_row(name, value)
    return table


def _features(arch: Architecture) -> str:
    extras = {"TMA": arch.has_tma, "FP4 conversion": arch.converts_microscaling}
    basics = f"{arch.family.shared_bytes // 1024} KiB of shared memory, {arch.family.mma}"
    return ", ".join([basics, *(name for name, present in extras.items() if present)])


def verdicts(op: AnyOp, device: torch.device, supposed: Architecture | None) -> dict[str, str]:
    arguments = op.checks.typical(torch.device("cpu") if supposed else device)
    try:
        if supposed is None:
            # A toolchain that imports may still fail to build, and only a real call finds out.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", dualpath.FallbackWarning)
                op.function(**arguments)
        call = dispatch.prepare(op, **arguments)
        explanation = dispatch.explain_on(supposed or architectures.of(device), op, call)
    except dualpath.UnsupportedError as error:
        return {"none": str(error)}
    rejected = {name: "\n".join(reasons) for name, reasons in explanation.rejected.items()}
    return {explanation.kernel: "\n".join(["chosen", *explanation.evidence]), **rejected}
