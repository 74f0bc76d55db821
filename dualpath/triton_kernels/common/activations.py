"""The activations on a tile, in FP32 or FP64.

The CuTe path does the same operations in the same order, which is what makes the bytes equal. So
kernels launch with FP fusion off, and every fused multiply-add is written out. `PTX` says that
NVIDIA's instructions may be used.
"""

import triton
import triton.language as tl

from dualpath.specs import activations as constants
from dualpath.triton_kernels.common.arithmetic import like, negative, reciprocal

_LOG2_E = tl.constexpr(constants.LOG2_E)
_GELU_LINEAR = tl.constexpr(constants.GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(constants.GELU_CUBIC)
_QGELU_ALPHA = tl.constexpr(constants.QGELU_ALPHA)
_SHIFT_32 = tl.constexpr(constants.SIGMOID_SHIFT_32)
_LIMIT_32 = tl.constexpr(constants.SIGMOID_LIMIT_32)
_LIMIT_64 = tl.constexpr(constants.SIGMOID_LIMIT_64)
_UNSHIFT_32 = tl.constexpr(2.0**-constants.SIGMOID_SHIFT_32)
_TANH_SERIES_32 = tl.constexpr(constants.TANH_SERIES_32)
_FLOAT32_MAX = tl.constexpr(constants.FLOAT32_MAX)
_EXP2_SERIES = tl.constexpr(constants.EXP2_SERIES)
_EXP2_A, _EXP2_B, _EXP2_C = map(tl.constexpr, constants.EXP2_RATIO)
_EXP2_TERMS = tl.constexpr(len(constants.EXP2_SERIES))
_ROUNDING_BIAS = tl.constexpr(constants.ROUNDING_BIAS_64)


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Clamps from above, and keeps NaN."""
    return tl.where(x > like(x, LIMIT), like(x, LIMIT), x)


@triton.jit
def _at_least(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(x <= like(x, LIMIT), like(x, LIMIT), x)


@triton.jit
def _split_exp(x: tl.tensor, GAIN: tl.constexpr) -> tl.tuple:
    """Returns a power of two and f, such that `exp(GAIN * x)` is that power times 2^f."""
    to_base_2, bias = like(x, GAIN * _LOG2_E), like(x, _ROUNDING_BIAS)
    biased = tl.fma(x, to_base_2, bias)
    fraction = tl.fma(x, to_base_2, negative(biased - bias))
    return ((biased.to(tl.int64, bitcast=True) + 1023) << 52).to(tl.float64, bitcast=True), fraction


@triton.jit
def _sigmoid_and_derivative_fp64(x: tl.tensor, GAIN: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    LIMIT: tl.constexpr = _LIMIT_64 / max(GAIN, -GAIN, 1e-300)
    power, fraction = _split_exp(_at_least(_at_most(x, LIMIT), -LIMIT), -GAIN)
    mantissa = like(x, _EXP2_SERIES[0])
    for i in tl.static_range(1, _EXP2_TERMS):
        mantissa = tl.fma(mantissa, fraction, like(x, _EXP2_SERIES[i]))
    s = reciprocal(tl.fma(mantissa, power, like(x, 1.0)), PTX)
    return s, mantissa * power * s * s


@triton.jit
def _soft_clamp_fp64(x: tl.tensor, BOUND: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    size = _at_most(tl.abs(x.to(tl.float32)), min(_LIMIT_64 / 2 * BOUND, _FLOAT32_MAX))
    power, fraction = _split_exp(size.to(tl.float64), -2 / BOUND)
    p = tl.fma(fraction, fraction, like(x, _EXP2_A))
    q = fraction * tl.fma(p, like(x, _EXP2_C), like(x, _EXP2_B))
    upper = tl.fma(p, like(x, 2.0), q)
    # This is (1 - exp) / (1 + exp), arranged so that nothing cancels near 0.
    numerator = tl.fma(tl.fma(power, like(x, -0.5), like(x, 0.5)), upper, negative(q))
    r = reciprocal(tl.fma(power, upper, numerator), PTX)
    below_one = power * upper * r
    bound = tl.where(x.to(tl.int64, bitcast=True) < 0, like(x, -BOUND), like(x, BOUND))
    return numerator * r * bound, below_one * (2 - below_one)


@triton.jit
def _sigmoid(x: tl.tensor, GAIN: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Returns the sigmoid of `GAIN * x`."""
    if x.dtype == tl.float64:
        result, _ = _sigmoid_and_derivative_fp64(x, GAIN, PTX)
    else:
        u = tl.fma(x, like(x, -GAIN * _LOG2_E), like(x, -_SHIFT_32))
        unshift = like(x, _UNSHIFT_32)
        result = reciprocal(tl.exp2(_at_most(u, _LIMIT_32)) + unshift, PTX) * unshift
    return result


@triton.jit
def _sigmoid_derivative(s: tl.tensor) -> tl.tensor:
    """Returns a sigmoid's derivative from its value. The relative error grows as `s` nears 1."""
    return tl.fma(negative(s), s, s)


@triton.jit
def _swish(x: tl.tensor, GAIN: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    s = _sigmoid(x, GAIN, PTX)
    return x * s, tl.fma(x * _sigmoid_derivative(s), like(x, GAIN), s)


@triton.jit
def _gelu(x: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    linear = like(x, _GELU_LINEAR)
    s = _sigmoid(x * tl.fma(x * x, like(x, _GELU_CUBIC), linear), 1.0, PTX)
    # The derivative is multiplied in first, since it is 0 wherever a power of x would overflow.
    x_ds = x * _sigmoid_derivative(s)
    return x * s, tl.fma(x_ds * x, x * like(x, 3 * _GELU_CUBIC), tl.fma(x_ds, linear, s))


@triton.jit
def _sigmoid_and_derivative(x: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    if x.dtype == tl.float64:
        s, derivative = _sigmoid_and_derivative_fp64(x, 1.0, PTX)
    else:
        lower = _sigmoid(tl.abs(x), -1.0, PTX)
        s, derivative = tl.where(x > 0, 1 - lower, lower), _sigmoid_derivative(lower)
    return s, derivative


@triton.jit
def _soft_clamp(x: tl.tensor, BOUND: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Returns `BOUND * tanh(x / BOUND)` and its derivative."""
    if x.dtype == tl.float64:
        clamped, derivative = _soft_clamp_fp64(x, BOUND, PTX)
    else:
        lower = _sigmoid(tl.abs(x), -2 / BOUND, PTX)
        far = tl.fma(lower, like(x, -2 * BOUND), like(x, BOUND))
        z = x * like(x, 1 / BOUND)
        near = x * tl.fma(z * z, like(x, -1 / 3), like(x, 1.0))
        clamped = tl.where(tl.abs(z) < _TANH_SERIES_32, near, tl.where(x < 0, negative(far), far))
        derivative = _sigmoid_derivative(lower) * 4
    return clamped, derivative


@triton.jit
def function(x: tl.tensor, ACTIVATION: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Returns the activation and its derivative. The compiler drops the one that isn't used."""
    if ACTIVATION.function == "gelu":
        f, df = _gelu(x, PTX)
    elif ACTIVATION.function == "silu":
        f, df = _swish(x, 1.0, PTX)
    elif ACTIVATION.function == "qgelu":
        f, df = _swish(x, _QGELU_ALPHA, PTX)
    elif ACTIVATION.function == "sigmoid":
        f, df = _sigmoid_and_derivative(x, PTX)
    elif ACTIVATION.function == "clamped":
        f, df = _swish(_at_most(x, ACTIVATION.limit), ACTIVATION.alpha, PTX)
        df = tl.where(x <= like(x, ACTIVATION.limit), df, 0.0)
    elif ACTIVATION.function == "situ":
        t, dt = _soft_clamp(x, ACTIVATION.beta1, PTX)
        s, ds = _sigmoid_and_derivative(x, PTX)
        f, df = t * s, tl.fma(t, ds, dt * s)
    elif ACTIVATION.function == "srelu":
        positive = _at_least(x, 0.0)
        f, df = positive * positive, positive * 2
    else:
        f, df = _at_least(x, 0.0), (x > 0).to(x.dtype)
    return f, df


@triton.jit
def factor(b: tl.tensor, ACTIVATION: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Returns the factor that a gated op makes of its second operand, and its derivative."""
    if ACTIVATION.function == "clamped":
        g = _at_least(_at_most(b, ACTIVATION.limit), -ACTIVATION.limit) + like(b, ACTIVATION.offset)
        dg = (tl.abs(b) <= like(b, ACTIVATION.limit)).to(b.dtype)
    elif ACTIVATION.function == "situ":
        g, dg = _soft_clamp(b, ACTIVATION.beta2, PTX)
    else:
        g, dg = b, like(b, 1.0)
    return g, dg
