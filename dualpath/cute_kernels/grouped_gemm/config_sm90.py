"""Tile shapes and pipeline depths of the Hopper grouped GEMM. Imports no DSL.

A tile is `FEATURES` columns of the result by up to `tokens` rows of one group. In a weight gradient
the groups' rows are the depth instead, and `tokens` counts rows of the gradient.
"""

import functools
from dataclasses import dataclass

import torch

from dualpath.specs.grouped_gemm import BLOCKS, Storage

WARPGROUPS, WARPGROUP_FEATURES = 2, 64  # for the maths
FEATURES = WARPGROUPS * WARPGROUP_FEATURES
LOADER_REGISTERS, MATHS_REGISTERS = 40, 232
PANEL_BYTES = 128  # of a row, in one swizzle atom


@dataclass(frozen=True)
class GemmConfig:
    """Everything that is fixed at compile time."""

    dtype: torch.dtype
    storage: Storage
    # "rows": the weights are contiguous along K. "columns": along N. "gradient": both operands are.
    order: str
    tokens: int
    granule: int  # a tile's products cover its rows rounded up to this
    depth: int  # elements of K in a stage
    stages: int
    cluster: int = 1  # blocks with neighbouring features, which share the loading of tokens
    scale_per_feature: bool = False  # BlockFP8: a tile of weights has more than one scale a step

    @property
    def box_rows(self) -> int:
        """Tokens move this many at a time, in and out."""
        return min(2 * self.granule, self.tokens // 2, 64)

    @property
    def token_row_bytes(self) -> int:
        """Of one token in a stage."""
        return self.depth * (1 if self.storage.block_fp8 else 2)

    @property
    def weight_row_bytes(self) -> int:
        """Of one feature in a stage."""
        return self.depth * {"plain": 16, "nvfp4": 4}.get(self.storage.weights, 8) // 8

    @property
    def scale_words(self) -> int:
        """32-bit words of MXFP8 or NVFP4 scales that one feature has in a stage."""
        return -(-self.depth // (4 * BLOCKS[self.storage.weights]))


@functools.cache
def choose(
    dtype: torch.dtype, storage: Storage, order: str, tokens: int, per_feature: bool
) -> GemmConfig:
    """Room for fewer `tokens` leaves more for weights on their way. Not every kind has a choice."""
    config = functools.partial(GemmConfig, dtype, storage, order)
    if storage.block_fp8:
        return config(256, 128, depth=128, stages=4, cluster=2, scale_per_feature=per_feature)
    if order == "gradient":
        return config(256, 256, depth=64, stages=4, cluster=2)
    if tokens == 32:
        depth, stages = {"plain": (128, 5), "mxfp8": (256, 4), "nvfp4": (256, 6)}[storage.weights]
        return config(32, 16, depth, stages)
    if tokens == 128 and storage.decoded:
        return config(128, 32, depth=128, stages=4)
    if tokens == 128:
        return config(128, 32, depth=64, stages=6, cluster=2)
    return config(256, 32, depth=64, stages=5 if storage.weights == "nvfp4" else 4, cluster=2)
