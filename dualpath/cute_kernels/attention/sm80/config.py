"""Tile shapes of the warp-MMA forward kernel. Imports no DSL."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from dualpath.specs.attention_metadata import head_packs
from dualpath.specs.buffers import round_up

LARGEST_HEAD_DIM = 256
BAND_ROWS = 16  # of one instruction
PANEL_BYTES = 128  # a tile in shared memory is panels of rows this wide
GROUP_BYTES = 64  # of a query or key, that the four lanes of a row read at once
PIECE_BANDS = 4
# What a block takes beside its tiles: unit records, and 1 KiB that the driver keeps.
_OTHER_BYTES = 1024 + 512


@dataclass(frozen=True)
class ForwardConfig:
    """Everything that is fixed at compile time."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    narrow_heads: int  # query heads of one KV head that may share a tile; see `Packing`
    wide_heads: int
    softcap: bool
    paged: bool
    head_dim: int  # rounded up to whole groups; the true size is padded with zeros
    head_dim_v: int  # a multiple of 32
    tile_keys: int = 64
    bands: int = 1  # per warp. With two, each read of K or V serves two products.
    held_groups: int = 0  # of Q, kept in registers. The others wait in shared memory.
    warps: int = 4
    blocks_per_sm: int = (
        2  # blocks per multiprocessor: one's softmax falls under another's products
    )

    @property
    def fp8(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def tile_rows(self) -> int:
        return self.warps * self.bands * BAND_ROWS

    @property
    def groups(self) -> int:
        return self.head_dim * self.dtype.itemsize // GROUP_BYTES

    @property
    def panels(self) -> int:
        return -(-self.head_dim * self.dtype.itemsize // PANEL_BYTES)

    @property
    def panels_v(self) -> int:
        return -(-self.head_dim_v * self.dtype.itemsize // PANEL_BYTES)

    @property
    def query_bytes(self) -> int:
        return self.tile_rows * (self.groups - self.held_groups) * GROUP_BYTES

    @property
    def shared_bytes(self) -> int:
        """Of a multiprocessor, with all its blocks."""
        keys_and_values = self.tile_keys * (self.panels + self.panels_v) * PANEL_BYTES
        return self.blocks_per_sm * (self.query_bytes + keys_and_values + _OTHER_BYTES)

    @property
    def piece_words(self) -> int:
        """Of a slot: each band's two counters, and each thread's output, peaks and totals."""
        return PIECE_BANDS * (2 + 32 * (self.head_dim_v // 2 + 4))


@functools.cache
def choose(
    dtype: torch.dtype,
    head_dim: int,
    head_dim_v: int,
    group: int,
    softcap: bool,
    out_dtype: torch.dtype | None = None,
    paged: bool = False,
) -> ForwardConfig:
    """Two blocks fit the 100 KiB of the smallest multiprocessor, and all GPUs get the same."""
    sizes = round_up(head_dim, GROUP_BYTES // dtype.itemsize), round_up(head_dim_v, 32)
    config = ForwardConfig(dtype, out_dtype or dtype, *head_packs(group), softcap, paged, *sizes)
    bands, keys, held = _shape(config)
    return dataclasses.replace(
        config, bands=bands, tile_keys=keys, held_groups=min(held, config.groups)
    )


def _shape(config: ForwardConfig) -> tuple[int, int, int]:
    """(bands, keys, held groups): as much as the registers hold beside the output."""
    if config.fp8:
        return 1, 64 if config.head_dim_v <= 128 else 32, 0
    if config.head_dim <= 128 and config.head_dim_v <= 128 and not config.softcap:
        return (2, 64, 0 if config.paged else 2) if config.head_dim_v <= 64 else (2, 32, 0)
    return (1, 64, 8) if config.head_dim_v <= 128 else (1, 32, 4)
