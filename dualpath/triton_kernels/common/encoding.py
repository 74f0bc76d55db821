"""Converts elements and block scales to and from FP32. Elements are plain bytes on any target."""

import triton
import triton.language as tl

from dualpath.specs import nvfp4, scale_layout
from dualpath.specs import quantize as spec
from dualpath.triton_kernels.common.arithmetic import reciprocal

scale_offset = triton.jit(scale_layout.scale_offset)
scale_exists = triton.jit(scale_layout.scale_exists)

_TWO_TO_MINUS_127 = tl.constexpr(1 << 22)  # These are the bits of an FP32 subnormal.
_SMALLEST_BLOCK_SCALE = tl.constexpr(spec.SMALLEST_BLOCK_SCALE)
_LARGEST_BLOCK_SCALE = tl.constexpr(spec.LARGEST_BLOCK_SCALE)
_LARGEST_FP4_PRODUCT = tl.constexpr(nvfp4.LARGEST_PRODUCT)
_LEAST_NORMAL = tl.constexpr(2.0**-126)
_ROUNDER = tl.constexpr(2.0**23)  # Adding this leaves a value, rounded, in the sum's low bits.
_CONVERT = (
    "{{ .reg .b16 low, high; cvt.rn.satfinite.{0}x2.f32 low, $2, $1; "
    "cvt.rn.satfinite.{0}x2.f32 high, $4, $3; mov.b32 $0, {{low, high}}; }}"
)
_TO_E4M3, _TO_E5M2 = (tl.constexpr(_CONVERT.format(name)) for name in ("e4m3", "e5m2"))


@triton.jit
def _to_fp8_with_integers(
    x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(tl.abs(x), LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)
    rounded = bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)
    normal = (rounded >> DROPPED) - ((127 - BIAS) << MANTISSA)
    # Beside this number, FP32's last bit is worth one subnormal step, so the sum rounds to one.
    carrier = tl.full([], (128 - BIAS + DROPPED) << 23, tl.int32)
    subnormal = (magnitude + carrier.to(tl.float32, bitcast=True)).to(
        tl.int32, bitcast=True
    ) - carrier
    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    return tl.where(x != x, 0x7F, code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def to_fp8(x: tl.tensor, E5M2: tl.constexpr, HARDWARE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even and saturates. NaN becomes 7F. Triton's own cast may round twice."""
    if HARDWARE:
        ASSEMBLY: tl.constexpr = _TO_E5M2 if E5M2 else _TO_E4M3
        codes = tl.inline_asm_elementwise(ASSEMBLY, "=r,f,f,f,f", [x], tl.uint8, True, 4)
    elif E5M2:
        codes = _to_fp8_with_integers(x, 2, 15, 57344.0)
    else:
        codes = _to_fp8_with_integers(x, 3, 7, 448.0)
    return codes


@triton.jit
def from_fp8(codes: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """Decodes by way of FP16, whose top byte is E5M2."""
    bits = codes.to(tl.int32)
    if E5M2:
        values = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        values = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
        values = tl.where((bits & 0x7F) == 0x7F, float("nan"), values)
    return values


@triton.jit
def power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return tl.maximum(biased_exponent << 23, _TWO_TO_MINUS_127).to(tl.float32, bitcast=True)


@triton.jit
def scale_from_amax(amax: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Returns a block's scale as it is stored: as an E8M0 byte, or in FP32."""
    if ENCODING.element == "e2m1":
        ideal = amax * (1 / 6)
    else:
        ideal = amax * (1 / 57344 if ENCODING.element == "e5m2" else 1 / 448)
    if ENCODING.scale == "e8m0":
        bits = ideal.to(tl.int32, bitcast=True)
        scale = tl.where(bits > _TWO_TO_MINUS_127, tl.minimum((bits + 0x7FFFFF) >> 23, 254), 0).to(
            tl.uint8
        )
    else:
        scale = tl.minimum(tl.maximum(ideal, _SMALLEST_BLOCK_SCALE), _LARGEST_BLOCK_SCALE)
    return scale


@triton.jit
def encoding_factor(scale: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return (
        power_of_two(254 - scale.to(tl.int32))
        if scale.dtype == tl.uint8
        else reciprocal(scale, PTX)
    )


@triton.jit
def decoding_factor(scale: tl.tensor) -> tl.tensor:
    if scale.dtype == tl.uint8:
        exponent = scale.to(tl.int32)
        scale = tl.where(exponent == 255, float("nan"), power_of_two(exponent))
    return scale


@triton.jit
def to_fp4(scaled: tl.tensor, noise: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Codes rise with the magnitude u along three lines: the least of 2u, u + 2 and u / 2 + 4."""
    # On NVIDIA GPUs a multiplication's NaN is positive, and `minimum` skips it.
    if not PTX:
        scaled = tl.where(scaled != scaled, 6.0, scaled)
    bits = scaled.to(tl.int32, bitcast=True)
    if noise is None:
        u = tl.minimum(tl.abs(scaled), 6.0)
        rounded = tl.minimum(tl.fma(u, 2.0, _ROUNDER), u + (_ROUNDER + 2))
        rounded = tl.minimum(rounded, tl.fma(u, 0.5, _ROUNDER + 4))
        code = rounded.to(tl.int32, bitcast=True) & 7
    else:
        # Times 2^-126, a float's bits follow the same lines. Without its low bits, that is exact.
        small = (bits & 0x7FFFC000).to(tl.float32, bitcast=True) * _LEAST_NORMAL
        code = (tl.minimum(small.to(tl.int32, bitcast=True), 7 << 22) + (noise << 14)) >> 22
    return code | ((bits >> 28) & 8)


@triton.jit
def from_fp4(codes: tl.tensor) -> tl.tensor:
    """Decodes by way of FP16, in which a code's bits are its value over 2^14."""
    half = ((codes & 7) << 9) | ((codes & 8) << 12)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def fp4_factor(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    return from_fp8(scale, False) * amax * (1 / _LARGEST_FP4_PRODUCT)
