"""A tile of rows in shared memory, as the warp-MMA kernels fill it and read fragments from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.attention.sm80.config import FEATURE_BLOCK_BYTES, PANEL_BYTES
from dualpath.cute_kernels.common import ptx

CHUNK = 16  # Bytes per `cp.async`.
ROW_THREADS = PANEL_BYTES // CHUNK


class Place(NamedTuple):
    """The chunk that a thread copies first, where `ROW_THREADS` adjacent threads copy a row."""

    row: Int32
    byte: Int32
    round_rows: int  # The rows that all the loading threads copy at once.

    @staticmethod
    def of(thread: Int32, threads: int) -> "Place":
        thread &= threads - 1
        return Place(thread >> 3, (thread & ROW_THREADS - 1) * CHUNK, threads // ROW_THREADS)


def _by_row(row: Int32) -> Int32:
    return row & 7


@dataclass(frozen=True)
class SharedTile:
    """Its panels lie one after another. A row's chunks are XORed with `swizzle(row)`."""

    base: Int32
    rows: int
    panels: int
    swizzle: Callable[[Int32], Int32] = _by_row  # It repeats every eight rows.

    @property
    def bytes(self) -> int:
        return self.panels * self.rows * PANEL_BYTES

    def address(self, row: Int32, chunk: Int32) -> Int32:
        """Returns a chunk's address in the first panel."""
        swizzle = self.swizzle(row)
        return self.base + row * PANEL_BYTES + (chunk ^ swizzle) * CHUNK

    def offset(self, panel: Int32 | int, row: Int32 | int) -> Int32 | int:
        """Returns what moves an address by some panels, and by a multiple of eight rows."""
        return (panel * self.rows + row) * PANEL_BYTES

    def moved(self, panel: Int32 | int, row: Int32 | int = 0) -> "SharedTile":
        """Returns a view that starts at this panel and row."""
        return replace(self, base=self.base + self.offset(panel, row))

    def start_load(
        self,
        place: Place,
        source: Int64,
        round_bytes: Int64 | int,
        live_rows: Int32,
        row_bytes: Int32 | int,
    ) -> None:
        """Copies the tile in rounds. `source` is that of `place`, and moves on by `round_bytes`.

        Rows past `live_rows` and bytes past `row_bytes` become zeros.
        """
        row, byte, round_rows = place
        target = self.address(row, byte >> 4)
        for first in range(0, self.rows, round_rows):
            live = first < live_rows - row
            for panel in range(self.panels):
                ptx.cp_async_if(
                    live & (panel * PANEL_BYTES + byte < row_bytes),
                    target + self.offset(panel, first),
                    source + panel * PANEL_BYTES,
                )
            source += round_bytes

    def read_matrices(
        self, first_row: int, byte: Int32 | int, transposed: bool, rows_first: bool = True
    ) -> list[Int32]:
        """Loads 16 rows by 32 bytes as four 16-bit matrices, down the rows first or across.

        Plain, `rows_first` gives an A operand and the other two B operands. Transposed, it is the
        other way round.
        """
        lane = cute.arch.lane_idx()
        if rows_first:
            address = self.address(lane % 16, lane // 16)
        else:
            address = self.address(lane & 7 | (lane & 16) >> 1, lane >> 3 & 1)
        address ^= byte % PANEL_BYTES
        return ptx.ldmatrix(address + self.offset(byte // PANEL_BYTES, first_row), transposed)

    def read_rows(self, first_row: int, feature_block: int) -> list[Int32]:
        """Loads 8 rows of a feature block, with 16 adjacent bytes to a lane."""
        lane = cute.arch.lane_idx()
        address = self.address(lane // 4, lane % 4) ^ (feature_block % 2 * FEATURE_BLOCK_BYTES)
        return ptx.load_shared(address + self.offset(feature_block // 2, first_row), CHUNK)
