"""Tile shapes of the warp-MMA forward kernel. Imports no DSL."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from dualpath.specs.attention import PLAIN, Features
from dualpath.specs.attention_metadata import head_packs
from dualpath.specs.buffers import round_up

LARGEST_HEAD_DIM = 256
MMA_ROWS = 16  # Rows of one `mma.sync`, and so of an M tile.
PANEL_BYTES = 128  # The width of a panel of K or V in shared memory.
FEATURE_BLOCK_BYTES = 64  # The bytes of a query or key that a row's four lanes read at once.
SPLIT_M_TILES = 4  # The most M tiles that a KV split can have.
# A block's shared memory beside its tiles: work tiles, and 1 KiB that the driver keeps.
_OTHER_BYTES = 1024 + 512


@dataclass(frozen=True)
class ForwardConfig:
    """Everything that is fixed at compile time."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    narrow_heads: int  # Query heads of one KV head that may share a tile. See `Packing`.
    wide_heads: int
    softcap: bool
    paged: bool
    features: Features
    head_dim: int  # Rounded up to whole feature blocks. The true size is padded with zeros.
    head_dim_v: int  # Rounded up to a multiple of 32.
    tile_keys: int = 64
    m_tiles: int = 1  # M tiles per warp. With two, each read of K or V serves two MMAs.
    q_register_blocks: int = 0  # Feature blocks of Q in registers. The rest are in shared memory.
    warps: int = 4
    blocks_per_sm: int = 2  # With two, one block's softmax overlaps the other's MMAs.

    @property
    def fp8(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def loading_warps(self) -> int:
        """How many warps share a tile of keys."""
        return self.warps

    @property
    def tile_rows(self) -> int:
        return self.warps * self.m_tiles * MMA_ROWS

    @property
    def feature_blocks(self) -> int:
        return self.head_dim * self.dtype.itemsize // FEATURE_BLOCK_BYTES

    @property
    def panels(self) -> int:
        return -(-self.head_dim * self.kv_dtype.itemsize // PANEL_BYTES)

    @property
    def panels_v(self) -> int:
        return -(-self.head_dim_v * self.kv_dtype.itemsize // PANEL_BYTES)

    @property
    def query_bytes(self) -> int:
        return self.tile_rows * (self.feature_blocks - self.q_register_blocks) * FEATURE_BLOCK_BYTES

    @property
    def shared_bytes(self) -> int:
        """Shared memory that all the blocks of a multiprocessor take together."""
        keys_and_values = self.tile_keys * (self.panels + self.panels_v) * PANEL_BYTES
        return self.blocks_per_sm * (self.query_bytes + keys_and_values + _OTHER_BYTES)

    @property
    def split_slot_words(self) -> int:
        """Words per split-KV slot: each M tile's counters, and each thread's output and state."""
        return SPLIT_M_TILES * (2 + 32 * (self.head_dim_v // 2 + 4))


@functools.cache
def choose(
    dtype: torch.dtype,
    head_dim: int,
    head_dim_v: int,
    group: int,
    softcap: bool,
    out_dtype: torch.dtype | None = None,
    paged: bool = False,
    features: Features = PLAIN,
) -> ForwardConfig:
    """Every GPU gets the same tiles: two blocks fit the smallest multiprocessor's 100 KiB."""
    sizes = round_up(head_dim, FEATURE_BLOCK_BYTES // dtype.itemsize), round_up(head_dim_v, 32)
    narrow, wide = head_packs(group)
    out_dtype = out_dtype or dtype
    config = ForwardConfig(dtype, out_dtype, narrow, wide, softcap, paged, features, *sizes)
    m_tiles, keys, register_blocks = _shape(config)
    return dataclasses.replace(
        config,
        m_tiles=m_tiles,
        tile_keys=keys,
        q_register_blocks=min(register_blocks, config.feature_blocks),
    )


def _shape(config: ForwardConfig) -> tuple[int, int, int]:
    """Returns the most M tiles, keys and Q feature blocks that fit in registers with the output."""
    if config.fp8:
        return 1, 64 if config.head_dim_v <= 128 else 32, 0
    plain = not config.softcap and config.features == PLAIN
    if config.head_dim <= 128 and config.head_dim_v <= 128 and plain:
        return (2, 64, 0 if config.paged else 2) if config.head_dim_v <= 64 else (2, 32, 0)
    return (1, 64, 8) if config.head_dim_v <= 128 else (1, 32, 4)
