"""Which scores or outputs of a warp's rows each of its threads holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import lanes, mma


@dataclass(frozen=True)
class RowLayout:
    rows: int  # A thread has a part of this many rows.
    lanes: int  # This many adjacent lanes share a row.

    def elements(self, acc: cute.Tensor, row: int) -> list[int]:
        """Returns the flat indices of one of a thread's rows, in column order."""
        return mma.row_elements(acc, row) if self == QUADS else list(range(cute.size(acc)))

    def row_of(self, element: int) -> int:
        return element // 2 % self.rows

    def values(self, acc: cute.Tensor, row: int) -> list[Float32]:
        return [acc[i] for i in self.elements(acc, row)]

    def scale(self, acc: cute.Tensor, row: int, factor: Float32) -> None:
        for i in self.elements(acc, row):
            acc[i] = acc[i] * factor

    def reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Reduces over the lanes that share a row."""
        return lanes.reduce(value, combine, lanes.neighbours(self.lanes))

    def first_column(self) -> Int32:
        """The column of this thread's first element."""
        return 2 * (cute.arch.lane_idx() % 4) if self == QUADS else Int32(0)

    def column_offset(self, index: int) -> int:
        """How far right of its first element a row's `index`th lies."""
        return index // 2 * 8 + index % 2 if self == QUADS else index

    def own_column(self) -> Int32:
        """Gives each lane one of 32 columns, for which to work out what `spread` hands round."""
        lane = cute.arch.lane_idx()
        return (lane & 24) | (lane & 3) << 1 | (lane & 4) >> 2 if self == QUADS else lane

    def spread(self, values: Sequence[Int32], index: int) -> Int32:
        """Returns the value for the column of a row's `index`th element.

        Each lane's `values[i]` is that for column `32 * i + own_column()`.
        """
        block, source = divmod(index * self.lanes, 32)
        # The source keeps this lane's place within its row, so the lane number is a constant.
        return cute.arch.shuffle_sync(
            values[block], source, mask_and_clamp=self.lanes - 1 << 8 | 31
        )

    def elements_before(self, column: Int32) -> Int32:
        """Counts this thread's elements of a row that lie left of `column`. It may be negative."""
        if self == WHOLE_ROWS:
            return column
        shifted = column - 2 * (cute.arch.lane_idx() % 4)
        return 2 * (shifted >> 3) + cutlass.min(shifted & 7, 2)


QUADS = RowLayout(rows=2, lanes=4)  # The accumulators of `mma.sync` and wgmma: see `common.mma`.
WHOLE_ROWS = RowLayout(rows=1, lanes=1)  # Lane i has row i, as it comes from tensor memory.
