"""Floating-point steps whose rounding is the same as on the CuTe path."""

import triton
import triton.language as tl


@triton.jit
def like(x: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    """Makes a constant of `x`'s type. A bare Python float would be rounded to FP32 first."""
    return tl.full(x.shape, VALUE, x.dtype)


@triton.jit
def negative(x: tl.tensor) -> tl.tensor:
    """This negation folds into the instruction that uses it, which Triton's `0 - x` does not."""
    return x * like(x, -1.0)


@triton.jit
def reciprocal(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Returns 1 / x for 2^-126 <= x <= 2^125, where in FP32 the fast form equals the division."""
    if PTX:
        if x.dtype == tl.float64:
            estimate = tl.inline_asm_elementwise(
                "rcp.approx.ftz.f64 $0, $1;", "=d,d", [x], x.dtype, True, 1
            )
        else:
            estimate = tl.inline_asm_elementwise(
                "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
            )
        result = tl.fma(estimate, tl.fma(negative(x), estimate, like(x, 1.0)), estimate)
    elif x.dtype == tl.float64:
        # As the instruction does, flush a subnormal result.
        result = tl.where(x > like(x, 2.0**1022), like(x, 0.0), like(x, 1.0) / x)
    else:
        result = tl.div_rn(like(x, 1.0), x)
    return result
