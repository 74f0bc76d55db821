"""Tile shapes of the decode kernel. Imports no DSL."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS, PANEL_BYTES, ForwardConfig
from dualpath.specs.attention import Features
from dualpath.specs.buffers import round_up

MOST_SPLITS = 127  # With more, a split's number times a sequence's tiles could overflow.
STATE_WORDS = 8  # A row of a partial result ends in a sector with its `row_max` and `row_sum`.
SPAN_BYTES = 32
_MOST_WARPS = 4  # For each M tile. A short decode is faster when it spreads over more blocks.


@dataclass(frozen=True)
class DecodeConfig(ForwardConfig):
    """Every warp has all of the block's rows, and key tiles of its own."""

    cache_dtype: torch.dtype = torch.bfloat16
    stages: int = 3

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.cache_dtype

    @property
    def loading_warps(self) -> int:
        return 1

    @property
    def tile_rows(self) -> int:
        return self.m_tiles * MMA_ROWS

    @property
    def key_bytes(self) -> int:
        return self.tile_keys * self.panels * PANEL_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.key_bytes + self.tile_keys * self.panels_v * PANEL_BYTES

    @property
    def row_words(self) -> int:
        return self.head_dim_v + STATE_WORDS

    @property
    def warp_bytes(self) -> int:
        """A warp's stages later hold its partial result."""
        return max(self.stages * self.stage_bytes, 4 * self.tile_rows * self.row_words)


@functools.cache
def choose(
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    head_dim: int,
    head_dim_v: int,
    group: int,
    softcap: bool,
    paged: bool,
    features: Features,
    many_rows: bool,
    shared_bytes: int,
) -> DecodeConfig:
    head_dim, head_dim_v = round_up(head_dim, 32), round_up(head_dim_v, 32)
    m_tiles = 2 if many_rows and max(head_dim, head_dim_v) <= 128 else 1
    heads = max(n for n in range(1, m_tiles * MMA_ROWS + 1) if group % n == 0)
    config = DecodeConfig(
        dtype, dtype, math.gcd(heads, 16), heads, softcap, paged, features, head_dim, head_dim_v,
        tile_keys=32, m_tiles=m_tiles, q_register_blocks=head_dim // 32, cache_dtype=cache_dtype,
    )  # fmt: skip
    lacks_registers = m_tiles * max(head_dim, head_dim_v) > 128
    if lacks_registers or _MOST_WARPS * config.warp_bytes > shared_bytes:
        config = dataclasses.replace(config, tile_keys=16)
    warps = min(shared_bytes // config.warp_bytes, _MOST_WARPS * m_tiles)
    blocks = min(shared_bytes // (warps * config.warp_bytes), 2 // m_tiles)
    return dataclasses.replace(config, warps=warps, blocks_per_sm=blocks)
