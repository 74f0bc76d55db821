"""Exact integer division through floats, which takes a fifth of the instructions.

Finding a work tile is a chain of divisions, and a short tile's MMAs take less time than it does.
"""

import triton
import triton.language as tl

# Below this, a float's error can't carry `dividend + 0.5` across a multiple of the divisor.
_SMALL = tl.constexpr(1 << 19)


@triton.jit
def _small_quotient(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    inverse = 1.0 / tl.cast(divisor, tl.float32)
    return ((dividend.to(tl.int32).to(tl.float32) + 0.5) * inverse).to(tl.int32)


@triton.jit
def quotient(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divides scalars. The dividend is not negative, and the result fits 32 bits."""
    if dividend < _SMALL:
        result = _small_quotient(dividend, divisor)
    else:
        result = (dividend // divisor).to(tl.int32)
    return result


@triton.jit
def carried(remainder: tl.tensor, steps: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Returns `(remainder + steps) // divisor`, for a remainder of that divisor and a few steps."""
    beyond = remainder - divisor + steps
    return tl.where(beyond < 0, 0, 1 + _small_quotient(beyond, divisor))
