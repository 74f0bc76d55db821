"""The activations on one value, in FP32 or FP64.

The Triton path does the same operations in the same order, which is what makes the bytes equal.
Additions go through `ptx.add` and `ptx.fma`, so that no compiler fuses one into an FMA of its own.
"""

from typing import Any

from cutlass import Float32, Float64, Int32, Int64

from dualpath.cute_kernels.common import ptx
from dualpath.specs import activations as constants
from dualpath.specs.activations import GELU_CUBIC, GELU_LINEAR, LOG2_E, QGELU_ALPHA, Activation

Real = Any  # This is Float32 or Float64.


def _split_exp(x: Float64, gain: float) -> tuple[Float64, Float64]:
    """Returns a power of two and f, such that `exp(gain * x)` is that power times 2^f."""
    biased = ptx.fma(x, gain * LOG2_E, constants.ROUNDING_BIAS_64)
    fraction = ptx.fma(x, gain * LOG2_E, -ptx.add(biased, -constants.ROUNDING_BIAS_64))
    return ptx.reinterpret((ptx.reinterpret(biased, Int64) + 1023) << 52, Float64), fraction


def _sigmoid_and_slope_fp64(x: Float64, gain: float) -> tuple[Float64, Float64]:
    power, fraction = _split_exp(x, -gain)
    mantissa = Float64(constants.EXP2_SERIES[0])
    for coefficient in constants.EXP2_SERIES[1:]:
        mantissa = ptx.fma(mantissa, fraction, coefficient)
    s = ptx.refined_reciprocal(ptx.fma(mantissa, power, 1.0))
    return s, mantissa * power * s * s


def _with_sign(constant: float, sign: Float32) -> Float64:
    bit = Int64(ptx.reinterpret(sign, Int32) & -(1 << 31)) << 32
    return ptx.reinterpret(ptx.reinterpret(Float64(constant), Int64) | bit, Float64)


def _soft_clamp_fp64(x: Float32, bound: float) -> tuple[Float64, Float64]:
    limit = min(constants.SIGMOID_LIMIT_64 / 2 * bound, constants.FLOAT32_MAX)
    size = Float64(_at_most(ptx.magnitude(x), limit))
    (power, fraction), (a, b, c) = _split_exp(size, -2 / bound), constants.EXP2_RATIO
    p = ptx.fma(fraction, fraction, a)
    q = fraction * ptx.fma(p, c, b)
    upper = ptx.fma(p, 2.0, q)
    # This is (1 - exp) / (1 + exp), arranged so that nothing cancels near 0.
    numerator = ptx.fma(ptx.fma(power, -0.5, 0.5), upper, -q)
    r = ptx.refined_reciprocal(ptx.fma(power, upper, numerator))
    below_one = power * upper * r
    return numerator * r * _with_sign(bound, x), below_one * ptx.add(-below_one, 2.0)


def _times(x: Real, constant: float) -> Real:
    return x * type(x)(constant)


def _at_most(x: Real, limit: float) -> Real:
    """Unlike `fmin`, this keeps NaN."""
    if type(x) is Float32:
        return ptx.minimum_or_nan(x, limit)
    return ptx.select(x > Float64(limit), Float64(limit), x)


def _at_least(x: Real, limit: float) -> Real:
    return ptx.select(x <= type(x)(limit), type(x)(limit), x)


def _sigmoid(x: Real, gain: float) -> Real:
    """Returns the sigmoid of `gain * x`."""
    if type(x) is Float64:
        limit = Float64(constants.SIGMOID_LIMIT_64 / max(abs(gain), 1e-300))
        x = ptx.select(ptx.magnitude(x) > limit, ptx.copy_sign(limit, x), x)
        s, _ = _sigmoid_and_slope_fp64(x, gain)
        return s
    shift, limit = constants.SIGMOID_SHIFT_32, constants.SIGMOID_LIMIT_32
    power = ptx.exp2(_at_most(ptx.fma(x, -gain * LOG2_E, -shift), limit), volatile=False)
    return _times(ptx.refined_reciprocal(ptx.add(power, 2.0**-shift)), 2.0**-shift)


