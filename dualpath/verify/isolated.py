"""The first-use check of a kernel that might hang or fault. It runs in a child process.

The parent compiles the kernel, and the child loads it from the cache. The child gets the call's
shapes and options, and none of its values.
"""

import dataclasses
import math
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import cache
from dualpath.runtime import architectures, child, records, registry, settings
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.child import Cause, Failure, Step
from dualpath.runtime.registry import AnyOp, Kernel, OnDevice
from dualpath.verify import crosscheck, judge, timing
from dualpath.verify.verdicts import Times, Verdict

# A workload takes about a millisecond. The rest is for a GPU that other processes keep busy.
_HANG_SECONDS = 30.0
_OTHER_SECONDS = 600.0
_ROUNDS = 3
_RUNNING = "running the kernel"
# These say nothing about the kernel. A new driver may cure a failure to load.
_PASSING_ERRORS = re.compile(r"out.?of.?memory|MemoryAllocation|MemoryError|BuildError", re.I)
# A first launch that faults at once is reported as a failure to load.
_GPU_FAULTS = re.compile(r"illegal|misaligned|launch.?fail", re.I)


class Inconclusive(Exception):
    """The check could not be done, for a reason that may pass."""


class _Blank(NamedTuple):
    """A tensor's shape and type, and which axes are contiguous, since that may pick a kernel."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]

    @staticmethod
    def of(x: Tensor) -> "_Blank":
        return _Blank(tuple(x.shape), x.dtype, tuple(int(step == 1) for step in x.stride()))

    def tensor(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class _Request(NamedTuple):
    op: str
    kernel: Kernel
    judges: Sequence[Kernel]
    arch: tuple[str, int, str]  # Families are compared by identity, which pickling would lose.
    gpu: str | None
    call: Any
    entry: str
    hang_seconds: float


def check(op: AnyOp, kernel: Kernel, arch: Architecture, call: OnDevice) -> Verdict:
    """Returns a lasting verdict, or raises `Inconclusive` or `BuildError`."""
    assert kernel.build is not None
    build = kernel.build(arch, call)
    cache.kernel(build)
    request = _Request(
        op.name,
        kernel,
        [other for other in op.kernels if other.path != "cute"],
        (arch.name, arch.multiprocessors, arch.present),
        _uuid(call.device.index) if call.device.type == "cuda" else None,
        records.replace(call, Tensor, lambda _, x: _Blank.of(x)),
        cache.entry_path(build).name,
        _HANG_SECONDS,
    )
    variables = {"DUALPATH_CACHE_DIR": str(settings.cache_directory())}
    values, failure = child.run(_trial, request, variables)
    if failure is None:
        verdict: Verdict = values[0]
        return verdict
    if _is_the_kernels(failure):
        return Verdict(f"{str(failure).replace('while', 'While', 1).rstrip('.')}.")
    raise Inconclusive(str(failure))


def _is_the_kernels(failure: Failure) -> bool:
    if failure.cause is Cause.OUTSIDE or not failure.step.doing.startswith(_RUNNING):
        return False
    return bool(_GPU_FAULTS.search(failure.detail) or not _PASSING_ERRORS.search(failure.detail))


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _open(gpu: str | None) -> torch.device:
    """The child may number the GPUs differently, if the environment has changed."""
    if gpu is None:
        return torch.device("cpu")
    for index in range(torch.cuda.device_count()):
        if _uuid(index) == gpu:
            torch.cuda.set_device(index)
            return torch.device("cuda", index)
    raise RuntimeError("CUDA_VISIBLE_DEVICES hides the GPU from a new process")


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _trial(request: _Request) -> Iterator[Step | Verdict]:
    """The child's side. Only the steps that run the kernel count against it."""
    kernel, arch = request.kernel, architectures.named(*request.arch)
    op = dataclasses.replace(registry.find(request.op), kernels=[kernel, *request.judges])
    build, workloads = kernel.build, kernel.workloads
    assert build is not None and workloads is not None
    torch.set_grad_enabled(False)

    yield Step("opening the GPU in a second process", _OTHER_SECONDS)
    device = _open(request.gpu)
    given = records.replace(request.call, _Blank, lambda _, x: x.tensor(device))
    _wait(device)

    def is_same_kernel(call: OnDevice) -> bool:
        taken = not kernel.objections(arch, call)
        return taken and cache.entry_path(build(arch, call)).name == request.entry

    yield Step("loading the kernel", _OTHER_SECONDS)
    if missing := kernel.unavailable():
        raise RuntimeError(missing)
    times = {}
    for name, make in workloads.makers.items():
        yield Step(f"making the {name} workload", _OTHER_SECONDS)
        call = make(given, arch)
        call = call if is_same_kernel(call) else workloads.conform(call, given)
        if not is_same_kernel(call):
            raise RuntimeError("that workload would take another compiled kernel than this call")
        cache.kernel(build(arch, call))
        _wait(device)

        running = Step(f"{_RUNNING} on the {name} workload", request.hang_seconds)
        yield running
        tried = crosscheck.result_of(op, arch, op.isolate(call), kernel)
        _wait(device)

        yield Step(f"judging the {name} workload", _OTHER_SECONDS)
        second = judge.opinion(op, arch, call)
        if fault := judge.disagreement(op, arch, call, tried, second):
            yield Verdict(f"On the {name} workload, {fault}")
            return
        if name in workloads.timed and second.path == "triton":
            (rival,) = (other for other in op.kernels if other.name == second.kernel)
            times[name] = yield from _race(op, (kernel, rival), arch, call, running)
    yield Verdict("", times)


def _race(
    op: AnyOp, kernels: tuple[Kernel, Kernel], arch: Architecture, call: OnDevice, running: Step
) -> Generator[Step, None, Times]:
    """They take turns and each keeps its best time, since other processes may share the GPU."""
    best, steps = [math.inf, math.inf], (running, Step("timing Triton", _OTHER_SECONDS))
    for _ in range(_ROUNDS):
        # Triton goes first, so that setting the timer up doesn't count against the kernel.
        for side in (1, 0):
            yield steps[side]
            best[side] = min(best[side], timing.microseconds(op, kernels[side], arch, call))
    return Times(*best)
