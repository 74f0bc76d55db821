"""Remembers who last wrote and read each part of a memory, and finds races and unwritten reads."""

import numpy as np

from tests.emulator.faults import Race, Unwritten
from tests.emulator.lanes import S64, U64
from tests.emulator.ordering import AGENT, EARLIER_LAUNCH, STRONG


class Shadow:
    """An access is to `units` of `size` bytes, each aligned to its size.

    A cell starts at 16 bytes, and shrinks when a smaller access comes.
    """

    def __init__(self, size, locate, describe, grain=16):
        """For messages, `locate` puts an offset into words, and `describe` a stamp."""
        self.grain, self._locate, self._describe = grain, locate, describe
        cells = -(-size // 32) * 32 // grain
        self.writes = np.zeros(cells, S64)
        self._readers = np.zeros(cells, U64)  # A bit for each slot that has read since the write.
        self._reads = {}

    def read(self, units, size, access, must_be_written=True):
        """Returns whether all of it has been written."""
        width = self._width(size)
        writes = self.writes.reshape(-1, width).take(units, 0)
        written = np.count_nonzero(writes) == writes.size
        if must_be_written and not written:
            unit, cell = np.argwhere(writes == 0)[0]
            where = self._locate(int(units[unit] * size + cell * self.grain))
            raise Unwritten(f"nothing has written {where}")
        self._check(writes, access.after_writes, access, units, size, "read", "write")
        slot = access.slot
        if slot not in self._reads:
            self._reads[slot] = np.zeros_like(self.writes)
        self._reads[slot].reshape(-1, width)[units] = access.stamps
        readers = self._readers.reshape(-1, width)
        readers[units] = readers.take(units, 0) | np.uint64(1 << slot)
        return written

    def unwritten(self, units, size):
        """A flag for each byte of each unit."""
        cells = self.writes.reshape(-1, self._width(size)).take(units, 0)
        return (cells == 0).repeat(self.grain, 1)

    def write(self, units, size, access, stamps=None):
        """The cells get `stamps` if given, and else the access's own."""
        width = self._width(size)
        writes, readers = self.writes.reshape(-1, width), self._readers.reshape(-1, width)
        earlier = writes.take(units, 0)
        self._check(earlier, access.after_writes, access, units, size, "write", "write")
        present = readers.take(units, 0)
        if np.count_nonzero(present):
            slots = int(np.bitwise_or.reduce(present, None))
            for slot, reads in self._reads.items():
                if slots >> slot & 1:
                    earlier = reads.reshape(-1, width).take(units, 0)
                    self._check(earlier, access.after_reads, access, units, size, "write", "read")
            if not np.ravel(access.stamps)[0] & STRONG:
                readers[units] = 0
        writes[units] = access.stamps if stamps is None else stamps

    def mark(self, units, size, stamps):
        """Sets the last writer, with no check."""
        width = self._width(size)
        self.writes.reshape(-1, width)[units] = stamps

    def end_launch(self, time):
        """The launch's agents are gone, so its accesses pass to the one that stands for it."""
        for stamps in (self.writes, *self._reads.values()):
            stamps[stamps & AGENT > EARLIER_LAUNCH] = time | EARLIER_LAUNCH

    def _width(self, size):
        if size < self.grain:
            factor, self.grain = self.grain // size, size
            self.writes, self._readers = self.writes.repeat(factor), self._readers.repeat(factor)
            self._reads = {slot: reads.repeat(factor) for slot, reads in self._reads.items()}
        return size // self.grain

    def _check(self, earlier, clock, access, units, size, doing, done):
        unordered = earlier > clock.take(earlier & AGENT)
        if not np.count_nonzero(unordered):
            return
        unordered &= earlier & access.stamps & STRONG == 0
        if access.lanes is not None:
            unordered &= ~access.order.lanes_know(earlier, access.lanes[:, None])
        if not np.count_nonzero(unordered):
            return
        unit, cell = np.argwhere(unordered)[0]
        stamp = int(earlier[unit, cell])
        own = int(np.broadcast_to(access.stamps, earlier.shape)[unit, cell])
        hint = access.hint
        if stamp <= access.after_reads[stamp & AGENT]:
            hint = "; they are ordered, but with no fence.proxy.async between them"
        raise Race(
            f"the {doing} of {self._locate(int(units[unit] * size + cell * self.grain))}\n"
            f"  by {self._describe(own)}\n"
            f"  is not ordered after the {done} by {self._describe(stamp)}{hint}"
        )
