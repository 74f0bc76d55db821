"""Picks a kernel for each call, and says why."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dualpath.errors import BuildError, FallbackWarning, UnsupportedError
from dualpath.runtime import (
    architectures,
    notices,
    plans,
    records,
    registry,
    settings,
    torch_private,
    tracing,
)
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import AnyOp, Args, Call, Evidence, Kernel, OnDevice, Op, Outputs
from dualpath.verify import crosscheck, first_use

Watcher = Callable[[AnyOp, Any], None]
FusionWatcher = Callable[[Kernel, Any], None]
Rejections = dict[str, tuple[str, ...]]

_EVIDENCE = {
    Evidence.PLAYED: "played: it has run on a Hopper GPU under this part's limits",
    Evidence.EMULATED: "emulated: it has run on a PTX emulator, and never on the part",
    Evidence.COMPILED: "compiled: it compiles for this part, and has never run on it",
}

_watchers: list[tuple[Watcher, FusionWatcher]] = []


@dataclass(frozen=True)
class Explanation:
    """The kernel a call would take. `rejected` maps each other kernel's name to the reasons.

    `evidence` says what is known of a kernel that has not run natively on such a GPU.
    """

    op: str
    architecture: str
    path: str
    kernel: str
    rejected: Rejections
    evidence: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [("kernel", "verdict"), (self.kernel, f"chosen: the {self.path} path")]
        rows += [("", line) for line in self.evidence]
        for name, reasons in self.rejected.items():
            rows += [("" if i else name, reason) for i, reason in enumerate(reasons)]
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:<{width}}  {verdict}" for name, verdict in rows]
        lines.insert(1, "-" * width + "  " + "-" * max(len(verdict) for _, verdict in rows))
        return "\n".join([f"{self.op} on {self.architecture}", *lines])

    __repr__ = __str__


def explain(op: str | Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Says which kernel `op(*args, **kwargs)` would take and why, without running it."""
    found, record = registry.resolve(op, *args, **kwargs)
    call, name = found.lower(record), settings.architecture()
    arch = architectures.supposed(name, call.device) if name else architectures.of(call.device)
    return explain_on(arch, found, call)


def explain_on(arch: Architecture, op: AnyOp, call: Call) -> Explanation:
    forced = settings.forced_path()
    rejected: Rejections = {}
    chosen = next(_candidates(op, arch, call, forced, rejected, running=False), None)
    if chosen is None:
        raise _unsupported(op, arch, forced, rejected)
    for kernel in op.kernels:
        if kernel is not chosen and kernel.name not in rejected and kernel.is_listed(arch):
            ranked = f"{chosen.name} comes first" if forced == "auto" else f"{forced} is forced"
            reasons = objections(kernel, arch, call)
            if forced == "auto" and not reasons:
                ranked = _why_slower(op, kernel, arch, call) or ranked
            rejected[kernel.name] = reasons or (f"can run, but {ranked}",)
    evidence = _evidence(chosen, arch, call)
    return Explanation(op.name, arch.name, chosen.path, chosen.name, rejected, evidence)


def _evidence(kernel: Kernel, arch: Architecture, call: Call) -> tuple[str, ...]:
    kind = kernel.evidence.get(arch.family, Evidence.NATIVE)
    if kind is Evidence.NATIVE:
        return ()
    measured = first_use.times(kernel, arch, call)
    return _EVIDENCE[kind], *(first_use.describe(*each) for each in measured.items())


def prepare(op: Op[Any, Call, Any], /, *args: Any, **kwargs: Any) -> Call:
    """The call that kernels get for these arguments of the public function."""
    return op.lower(op.bind(*args, **kwargs))


def objections(kernel: Kernel, arch: Architecture, call: Call) -> tuple[str, ...]:
    # The rule comes first, so that a toolchain is imported only for a call it could serve.
    reasons = kernel.objections(arch, call)
    if reasons:
        return tuple(reasons)
    missing = None if kernel.is_dormant(call.device) else kernel.unavailable()
    return (missing,) if missing else ()


def run(op: Op[Args, Any, Outputs], args: Args) -> Outputs:
    """Runs valid arguments on the best kernel that takes them. Plans are traced through this."""
    call, buffers = op.lower(args), op.buffers(args)
    if _is_on_another_gpu(call):
        tracing.stop()
        with torch.cuda.device(call.device):
            return run(op, args)
    for watcher, _ in _watchers:
        tracing.stop()
        watcher(op, args)
    if not buffers:
        return _run_call(op, args, call)

    written = (*buffers, op.in_place) if op.is_in_place(call) else buffers
    inputs = [x for path, x in records.tensors(call).items() if path not in written]
    if any(_storage_address(x) == _storage_address(y) for x in inputs for y in buffers.values()):
        # One block could overwrite what another has yet to read.
        return op.copy_to_buffers(_run_call(op, args, op.isolate(call)), buffers)
    outputs = _run_call(op, args, call)
    tracing.replayed(torch.autograd.graph.increment_version)(tuple(buffers.values()))
    return outputs


def run_fusion(
    kernel: Kernel[Call, Outputs],
    call: Call,
    allocate: Callable[[], Outputs],
    apart: Callable[[], Outputs],
) -> Outputs:
    """Runs a *fusion*: one CuTe kernel that writes the same bytes as the ops that `apart` calls.

    Those ops serve whatever it doesn't, so it needs no other path. They also judge it.
    """
    if _is_on_another_gpu(call):
        tracing.stop()
        with torch.cuda.device(call.device):
            return run_fusion(kernel, call, allocate, apart)
    for _, watcher in _watchers:
        tracing.stop()
        watcher(kernel, call)
    arch, may_take = architectures.of(call.device), settings.forced_path() in ("auto", "cute")
    if _watchers or not may_take or objections(kernel, arch, call):
        return apart()
    try:
        if settings.cross_checking():
            tracing.stop()
            if not skips_check(call):
                return crosscheck.run_fusion(kernel, arch, call, allocate(), apart())
        outputs = allocate()
        kernel.run(arch, call, outputs)
        return outputs
    except BuildError:
        tracing.postpone()
        return apart()


