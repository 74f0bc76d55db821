"""Tile shapes and pipeline depths of the Hopper backward kernel. Imports no DSL."""

import functools
import math
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.common.limits import HOPPER_TILE_BYTES

TILE_ROWS = 64  # (token, query head) pairs in a step
WARPGROUP_KEYS = 64
SUM_ROW_BYTES = 64 * 4  # dQ is summed in FP32, in panels of 64 columns
STATISTICS = 2 * TILE_ROWS  # floats per tile: each row's LSE, then each row's delta
WRITERS = 2  # warps that add dQ panels to global memory, each from a staging buffer of its own


@dataclass(frozen=True)
class BackwardConfig:
    """Everything that is fixed at compile time."""

    dtype: torch.dtype
    panels: int  # of 64 columns in Q and K; TMA pads the true size with zeros
    panels_v: int
    packed_heads: int
    softcap: bool
    ordered: bool  # key tiles add to a dQ tile in turn, so its bits don't depend on timing
    kv_slots: int
    q_slots: int
    dout_slots: int
    dscore_slots: int

    @property
    def wide(self) -> bool:
        """dK and dV don't fit one warpgroup's registers, so each warpgroup holds one of them."""
        return max(self.panels, self.panels_v) > 2

    @property
    def tile_keys(self) -> int:
        return WARPGROUP_KEYS * (1 if self.wide else 2)

    @property
    def tile_tokens(self) -> int:
        return TILE_ROWS // self.packed_heads

    @property
    def tile_bytes(self) -> int:
        key_side = self.kv_slots * (self.panels + self.panels_v) + self.dscore_slots
        query_side = self.q_slots * self.panels + self.dout_slots * self.panels_v
        rest = WRITERS * TILE_ROWS * SUM_ROW_BYTES + 4 * self.q_slots * STATISTICS
        return 128 * (key_side * self.tile_keys + query_side * TILE_ROWS) + rest


# (K and V, Q, dO, dS), best first.
_SLOTS = ((2, 4, 4, 3), (2, 3, 3, 3), (1, 3, 3, 3), (1, 2, 2, 3), (1, 2, 1, 3))


@functools.cache
def choose(
    dtype: torch.dtype, head_dim: int, head_dim_v: int, group: int, softcap: bool, ordered: bool
) -> BackwardConfig:
    panels = (-(-head_dim // 64), -(-head_dim_v // 64))
    candidates = (
        BackwardConfig(dtype, *panels, math.gcd(group, 16), softcap, ordered, *slots)
        for slots in _SLOTS
    )
    return next(each for each in candidates if each.tile_bytes <= HOPPER_TILE_BYTES)
