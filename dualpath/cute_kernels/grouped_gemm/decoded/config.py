"""Tile shapes of the GEMM that decodes both operands. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.grouped_gemm.sm80.config import WARPS, GemmConfig
from dualpath.specs.grouped_gemm import Storage


@dataclass(frozen=True)
class DecodedConfig(GemmConfig):
    """A stage holds both operands as BF16, whatever the result's type."""

    wgmma: bool

    @property
    def stage_bytes(self) -> int:
        return (self.tokens + self.features) * 2 * self.tile_k

    @property
    def stages(self) -> int:
        """One is written while one is multiplied. A wgmma may still be reading a third."""
        return 3 if self.wgmma else 2


@functools.cache
def choose(
    dtype: torch.dtype, storage: Storage, order: str, per_feature: bool, wgmma: bool
) -> DecodedConfig:
    shape = dict(tokens=128, row_multiple=128, tile_k=64, features=256)
    warps_down = WARPS if wgmma else 2
    return DecodedConfig(
        dtype, storage, order, per_feature, **shape, warps_down=warps_down, wgmma=wgmma
    )
