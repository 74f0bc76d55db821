"""The warp-MMA kernel's operands: how they arrive, and how a warp reads them.

A dot product takes its terms in any order, so a lane reads 16 adjacent bytes of a query or a key
and uses them in two instructions. That lets Q go from global memory straight to registers.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from dualpath.cute_kernels.attention.common.arguments import (
    Arguments,
    Operand,
    PageTable,
    element_address,
    load_integer,
)
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.attention.common.scheduler import Unit
from dualpath.cute_kernels.attention.sm80.config import (
    BAND_ROWS,
    GROUP_BYTES,
    PANEL_BYTES,
    ForwardConfig,
)
from dualpath.cute_kernels.common import ptx
from dualpath.specs.attention import SMALLEST_PAGE

_CHUNK = 16  # bytes of one copy
_ROW_THREADS = PANEL_BYTES // _CHUNK


def packing_of(config: ForwardConfig) -> Packing:
    return Packing(config.tile_rows, config.tile_rows, config.narrow_heads, config.wide_heads)


def token_and_head(config: ForwardConfig, unit: Unit, first_row: Int32) -> tuple[Int32, Int32]:
    """Of this thread's row among the eight from `first_row` of the unit on."""
    row = first_row + cute.arch.lane_idx() // 4
    token, head = packing_of(config).token_and_head(row, unit.heads)
    return token, unit.head + head


