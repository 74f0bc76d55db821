"""Computes a block's scale from its amax, and the factors that encode and decode with it."""

import cutlass
from cutlass import Float32, Int32

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit import target
from dualpath.specs.encoding import Encoding
from dualpath.specs.quantize import LARGEST_BLOCK_SCALE, SMALLEST_BLOCK_SCALE

_TWO_TO_MINUS_127 = 1 << 22  # The bits of an FP32 subnormal.


def _power_of_two(biased_exponent: Int32) -> Float32:
    return ptx.reinterpret(cutlass.max(biased_exponent << 23, _TWO_TO_MINUS_127), Float32)


def from_amax(encoding: Encoding, amax: Float32) -> Int32:
    """Returns the scale's bits, as they are stored."""
    quotient = amax * (1 / encoding.element_type.largest)
    if encoding.scale == "e8m0" and target.traced().converts_microscaling:
        steps = "cvt.rp.satfinite.ue8m0x2.f32 pair, 0f00000000, $1; cvt.u32.u16 $0, pair;"
        return ptx.asm(Int32, f"{{ .reg .b16 pair; {steps} }}", quotient)
    ideal = ptx.reinterpret(quotient, Int32)
    if encoding.scale == "e8m0":
        return ptx.select(ideal > _TWO_TO_MINUS_127, cutlass.min((ideal + 0x7FFFFF) >> 23, 254), 0)
    low, high = (
        ptx.reinterpret(Float32(x), Int32) for x in (SMALLEST_BLOCK_SCALE, LARGEST_BLOCK_SCALE)
    )
    return cutlass.min(cutlass.max(ideal, low), high)


def encoding_factor(encoding: Encoding, scale: Int32) -> Float32:
    if encoding.scale == "e8m0":
        return _power_of_two(254 - scale)
    return ptx.refined_reciprocal(ptx.reinterpret(scale, Float32))


def decoding_factor(encoding: Encoding, scale: Int32) -> Float32:
    if encoding.scale == "e8m0":
        return ptx.select(scale != 255, _power_of_two(scale), Float32.nan)
    return ptx.reinterpret(scale, Float32)
