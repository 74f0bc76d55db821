"""Integer arithmetic that kernels share."""

from typing import Any

import cutlass
from cutlass import Int32, Uint32


def divide(a: Int32, b: Any) -> Int32:
    """Of values that are not negative. A signed division would cost instructions to round down."""
    return Int32(Uint32(a) // Uint32(b))


def divide_up(a: Int32, b: Any) -> Int32:
    return divide(a + (b - 1), b)


def clamp(value: Any, limit: Any) -> Int32:
    """To between 0 and `limit`, from 32 or 64 bits."""
    kind = type(value)
    return Int32(cutlass.min(cutlass.max(value, kind(0)), kind(limit)))
