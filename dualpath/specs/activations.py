"""The activations, and the constants that make both paths' arithmetic identical."""

import math
from typing import NamedTuple

PLAIN_KINDS = ("gelu", "silu", "qgelu", "relu", "srelu")
# Each gated kind, and the function that its first operand goes through.
GATED_KINDS = {
    "swiglu": "silu",
    "geglu": "gelu",
    "reglu": "relu",
    "qgeglu": "qgelu",
    "sreglu": "srelu",
    "glu": "sigmoid",
    "clamped_swiglu": "clamped",
    "situ_glu": "situ",
}
PARAMETERS = {"clamped": ("limit", "alpha", "offset"), "situ": ("beta1", "beta2")}

# GeLU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715
QGELU_ALPHA = 1.702
LOG2_E = math.log2(math.e)
FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127

# The FP32 sigmoid is 2^-SHIFT / (2^-SHIFT + 2^u), with u = -x * LOG2_E - SHIFT cut off at LIMIT.
# The shift keeps subnormal results that 1 / (1 + exp(-x)) would lose to overflow. The limit keeps
# the denominator where the fast reciprocal is exact, and only touches results that round to 0.
SIGMOID_SHIFT_32, SIGMOID_LIMIT_32 = 32.0, 124.0
# In FP64 it is 1 / (1 + exp(-x)). At this limit on |x| it is exactly 0 or 1.
SIGMOID_LIMIT_64 = 709.0
# Below this, tanh from an FP32 sigmoid cancels too much and z - z^3 / 3 is precise enough.
TANH_SERIES_32 = 2.0**-4
# 2^f, highest power first: a Chebyshev fit of (2^f - 1) / f, good to 2^-33 on |f| <= 1/2.
EXP2_SERIES = (
    1.529732412564e-05,
    0.0001546144470288,
    0.001333350238497,
    0.009618056678513,
    0.0555041088391,
    0.2402265092229,
    0.6931471805599,
    1.0,
)
# 2^f is (2P + Q) / (2P - Q), with P = f^2 + A and Q = f * (B + C * P). On |f| <= 1/2, this fit
# gives Q / 2P, which is a tanh, to 2^-30.
EXP2_RATIO = (20.81816844523, 12.0276215399, 0.1154007962287)
# Adding this to an FP64 value leaves it, rounded to an integer, in the low bits.
ROUNDING_BIAS_64 = 1.5 * 2.0**52


class Activation(NamedTuple):
    function: str = "identity"
    gated: bool = False
    interleave: int = 0  # The operands alternate in runs of this length. With 0, they are halves.
    limit: float = 7.0
    alpha: float = 1.702
    offset: float = 1.0
    beta1: float = 4.0
    beta2: float = 25.0


def first_operand_column(column: int, run: int) -> int:
    """Where a gated output column's first operand is in the input. The second is `run` further."""
    return column + column // run * run
