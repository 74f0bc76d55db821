"""The second opinion on a kernel's first run."""

import contextlib

from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import AnyOp, OnDevice
from dualpath.verify import crosscheck
from dualpath.verify.comparison import Result


def opinion(op: AnyOp, arch: Architecture, call: OnDevice) -> Result:
    """Triton's result, or the reference's where Triton is missing or fails on this GPU too."""
    for other in op.kernels:
        if other.path == "triton" and not (other.objections(arch, call) or other.unavailable()):
            with contextlib.suppress(Exception):
                return crosscheck.result_of(op, arch, op.isolate(call), other)
    return crosscheck.result_of(op, arch, op.isolate(call), op.reference)


def disagreement(
    op: AnyOp, arch: Architecture, call: OnDevice, tried: Result, second: Result
) -> str:
    """How the two differ, or ""."""
    report = crosscheck.mismatch(op, arch, call, tried, second, {})
    # The indented lines give single elements of a made-up input, which would tell the user nothing.
    lines = (line for line in (report or "").splitlines() if not line.startswith(" "))
    return " ".join(line.removesuffix(" The worst:") for line in lines)
