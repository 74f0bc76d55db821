"""Integer arithmetic that kernels share."""

from typing import Any

import cutlass
from cutlass import Int32, Uint32


def divide(a: Int32, b: Any) -> Int32:
    """Divides non-negative values. A signed division would cost instructions to round down."""
    return Int32(Uint32(a) // Uint32(b))


def divide_up(a: Int32, b: Any) -> Int32:
    return divide(a + (b - 1), b)


def clamp(value: Any, limit: Any) -> Int32:
    """Clamps a 32-bit or 64-bit value to between 0 and `limit`."""
    kind = type(value)
    return Int32(cutlass.min(cutlass.max(value, kind(0)), kind(limit)))
