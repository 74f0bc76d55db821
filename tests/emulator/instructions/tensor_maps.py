"""Reads the tensor maps that the DSL's host code writes.

Their layout is not published, so a bit whose meaning calibration has not shown is refused.
"""

import functools
import math
import struct
from typing import NamedTuple

import numpy as np

from tests.emulator.faults import Illegal, Unsupported

# The name and the bits of each type of element.
_TYPES = {
    0: ("u8", 8),
    1: ("u16", 16),
    2: ("u32", 32),
    3: ("s32", 32),
    6: ("f16", 16),
    7: ("f32", 32),
    10: ("bf16", 16),
    11: ("packed e2m1", 4),
}
_WORD = 0xFFFFFFFF
# By word, the bits that are read here. The host leaves all but these 16 words unwritten.
_READ_BITS = [_WORD, _WORD, 0x67F0, *[_WORD] * 4, 0xFFFF, *[_WORD] * 5, 0xFF000000, _WORD, 0]
# The other bits of word 2, as every calibrated kernel has them. One follows the tensor's size.
_FIXED_BITS, _SIZE_BIT = 0x40002, 1 << 21


class TensorMap(NamedTuple):
    base: int
    element: str
    bits: int
    swizzle: int  # The bytes in a swizzled row. 16 means no swizzle.
    extents: tuple
    strides: tuple  # In bytes, from the second axis on.
    box: tuple

    @property
    def box_bytes(self):
        return math.prod(self.box) * self.bits // 8

    def locate(self, coordinates):
        """Cuts a box into pieces. Returns their size, their addresses, and which are in bounds."""
        start, extent, width = (
            x * self.bits // 8 for x in (coordinates[0], self.extents[0], self.box[0])
        )
        if start % 16:
            raise Illegal(f"a box starts at byte {start} of a row, which is no multiple of 16")
        size = 16 if start + width <= extent else math.gcd(16, extent)
        offsets = np.arange(start, start + width, size)
        inside = (offsets >= 0) & (offsets < extent)
        axes = zip(coordinates[1:], self.extents[1:], self.box[1:], self.strides, strict=True)
        for first, extent, count, stride in axes:
            index = np.arange(first, first + count)[:, None]
            offsets = (index * stride + offsets).ravel()
            inside = ((index >= 0) & (index < extent) & inside).ravel()
        return size, self.base + offsets, inside


@functools.lru_cache(256)
def parse(raw):
    words = struct.unpack("<16I", raw)
    others = [word & ~read for word, read in zip(words, _READ_BITS, strict=True)]
    others[2] = others[2] & ~_SIZE_BIT ^ _FIXED_BITS
    for index, bits in enumerate(others):
        if bits:
            raise Unsupported(f"the bits {bits:#x} in word {index} of a tensor map")
    rank, kind = (words[2] >> 4 & 7) + 1, words[2] >> 7 & 15
    if kind not in _TYPES:
        raise Unsupported(f"the element type {kind} in a tensor map")
    found = TensorMap(
        words[0] | words[1] << 32,
        *_TYPES[kind],
        swizzle=16 << (words[2] >> 13 & 3),
        extents=tuple(x + 1 for x in words[8 : 8 + rank]),
        strides=tuple(
            (words[3 + i] | (words[7] >> 4 * i & 15) << 32) << 4 for i in range(rank - 1)
        ),
        box=tuple(x + 1 for x in raw[55 : 55 + rank]),
    )
    row = found.box[0] * found.bits // 8
    if found.base % 16 or row % 16:
        raise Illegal(f"a tensor map's base or box is not aligned to 16 bytes: {found}")
    if found.swizzle > 16 and row != found.swizzle:
        raise Unsupported(f"a box whose rows are not as wide as its swizzle: {found}")
    return found
