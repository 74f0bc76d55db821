"""A block's tensor memory: 128 lanes of 512 columns, of which it owns what it has allocated."""

import numpy as np

from tests.emulator.faults import Freed, Illegal, OutOfBounds, OverBudget
from tests.emulator.lanes import U32
from tests.emulator.shadow import Shadow

COLUMNS = 512
_POISON = 0xFFFFFFFF


class TensorMemory:
    """An address is `lane << 16 | column`. Every access covers whole quarters of 32 lanes."""

    def __init__(self, taken, describe):
        """`taken` flags the columns that any block on this multiprocessor holds."""
        self.data = np.full((COLUMNS, 128), _POISON, U32)
        self.shadow = Shadow(4 * COLUMNS, _locate, describe, grain=1)
        self.allocations = {}
        self.may_allocate = True
        self._taken = taken
        self._owned, self._freed = np.zeros(COLUMNS, bool), np.zeros(COLUMNS, bool)

    def check_budget(self, columns):
        held = sum(self.allocations.values())
        if held + columns > COLUMNS:
            raise OverBudget(
                f"the block holds {held} columns of tensor memory, and wants {columns}"
            )

    def room(self, columns):
        """The first column of a free range, or None."""
        starts = range(0, COLUMNS, columns)
        return next((x for x in starts if not self._taken[x : x + columns].any()), None)

    def allocate(self, first, columns):
        span = slice(first, first + columns)
        self._taken[span] = self._owned[span] = True
        self.allocations[first] = columns

    def free(self, first, columns, access):
        if self.allocations.get(first) != columns:
            raise Illegal(f"{columns} columns from {first} are not one allocation")
        self.shadow.write(self.cells(first, 128, columns), 1, access, stamps=0)
        span = slice(first, first + columns)
        self._taken[span] = self._owned[span] = False
        self._freed[span], self.data[span] = True, _POISON
        del self.allocations[first]

    def cells(self, address, lanes, columns):
        """Checks an access, and returns its cells in the shadow."""
        lane, first = address >> 16, address & 0xFFFF
        what = f"lanes {lane} to {lane + lanes} of columns {first} to {first + columns}"
        if lane % 32 or lane + lanes > 128 or first + columns > COLUMNS:
            raise OutOfBounds(f"tensor memory has no {what}")
        span = slice(first, first + columns)
        if np.count_nonzero(self._owned[span]) != columns:
            error = Freed if (self._freed[span] & ~self._owned[span]).any() else OutOfBounds
            raise error(f"the block does not hold {what} of tensor memory")
        return _CELLS[span, lane // 32 : (lane + lanes) // 32].ravel()

    def view(self, address, lanes, columns):
        """The words, by column and then by lane."""
        lane, first = address >> 16, address & 0xFFFF
        return self.data[first : first + columns, lane : lane + lanes]


_CELLS = np.arange(4 * COLUMNS).reshape(COLUMNS, 4)


def _locate(cell):
    return f"column {cell // 4} of tensor memory, in lanes {cell % 4 * 32} to {cell % 4 * 32 + 32}"
