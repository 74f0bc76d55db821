"""What every backward kernel is compiled for. Imports no DSL."""

import enum
import math
from dataclasses import dataclass

import torch

from dualpath.specs.attention import Features

DQ_ACCUM_ROW_BYTES = 64 * 4  # dQ is accumulated in FP32, in panels of 64 columns.


class DqOrder(enum.Enum):
    """How a row of dQ's accumulator is arranged. Each kernel has the order that it adds fastest."""

    PLAIN = enum.auto()
    SWIZZLED = enum.auto()  # Chunks of eight columns lie as `scratch.chunk_offset` says.
    INTERLEAVED = enum.auto()  # Within every 32 columns, column g + 8 i lies at 4 g + i.


@dataclass(frozen=True)
class CommonConfig:
    dtype: torch.dtype
    panels: int  # Panels of 64 columns in Q and K. The true size is padded with zeros.
    panels_v: int
    packed_heads: int
    softcap: bool
    deterministic: bool  # Key tiles add to a dQ tile in order, so its bits don't depend on timing.
    features: Features
    tile_rows: int  # Pairs of a token and a query head in one step.
    tile_keys: int
    dq_order: DqOrder
    rounds_dq: bool  # The main kernel also starts and rounds dQ's sums, which saves two passes.

    @property
    def last_panel_is_half(self) -> bool:
        """Whether dQ's accumulator has only 32 columns in its last panel."""
        return False

    @property
    def semaphore_bytes(self) -> int:
        return 8 if self.rounds_dq else 4 * self.deterministic

    @property
    def fp8(self) -> bool:
        return False

    @property
    def tile_tokens(self) -> int:
        return self.tile_rows // self.packed_heads


def packed_heads_of(group: int) -> int:
    """Returns how many query heads of one KV head share a step."""
    return math.gcd(group, 16)
