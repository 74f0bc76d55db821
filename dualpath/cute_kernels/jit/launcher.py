"""Launches a CuTe kernel on its records of arguments. `entry.py` is the receiving side.

The records travel as one packed struct, which costs a quarter of the host time that passing each
field does. Its layout follows from the fields' annotations, on both sides.
"""

import struct
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import cache
from dualpath.runtime import torch_private, tracing

_CODES = {"Int32": "i4x", "Int64": "q", "Float32": "f4x"}  # Each field takes 8 bytes.


def launch(build: cache.Build, device: torch.device, *records: tuple[Any, ...]) -> None:
    """The tensors whose addresses are in `records` must live until this returns."""
    # Most fields are a fixed 0, which padding writes for nothing.
    fields = [(kind, x, isinstance(x, int) and x == 0) for kind, x in _fields(records)]
    codes = ("8x" if zero else _CODES[kind.__name__] for kind, _, zero in fields)
    values = tuple(x for _, x, zero in fields if not zero)
    _launch(cache.kernel(build), struct.Struct(f"={''.join(codes)}").pack, device.index, values)


def address(tensor: Tensor | None) -> int:
    """Kernels take 0 for a tensor that is absent."""
    return 0 if tensor is None else tensor.data_ptr()


def _fields(records: tuple[Any, ...]) -> Iterator[tuple[type, Any]]:
    """Yields the type and the value of every number, at any depth."""
    kinds = getattr(type(records), "__annotations__", {}).values() or map(type, records)
    for kind, value in zip(kinds, records, strict=True):
        if isinstance(value, tuple):
            yield from _fields(value)
        else:
            yield kind, value


@tracing.replayed
def _launch(kernel: cache.Loaded, pack: Callable[..., bytes], device: int, values: Any) -> None:
    packed = array("q", pack(*values))
    kernel.launch(packed.buffer_info()[0], torch_private.current_stream(device))
