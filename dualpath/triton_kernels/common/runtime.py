"""Launches a Triton kernel on a GPU, or in the interpreter for CPU tensors."""

import functools
import importlib
import threading
from typing import Any

from dualpath.runtime.architectures import CPU, OTHER, Architecture
from dualpath.runtime.tracing import replayed

# The interpreter patches Triton for the whole process, which would derail a compile beside it.
_lock = threading.RLock()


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
            kernel[(programs,)](*args, **kwargs)
            return
        from dualpath.triton_kernels.common.interpreter import interpret

        interpret(kernel, programs, args, kwargs)
