"""Which keys a query sees: `diagonal - left <= key <= diagonal + right`, within the sequence.

Scores are in the accumulator layout that `mma.sync` and wgmma share. A thread has two rows, 8
apart, and in each the columns `8 * j + 2 * (lane % 4) + (0, 1)`.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Problem
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.common import ptx


def row_elements(fragment: cute.Tensor, row: int) -> list[int]:
    """Flat indices of one of a thread's two rows, in column order."""
    return [i for i in range(cute.size(fragment)) if i // 2 % 2 == row]


def visible_keys(
    problem: Problem, diagonal: Int32, tokens: Int32, k_length: Int32
) -> tuple[Int32, Int32]:
    """(first, count) of the keys seen by any of `tokens` queries, the first on `diagonal`."""
    first = cutlass.min(cutlass.max(diagonal - problem.left, 0), k_length)
    end = cutlass.min(diagonal + tokens + problem.right, k_length)
    return first, cutlass.max(end - first, 0)


def _elements_before(column: Int32) -> Int32:
    """How many of this thread's elements in a row lie left of `column`; may be negative."""
    shifted = column - 2 * (cute.arch.lane_idx() % 4)
    return 2 * (shifted >> 3) + cutlass.min(shifted & 7, 2)


def hide_outside(scores: cute.Tensor, row: int, first_column: Int32, end_column: Int32) -> None:
    first, end = _elements_before(first_column), _elements_before(end_column)
    elements = row_elements(scores, row)
    # One bit per element costs a select each; two comparisons would triple that.
    for base in range(0, len(elements), 32):
        from_first = ptx.bits_from(cutlass.max(first - base, 0))
        visible = from_first & ~ptx.bits_from(cutlass.max(end - base, 0))
        for bit, i in enumerate(elements[base : base + 32]):
            seen = (cutlass.Uint32(visible) & cutlass.Uint32(1 << bit)) != 0
            scores[i] = ptx.select(seen, scores[i], -Float32.inf)


@dataclass(frozen=True)
class Mask:
    """The mask of one warp's 16 rows."""

    left: Int32
    right: Int32
    first_row: Int32  # within the unit
    packing: Packing
    tile_keys: int

    def may_hide(self, diagonal: Int32, keys: Int32, heads: Int32) -> Boolean:
        """The unit's `diagonal` and `keys` count from this tile."""
        first_diagonal = diagonal + self.packing.token(self.first_row, heads)
        last_diagonal = first_diagonal + 15 // self.packing.narrow
        seen_by_all = cutlass.min(first_diagonal + self.right + 1, keys)
        return (seen_by_all < self.tile_keys) | (last_diagonal > self.left)

    def apply(self, scores: cute.Tensor, diagonal: Int32, keys: Int32, heads: Int32) -> None:
        """Sets hidden scores to -inf."""
        first_row = self.first_row + cute.arch.lane_idx() // 4
        for row in range(2):
            own = diagonal + self.packing.token(first_row + 8 * row, heads)
            hide_outside(scores, row, own - self.left, cutlass.min(own + self.right + 1, keys))
