"""Finds a sequence's keys in a paged cache, and gathers those that TMA can't load in boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import (
    Operand,
    PageTable,
    element_address,
    load_integer,
)
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.tma import Tiles
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.panels import ROW_BYTES, chunk_offset

_CHUNK = 16  # Bytes per `cp.async`.
_ROW_LANES = ROW_BYTES // _CHUNK
_ROUND = 16  # Keys whose pages a warp looks up at once. Every key tile is a multiple of this.


def _table_column(table: PageTable, key: Int32) -> Int32:
    return ptx.multiply_high(key << 2, table.factor) >> table.shift


def row_in_page(table: PageTable, key: Int32) -> Int32:
    return key - _table_column(table, key) * table.size


def find_page(table: PageTable, sequence: Int32, key: Int32) -> Int32:
    row = table.first_row.address + Int64(sequence) * table.row_bytes
    entry = load_integer(table.first_row._replace(address=row), _table_column(table, key))
    return Int32(cutlass.min(cutlass.max(entry, Int64(0)), Int64(table.pages - 1)))


def prefetch_table(table: PageTable, batch: Int32, line: Int32) -> None:
    """Brings a line of the table to L2 while the lengths load. Every row's first comes first."""
    index = divide(line, cutlass.max(batch, 1))
    row, byte = Int64(line - index * batch) * table.row_bytes, Int64(index) * 128
    wanted = (byte < table.row_bytes) & (batch > 0)
    ptx.prefetch_l2_if(wanted, table.first_row.address + row + byte)


@dataclass(frozen=True)
class Gather:
    """Copies K or V row by row. TMA would need an instruction for every 128 bytes."""

    tiles: Tiles
    source: Operand
    features: Int32
    table: PageTable

    @cute.jit
    def start(self, work: WorkTile, first: Int32, stage: Int32, panels: Sequence[Int32]) -> None:
        """A whole warp calls this. Rows past the keys and features past the head become zeros."""
        for row in cutlass.range(0, self.tiles.box.tokens, _ROUND, unroll=1):
            self._start_round(
                work, first + row, self.tiles.address(stage) + row * ROW_BYTES, panels
            )

    def _start_round(
        self, work: WorkTile, first: Int32, target: Int32, panels: Sequence[Int32]
    ) -> None:
        lane, size = cute.arch.lane_idx(), self.tiles.box.dtype.width // 8
        key = work.k_row + cutlass.min(first + lane % _ROUND, work.keys - 1)
        page = find_page(self.table, work.sequence, key)
        found = element_address(self.source, page, row_in_page(self.table, key), work.kv_head, size)
        chunk = lane % _ROW_LANES
        for step in range(0, _ROUND, 32 // _ROW_LANES):
            row = step + lane // _ROW_LANES
            address = cute.arch.shuffle_sync(found, row) + Int64(_CHUNK * chunk)
            room = ptx.select(first + row < work.keys, self.features * size - _CHUNK * chunk, 0)
            for index, panel in enumerate(panels):
                ptx.cp_async_if(
                    room > panel * ROW_BYTES,
                    target + index * self.tiles.panel_bytes + chunk_offset(row, chunk),
                    address + Int64(panel * ROW_BYTES),
                )


def finish_gathers() -> None:
    """Waits for this thread's copies, and makes them visible to the tensor cores."""
    ptx.cp_async_wait_all()
    cute.arch.fence_view_async_shared()
