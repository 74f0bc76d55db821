"""Passes integers inside tuples without putting their values in a kernel's compile key."""

from collections.abc import Iterable

import triton
import triton.language as tl


def disguised(integers: Iterable[int]) -> tuple[int, ...]:
    """Triton always specializes the integers in a tuple, so make each a 64-bit multiple of 16."""
    return tuple((integer + 2**32) << 4 for integer in integers)


@triton.jit
def revealed(disguise: tl.tensor) -> tl.tensor:
    return (disguise >> 4) - 2**32
