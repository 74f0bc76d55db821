"""Writes and reads the table of groups that `specs.groups` describes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.lanes import warp_scan
from dualpath.cute_kernels.quantize.arguments import Grouping
from dualpath.specs.buffers import GROUP_PADDING
from dualpath.specs.groups import Entry

_ENTRY_BYTES = 4 * len(Entry._fields)
_ENTRY_SHIFT = GROUP_PADDING.bit_length() - 1
BLOCKS, THREADS = 32, 128


class RowCounts(NamedTuple):
    """The rows that some groups take, in each of the three ways that `Entry` counts them."""

    rows: Int32
    padded: Int32
    packed: Int32


def whole_tensor(rows: Int32) -> Entry:
    """An ungrouped call is one group, with no padding."""
    return Entry(0, rows, 0, rows, 0, rows, rows, 0)


def find(grouping: Grouping, padded_row: Int32) -> Entry:
    """Returns the group that has this row. The kernel that writes the table must have ended."""
    address = grouping.table + Int64(padded_row >> _ENTRY_SHIFT) * _ENTRY_BYTES
    halves = (ptx.load_cached(address + at, 16) for at in (0, 16))
    return Entry._make(word for half in halves for word in half)


@dataclass(frozen=True)
class TableWriter:
    """Every warp scans all the sizes, 32 at a time, and the warps divide each group's entries."""

    packing: int

    @cute.jit
    def launch(self, grouping: Grouping, rows: Int32, stream: Any) -> None:
        self.place_groups(grouping, rows).launch(
            grid=[BLOCKS, 1, 1], block=[THREADS, 1, 1], stream=stream
        )

    @cute.kernel
    def place_groups(self, grouping: Grouping, rows: Int32) -> None:
        ptx.griddepcontrol_launch_dependents()
        self.write(grouping, rows)

    @cute.jit
    def write(self, grouping: Grouping, rows: Int32) -> None:
        warp = (cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]) >> 5
        lane = cute.arch.lane_idx()
        before, padded_before, packed_before = Int32(0), Int32(0), Int32(0)
        low, high = self._load_size(grouping, lane)
        for start in cutlass.range(0, grouping.count + 1, 32, unroll=1):
            group, size = start + lane, self._clamp(grouping, low, high, rows)
            low, high = self._load_size(grouping, group + 32)
            earlier = RowCounts(before, padded_before, packed_before)
            entry = self._place(grouping, rows, group, size, earlier)
            before = cute.arch.shuffle_sync(entry.first + entry.rows, 31)
            padded_before = cute.arch.shuffle_sync(entry.padded_first + entry.padded_rows, 31)
            packed_before = cute.arch.shuffle_sync(entry.packed_first + entry.packed_rows, 31)
            reports = (warp == 0) & (group < grouping.count) & (grouping.clamped_sizes != 0)
            ptx.store_if(reports, grouping.clamped_sizes + Int64(group) * 4, 4, [entry.rows])
            entries = entry.padded_rows >> _ENTRY_SHIFT
            for i in cutlass.range(warp, entries, BLOCKS * THREADS // 32, unroll=1):
                index = (entry.padded_first >> _ENTRY_SHIFT) + i
                address = grouping.table + Int64(index) * _ENTRY_BYTES
                ptx.store_if(True, address, 16, entry[:4])
                ptx.store_if(True, address + 16, 16, entry[4:])

    def _load_size(self, grouping: Grouping, group: Int32) -> tuple[Int32, Int32]:
        address, real = grouping.sizes + Int64(group) * grouping.stride, group < grouping.count
        high = ptx.load_if(real & (grouping.size_bytes == 8), address + 4, 4)[0]
        return ptx.load_if(real, address, 4)[0], high

    def _clamp(self, grouping: Grouping, low: Int32, high: Int32, rows: Int32) -> Int32:
        negative = ptx.select(grouping.size_bytes == 8, high, low) < 0
        size = ptx.select(high == 0, Int32(cutlass.min(Uint32(low), Uint32(rows))), rows)
        return ptx.select(negative, Int32(0), size)

    def _place(
        self, grouping: Grouping, rows: Int32, group: Int32, size: Int32, before: RowCounts
    ) -> Entry:
        def capped_sum(a: Int32, b: Int32) -> Int32:
            return Int32(cutlass.min(Uint32(a + b), Uint32(rows)))

        real, last = group < grouping.count, group == grouping.count
        end = capped_sum(before.rows, warp_scan(ptx.select(real, size, rows), capped_sum))
        previous = cute.arch.shuffle_sync_up(end, 1, mask_and_clamp=0)
        first = ptx.select(cute.arch.lane_idx() > 0, previous, before.rows)
        live, places = ptx.select(real, end - first, 0), []
        for multiple, taken, capacity in (
            (GROUP_PADDING, before.padded, grouping.padded_capacity),
            (self.packing, before.packed, grouping.packed_capacity),
        ):
            count = (live + (multiple - 1)) & -multiple
            start = taken + warp_scan(count, lambda a, b: a + b) - count
            places += [start, ptx.select(last, capacity - start, count)]
        return Entry._make((first, end - first, *places, live, group))