def _slope(s: Real) -> Real:
    """Returns a sigmoid's derivative from its value. Relative error grows as `s` nears 1."""
    return ptx.fma(-s, s, s)


def _swish(x: Real, gain: float) -> tuple[Real, Real]:
    s = _sigmoid(x, gain)
    return x * s, ptx.fma(x * _slope(s), gain, s)


def _gelu(x: Real) -> tuple[Real, Real]:
    s = _sigmoid(x * ptx.fma(x * x, GELU_CUBIC, GELU_LINEAR), 1.0)
    # The slope goes in first: it is 0 wherever a power of x would overflow.
    bump = x * _slope(s)
    return x * s, ptx.fma(bump * x, _times(x, 3 * GELU_CUBIC), ptx.fma(bump, GELU_LINEAR, s))


def _sigmoid_and_slope(x: Float32, real: Any) -> tuple[Real, Real]:
    if real is Float64:
        limit = constants.SIGMOID_LIMIT_64
        return _sigmoid_and_slope_fp64(Float64(-_at_most(-_at_most(x, limit), limit)), 1.0)
    lower = _sigmoid(ptx.magnitude(x), -1.0)
    return ptx.select(x > 0, ptx.add(-lower, 1.0), lower), _slope(lower)


def _soft_clamp(x: Float32, bound: float, real: Any) -> tuple[Real, Real]:
    """Returns `bound * tanh(x / bound)` and its derivative."""
    if real is Float64:
        return _soft_clamp_fp64(x, bound)
    lower = _sigmoid(ptx.magnitude(x), -2 / bound)
    far = ptx.copy_sign(ptx.fma(lower, -2 * bound, bound), x)
    z = _times(x, 1 / bound)
    near = x * ptx.fma(z * z, -1 / 3, 1.0)
    is_near = ptx.magnitude(z) < constants.TANH_SERIES_32
    return ptx.select(is_near, near, far), _times(_slope(lower), 4.0)


def function(activation: Activation, given: Float32, real: Any) -> tuple[Real, Real]:
    """Returns the activation and its derivative in precision `real`.

    The compiler drops the one that isn't used.
    """
    x = real(given)
    match activation.function:
        case "gelu":
            return _gelu(x)
        case "silu":
            return _swish(x, 1.0)
        case "qgelu":
            return _swish(x, QGELU_ALPHA)
        case "sigmoid":
            return _sigmoid_and_slope(given, real)
        case "clamped":
            f, df = _swish(_at_most(x, activation.limit), activation.alpha)
            return f, ptx.select(x <= real(activation.limit), df, 0.0)
        case "situ":
            t, dt = _soft_clamp(given, activation.beta1, real)
            s, ds = _sigmoid_and_slope(given, real)
            return t * s, ptx.fma(t, ds, dt * s)
    positive = _at_least(x, 0.0)
    if activation.function == "srelu":
        return positive * positive, _times(positive, 2.0)
    return positive, ptx.select(x > 0, real(1), 0.0)


def _factor(activation: Activation, given: Float32, real: Any) -> tuple[Real, Real]:
    """Returns what a gated activation makes of its second operand, and the derivative."""
    b, limit = real(given), activation.limit
    if activation.function == "clamped":
        g = ptx.add(_at_least(_at_most(b, limit), -limit), activation.offset)
        return g, ptx.select(ptx.magnitude(b) <= real(limit), real(1), 0.0)
    if activation.function == "situ":
        return _soft_clamp(given, activation.beta2, real)
    return b, real(1)


def plain(activation: Activation, real: Any, x: Float32, dy: Float32 | None = None) -> Float32:
    f, df = function(activation, x, real)
    return Float32(f if dy is None else real(dy) * df)


def gated(activation: Activation, real: Any, a: Float32, b: Float32) -> Float32:
    (f, _), (g, _) = function(activation, a, real), _factor(activation, b, real)
    return Float32(f * g)


def gated_gradients(
    activation: Activation, real: Any, a: Float32, b: Float32, dy: Float32
) -> tuple[Float32, Float32]:
    f, df = function(activation, a, real)
    g, dg = _factor(activation, b, real)
    upstream = real(dy)
    return Float32(df * upstream * g), Float32(dg * f * upstream)