@dataclass(frozen=True)
class Tile:
    """One tile of keys or values in shared memory, which all the block's threads fill."""

    config: ForwardConfig
    source: Operand
    table: PageTable
    features: Int32
    panels: int
    values: bool
    base: Int32

    @staticmethod
    def allocate(
        shared: Any, config: ForwardConfig, args: Arguments, table: PageTable, values: bool
    ) -> "Tile":
        source, features, panels = args.k, args.problem.head_dim, config.panels
        if values:
            source, features, panels = args.v, args.problem.head_dim_v, config.panels_v
        base = shared.allocate(panels * config.tile_keys * PANEL_BYTES, PANEL_BYTES).toint()
        return Tile(config, source, table, features, panels, values, Int32(base))

    def start_load(self, unit: Unit, key: Int32) -> None:
        """Rows past the unit's keys and features past the head size become zeros."""
        config, thread = self.config, Uint32(cute.arch.thread_idx()[0])
        size, rows_at_once = config.dtype.itemsize, 32 * config.warps // _ROW_THREADS
        row, chunk = Int32(thread // _ROW_THREADS), Int32(thread % _ROW_THREADS)
        target = self._address(row, chunk)
        in_head = (self.panels - 1) * PANEL_BYTES + _CHUNK * chunk < self.features * size
        pages = self._pages(unit, key) if config.paged else None
        first = element_address(self.source, unit.entry, unit.k_row + row, unit.kv_head, size)
        first += Int64(_CHUNK * chunk) + Int64(key) * (self.source.token_stride * size)
        for step in range(0, config.tile_keys, rows_at_once):
            address = first + self.source.token_stride * (step * size)
            if pages is not None:
                page = cute.arch.shuffle_sync(pages, (step + row) // SMALLEST_PAGE)
                in_page = (unit.k_row + key + step + row) & ((Int32(1) << self.table.page_bits) - 1)
                address = element_address(self.source, page, in_page, unit.kv_head, size)
                address += Int64(_CHUNK * chunk)
            live = step < unit.keys - key - row
            for panel in range(self.panels):
                ptx.cp_async_if(
                    live & in_head if panel == self.panels - 1 else live,
                    target + self._offset(panel, step),
                    address + panel * PANEL_BYTES,
                )

    def read_keys(self, first_key: int, group: int) -> list[Int32]:
        """The B operands of two instructions, for 8 keys and a group of features."""
        lane = cute.arch.lane_idx()
        address = self._address(lane // 4, lane % 4) ^ (group % 2 * GROUP_BYTES)
        return ptx.load_shared(address + self._offset(group // 2, first_key), _CHUNK)

    def read_values(self, first_key: int, byte: int) -> list[Int32]:
        """16 keys by 32 bytes, as transposed matrices of 16-bit elements. Keys run fastest."""
        lane = cute.arch.lane_idx()
        address = self._address(lane % 16, lane // 16) ^ (byte % PANEL_BYTES)
        offset = self._offset(byte // PANEL_BYTES, first_key)
        return ptx.ldmatrix(address + offset, transposed=True)

    def _address(self, row: Int32, chunk: Int32) -> Int32:
        """Eight lanes read one chunk of eight values, or four chunks of two keys."""
        swizzle = row & 7 if self.values else (row & 1) << 2
        return self.base + row * PANEL_BYTES + (chunk ^ swizzle) * _CHUNK

    def _offset(self, panel: int, row: int) -> int:
        return (panel * self.config.tile_keys + row) * PANEL_BYTES

    def _pages(self, unit: Unit, key: Int32) -> Int32:
        """Lane i has the page of the tile's keys from 16 i on, or of the unit's last key."""
        table = self.table
        row = table.first_row.address + Int64(unit.sequence) * table.row_bytes
        key = cutlass.min(key + cute.arch.lane_idx() * SMALLEST_PAGE, unit.keys - 1)
        entry = load_integer(
            table.first_row._replace(address=row), (unit.k_row + key) >> table.page_bits
        )
        return Int32(cutlass.min(cutlass.max(entry, Int64(0)), Int64(table.pages - 1)))


@dataclass(frozen=True)
class Queries:
    """A warp's rows of Q as A operands. Each thread parks those that registers can't hold."""

    config: ForwardConfig
    words: cute.Tensor
    parking: Int32

    @staticmethod
    def allocate(shared: Any, config: ForwardConfig) -> "Queries":
        base = shared.allocate(config.query_bytes, _CHUNK).toint() if config.query_bytes else 0
        words = cute.make_rmem_tensor((4, 2 * config.groups, config.bands), Int32)
        return Queries(config, words, Int32(base) + _CHUNK * cute.arch.thread_idx()[0])

    def load(self, args: Arguments, unit: Unit, first_row: Int32) -> None:
        config, size = self.config, self.config.dtype.itemsize
        byte = cute.arch.lane_idx() % 4 * _CHUNK
        in_head = (config.groups - 1) * GROUP_BYTES + byte < args.problem.head_dim * size
        for band in range(config.bands):
            for row in range(2):
                token, head = token_and_head(config, unit, first_row + BAND_ROWS * band + 8 * row)
                address = element_address(args.q, unit.entry, unit.q_row + token, head, size)
                live = (token < unit.tokens) & (unit.keys > 0)
                for group in range(config.groups):
                    wanted = live & in_head if group == config.groups - 1 else live
                    place = address + Int64(byte) + group * GROUP_BYTES
                    for i, word in enumerate(ptx.load_if(wanted, place, _CHUNK)):
                        self.words[i % 2 * 2 + row, 2 * group + i // 2, band] = word

    def park(self, unit: Unit) -> None:
        # An operand's registers must be adjacent, and so must a load's. Given a plain copy between
        # the two, ptxas repeats it before every product. This mask is all ones if there are any.
        mask = -unit.keys >> 31
        for band in range(self.config.bands):
            for step in range(2 * self.config.held_groups):
                for i, word in enumerate(self._held(band, step)):
                    self.words[i, step, band] = ptx.and_volatile(word, mask)
            for step in range(2 * self.config.held_groups, 2 * self.config.groups):
                ptx.store_shared(self._place(band, step), self._held(band, step))

    def operand(self, band: int, step: int) -> list[Int32]:
        if step < 2 * self.config.held_groups:
            return self._held(band, step)
        return ptx.load_shared(self._place(band, step), _CHUNK)

    def _held(self, band: int, step: int) -> list[Int32]:
        return [self.words[i, step, band] for i in range(4)]

    def _place(self, band: int, step: int) -> Int32:
        config = self.config
        index = (step - 2 * config.held_groups) * config.bands + band
        return self.parking + index * 32 * config.warps * _CHUNK
