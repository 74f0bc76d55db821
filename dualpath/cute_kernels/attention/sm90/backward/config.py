"""Tile shapes and pipeline depths of the Hopper backward kernel. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.attention.common.backward.config import (
    DQ_ACCUM_ROW_BYTES,
    CommonConfig,
    DqOrder,
    packed_heads_of,
)
from dualpath.cute_kernels.common.limits import HOPPER_TILE_BYTES, PANEL, ROW_BYTES
from dualpath.specs.attention import PLAIN, Features
from dualpath.specs.buffers import ceil_div, round_up

TILE_ROWS = 64
WARPGROUP_KEYS = 64
STATISTICS = 2 * TILE_ROWS  # Floats per tile: each row's LSE, then each row's delta.
DQ_WRITERS = 2  # Warps that add dQ panels to global memory. Each has its own staging buffer.


@dataclass(frozen=True)
class BackwardConfig(CommonConfig):
    """Everything that is fixed at compile time."""

    columns: int  # The MMAs leave out the rest of the last panel.
    columns_v: int
    kv_stages: int
    q_stages: int
    dout_stages: int
    ds_stages: int

    @property
    def warpgroups(self) -> int:
        """The number of consumers."""
        return max(self.tile_keys // WARPGROUP_KEYS, 2)

    @property
    def last_panel_is_half(self) -> bool:
        return 0 < self.columns % PANEL <= PANEL // 2

    @property
    def wide(self) -> bool:
        """dK and dV don't fit one warpgroup's registers, so each warpgroup holds one of them."""
        return self.tile_keys == WARPGROUP_KEYS

    @property
    def shares_a_panel(self) -> bool:
        """Two warpgroups have three panels of dQ between them."""
        return not self.wide and self.panels > 2

    @property
    def tight(self) -> bool:
        """dK and dV leave a warpgroup room for only one of S, dP and dQ at a time."""
        return self.warpgroups > 2 or self.shares_a_panel

    @property
    def loads_early(self) -> bool:
        """Registers have room for a step's LSEs and deltas while MMAs run."""
        return not (self.tight or self.softcap) and self.features == PLAIN

    @property
    def tile_bytes(self) -> int:
        key_side = self.kv_stages * (self.panels + self.panels_v) + self.ds_stages
        query_side = self.q_stages * self.panels + self.dout_stages * self.panels_v
        rest = DQ_WRITERS * TILE_ROWS * DQ_ACCUM_ROW_BYTES + 4 * self.q_stages * STATISTICS
        return ROW_BYTES * (key_side * self.tile_keys + query_side * TILE_ROWS) + rest


# Each entry has the stages of K and V, of Q, of dO and of dS. The best comes first.
_STAGES = ((2, 4, 4, 3), (2, 3, 3, 3), (1, 3, 3, 3), (1, 2, 2, 3), (1, 2, 2, 2), (1, 2, 1, 3))
_STAGES_OF_THREE = ((2, 2, 2, 2),)


@functools.cache
def choose(
    dtype: torch.dtype,
    head_dim: int,
    head_dim_v: int,
    group: int,
    softcap: bool,
    deterministic: bool,
    features: Features = PLAIN,
    many_keys: bool = False,
    wide_window: bool = True,
) -> BackwardConfig:
    """With `many_keys` to a query, the passes over dQ's accumulator are a small part of a call."""
    panels, panels_v = ceil_div(head_dim, PANEL), ceil_div(head_dim_v, PANEL)
    # The tight kernel makes dS from the rounded P, which lacks what a softcap or dropout needs. In
    # FP16 it would also underflow where dS does not.
    may_be_tight = dtype == torch.bfloat16 and not softcap and features == PLAIN
    wide = panels > (3 if may_be_tight else 2) or panels_v > 2
    # A small head's steps are too short for two warpgroups to fill each other's stalls. Under a
    # window, a third would add more masked scores than it saves.
    has_three = may_be_tight and wide_window and panels == panels_v == 1
    tile_keys = WARPGROUP_KEYS * (1 if wide else 3 if has_three else 2)
    columns, columns_v = (max(round_up(size, 16), PANEL) for size in (head_dim, head_dim_v))
    options = dtype, panels, panels_v, packed_heads_of(group), softcap, deterministic, features
    # Taking turns slows every step, most of all the wide kernel's. An ordered sum has them anyway.
    turns_pay = deterministic or not (many_keys or wide)
    # Waiting for a turn empties L1, through which the consumers read ranges and slopes. And with
    # ranges, counting a query tile's key tiles would take a pass over all of them in every step.
    rounds_dq = turns_pay and not (features.key_ranges or features.alibi)
    tiles = TILE_ROWS, tile_keys, DqOrder.SWIZZLED, rounds_dq, columns, columns_v
    candidates = (
        BackwardConfig(*options, *tiles, *stages)
        for stages in (_STAGES_OF_THREE if has_three else _STAGES)
    )
    return next(each for each in candidates if each.tile_bytes <= HOPPER_TILE_BYTES)
