"""Tile shapes of the warp-MMA backward kernel. Imports no DSL."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.attention.common.backward.config import (
    CommonConfig,
    DqOrder,
    packed_heads_of,
)
from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS, PANEL_BYTES
from dualpath.specs.attention import PLAIN, Features
from dualpath.specs.buffers import ceil_div, round_up

GROUP_WARPS = 4  # A block has a group of value warps and a group of key warps.
GROUP_THREADS = 32 * GROUP_WARPS
PANEL = PANEL_BYTES // 2
DQ_FEATURES = 32  # A warp computes dQ in tiles of this many features.
STATISTICS_BYTES = 4 * GROUP_THREADS  # Each value thread copies one float to a stage.
_OTHER_BYTES = 512  # These hold the work tiles.
# A thread's registers for its gradient, its scores and the held part of K or V. The rest are for
# operands, addresses and the softmax.
_KEY_REGISTERS, _VALUE_REGISTERS, _VALUE_REGISTERS_WITH_FEATURES = 192, 176, 144


@dataclass(frozen=True)
class BackwardConfig(CommonConfig):
    """Everything that is fixed at compile time."""

    packs: int  # Packs of query heads per KV head. With one, a step needs far fewer registers.
    head_dim: int  # Rounded up to what the warps can share evenly.
    head_dim_v: int
    m_tiles: int  # Tiles of 16 keys per warp. With two, each read of Q or dO serves four MMAs.
    slices: int  # Warps of a group that have the same keys, and take the panels in turn.
    stages: int  # Each holds a tile of Q and one of dO.
    held_k: int  # A value warp keeps this many of its features of K in registers.
    held_v: int  # A key warp does so with whole panels of V, and P and dS then take their place.

    @property
    def dq_rows(self) -> int:
        """Query rows in a warp's tile of dQ."""
        return min(self.tile_rows, 32)

    @property
    def slot_bytes(self) -> int:
        """The size of a warp's scores in FP32."""
        return 4 * self.m_tiles * MMA_ROWS * self.tile_rows

    @property
    def slots(self) -> int:
        """Each pair of warps has one for P and dS. With slices, each warp has one for its sums."""
        return GROUP_WARPS * (1 if self.slices == 1 else 3)

    @property
    def v_offset(self) -> int:
        """Where V starts among the slots, which must end before the panels that stay."""
        held = 2 * self.held_v * self.slices * self.tile_keys
        return max(self.slots * self.slot_bytes - held, 0)

    @property
    def shared_bytes(self) -> int:
        rows = self.tile_keys + self.stages * self.tile_rows
        tiles = rows * (self.panels + self.panels_v) * PANEL_BYTES
        return tiles + self.v_offset + self.stages * STATISTICS_BYTES + _OTHER_BYTES


@functools.cache
def choose(
    dtype: torch.dtype,
    head_dim: int,
    head_dim_v: int,
    group: int,
    softcap: bool,
    deterministic: bool,
    features: Features,
    shared_bytes: int,
    adds_vectors: bool,
) -> BackwardConfig:
    """A warp's keys give it up to 128 registers of gradient, and a step has the rows that fit."""
    largest = max(head_dim, head_dim_v)
    m_tiles, slices = (2, 1) if largest <= 128 else (1, 1) if largest <= 256 else (1, 2)
    multiple = DQ_FEATURES if slices == 1 else slices * PANEL
    size, size_v = round_up(head_dim, multiple), round_up(head_dim_v, multiple)
    panels, panels_v = ceil_div(size, PANEL), ceil_div(size_v, PANEL)

    def held(registers: int, gradient_size: int, most: int, unit: int) -> int:
        features = 4 * registers // m_tiles - 2 * gradient_size // slices
        return max(0, min(features // unit * unit, round_up(most // slices, unit)))

    def candidates() -> Iterator[BackwardConfig]:
        plain = features == PLAIN and not softcap
        for_values = _VALUE_REGISTERS if plain else _VALUE_REGISTERS_WITH_FEATURES
        for rows, stages in ((64, 2), (32, 2), (16, 2), (16, 1))[largest > 64 :]:
            scores = m_tiles * rows // 2
            yield BackwardConfig(
                dtype,
                panels,
                panels_v,
                packed_heads_of(group),
                softcap,
                deterministic,
                features,
                tile_rows=rows,
                tile_keys=GROUP_WARPS // slices * m_tiles * MMA_ROWS,
                dq_order=DqOrder.INTERLEAVED if adds_vectors else DqOrder.PLAIN,
                rounds_dq=False,
                packs=group // packed_heads_of(group),
                head_dim=size,
                head_dim_v=size_v,
                m_tiles=m_tiles,
                slices=slices,
                stages=stages,
                held_k=held(for_values - scores, size_v, size, 16),
                # A tile of dQ uses the registers of the scores, and may need more.
                held_v=held(_KEY_REGISTERS - max(scores, min(rows, 32)), size, size_v, PANEL),
            )

    return next(each for each in candidates() if each.shared_bytes <= shared_bytes)
