"""Finds an MMA's operand in shared memory from its 64-bit descriptor."""

import functools
from typing import NamedTuple

import numpy as np

from tests.emulator import floats
from tests.emulator.faults import Unsupported
from tests.emulator.memory import swizzled

_FIELD = 0x3FFF
_OFFSETS = _FIELD | _FIELD << 16 | _FIELD << 32
# The width of the swizzle, by the descriptor's other bits.
WGMMA = {mode << 62: width for mode, width in enumerate((16, 128, 64, 32))}
TCGEN05 = {2 * mode << 61 | 1 << 46: width for mode, width in enumerate((16, 128, 64, 32))}


class Matrix(NamedTuple):
    """An operand's chunks of 16 bytes. They run along K in each row, or along the rows if not."""

    units: np.ndarray
    lines: int
    k_major: bool
    form: str
    span: tuple

    def rows_of(self, warp):
        """A warp's quarter of the rows."""
        if self.k_major:
            return self._replace(units=self.units.reshape(4, -1)[warp], lines=self.lines // 4)
        return self._replace(units=self.units.reshape(self.lines, 4, -1)[:, warp].ravel())

    def check(self, shared, access, must_be_written):
        shared.check_bounds(*self.span)
        shared.shadow.read(self.units, 16, access, must_be_written)

    def bytes(self, shared):
        return shared.rows(16).take(self.units, 0).reshape(self.lines, -1)

    def values(self, shared, name):
        """By row, and then along K."""
        values = floats.unpack(self.bytes(shared), name)
        return values if self.k_major else values.T


def locate(descriptor, widths, rows, k_major=True, element_bytes=1, k_bytes=32):
    width = widths.get(descriptor & ~_OFFSETS)
    if width is None:
        raise Unsupported(f"the bits {descriptor & ~_OFFSETS:#x} of a matrix descriptor")
    return _locate(descriptor & _OFFSETS, width, rows, k_major, element_bytes, k_bytes)


@functools.lru_cache(4096)
def _locate(descriptor, width, rows, k_major, element_bytes, k_bytes):
    start, leading, stride = ((descriptor >> shift & _FIELD) << 4 for shift in (0, 16, 32))
    if k_major:
        line, byte = np.arange(rows)[:, None], np.arange(0, k_bytes, 16)
        along = byte if width > 16 else byte // 16 * leading
    else:
        line = np.arange(k_bytes // element_bytes)[:, None]
        byte = np.arange(0, rows * element_bytes, 16)
        if width == 16:
            leading, stride = stride, leading
        along = byte // width * leading + byte % width
    offsets = swizzled(start + line // 8 * stride + line % 8 * width + along, width)
    form = f"{'K' if k_major else 'MN'}-major, swizzle {width}"
    if not k_major and rows * element_bytes > width:
        form += ", several panels"
    span = int(offsets.min()), int(offsets.max()) + 16
    return Matrix(offsets.ravel() // 16, len(line), k_major, form, span)
