"""What every grouped GEMM kernel fixes at compile time. Imports no DSL.

A tile is some columns of the result, its features, by up to `tokens` rows of one group. In a weight
gradient the groups' rows are the depth instead, and `tokens` counts rows of the gradient.
"""

from dataclasses import dataclass

import torch

from dualpath.specs.grouped_gemm import Storage


@dataclass(frozen=True)
class Tiling:
    dtype: torch.dtype
    storage: Storage
    # "rows": the weights are contiguous along K. "columns": along N. "gradient": both operands are.
    order: str
    scale_per_feature: bool  # BlockFP8: a tile of weights has more than one scale a step
    tokens: int
    granule: int  # a tile's products cover its rows rounded up to this
    depth: int  # elements of K in a stage

    @property
    def token_row_bytes(self) -> int:
        """Of one token in a stage."""
        return self.depth * (1 if self.storage.fp8_mma else 2)

    @property
    def weight_row_bytes(self) -> int:
        """Of one feature in a stage."""
        return self.depth * self.storage.weight_bits // 8

    @property
    def scale_words(self) -> int:
        """32-bit words of MXFP8 or NVFP4 scales that one feature has in a stage."""
        return -(-self.depth // (4 * self.storage.weights.block))
