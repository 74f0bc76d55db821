"""Runs a kernel in Triton's interpreter, without `TRITON_INTERPRET` and with correct BF16 results.

That variable would stop the whole process from compiling. So for the length of one launch this
replaces private parts of Triton, and it is the only module that does. The caller holds a lock.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_stock_patch_lang = interpreter._patch_lang
_stock_convert_float = interpreter._convert_float
_stock_create_dot = interpreter.InterpreterBuilder.create_dot
_scalar_numpy_dtype = functools.cache(interpreter._get_np_dtype)
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)


def interpret(kernel: Any, programs: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Kernels compute with infinities on purpose.
    with _patched(), np.errstate(all="ignore"):
        _interpreted(kernel.fn)[(programs,)](*args, **kwargs)


@functools.cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    replacements = [
        (JITFunction, "__call__", _call_helper),
        (interpreter, "_patch_lang", _patch_language),
        (interpreter, "_convert_float", _convert_float),
        (interpreter.InterpreterBuilder, "create_dot", _create_dot),
        # Triton copies tensors to the host and back, which would count as a write to the inputs.
        (interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)),
        (interpreter.GridExecutor, "_restore_args_dev", lambda *_: None),
        # These two only save time. Outside Triton's debug mode, the overflow checks go unread.
        (interpreter.interpreter_builder, "options", _OPTIONS),
        (interpreter, "_get_np_dtype", _numpy_dtype),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _numpy_dtype(kind: Any) -> Any:
    return np.dtype(np.uint64) if kind.scalar.is_ptr() else _scalar_numpy_dtype(kind.scalar)


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(helper.fn).rewrite()(*args, **kwargs)


def _patch_language(_: Any) -> Any:
    """Patches once for the kernel and all its helpers, in a scope that the launch restores."""
    scope = _stock_patch_lang(_SeesLanguage)
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    scope.set_attr(tl.condition, "__bool__", lambda self: bool(self.condition))
    return scope


class _SeesLanguage:
    """Triton patches the language modules that it finds among a function's globals."""

    __globals__ = {"tl": tl, "core": tl.core}  # noqa: RUF012


def _widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _convert_float(values: np.ndarray, source: Any, target: Any, rounding: Any) -> Any:
    """The stock conversions truncate to BF16, and get its subnormals wrong."""
    if source == tl.bfloat16 and target == tl.float32:
        return _widen_bfloat16(values)
    if source == tl.float32 and target == tl.bfloat16:
        return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
    return _stock_convert_float(values, source, target, rounding)


def _create_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    """The stock `tl.dot` multiplies BF16 bit patterns as integers."""
    a, b = (
        interpreter.TensorHandle(_widen_bfloat16(x.data), tl.float32)
        if x.dtype == tl.bfloat16
        else x
        for x in (a, b)
    )
    return _stock_create_dot(builder, a, b, *rest)
