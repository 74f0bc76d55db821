"""A CuTe kernel that has never run on this GPU family must agree with Triton before it is chosen.

Each compiled kernel is tried once, and the verdict is kept beside it. Most are tried here, on their
op's miniature call. One that might hang is tried in a child process, and must also be the faster.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.errors import BuildError
from dualpath.runtime import notices, settings, tracing
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import AnyOp, Kernel, OnDevice
from dualpath.verify import crosscheck, isolated, judge, verdicts
from dualpath.verify.verdicts import Times, Verdict

FAILED = "it failed its first-use check"

# A process that is stopped while it holds the lock delays the others by this much.
_LOCK_SECONDS = 300

# Why each kernel that has been tried may not be chosen. Empty if it may.
_verdicts: dict[Build, tuple[str, ...]] = {}
_times: dict[Build, Mapping[str, Times]] = {}


def objections(
    op: AnyOp, kernel: Kernel, arch: Architecture, call: OnDevice, running: bool
) -> tuple[str, ...]:
    """Why a kernel that takes the call may not be chosen.

    Unless the call is `running`, an untried kernel is presumed to pass.
    """
    apart = kernel.needs_isolation(arch)
    if kernel.build is None or (apart and kernel.workloads is None):
        return (f"it has never run on {arch.name}, and has no first-use check",)
    build = kernel.build(arch, call)
    known = _verdicts.get(build)
    if known is not None:
        return known
    if not running and kernel.is_dormant(call.device):
        return ()
    tracing.postpone()
    path = cache.entry_path(build).with_suffix(".verdict")
    verdict = _stored(path, timed=apart)
    if verdict is None:
        if not running:
            return ()
        if _is_capturing(call):
            return ("its first-use check can't run while a CUDA graph is captured",)
        # Failures are not kept on disk, since a new driver or a freer GPU may cure them.
        try:
            verdict = (_try_apart if apart else _try_here)(op, kernel, arch, call, path)
        except BuildError as error:
            return _verdicts.setdefault(build, (str(error),))
        except isolated.Inconclusive as error:
            reasons = (
                f"its first-use check could not be done: {error}",
                "a new process tries again",
            )
            return _verdicts.setdefault(build, reasons)
    if verdict is None:
        return (f"it has never run on {arch.name}, and has no first-use check for this call",)
    _times.setdefault(build, verdict.times)
    reasons = (f"{FAILED}. {verdict.fault}", f"to try it again, delete {path}")
    return _verdicts.setdefault(build, reasons if verdict.fault else ())


def times(kernel: Kernel, arch: Architecture, call: OnDevice) -> Mapping[str, Times]:
    """What the kernel's check measured, by workload. `objections` must have been asked."""
    if kernel.build is None or not kernel.needs_isolation(arch):
        return {}
    return _times.get(kernel.build(arch, call), {})


def slower(kernel: Kernel, arch: Architecture, call: OnDevice) -> str | None:
    """Why Triton is the better choice for this call, if the check found that it is."""
    measured = times(kernel, arch, call)
    lost = {name: each for name, each in measured.items() if each.cute >= each.triton}
    if not lost or kernel.workloads is None:
        return None
    name = kernel.workloads.closest(call)
    return f"Triton is faster: {describe(name, lost[name])}" if name in lost else None


def describe(workload: str, measured: Times) -> str:
    cute, triton = measured
    return f"its first-use check timed a {workload} at {cute:.0f} us, and Triton at {triton:.0f} us"


def _is_capturing(call: OnDevice) -> bool:
    return call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _stored(path: Path, timed: bool) -> Verdict | None:
    """A pass without times doesn't settle a check that is `timed`."""
    verdict = verdicts.read(path)
    return verdict if verdict and (verdict.fault or verdict.times or not timed) else None


@torch.no_grad()
def _try_here(
    op: AnyOp, kernel: Kernel, arch: Architecture, call: OnDevice, path: Path
) -> Verdict | None:
    """None if the miniature would take another kernel than the call."""
    assert kernel.build is not None
    small = op.checks.miniature(call)
    if kernel.objections(arch, small) or kernel.build(arch, small) != kernel.build(arch, call):
        return None
    tried = crosscheck.result_of(op, arch, op.isolate(small), kernel)
    verdict = Verdict(judge.disagreement(op, arch, small, tried, judge.opinion(op, arch, small)))
    verdicts.write(path, verdict)
    return verdict


def _try_apart(
    op: AnyOp, kernel: Kernel, arch: Architecture, call: OnDevice, path: Path
) -> Verdict:
    assert kernel.build is not None
    notices.checking()
    if call.device.type == "cuda":
        # Queued work would disturb the timing. It may wait for other ranks, so no lock is held yet.
        torch.cuda.current_stream(call.device).synchronize()
    with _turn(kernel.build(arch, call), path):
        verdict = _stored(path, timed=True)
        if verdict is None:
            verdict = isolated.check(op, kernel, arch, call)
            verdicts.write(path, verdict)
    return verdict


@contextlib.contextmanager
def _turn(build: Build, path: Path) -> Iterator[None]:
    """Of the processes that share a cache, one does the check and the others read its verdict.

    Where the cache can't be written, a temporary one carries the compiled kernel to the child.
    """
    from filelock import FileLock  # It imports asyncio, which few programs would need.

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path.with_suffix(".lock"), _LOCK_SECONDS))
        except (OSError, NotImplementedError):
            if not cache.has(build):
                stack.enter_context(settings.caching_in(_scratch(stack)))
        yield


def _scratch(stack: contextlib.ExitStack) -> Path:
    try:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dualpath-")))
    except OSError as error:
        raise isolated.Inconclusive(f"no folder can be written: {error}") from error
