"""What every grouped GEMM kernel fixes at compile time. Imports no DSL.

A work tile is some columns of the result, called features, by up to `tokens` rows of one group. In
a weight gradient a group's rows are K instead, and `tokens` counts rows of the gradient.
"""

from dataclasses import dataclass

import torch

from dualpath.cute_kernels.common.limits import ROW_BYTES
from dualpath.specs.grouped_gemm import Storage

FEATURES = 128  # Features per block, in the kernels that have a `TmaTiling`.
PANEL_BYTES = ROW_BYTES


@dataclass(frozen=True)
class Tiling:
    dtype: torch.dtype
    storage: Storage
    # With "rows" the weights are contiguous along K, and with "columns" along N. With "gradient"
    # neither operand is contiguous along K.
    order: str
    scale_per_feature: bool  # Whether a tile of BlockFP8 weights has more than one scale per step.
    tokens: int
    row_multiple: int  # A tile's MMAs cover its rows rounded up to a multiple of this.
    tile_k: int  # Elements of K per stage.

    @property
    def token_row_bytes(self) -> int:
        """Bytes per token in a stage."""
        return self.tile_k * (1 if self.storage.fp8_mma else 2)

    @property
    def weight_row_bytes(self) -> int:
        """Bytes per feature in a stage."""
        return self.tile_k * self.storage.weight_bits // 8

    @property
    def scale_words(self) -> int:
        """32-bit words of scales per feature in a stage, for weights that are decoded."""
        weights = self.storage.weights
        return -(-self.tile_k * weights.scale_bytes // (4 * weights.block))


@dataclass(frozen=True)
class TmaTiling(Tiling):
    """What the Hopper and Blackwell kernels add, for their pipelines of TMA copies."""

    stages: int
    cluster: int = 1  # Blocks with neighbouring features, which share their tokens.

    @property
    def box_rows(self) -> int:
        """Tokens per TMA box, for both loads and stores."""
        raise NotImplementedError
