"""Finds where a group lies in buffers that were quantized in groups.

As in the tile scheduler, a warp's lanes hold 32 groups at a time, and never go back.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import clamp, divide
from dualpath.cute_kernels.common.lanes import warp_scan
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Array
from dualpath.cute_kernels.grouped_gemm.common.config import Tiling
from dualpath.cute_kernels.grouped_gemm.common.scheduler import TileScheduler
from dualpath.specs.buffers import GROUP_PADDING


class GroupCursor(NamedTuple):
    """A group, with its first row in each of the three ways that `buffers.Group` counts rows."""

    group: Int32
    first: Int32
    rows: Int32
    padded_first: Int32
    packed_first: Int32

    @staticmethod
    def before_first() -> "GroupCursor":
        return GroupCursor(cute.arch.lane_idx() - 32, *(Int32(0) for _ in range(4)))

    def of_lane(self, lane: Any) -> "GroupCursor":
        return GroupCursor(*(cute.arch.shuffle_sync(value, lane) for value in self))


class GradientTile(NamedTuple):
    """A `WorkTile` of a quantized weight gradient."""

    group: Int32
    rows: Int32
    row: Int32
    feature: Int32
    column: Int32
    padded_first: Int32
    packed_first: Int32


def round_up(rows: Int32, multiple: int) -> Int32:
    return rows + (multiple - 1) & -multiple


@dataclass(frozen=True)
class Groups:
    args: Arguments  # Its `offsets` hold each group's end, or else its size.
    are_ends: bool
    packing: int

    @cute.jit
    def seek(self, cursor: GroupCursor, group: Int32) -> tuple[GroupCursor, GroupCursor]:
        """Returns the group, the same in all lanes, and the cursor for the next search."""
        while cute.arch.shuffle_sync(cursor.group, 31) < group:
            cursor = self.advance(cursor)
        return cursor.of_lane(group & 31), cursor

    def advance(self, cursor: GroupCursor) -> GroupCursor:
        """Moves each lane on by 32 groups. Those that don't exist have no rows."""
        problem, last, group = self.args.problem, cursor.of_lane(31), cursor.group + 32
        start = last.first + last.rows
        given = self._given(self.args.offsets, group)
        if self.are_ends:
            end = warp_scan(cutlass.max(given, start), cutlass.max)
        else:
            total = warp_scan(given, lambda a, b: cutlass.min(a + b, problem.rows))
            end = cutlass.min(start + total, problem.rows)
        below = cute.arch.shuffle_sync_up(end, 1, mask_and_clamp=0)
        first = ptx.select(cute.arch.lane_idx() > 0, below, start)

        def rounded_first(last_first: Int32, multiple: int) -> Int32:
            own = round_up(end - first, multiple)
            return last_first + round_up(last.rows, multiple) + warp_scan(own, Int32.__add__) - own

        padded = rounded_first(last.padded_first, GROUP_PADDING)
        packed = rounded_first(last.packed_first, self.packing)
        return GroupCursor(group, first, end - first, padded, packed)

    def _given(self, counts: Array, group: Int32) -> Int32:
        address = counts.address + Int64(group) * counts.stride
        (count,) = ptx.load_if(group < self.args.problem.groups, address, 4)
        return clamp(count, self.args.problem.rows)


@dataclass(frozen=True)
class GradientScheduler(TileScheduler):
    """Every group of a quantized weight gradient has the same tiles, whatever its size."""

    packing: int
    grouped: bool

    @classmethod
    def of(cls, tiling: Tiling, args: Arguments, features: int) -> "GradientScheduler":
        shape, storage = (tiling.tokens, tiling.row_multiple, features), tiling.storage
        return cls(args, *shape, True, storage.weights.packing, storage.grouped_a)

    def first_cursor(self) -> Any:
        return GroupCursor.before_first()

    def locate(self, cursor: Any, index: Int32) -> Any:
        """Returns a `GradientTile`, and the cursor."""
        problem = self.args.problem
        tiles = self._tiles_down(problem.rows) * self._tiles_across()
        group = divide(index, tiles)
        place = GroupCursor(group, Int32(0), problem.rows, Int32(0), Int32(0))
        if self.grouped:
            groups = Groups(self.args, False, self.packing)
            place, cursor = groups.seek(cursor, cutlass.min(group, problem.groups - 1))
        found = ptx.select(group < problem.groups, group, -1)
        tile = self._describe(found, place.first, place.rows, index - (group + 1) * tiles)
        return GradientTile(*tile, place.padded_first, place.packed_first), cursor
