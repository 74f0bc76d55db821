"""The tile scheduler, which finds a work tile from its index, straight from the offsets.

One warp does it. Its lanes hold 32 groups at a time, and never go back, because claims only grow.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.common.lanes import warp_scan
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.config import Tiling

_RASTER_TILES = 8  # The most tiles of tokens that should stay in L2 while the weights stream by.


class WorkTile(NamedTuple):
    group: Int32  # At -1 there is no more work, and `row` is where the last group ends.
    rows: Int32  # In a weight gradient, these are all of the group's rows.
    row: Int32
    feature: Int32
    column: Int32  # In a weight gradient, the tile's first column of `tokens`.


class Cursor(NamedTuple):
    """The group that this lane holds."""

    group: Int32
    start: Int32
    end: Int32
    tiles_end: Int32  # The number of work tiles up to and including this group.

    @staticmethod
    def before_first() -> "Cursor":
        return Cursor(cute.arch.lane_idx() - 32, Int32(0), Int32(0), Int32(0))


def count_steps(tiling: Tiling, args: Arguments, tile: WorkTile) -> Int32:
    if tiling.order == "gradient":
        # An empty group takes one step of zeros.
        return cutlass.max(divide_up(tile.rows, tiling.tile_k), 1)
    return divide_up(args.problem.columns, tiling.tile_k)


def result_rows(tiling: Tiling, args: Arguments, tile: WorkTile) -> tuple[Int32, Int32]:
    """Returns the tile's first row of the result, and how many it has.

    The matrices of a weight gradient count as lying one below the other.
    """
    if tiling.order != "gradient":
        return tile.row, tile.rows
    columns = args.problem.columns
    return tile.group * columns + tile.column, cutlass.min(columns - tile.column, tiling.tokens)


@dataclass(frozen=True)
class TileScheduler:
    args: Arguments
    tokens: int
    row_multiple: int
    features: int
    gradient: bool

    def first_cursor(self) -> Cursor:
        return Cursor.before_first()

    @cute.jit
    def locate(self, cursor: Cursor, index: Int32) -> tuple[WorkTile, Cursor]:
        last, lane = self.args.problem.groups - 1, cute.arch.lane_idx()
        passed = self._passed(cursor, index)
        while (passed == 32) & (cursor.group - lane + 31 < last):
            cursor = self._advance(cursor)
            passed = self._passed(cursor, index)
        owner = cutlass.min(passed, 31)
        group = cute.arch.shuffle_sync(cursor.group, owner)
        start = cute.arch.shuffle_sync(cursor.start, owner)
        end = cute.arch.shuffle_sync(cursor.end, owner)
        tiles_end = cute.arch.shuffle_sync(cursor.tiles_end, owner)
        tile = WorkTile(Int32(-1), Int32(0), end, Int32(0), Int32(0))
        if passed < 32:
            tile = self._describe(group, start, end - start, index - tiles_end)
        return tile, cursor

    def _passed(self, cursor: Cursor, index: Int32) -> Int32:
        return Int32(cute.arch.popc(cute.arch.vote_ballot_sync(cursor.tiles_end <= index)))

    def _tiles_down(self, rows: Int32) -> Int32:
        return divide_up(self.args.problem.columns if self.gradient else rows, self.tokens)

    def _tiles_across(self) -> Int32:
        return divide_up(self.args.problem.features, self.features)

    def _advance(self, cursor: Cursor) -> Cursor:
        problem, offsets = self.args.problem, self.args.offsets
        group = cursor.group + 32
        exists = group < problem.groups
        row, tiles_before = (
            cute.arch.shuffle_sync(value, 31) for value in (cursor.end, cursor.tiles_end)
        )
        (given,) = ptx.load_if(exists, offsets.address + Int64(group) * offsets.stride, 4)
        end = warp_scan(cutlass.min(cutlass.max(given, row), problem.rows), cutlass.max)
        below = cute.arch.shuffle_sync_up(end, 1, mask_and_clamp=0)
        start = ptx.select(cute.arch.lane_idx() > 0, below, row)
        tiles = ptx.select(exists, self._tiles_down(end - start) * self._tiles_across(), 0)
        return Cursor(group, start, end, tiles_before + warp_scan(tiles, Int32.__add__))

    def _describe(self, group: Int32, start: Int32, rows: Int32, from_end: Int32) -> WorkTile:
        """Rasterises for L2: down a few tiles of tokens, then across, then the next few."""
        down, across = self._tiles_down(rows), self._tiles_across()
        index = from_end + down * across
        raster_tiles = divide_up(down, divide_up(down, _RASTER_TILES))
        first = divide(index, raster_tiles * across) * raster_tiles
        in_raster, height = index - first * across, cutlass.min(raster_tiles, down - first)
        right = divide(in_raster, height)
        lower, feature = first + in_raster - right * height, right * self.features
        if self.gradient:
            return WorkTile(group, rows, start, feature, lower * self.tokens)
        # Tiles of equal height move through the weights they share at the same pace.
        even = divide_up(divide_up(rows, down), self.row_multiple) * self.row_multiple
        rows = cutlass.min(rows - lower * even, even)
        return WorkTile(group, rows, start + lower * even, feature, Int32(0))


@cute.jit
def claim_if(condition: Boolean, args: Arguments) -> Int32:
    """Claims a tile for the one thread that asks, and returns the number of earlier claims."""
    before = Int32(0)
    if condition:
        counter = ptx.global_array(Int32, args.counter).iterator
        before = cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu")
    return before


@cute.jit
def clear_tail(args: Arguments, first_row: Int32, thread: Int32, threads: int) -> None:
    """Zeroes the rows that are in no group. `threads` threads of every block take part."""
    row_bytes = Int64(args.problem.features) * 2
    place = Int64(first_row) * row_bytes + Int64(cute.arch.block_idx()[0] * threads + thread) * 16
    while place < Int64(args.problem.rows) * row_bytes:
        ptx.store_if(True, args.out + place, 16, [Int32(0)] * 4)
        place += Int64(args.blocks * (16 * threads))
