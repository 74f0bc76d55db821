"""The two stages of keys, which serve as the values too. Eight threads copy each key."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.common.pages import find_page, row_in_page
from dualpath.cute_kernels.attention.latent_attention.arguments import Arguments
from dualpath.cute_kernels.attention.latent_attention.schedule import Work
from dualpath.cute_kernels.attention.sm80.config import PANEL_BYTES
from dualpath.cute_kernels.attention.sm80.shared_tile import ROW_THREADS, Place, SharedTile
from dualpath.cute_kernels.common import ptx
from dualpath.specs.latent_attention import LATENT_SIZE

THREADS = 256
TILE_KEYS = THREADS // ROW_THREADS
LATENT_PANELS = 2 * LATENT_SIZE // PANEL_BYTES
_PANELS = LATENT_PANELS + 1  # The last has the rotary features.
_STAGES = 2


def _swizzle(row: Int32) -> Int32:
    """Eight lanes can then read a chunk of eight values, or four chunks of two keys."""
    return (row & 1) << 2 | row >> 1 & 3


def _own_place() -> Place:
    return Place.of(ptx.thread_idx_volatile(), THREADS)


@dataclass(frozen=True)
class Keys:
    args: Arguments
    base: Int32

    @staticmethod
    def allocate(shared: Any, args: Arguments) -> "Keys":
        size = _STAGES * _PANELS * TILE_KEYS * PANEL_BYTES
        return Keys(args, Int32(shared.allocate(size, PANEL_BYTES).toint()))

    def latent(self, count: Int32) -> SharedTile:
        """`count` numbers the block's key tiles."""
        first = SharedTile(self.base, TILE_KEYS, LATENT_PANELS, _swizzle)
        return first.moved((count & _STAGES - 1) * _PANELS)

    def rope(self, count: Int32) -> SharedTile:
        latent = self.latent(count)
        return SharedTile(latent.base + latent.bytes, TILE_KEYS, 1, _swizzle)

    @cute.jit
    def locate(self, work: Work, first: Int32) -> tuple[Int32, Int32]:
        """Returns the page and the row of this thread's key. Those past the end get the last's."""
        table = self.args.table
        key = cutlass.min(first + _own_place().row, work.end_key - 1)
        page, row = Int32(0), work.k_start + key
        if table.size != 0:
            page, row = find_page(table, work.sequence, key), row_in_page(table, key)
        return page, row

    def start_load(self, count: Int32, page_and_row: tuple[Int32, Int32], keys: Int32) -> None:
        """Rows past `keys` become zeros."""
        args, place = self.args, _own_place()
        for tile, source in ((self.latent(count), args.latent), (self.rope(count), args.k_rope)):
            address = element_address(source, *page_and_row, Int32(0), 2) + Int64(place.byte)
            tile.start_load(place, address, 0, keys, tile.panels * PANEL_BYTES)
