"""Picks a kernel for each call, and says why."""

import inspect
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dualpath.errors import BuildError, FallbackWarning, UnsupportedError
from dualpath.runtime import architectures, registry, settings
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import Call, Kernel, Op, Outputs
from dualpath.verify import crosscheck, first_use

Rejections = dict[str, tuple[str, ...]]

_warned: set[str] = set()


@dataclass(frozen=True)
class Explanation:
    """The kernel a call would take. `rejected` maps each other kernel's name to the reasons."""

    op: str
    architecture: str
    path: str
    kernel: str
    rejected: Rejections

    def __str__(self) -> str:
        rows = [("kernel", "verdict"), (self.kernel, f"chosen: the {self.path} path")]
        for name, reasons in self.rejected.items():
            rows += [("" if i else name, reason) for i, reason in enumerate(reasons)]
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:<{width}}  {verdict}" for name, verdict in rows]
        lines.insert(1, "-" * width + "  " + "-" * max(len(verdict) for _, verdict in rows))
        return "\n".join([f"{self.op} on {self.architecture}", *lines])

    __repr__ = __str__


def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel `op(*args, **kwargs)` would take and why, without running it."""
    found, name = registry.find(op), settings.architecture()
    call = prepare(found, *args, **kwargs)
    device = call[0].device
    return explain_on(
        architectures.supposed(name, device) if name else architectures.of(device), found, call
    )


def explain_on(arch: Architecture, op: Op, call: Call) -> Explanation:
    forced = settings.forced_path()
    rejected: Rejections = {}
    chosen = next(_candidates(op, arch, call, forced, rejected, running=False), None)
    if chosen is None:
        raise _unsupported(op, arch, forced, rejected)
    for kernel in op.kernels:
        if kernel is not chosen and kernel.name not in rejected and kernel.is_listed(arch):
            ranked = f"{chosen.name} comes first" if forced == "auto" else f"{forced} is forced"
            ranked = (forced == "auto" and _why_slower(op, kernel, arch, call)) or ranked
            rejected[kernel.name] = objections(kernel, arch, call) or (f"can run, but {ranked}",)
    return Explanation(op.name, arch.name, chosen.path, chosen.name, rejected)


def prepare(op: Op, /, *args: Any, **kwargs: Any) -> Call:
    bound = inspect.signature(op.function).bind(*args, **kwargs)
    bound.apply_defaults()
    return op.prepare(bound.arguments)


def objections(kernel: Kernel, arch: Architecture, call: Call) -> tuple[str, ...]:
    # The rule comes first, so that a toolchain is imported only for a call it could serve.
    reasons = kernel.objections(arch, call)
    if reasons:
        return tuple(reasons)
    missing = kernel.unavailable()
    return (missing,) if missing else ()


def run(op: Op, call: Call) -> Outputs:
    device = call[0].device
    arch = architectures.of(device)
    if call[0].is_cuda and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return run(op, call)

    forced, on_fallback = settings.forced_path(), settings.on_fallback()
    checking = settings.cross_checking() and not _skips_check(call)
    if checking:
        op.check_values(call)
    rejected: Rejections = {}
    for kernel in _candidates(op, arch, call, forced, rejected):
        fallback = rejected and forced == "auto" and kernel.path != op.kernels[0].path
        if fallback and arch.family is not architectures.CPU:
            _report_fallback(op, kernel, rejected, on_fallback)
        try:
            if checking:
                others = [
                    k for k in op.kernels if k.path != kernel.path and not objections(k, arch, call)
                ]
                return crosscheck.run(op, arch, call, kernel, others)
            outputs = op.allocate(call)
            kernel.run(arch, call, outputs)
            return outputs
        except BuildError as error:
            rejected[kernel.name] = (str(error),)
    raise _unsupported(op, arch, forced, rejected)


def _candidates(
    op: Op, arch: Architecture, call: Call, forced: str, rejected: Rejections, running: bool = True
) -> Iterator[Kernel]:
    """The kernels that may take the call, best first. Notes in `rejected` why others may not."""
    for kernel in op.kernels:
        if forced != "auto" and forced != kernel.path:
            continue
        if kernel.mma and not kernel.is_listed(arch):
            continue
        reasons: Sequence[str]
        if forced == "auto" and kernel.path == "triton" and arch.family is architectures.CPU:
            reasons = ("on CPU tensors it runs in Triton's interpreter, and only when forced",)
        else:
            reasons = objections(kernel, arch, call)
        if (
            kernel.slower
            and forced == "auto"
            and not reasons
            and _why_slower(op, kernel, arch, call)
        ):
            continue  # that is a choice, not a fallback
        unproven = arch.family is not architectures.HOPPER and kernel.path == "cute"
        if unproven and forced == "auto" and not reasons:
            reasons = first_use.objections(op, kernel, arch, call, running)
        if reasons:
            rejected[kernel.name] = tuple(reasons)
        else:
            yield kernel


def _why_slower(op: Op, kernel: Kernel, arch: Architecture, call: Call) -> str | None:
    reason = kernel.slower(call) if kernel.slower else None
    faster = (k for k in op.kernels if k.path == "triton" and not objections(k, arch, call))
    return reason if reason and any(faster) else None


def _listing(rejected: Rejections) -> str:
    lines = (f"{name}: {reason}" for name, reasons in rejected.items() for reason in reasons)
    return textwrap.indent("\n".join(lines), "  ")


def _unsupported(op: Op, arch: Architecture, forced: str, rejected: Rejections) -> UnsupportedError:
    path = "any path" if forced == "auto" else f"the forced {forced} path"
    return UnsupportedError(f"{op.name} can't take {path} on {arch.name}:\n{_listing(rejected)}")


def _report_fallback(op: Op, kernel: Kernel, rejected: Rejections, on_fallback: str) -> None:
    if on_fallback == "ignore":
        return
    why = _listing(rejected)
    if on_fallback == "error":
        raise UnsupportedError(
            f"{op.name} can't take the fast path, and DUALPATH_ON_FALLBACK is error:\n{why}"
        )
    _warn_once(
        f"{op.name} falls back to {kernel.path} (DUALPATH_ON_FALLBACK=ignore hides this):\n{why}",
        FallbackWarning,
    )


def _skips_check(call: Call) -> bool:
    capturing = call[0].is_cuda and torch.cuda.is_current_stream_capturing()
    if capturing:
        _warn_once("dualpath skips its debug checks while a CUDA graph is captured", UserWarning)
    return capturing


def _warn_once(message: str, category: type[Warning]) -> None:
    # Reasons quote strides, which may change with every batch.
    kind = re.sub(r"\d+", "", message)
    if kind not in _warned:
        warnings.warn(message, category, stacklevel=_levels_to_caller())
        _warned.add(kind)


def _levels_to_caller() -> int:
    """The stack level of the first frame outside this package, seen from the calling function."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("dualpath."):
        frame, level = frame.f_back, level + 1
    return level
