"""Tile shapes and pipeline depths of the Hopper forward kernel. Imports no DSL."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

WARPGROUP_ROWS = 64
# Of Hopper's 227 KiB per block; barriers and unit records take the rest.
_TILE_BYTES = 226 * 1024


@dataclass(frozen=True)
class ForwardConfig:
    """Everything that is fixed at compile time."""

    dtype: torch.dtype
    head_dim: int  # a multiple of 32; TMA pads the true size with zeros
    head_dim_v: int  # a multiple of 64
    packed_heads: int  # query heads of one KV head that share a tile
    softcap: bool
    warpgroups: int
    tile_keys: int
    q_slots: int  # per warpgroup. With two, a unit starts while the one before it ends.
    kv_slots: int
    staging_panels: int  # 64-column panels of output staged for TMA; 0: store from registers
    take_turns: bool
    overlap: bool = True
    late_correction: bool = True
    cache_bytes: int = 24 << 20
    lookahead_tiles: int = 3

    @property
    def tile_rows(self) -> int:
        return WARPGROUP_ROWS * self.warpgroups

    @property
    def panels(self) -> int:
        return -(-self.head_dim // 64)

    @property
    def panels_v(self) -> int:
        return self.head_dim_v // 64

    @property
    def tile_bytes(self) -> int:
        query_side = self.tile_rows * (self.q_slots * self.panels + self.staging_panels)
        return 128 * (query_side + self.kv_slots * self.tile_keys * (self.panels + self.panels_v))


@functools.cache
def choose(
    dtype: torch.dtype, head_dim: int, head_dim_v: int, group: int, softcap: bool
) -> ForwardConfig:
    head_dim, head_dim_v = -(-head_dim // 32) * 32, -(-head_dim_v // 64) * 64
    config = functools.partial(
        ForwardConfig, dtype, head_dim, head_dim_v, math.gcd(group, 16), softcap
    )
    if max(head_dim, head_dim_v) <= 64:
        return config(3, 96, q_slots=3, kv_slots=5, staging_panels=1, take_turns=True)
    if max(head_dim, head_dim_v) <= 128:
        return config(
            2, 128, q_slots=2, kv_slots=2, staging_panels=head_dim_v // 64, take_turns=True
        )
    tile_keys = 128 if head_dim <= 192 and head_dim_v <= 128 else 80
    wide = config(2, tile_keys, q_slots=1, kv_slots=2, staging_panels=0, take_turns=False)
    spare_panels = (_TILE_BYTES - wide.tile_bytes) // (128 * wide.tile_rows)
    return dataclasses.replace(wide, staging_panels=min(spare_panels, wide.panels_v))
