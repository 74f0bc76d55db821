"""Global and shared memory: bytes with bounds and a shadow."""

import bisect
import ctypes
import weakref

import numpy as np

from tests.emulator.faults import Freed, Illegal, OutOfBounds
from tests.emulator.lanes import U8
from tests.emulator.ordering import EARLIER_LAUNCH, TICK
from tests.emulator.shadow import Shadow

POISON = 0xFF  # It is NaN in every float.
FIRST_SHARED_BYTE = 1024  # The system keeps the bytes before it.
# A shared address holds its block's rank in the cluster above its offset.
RANK_SHIFT = 24
OFFSET = (1 << RANK_SHIFT) - 1
# A generic address outside global memory has its space in its top byte.
WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "shared": 1, "param": 2, "local": 3}


class Memory:
    def __init__(self, name, data, describe, first=0):
        """`first` is the lowest offset that may be touched."""
        self.name, self.data, self._first, self._rows = name, data, first, {}
        self.shadow = Shadow(len(data), lambda offset: f"byte {offset} of {name}", describe)

    def rows(self, size):
        if size not in self._rows:
            self._rows[size] = self.data[: len(self.data) // size * size].reshape(-1, size)
        return self._rows[size]

    def units(self, offsets, size):
        """Checks accesses of `size` bytes, and returns their indices into `rows(size)`."""
        listed = offsets.tolist() if len(offsets) <= 32 else (offsets.min(), offsets.max())
        self.check_bounds(min(listed), max(listed) + size)
        units, rest = np.divmod(offsets, size)
        if np.count_nonzero(rest):
            where = f"byte {offsets[rest.nonzero()[0][0]]} of {self.name}"
            raise Illegal(f"an access of {size} bytes is misaligned at {where}")
        return units

    def check_bounds(self, start, end):
        if start < self._first or end > len(self.data):
            extent = f"{self._first} to {len(self.data)}"
            raise OutOfBounds(f"bytes {start} to {end} of {self.name}, which has {extent}")


def swizzled(offsets, width):
    """Swizzling XORs the number of a 128-byte row into that of a 16-byte chunk."""
    return offsets ^ (offsets >> 7 & width // 16 - 1) << 4


class _Allocation:
    def __init__(self, storage, name):
        self.storage, self.name = weakref.ref(storage), name
        self.start, self.size = storage.data_ptr(), storage.nbytes()
        self.data = np.frombuffer((ctypes.c_ubyte * self.size).from_address(self.start), U8)
        self.unwritten = None  # A flag for each byte, if it was allocated empty.
        self.memory = None

    def open(self, describe):
        self.memory = Memory(self.name, self.data, describe)
        shadow = self.memory.shadow
        shadow.writes[:] = TICK | EARLIER_LAUNCH
        # Anything but poison in those bytes means that torch has written them since.
        if self.unwritten is not None and (self.data[self.unwritten] != POISON).any():
            self.unwritten = None
        if self.unwritten is not None and self.unwritten.all():
            shadow.writes[:] = 0
        elif self.unwritten is not None and self.unwritten.any():
            shadow.mark(self.unwritten.nonzero()[0], 1, 0)

    def close(self):
        if self.unwritten is not None and self.storage() is not None:
            shadow = self.memory.shadow
            self.unwritten = (shadow.writes == 0).repeat(shadow.grain)[: self.size]
        self.memory = None


class GlobalMemory:
    """The storages of CPU tensors, at their real addresses. It keeps none of them alive."""

    def __init__(self):
        self._starts, self._allocations, self._open = [], [], []

    def add(self, tensor, empty=False):
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
        if not size:
            return
        first = bisect.bisect_right(self._starts, start)
        before = self._allocations[first - 1] if first else None
        if before and before.start + before.size > start:
            if before.storage() is storage and before.size == size and not empty:
                return
            first -= 1
        kind = str(tensor.dtype).removeprefix("torch.")
        allocation = _Allocation(storage, f"the {kind} tensor of shape {tuple(tensor.shape)}")
        if empty:
            allocation.data[:] = POISON
            allocation.unwritten = np.ones(size, bool)
        last = bisect.bisect_left(self._starts, start + size)
        self._starts[first:last], self._allocations[first:last] = [start], [allocation]

    def holds(self, address):
        found = self._below(address)
        return bool(found) and address < found.start + found.size and found.storage() is not None

    def find(self, address, describe):
        """Returns the memory that holds an address, and where it starts."""
        found = self._below(address)
        if found is None or address >= found.start + found.size:
            near = found and f", {address - found.start - found.size} bytes past {found.name}"
            raise OutOfBounds(f"no tensor holds the address {address:#x}{near or ''}")
        if found.storage() is None:
            raise Freed(f"{found.name} is gone")
        if found.memory is None:
            found.open(describe)
            self._open.append(found)
        return found.memory, found.start

    def end_launch(self, time):
        for allocation in self._open:
            allocation.memory.shadow.end_launch(time)

    def end_call(self):
        """The host may now change any tensor, so the shadows are void."""
        while self._open:
            self._open.pop().close()

    def _below(self, address):
        index = bisect.bisect_right(self._starts, address)
        return self._allocations[index - 1] if index else None
