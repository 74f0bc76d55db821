"""The activations on one value, in FP32 or FP64.

The Triton path does the same operations in the same order, which is what makes the bytes equal.
Sums go through `ptx.add` and `ptx.fma`, so that no compiler fuses one with a product.
"""

from typing import Any

from cutlass import Float32, Float64, Int64

from dualpath.cute_kernels import ptx
from dualpath.specs import activations as constants
from dualpath.specs.activations import GELU_CUBIC, GELU_LINEAR, LOG2_E, QGELU_ALPHA, Activation

Real = Any  # Float32 or Float64


def _one_plus_exp2(u: Float64) -> Float64:
    limit = Float64(constants.SIGMOID_LIMIT_64)
    u = ptx.select(ptx.magnitude(u) > limit, ptx.copy_sign(limit, u), u)
    biased = ptx.add(u, constants.ROUNDING_BIAS_64)
    fraction = ptx.add(u, -ptx.add(biased, -constants.ROUNDING_BIAS_64))
    series = Float64(constants.EXP2_SERIES[0])
    for coefficient in constants.EXP2_SERIES[1:]:
        series = ptx.fma(series, fraction, coefficient)
    power = ptx.reinterpret((ptx.reinterpret(biased, Int64) + 1023) << 52, Float64)
    return ptx.fma(series, power, 1.0)


def _times(x: Real, constant: float) -> Real:
    return x * type(x)(constant)


def _at_most(x: Real, limit: float) -> Real:
    """Keeps NaN."""
    if type(x) is Float32:
        return ptx.minimum_or_nan(x, limit)
    return ptx.select(x > Float64(limit), Float64(limit), x)


def _at_least(x: Real, limit: float) -> Real:
    return ptx.select(x <= type(x)(limit), type(x)(limit), x)


def _sigmoid(x: Real, gain: float) -> Real:
    """Of `gain * x`."""
    if type(x) is Float64:
        return ptx.refined_reciprocal(_one_plus_exp2(_times(x, -gain * LOG2_E)))
    shift, limit = constants.SIGMOID_SHIFT_32, constants.SIGMOID_LIMIT_32
    power = ptx.exp2(_at_most(ptx.fma(x, -gain * LOG2_E, -shift), limit), in_order=False)
    return _times(ptx.refined_reciprocal(ptx.add(power, 2.0**-shift)), 2.0**-shift)


def _slope(s: Real) -> Real:
    """A sigmoid's derivative from its value. Relative error grows as `s` nears 1."""
    return ptx.fma(-s, s, s)


def _swish(x: Real, gain: float) -> tuple[Real, Real]:
    s = _sigmoid(x, gain)
    return x * s, ptx.fma(x * _slope(s), gain, s)


def _gelu(x: Real) -> tuple[Real, Real]:
    s = _sigmoid(x * ptx.fma(x * x, GELU_CUBIC, GELU_LINEAR), 1.0)
    # The slope goes in first: it is 0 wherever a power of x would overflow.
    bump = x * _slope(s)
    return x * s, ptx.fma(bump * x, _times(x, 3 * GELU_CUBIC), ptx.fma(bump, GELU_LINEAR, s))


def _sigmoid_and_slope(x: Real) -> tuple[Real, Real]:
    lower = _sigmoid(ptx.magnitude(x), -1.0)
    return ptx.select(x > 0, ptx.add(-lower, 1.0), lower), _slope(lower)


def _soft_clamp(x: Real, bound: float) -> tuple[Real, Real]:
    """`bound * tanh(x / bound)`."""
    lower = _sigmoid(ptx.magnitude(x), -2 / bound)
    far = ptx.copy_sign(ptx.fma(lower, -2 * bound, bound), x)
    z = _times(x, 1 / bound)
    near = x * ptx.fma(z * z, -1 / 3, 1.0)
    threshold = constants.TANH_SERIES_64 if type(x) is Float64 else constants.TANH_SERIES_32
    return ptx.select(ptx.magnitude(z) < threshold, near, far), _times(_slope(lower), 4.0)


def function(activation: Activation, x: Real) -> tuple[Real, Real]:
    """(f, f'). The compiler drops the one that isn't used."""
    real = type(x)
    match activation.function:
        case "gelu":
            return _gelu(x)
        case "silu":
            return _swish(x, 1.0)
        case "qgelu":
            return _swish(x, QGELU_ALPHA)
        case "sigmoid":
            return _sigmoid_and_slope(x)
        case "clamped":
            f, df = _swish(_at_most(x, activation.limit), activation.alpha)
            return f, ptx.select(x <= real(activation.limit), df, 0.0)
        case "situ":
            (t, dt), (s, ds) = _soft_clamp(x, activation.beta1), _sigmoid_and_slope(x)
            return t * s, ptx.fma(t, ds, dt * s)
    positive = _at_least(x, 0.0)
    if activation.function == "srelu":
        return positive * positive, _times(positive, 2.0)
    return positive, ptx.select(x > 0, real(1), 0.0)


def _factor(activation: Activation, b: Real) -> tuple[Real, Real]:
    real, limit = type(b), activation.limit
    if activation.function == "clamped":
        g = ptx.add(_at_least(_at_most(b, limit), -limit), activation.offset)
        return g, ptx.select(ptx.magnitude(b) <= real(limit), real(1), 0.0)
    if activation.function == "situ":
        return _soft_clamp(b, activation.beta2)
    return b, real(1)


def plain(activation: Activation, x: Real, dy: Real | None = None) -> Real:
    f, df = function(activation, x)
    return f if dy is None else dy * df


def gated(activation: Activation, a: Real, b: Real) -> Real:
    return function(activation, a)[0] * _factor(activation, b)[0]


def gated_gradients(activation: Activation, a: Real, b: Real, dy: Real) -> tuple[Real, Real]:
    (f, df), (g, dg) = function(activation, a), _factor(activation, b)
    return df * dy * g, dg * f * dy
