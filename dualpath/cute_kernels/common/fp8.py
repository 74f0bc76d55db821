"""Conversions to and from FP8. Before sm_89, arithmetic gives the same bytes as `cvt` would."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Uint32

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit import target

_FLOAT_EXPONENT = 0x7F800000
_TWICE_256 = 0x5C005C00  # Two FP16 values of 256.


def pack(values: Sequence[Float32], e5m2: bool) -> Int32:
    """Packs four floats, rounded to nearest even and saturated.

    The NaN that a multiplication returns becomes 0x7F.
    """
    if not target.traced().converts_fp8:
        magnitudes = _bytes_at([_magnitude_code(value, e5m2) for value in values], 0)
        signs = _bytes_at([ptx.reinterpret(value, Int32) for value in values], 3)
        return ptx.lop3_select(0x7F7F7F7F, magnitudes, signs)
    convert = f"cvt.rn.satfinite.{'e5m2' if e5m2 else 'e4m3'}x2.f32"
    steps = f"{convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}};"
    return ptx.asm(Int32, f"{{ .reg .b16 low, high; {steps} }}", *values)


def to_e4m3(magnitude: Float32) -> Int32:
    """Converts one non-negative value, rounding as `pack` does."""
    if not target.traced().converts_fp8:
        return _magnitude_code(magnitude, False) & 0x7F
    convert = "cvt.rn.satfinite.e4m3x2.f32 pair, 0f00000000, $1;"
    return ptx.asm(Int32, f"{{ .reg .b16 pair; {convert} cvt.u32.u16 $0, pair; }}", magnitude)


def pair_to_halves(word: Int32, e5m2: bool) -> Int32:
    """Converts the two low bytes to a pair of FP16 values."""
    if target.traced().converts_fp8:
        steps = f"cvt.u16.u32 pair, $1; cvt.rn.f16x2.{'e5m2' if e5m2 else 'e4m3'}x2 $0, pair;"
        return ptx.asm(Int32, f"{{ .reg .b16 pair; {steps} }}", word)
    high_bytes = ptx.prmt(word, Int32(0), 0x1404)
    if e5m2:
        return high_bytes
    # Shifted right by one bit, an E4M3 code reads as its value over 256. The addition carries into
    # the vacated exponent bit only for NaN.
    magnitudes = (high_bytes >> 1) & 0x3F803F80
    magnitudes |= (magnitudes + 0x00800080) & 0x40004000
    small = ptx.lop3_select(0x7FFF7FFF, magnitudes, high_bytes)
    return ptx.multiply_pairs(small, Int32(_TWICE_256), cutlass.Float16)


def to_bfloat_pairs(word: Int32, e5m2: bool) -> list[Int32]:
    """Converts four bytes to BF16 exactly, through FP16 and FP32: Hopper has no direct `cvt`."""
    pairs = []
    for half in ("low", "high"):
        split = "{ .reg .b16 low, high; mov.b32 {low, high}, $1;"
        convert = f"cvt.rn.f16x2.{'e5m2' if e5m2 else 'e4m3'}x2 $0, {half};"
        pairs.append(_to_bfloats(ptx.asm(Int32, f"{split} {convert} }}", word)))
    return pairs


def to_pairs(word: Int32, e5m2: bool, bfloat: bool) -> list[Int32]:
    """Converts four bytes to two pairs of FP16 or BF16 values, exactly and on any GPU."""
    if bfloat and target.traced().converts_fp8:
        return to_bfloat_pairs(word, e5m2)
    pairs = [pair_to_halves(half, e5m2) for half in (word, word >> 16)]
    return [_to_bfloats(pair) for pair in pairs] if bfloat else pairs


def _to_bfloats(halves: Int32) -> Int32:
    low, high = (ptx.reinterpret(x, Int32) for x in ptx.unpack_pair(halves, cutlass.Float16))
    return ptx.prmt(low, high, 0x7632)


def _magnitude_code(value: Float32, e5m2: bool) -> Int32:
    """Returns a word whose low seven bits are the FP8 code of the value's magnitude.

    The value is added to a float whose last place is worth one FP8 step at that size, so the sum
    rounds it. That float's low bits already hold the number of codes in the binades below.
    """
    largest, least_exponent, dropped_bits = (57344.0, 113, 21) if e5m2 else (448.0, 121, 20)
    size = ptx.minimum_or_nan(ptx.magnitude(value), largest)
    binade = cutlass.max(ptx.reinterpret(size, Int32) & _FLOAT_EXPONENT, least_exponent << 23)
    offset = (dropped_bits << 23) - (least_exponent << 23 - dropped_bits)
    rounder = binade + Int32(Uint32(binade) >> dropped_bits) + offset
    return ptx.reinterpret(ptx.add(size, ptx.reinterpret(rounder, Float32)), Int32)


def _bytes_at(words: Sequence[Int32], byte: int) -> Int32:
    """Gathers the same byte of four words into one word."""
    low, high = (ptx.prmt(words[i], words[i + 1], 0x40 + 0x11 * byte) for i in (0, 2))
    return ptx.prmt(low, high, 0x5410)
