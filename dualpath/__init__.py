"""Low-precision transformer ops, each with a Triton and a CuTe DSL kernel behind one dispatcher."""

from dualpath.dispatch import explain
from dualpath.errors import CrossCheckError, FallbackWarning, UnsupportedError
from dualpath.ops.attention import attention, varlen_attention
from dualpath.settings import cross_check, force

__version__ = "0.1.0"

__all__ = [
    "CrossCheckError",
    "FallbackWarning",
    "UnsupportedError",
    "attention",
    "cross_check",
    "explain",
    "force",
    "varlen_attention",
]
