"""Tile shapes of the block-scaled warp-MMA grouped GEMM. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.grouped_gemm.sm80 import config as warp_mma
from dualpath.specs.grouped_gemm import Storage


@dataclass(frozen=True)
class GemmConfig(warp_mma.GemmConfig):
    @property
    def token_row_bytes(self) -> int:
        return self.weight_row_bytes

    @property
    def scale_bytes(self) -> int:
        return 4 * self.scale_words * (self.tokens + self.features)


@functools.cache
def choose(
    dtype: torch.dtype, storage: Storage, order: str, per_feature: bool, tokens: int
) -> GemmConfig:
    config = functools.partial(GemmConfig, dtype, storage, order, per_feature)
    per_byte = storage.weights.per_byte
    if order == "gradient":
        return config(128, 128, tile_k=64 * per_byte, features=256, warps_down=2)
    if tokens == 32:
        return config(32, 16, tile_k=128 * per_byte, features=128, warps_down=1)
    return config(128, 32, tile_k=64 * per_byte, features=256, warps_down=2)
