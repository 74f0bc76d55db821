"""Tile shapes and pipeline depths of the Hopper grouped GEMM. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, TmaTiling
from dualpath.specs.activations import Activation
from dualpath.specs.grouped_gemm import Storage

WARPGROUPS = 2  # This counts only the consumers.
WARPGROUP_FEATURES = FEATURES // WARPGROUPS
TENSOR_MAP_BYTES = 128
HEIGHTS = (32, 128, 256)


@dataclass(frozen=True)
class GemmConfig(TmaTiling):
    @property
    def registers(self) -> tuple[int, int]:
        """Those of a producer's thread and of a consumer's, which may have to hold scales."""
        return (24, 240) if self.storage.fp8_mma and self.order == "gradient" else (40, 232)

    @property
    def box_rows(self) -> int:
        return min(2 * self.row_multiple, self.tokens // 2, 64)


@dataclass(frozen=True)
class GateConfig:
    gemm: GemmConfig
    activation: Activation
    companion: bool

    @property
    def parts(self) -> int:
        """The runs of features in a block's tile: gates and linear operands, or one of pairs."""
        return 1 if self.activation.interleave == 1 else 2


@functools.cache
def choose(
    dtype: torch.dtype, storage: Storage, order: str, per_feature: bool, tokens: int
) -> GemmConfig:
    """Fewer `tokens` leave more room for weights in flight. Not every kind has a choice."""
    config = functools.partial(GemmConfig, dtype, storage, order, per_feature)
    if storage.fp8_mma:
        return config(256, 128, tile_k=128, stages=4, cluster=2)
    if order == "gradient":
        return config(256, 256, tile_k=64, stages=4, cluster=2)
    if tokens == 32:
        tile_k, stages = {16: (128, 5), 8: (256, 4), 4: (256, 6)}[storage.weight_bits]
        return config(32, 16, tile_k, stages)
    if tokens == 128 and storage.decoded:
        return config(128, 32, tile_k=128, stages=4)
    if tokens == 128:
        return config(128, 32, tile_k=64, stages=6, cluster=2)
    return config(256, 32, tile_k=64, stages=5 if storage.weight_bits == 4 else 4, cluster=2)
