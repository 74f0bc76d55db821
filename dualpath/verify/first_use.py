"""A CuTe kernel that has never run on this GPU family must agree with Triton before it is chosen.

Each compiled kernel is tried once, on its op's miniature call. The verdict is kept beside it.
"""

import contextlib
import json
from pathlib import Path

import torch

from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.errors import BuildError
from dualpath.runtime import tracing
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.files import published
from dualpath.runtime.registry import AnyOp, Kernel, OnDevice
from dualpath.verify import crosscheck
from dualpath.verify.comparison import Result

_VERSION = 1

# Why each kernel that has been tried may not be chosen. Empty if it may.
_verdicts: dict[Build, tuple[str, ...]] = {}


def objections(
    op: AnyOp, kernel: Kernel, arch: Architecture, call: OnDevice, running: bool
) -> tuple[str, ...]:
    """Why a kernel that takes the call may not be chosen.

    Unless the call is `running`, an untried kernel is presumed to pass.
    """
    if kernel.build is None or op.checks.miniature is None:
        return (f"it has never run on {arch.name}, and has no first-use check",)
    build = kernel.build(arch, call)
    known = _verdicts.get(build)
    if known is not None:
        return known
    if not running and kernel.is_dormant(call.device):
        return ()
    tracing.postpone()
    path = cache.entry_path(build).with_suffix(".verdict")
    fault = _read(path)
    if fault is None:
        if not running:
            return ()
        if _is_capturing(call):
            return ("its first-use check can't run while a CUDA graph is captured",)
        small = op.checks.miniature(call)
        if kernel.objections(arch, small) or kernel.build(arch, small) != build:
            return (f"it has never run on {arch.name}, and has no first-use check for this call",)
        try:
            fault = _try(op, kernel, arch, small)
        except BuildError as error:
            # Not kept on disk, since a new driver may cure it.
            return _verdicts.setdefault(build, (str(error),))
        with contextlib.suppress(OSError), published(path) as scratch:
            scratch.write_text(json.dumps({"version": _VERSION, "fault": fault}))
    reasons = (f"it failed its first-use check. {fault}", f"to try it again, delete {path}")
    return _verdicts.setdefault(build, reasons if fault else ())


def _is_capturing(call: OnDevice) -> bool:
    return call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _read(path: Path) -> str | None:
    """The fault on record, "" for a pass, or None. A damaged verdict counts as none."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        verdict = json.loads(path.read_bytes())
        if verdict["version"] == _VERSION and isinstance(verdict["fault"], str):
            return str(verdict["fault"])
    return None


def _try(op: AnyOp, kernel: Kernel, arch: Architecture, call: OnDevice) -> str:
    """How the kernel disagrees with its judge, or ""."""
    with torch.no_grad():
        tried = crosscheck.result_of(op, arch, op.isolate(call), kernel)
        report = crosscheck.mismatch(op, arch, call, tried, _judge(op, arch, call), {})
    # The indented lines give single elements of a made-up input, which would tell the user nothing.
    lines = (line for line in (report or "").splitlines() if not line.startswith(" "))
    return " ".join(line.removesuffix(" The worst:") for line in lines)


def _judge(op: AnyOp, arch: Architecture, call: OnDevice) -> Result:
    """Triton's result, or the reference's where Triton is missing or fails on this GPU too."""
    for other in op.kernels:
        if other.path == "triton" and not (other.objections(arch, call) or other.unavailable()):
            with contextlib.suppress(Exception):
                return crosscheck.result_of(op, arch, op.isolate(call), other)
    return crosscheck.result_of(op, arch, op.isolate(call), op.reference)
