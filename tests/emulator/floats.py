"""Converts between numpy's floats and the bits of the narrow formats."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from tests.emulator.lanes import F32, F64, U8, U16, U32, parts

CANONICAL_NAN = np.array(0x7FFFFFFF, U32).view(F32)
_SMALLEST_NORMAL = np.float32(2.0**-126)


@dataclass(frozen=True)
class Format:
    """Codes count up through the magnitudes, to `largest`, then infinity if any, then NaN."""

    exponent_bits: int
    mantissa_bits: int
    largest: int
    has_infinity: bool = False
    signed: bool = True

    @property
    def sign_bit(self):
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def dtype(self):
        return U16 if self.sign_bit > 256 else U8

    @functools.cached_property
    def magnitudes(self):
        """Of the finite codes and of the next one, as if it were finite, which rounding needs."""
        exponents, mantissas = np.divmod(np.arange(self.largest + 2), 1 << self.mantissa_bits)
        normal = exponents > 0 if self.mantissa_bits else True
        significands = normal + mantissas / (1 << self.mantissa_bits)
        bias = (1 << self.exponent_bits - 1) - 1
        return np.ldexp(significands, np.where(normal, exponents, 1) - bias)

    @functools.cached_property
    def _midpoints(self):
        return (self.magnitudes[1:] + self.magnitudes[:-1]) / 2

    @functools.cached_property
    def _values(self):
        values = np.full(self.sign_bit, CANONICAL_NAN)
        values[: self.largest + 1] = self.magnitudes[:-1]
        if self.has_infinity:
            values[self.largest + 1] = np.inf
        return np.concatenate([values, -values]) if self.signed else values

    def decode(self, codes):
        return self._values.take(codes)

    def encode(self, values, rounding="rn", saturate=False):
        """`rounding` is "rn", "rz" or, for a format without a sign, "rp"."""
        sizes = np.abs(values).astype(F64)
        if rounding == "rn":
            codes = self._midpoints.searchsorted(sizes)
            codes += (self._midpoints.take(codes, mode="clip") == sizes) & codes
        elif rounding == "rz":
            codes = self.magnitudes.searchsorted(sizes, "right") - 1
            codes = np.where(np.isinf(sizes), codes, codes.clip(0, self.largest))
        else:
            codes = self.magnitudes.searchsorted(sizes)
        codes = np.minimum(codes, self.largest + (not saturate))
        if self.signed:
            codes |= np.signbit(values) * self.sign_bit
        # E2M1 has no NaN, and gives its largest value, which has the same bits.
        return np.where(np.isnan(sizes), self.sign_bit - 1, codes).astype(self.dtype)


FORMATS = {
    "f16": Format(5, 10, 0x7BFF, has_infinity=True),
    "bf16": Format(8, 7, 0x7F7F, has_infinity=True),
    "e5m2": Format(5, 2, 0x7B, has_infinity=True),
    "e4m3": Format(4, 3, 0x7E),
    "e2m1": Format(2, 1, 0x7),
    "ue8m0": Format(8, 0, 0xFE, signed=False),
}


def unpack(words, name):
    """Decodes the elements that are packed along the last axis, lowest first."""
    if name == "e2m1":
        packed = parts(words, U8)
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    else:
        codes = parts(words, FORMATS[name].dtype)
    return FORMATS[name].decode(codes)


def nearest_bfloat(values):
    """A quicker `encode` for the commonest conversion. The codes come in 32-bit words."""
    bits = values.view(U32)
    codes = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
    return np.where(np.isnan(values), np.uint32(0x7FFF), codes) if has_nan(values) else codes


def has_nan(values):
    """A sum of squares is NaN only if a term is, and it is the quickest test that numpy has."""
    return math.isnan(values.dot(values))


def canonical(values):
    """A GPU's arithmetic gives one NaN, while a CPU's keeps signs and payloads."""
    return np.where(np.isnan(values), CANONICAL_NAN, values) if has_nan(values) else values


def flushed(values):
    return values * (np.abs(values) >= _SMALLEST_NORMAL)


def to_single(exact, rounding):
    nearest = exact.astype(F32)
    if rounding == "rz":
        beyond, toward = np.abs(nearest) > np.abs(exact), 0
    elif rounding == "rm":
        beyond, toward = nearest > exact, -np.inf
    elif rounding == "rp":
        beyond, toward = nearest < exact, np.inf
    else:
        return nearest
    return np.where(beyond, np.nextafter(nearest, np.float32(toward)), nearest)
