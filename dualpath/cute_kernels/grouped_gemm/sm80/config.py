"""Tile shapes of the warp-MMA grouped GEMM. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.grouped_gemm.common.config import Tiling
from dualpath.runtime.architectures import ADA
from dualpath.specs.grouped_gemm import Storage

WARPS = 8
THREADS = 32 * WARPS
MMA_ROWS = 16  # Rows of one `mma.sync`, and so of an M tile.
CLAIM_BYTES = 16
HEIGHTS = (32, 128)


@dataclass(frozen=True)
class GemmConfig(Tiling):
    features: int
    warps_down: int  # These warps interleave their M tiles, so that a short tile loads them evenly.

    @property
    def warp_features(self) -> int:
        return self.features * self.warps_down // WARPS

    def m_tiles(self, rows: int) -> int:
        """Returns each warp's number of M tiles in a tile of `rows`."""
        return rows // (MMA_ROWS * self.warps_down)

    @property
    def feature_scales(self) -> int:
        """BlockFP8 weight scales per stage. A warp copies no fewer than 32."""
        return self.features if self.scale_per_feature else 32

    @property
    def scale_bytes(self) -> int:
        if self.storage.fp8_mma:
            return 4 * (self.tokens + self.feature_scales)
        return 4 * self.features * self.scale_words if self.storage.decoded else 0

    @property
    def stage_bytes(self) -> int:
        operands = self.tokens * self.token_row_bytes + self.features * self.weight_row_bytes
        return operands + self.scale_bytes

    @property
    def stages(self) -> int:
        """Every GPU gets as many stages as the smallest one holds."""
        return (ADA.shared_bytes - CLAIM_BYTES) // self.stage_bytes


@functools.cache
def choose(
    dtype: torch.dtype, storage: Storage, order: str, per_feature: bool, tokens: int
) -> GemmConfig:
    config = functools.partial(GemmConfig, dtype, storage, order, per_feature)
    if order == "gradient" and storage.fp8_mma:
        return config(128, 128, tile_k=128, features=128, warps_down=2)
    if order == "gradient":
        return config(128, 128, tile_k=32, features=256, warps_down=2)
    if tokens == 32:
        tile_k = 64 if storage.b is None else 128
        features = 256 if storage.decoded and storage.weight_bits == 8 else 128
        return config(32, 16, tile_k, features, warps_down=1)
    if storage.fp8_mma:
        return config(128, 32, tile_k=128, features=128, warps_down=2)
    if storage.decoded:  # With one warp down, no two warps decode the same weights.
        return config(128, 32, tile_k=64, features=256, warps_down=1)
    return config(128, 32, tile_k=32, features=256, warps_down=2)
