"""Reads the tensor maps that the DSL's host code writes, and those that kernels change.

Their layout is not published, so a bit whose meaning calibration has not shown is refused.
"""

import functools
import math
import struct
from typing import NamedTuple

import numpy as np

from tests.emulator.decoding import instruction, integer
from tests.emulator.faults import Illegal, Race, Unsupported
from tests.emulator.lanes import DTYPES, U32, active
from tests.emulator.memory import OFFSET, WINDOW_SHIFT, WINDOWS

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


class _Fences:
    """The tensor maps in global memory that a warp has changed but not released, or acquired."""

    def __init__(self, warp):
        self.unreleased, self.acquired = {}, set()


def _words(warp, lane, address, line, writes):
    """The first 16 words of a tensor map in global memory, in place."""
    memory, start = warp.grid.find_global(address)
    units = memory.units(np.array([address - start + 16 * i for i in range(4)]), 16)
    access = warp.order.access(np.full(4, lane), line)
    memory.shadow.read(units, 16, access)
    if writes:
        memory.shadow.write(units, 16, access)
    return memory.data[address - start :][:64].view(U32)


def at(warp, lane, address, line):
    """The tensor map that a copy names."""
    if address % 64:
        raise Illegal(f"the tensor map at {address:#x} is not aligned")
    if address >> WINDOW_SHIFT == WINDOWS["param"]:
        return parse(warp.grid.parameters[address & OFFSET :][:64].tobytes())
    if address not in warp.state(_Fences).acquired:
        raise Race(f"this warp has no fence.proxy.tensormap that acquires {address:#x}")
    return parse(_words(warp, lane, address, line, False).tobytes())


@instruction(
    r"tensormap.replace.tile.global_(?P<field>address|dim|stride).global.b1024.(?P<kind>b32|b64)",
    control=True,
)
def replace(operands, field, kind):
    place, axis = operands.address(operands[0]), 0 if field == "address" else integer(operands[1])
    given = operands.reader(operands[1 if field == "address" else 2], DTYPES[kind])

    def run(warp, mask):
        for lane in active(mask):
            address, value = place(warp).item(lane), given(warp).item(lane)
            if address % 128 or (value < 1 if field == "dim" else value % 16):
                raise Illegal(f"the tensor map at {address:#x} can't have the {field} {value}")
            words = _words(warp, lane, address, operands.line, True)
            if field == "address":
                words[:2] = value & _WORD, value >> 32
            elif field == "dim":
                words[8 + axis] = value - 1
            else:
                words[3 + axis] = value >> 4 & _WORD
                words[7] = int(words[7]) & ~(15 << 4 * axis) | value >> 36 << 4 * axis
            warp.state(_Fences).unreleased[address] = lane
            warp.grid.device.unreleased_maps.add(address)

    return run


@instruction(r"fence.proxy.tensormap::generic.release.gpu", control=True)
def release(operands):
    def run(warp, mask):
        changed = warp.state(_Fences).unreleased
        for address in [address for address, lane in changed.items() if mask[lane]]:
            del changed[address]
            warp.grid.device.unreleased_maps.discard(address)

    return run


@instruction(r"fence.proxy.tensormap::generic.acquire.gpu", control=True)
def acquire(operands):
    place = operands.address(operands[0])

    def run(warp, mask):
        for address, lane in {place(warp).item(lane): lane for lane in active(mask)}.items():
            _words(warp, lane, address, operands.line, False)
            if address in warp.grid.device.unreleased_maps:
                raise Race(f"no fence.proxy.tensormap has released the change to {address:#x}")
            warp.state(_Fences).acquired.add(address)

    return run