def _is_on_another_gpu(call: OnDevice) -> bool:
    device = call.device
    return (
        device.type == "cuda" and device.index != tracing.replayed(torch_private.current_device)()
    )


@contextlib.contextmanager
def watching(watcher: Watcher, of_fusions: FusionWatcher = lambda *_: None) -> Iterator[None]:
    """Within the block, `watcher` sees the op and the arguments of every call before it runs.

    A fusion is shown to `of_fusions`, and then runs as its ops.
    """
    _watchers.append((watcher, of_fusions))
    plans.clear()
    try:
        yield
    finally:
        _watchers.remove((watcher, of_fusions))
        plans.clear()


def _storage_address(tensor: Tensor) -> int:
    return tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize  # type: ignore[return-value]


def _run_call(op: Op[Args, Call, Outputs], args: Args, call: Call) -> Outputs:
    arch = architectures.of(call.device)
    forced, on_fallback, checking = settings.forced_path(), settings.on_fallback(), False
    if settings.cross_checking():
        tracing.stop()
        checking = not skips_check(call)
    if checking:
        op.checks.values(call)
    rejected: Rejections = {}
    for kernel in _candidates(op, arch, call, forced, rejected):
        fallback = rejected and forced == "auto" and kernel.path != op.kernels[0].path
        if fallback and arch.family is not architectures.CPU:
            _report_fallback(op, kernel, rejected, on_fallback)
        try:
            if checking:
                others = [
                    k for k in op.kernels if k.path != kernel.path and _may_judge(op, k, arch, call)
                ]
                return crosscheck.run(op, arch, args, call, kernel, others)
            outputs = op.allocate(call)
            inlined = getattr(kernel.run, "inlined", False)
            (kernel.run if inlined else tracing.replayed(kernel.run))(arch, call, outputs)
            return outputs
        except BuildError as error:
            tracing.postpone()
            rejected[kernel.name] = (str(error),)
    raise _unsupported(op, arch, forced, rejected)


def _may_judge(op: AnyOp, kernel: Kernel, arch: Architecture, call: Call) -> bool:
    """Debug mode must not run a kernel that might hang the process."""
    if objections(kernel, arch, call):
        return False
    return not (kernel.needs_isolation(arch) and first_use.objections(op, kernel, arch, call, True))


def _candidates(
    op: AnyOp,
    arch: Architecture,
    call: Call,
    forced: str,
    rejected: Rejections,
    running: bool = True,
) -> Iterator[Kernel]:
    """The kernels that may take the call, best first. Notes in `rejected` why others may not."""
    outrun = None
    for kernel in op.kernels:
        if kernel.path == outrun or (forced != "auto" and forced != kernel.path):
            continue
        if kernel.mma and not kernel.is_listed(arch):
            continue
        reasons: Sequence[str]
        if forced == "auto" and kernel.path == "triton" and arch.family is architectures.CPU:
            reasons = ("on CPU tensors it runs in Triton's interpreter, and only when forced",)
        else:
            reasons = objections(kernel, arch, call)
        if forced == "auto" and not reasons:
            slower = _why_slower(op, kernel, arch, call)
            if kernel.needs_first_use_check(arch) and not slower:
                reasons = first_use.objections(op, kernel, arch, call, running)
                slower = None if reasons else _why_slower(op, kernel, arch, call)
            if slower:
                # That is a choice and not a fallback, so no kernel of this path leaves a reason.
                outrun = kernel.path
                rejected.clear()
                continue
        if reasons:
            rejected[kernel.name] = tuple(reasons)
        else:
            yield kernel


def _why_slower(op: AnyOp, kernel: Kernel, arch: Architecture, call: Call) -> str | None:
    reason = kernel.slower(call) if kernel.slower else None
    reason = reason or first_use.slower(kernel, arch, call)
    faster = (k for k in op.kernels if k.path == "triton" and not objections(k, arch, call))
    return reason if reason and any(faster) else None


def _listing(rejected: Rejections) -> str:
    lines = (f"{name}: {reason}" for name, reasons in rejected.items() for reason in reasons)
    return textwrap.indent("\n".join(lines), "  ")


def _unsupported(
    op: AnyOp, arch: Architecture, forced: str, rejected: Rejections
) -> UnsupportedError:
    path = "any path" if forced == "auto" else f"the forced {forced} path"
    return UnsupportedError(f"{op.name} can't take {path} on {arch.name}:\n{_listing(rejected)}")


def _report_fallback(op: AnyOp, kernel: Kernel, rejected: Rejections, on_fallback: str) -> None:
    if on_fallback == "ignore":
        return
    why = _listing(rejected)
    if on_fallback == "error":
        raise UnsupportedError(
            f"{op.name} can't take the fast path, and DUALPATH_ON_FALLBACK is error:\n{why}"
        )
    notices.warn_once(
        f"{op.name} falls back to {kernel.path} (DUALPATH_ON_FALLBACK=ignore hides this):\n{why}",
        FallbackWarning,
    )


def skips_check(call: OnDevice) -> bool:
    capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if capturing:
        notices.warn_once(
            "dualpath skips its debug checks while a CUDA graph is captured", UserWarning
        )
    return capturing
