"""E2M1 elements and NVFP4's scales. Where there is no instruction for E2M1, it goes through FP16.

Scaled by 2^-14, E2M1's subnormals are FP16's. Bits 9 to 11 of a half are then the code rounded
down, and the bits below are the fraction of the way to the next. Adding to those bits rounds, two
elements at a time. Stochastic rounding does this on every GPU, so that the same random bits give
the same bytes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import elements, fp8, ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.jit import target
from dualpath.specs import nvfp4 as spec
from dualpath.specs.activations import FLOAT32_MAX
from dualpath.specs.philox import signed

_TO_HALF = 2.0**-14
_LARGEST_CODES = 0x0E000E00
_HALF_STEPS = 0x01000100


class TensorScale(NamedTuple):
    """The per-tensor factors that follow from a tensor's amax."""

    amax: Float32
    to_scale: Float32
    to_step: Float32
    lift: Float32  # This brings every step into the range of `refined_reciprocal`.

    @staticmethod
    def of(amax: Float32) -> "TensorScale":
        gain = cute.arch.fmin(ptx.divide(Float32(spec.LARGEST_PRODUCT), amax), FLOAT32_MAX)
        gain = ptx.select((amax > 0) & (amax <= FLOAT32_MAX), gain, 1.0)
        to_step = ptx.divide(Float32(1), gain)
        to_scale, lift = gain * (1 / 6), ptx.select(to_step < 1, Float32(2.0**32), 1.0)
        return TensorScale(amax, to_scale, to_step, lift)

    def scale(self, block_amax: Float32) -> Int32:
        return fp8.to_e4m3(block_amax * self.to_scale)

    def encoding_factor(self, scale: Int32) -> Float32:
        step = _scale_value(scale) * self.to_step
        # A step of 0 gives NaN, which the minimum skips.
        return cute.arch.fmin(ptx.refined_reciprocal(step * self.lift) * self.lift, FLOAT32_MAX)


def _scale_value(scale: Int32) -> Float32:
    return ptx.unpack_pair(fp8.pair_to_halves(scale, False), cutlass.Float16)[0]


def decoding_factor(scale: Int32, amax: Float32) -> Float32:
    return _scale_value(scale) * amax * (1 / spec.LARGEST_PRODUCT)


def _with_ties_broken(value: Float32) -> Float32:
    """Scales by 2^-14, and by a little less for a tie that must round down: where bit 22 is 0."""
    bits = ptx.reinterpret(value, Int32)
    raised = ptx.reinterpret(bits | ((bits >> 22) & 1), Float32)
    return ptx.multiply_toward_zero(raised, _TO_HALF * (1 - 2.0**-24))


def _convert(eight: Sequence[Float32]) -> Int32:
    """Blackwell's instruction puts its first source in the high half of a byte."""
    convert = "cvt.rn.satfinite.e2m1x2.f32"
    steps = " ".join(f"{convert} b{i}, ${2 * i + 2}, ${2 * i + 1};" for i in range(4))
    return ptx.asm(Int32, f"{{ .reg .b8 b<4>; {steps} mov.b32 $0, {{b0, b1, b2, b3}}; }}", *eight)


def encode(
    values: Sequence[Float32], factor: Float32, random_bits: Sequence[Int32] | None
) -> list[Int32]:
    return encode_scaled([value * factor for value in values], random_bits)


def encode_scaled(scaled: Sequence[Float32], random_bits: Sequence[Int32] | None) -> list[Int32]:
    """Returns a word of codes for every eight products. `random_bits` has a word for every four."""
    if random_bits is None and target.traced().converts_microscaling:
        return [_convert(scaled[first : first + 8]) for first in range(0, len(scaled), 8)]
    small = [_with_ties_broken(x) if random_bits is None else x * _TO_HALF for x in scaled]

    def rounded(first: int) -> Int32:
        halves = ptx.truncate_to_halves(small[first], small[first + 2], Int32(_LARGEST_CODES))
        if random_bits is None:
            return halves + _HALF_STEPS
        selector = 0x4341 if first % 2 else 0x4240
        return halves + 2 * ptx.prmt(random_bits[first // 4], Int32(0), selector)

    def merged(low: Int32, high: Int32) -> Int32:
        return (low & 0x0F0F0F0F) | (high & ~0x0F0F0F0F)

    words = []
    for first in range(0, len(scaled), 8):
        # A top byte is the sign, three zeros, the code, and one bit of no use.
        even, odd = (ptx.prmt(rounded(i), rounded(i + 4), 0x7531) for i in (first, first + 1))
        signs = merged(even >> 4, odd)
        words.append((signs & ~0x77777777) | ((merged(even, odd << 4) >> 1) & 0x77777777))
    return words


def decode(word: Int32, count: int = 8) -> list[Float32]:
    if target.traced().converts_microscaling:
        split = "{ .reg .b8 b<4>; mov.b32 {b0, b1, b2, b3}, $1;"
        steps = (f"{split} cvt.rn.f16x2.e2m1x2 $0, b{i}; }}" for i in range(count // 2))
        return elements.widen([ptx.asm(Int32, step, word) for step in steps], torch.float16)
    # In FP32, a code's bits are its value over 2^126.
    bits = (((word << (28 - 4 * i)) >> 6) & signed(0x81C00000) for i in range(count))
    return [ptx.reinterpret(value, Float32) * 2.0**126 for value in bits]


def largest(values: Sequence[Float32]) -> Float32:
    return functools.reduce(cute.arch.fmax, map(ptx.magnitude, values))


def largest_of_each(words: Sequence[Int32], dtype: torch.dtype) -> list[Float32]:
    """Returns the value of largest magnitude at each position in a word, skipping NaN."""
    if dtype == torch.float32:
        return [largest([Float32(0), *elements.widen(words, dtype)])]
    kind = element_type(dtype)
    both = functools.reduce(lambda a, b: ptx.larger_magnitudes(a, b, kind), words, Int32(0))
    return elements.widen([both], dtype)


def hadamard(values: Sequence[Float32], stages: int = 4) -> list[Float32]:
    factors = [-0.25 if spec.HADAMARD_SIGNS >> i & 1 else 0.25 for i in range(16)]
    sums = []
    for i in range(0, 16, 2):
        first = values[i] * factors[i]  # This is exact, so an FMA changes nothing.
        sums += [ptx.fma(values[i + 1], sign * factors[i + 1], first) for sign in (1, -1)]
    for distance in (2, 4, 8)[: stages - 1]:
        sums = [
            ptx.subtract(sums[i - distance], x) if i & distance else ptx.add(x, sums[i + distance])
            for i, x in enumerate(sums)
        ]
    return sums


def hadamard_amax(values: Sequence[Float32]) -> Float32:
    """Returns the unrounded amax. In the last stage, max(|a + b|, |a - b|) is |a| + |b|."""
    sums = [ptx.magnitude(x) for x in hadamard(values, stages=3)]
    return largest([ptx.add(sums[i], sums[i + 8]) for i in range(8)])
