"""Launches a Triton kernel on a GPU, or in the interpreter for CPU tensors."""

import functools
import importlib
import re
import tempfile
import threading
import time
from typing import Any

from dualpath.runtime import notices
from dualpath.runtime.architectures import CPU, OTHER, Architecture
from dualpath.runtime.tracing import replayed

# The interpreter patches Triton for the whole process, which would derail a compile beside it.
_lock = threading.RLock()
_reported: set[str] = set()

_NOTICEABLE_SECONDS = 1.0
_OF_THE_CACHE = re.compile("cache dir|kernel image")


@functools.cache
def unavailable() -> str | None:
    """Why Triton can't be used here, or None."""
    try:
        importlib.import_module("triton.language")
    except Exception as error:
        return f"triton does not import: {type(error).__name__}: {error}"
    return None


def objections(arch: Architecture, call: Any) -> list[str]:
    """The support rule of every Triton kernel. Shapes and strides never matter."""
    if arch.family is OTHER:
        return [f"it needs an NVIDIA GPU from sm_80 on, or an AMD GPU, not {arch.name}"]
    return []


@replayed
def launch(arch: Architecture, kernel: Any, programs: int, /, *args: Any, **kwargs: Any) -> None:
    with _lock:
        if arch.family is not CPU:
            _launch_on_gpu(kernel, programs, args, kwargs)
            return
        from dualpath.triton_kernels.common.interpreter import interpret

        interpret(kernel, programs, args, kwargs)


def _launch_on_gpu(kernel: Any, programs: int, args: Any, kwargs: dict[str, Any]) -> None:
    start = time.monotonic()
    try:
        kernel[(programs,)](*args, **kwargs)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OF_THE_CACHE.search(str(error)):
            raise
        from triton import knobs

        # Triton fails on a cache that it can't write, or on an entry that was cut short.
        folder = knobs.cache.dir
        kernel.device_caches.clear()
        with knobs.cache.scope():
            knobs.cache.dir = _spare_cache().name
            kernel[(programs,)](*args, **kwargs)
        _report_cache(folder, f"{type(error).__name__}: {error}")
    if time.monotonic() - start > _NOTICEABLE_SECONDS:
        notices.compiling()


@functools.cache
def _spare_cache() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="dualpath-triton-")


def _report_cache(folder: str, error: str) -> None:
    if folder not in _reported:
        _reported.add(folder)
        notices.logger.warning(
            "Triton's cache in %s is damaged or can't be written (%s), so dualpath compiles into a "
            "temporary one. Delete that folder, or set TRITON_CACHE_DIR to another.",
            folder,
            error,
        )
