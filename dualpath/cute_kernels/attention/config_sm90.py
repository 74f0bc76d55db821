"""Tile shapes and pipeline depths of the Hopper forward kernel. Imports no DSL."""

import functools
import math
from dataclasses import dataclass

import torch

LARGEST_HEAD_DIM = 256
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
    staging_panels: int  # 64-column panels of output that a warp stages at once
    take_turns: bool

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
    # Beside the output, registers hold a tile's scores and the previous tile's weights.
    most_keys = {64: 128, 128: 128, 192: 96, 256: 64}[head_dim_v]
    candidates = (
        config(2, keys, q_slots=1, kv_slots=2, staging_panels=panels, take_turns=False)
        for keys in range(most_keys, 0, -32)
        for panels in range(head_dim_v // 64, 0, -1)
    )
    return next(candidate for candidate in candidates if candidate.tile_bytes <= _TILE_BYTES)
