"""Tile shapes of the streaming GEMM. Imports no DSL.

A *token tile* is up to `TOKENS` rows of one group. It passes over the group's weights in *steps* of
16 KiB, or 32 with wgmma: along K for one *feature tile*, and then for the next.
"""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.grouped_gemm.common.config import Tiling
from dualpath.cute_kernels.grouped_gemm.sm80.config import MMA_ROWS, THREADS, WARPS
from dualpath.runtime.architectures import AMPERE
from dualpath.specs.buffers import round_up
from dualpath.specs.grouped_gemm import Storage

TOKENS = 64
MOST_GROUPS = 1024
FINISH_THREADS = 128  # So few fit in the registers that the GEMM leaves, and can start early.
FINISH_FEATURES = 4  # Each thread of a kernel that finishes the sums takes this many.

L2_LINE_BYTES = 256  # A copy brings this much of its row to L2, since DRAM is slow on short reads.
_PREFETCHED_BYTES = 64 << 10  # More would slow the previous kernel's last reads.
_MOST_STAGES = 6
_TABLE_BYTES = 1024


@dataclass(frozen=True)
class StreamConfig(Tiling):
    features: int
    heights: tuple[int, ...]  # A token tile takes the main loop of the first that holds it.
    pipeline_bytes: int
    wgmma: bool

    @property
    def m_tiles(self) -> int:
        """Each warp has this many, of features."""
        return self.features // (WARPS * MMA_ROWS)

    @property
    def rows_per_copy(self) -> int:
        """The tokens that the block covers when each thread copies 16 bytes."""
        return 16 * THREADS // self.token_row_bytes

    @property
    def scale_bytes(self) -> int:
        return 4 * self.features * self.scale_words if self.storage.decoded else 0

    @property
    def prefetched_steps(self) -> int:
        return _PREFETCHED_BYTES // (self.features * self.weight_row_bytes)

    @property
    def unfinished(self) -> "StreamConfig":
        """It lacks what only the kernel that finishes the sums needs."""
        return dataclasses.replace(self, storage=Storage(b=self.storage.b))

    def stage_bytes(self, height: int) -> int:
        tokens = round_up(height, self.rows_per_copy) * self.token_row_bytes
        return self.features * self.weight_row_bytes + self.scale_bytes + tokens

    def stages(self, height: int) -> int:
        return min(self.pipeline_bytes // self.stage_bytes(height), _MOST_STAGES)


@functools.cache
def choose(
    dtype: torch.dtype, storage: Storage, by_column: bool, shared_bytes: int, wgmma: bool
) -> StreamConfig:
    """A block takes over half of the shared memory, so that no multiprocessor gets two.

    Where there is more than on Ampere, the rest stays L1, which holds the next steps' scales.
    """
    # Two M tiles share each load of tokens, which decoded weights need more often per byte.
    features, row_bytes = (256, 128 if wgmma else 64) if storage.decoded else (128, 128)
    # 4-bit weights arrive so fast that the MMAs of even a few absent tokens cost time.
    heights = (*range(8, 49, 8), TOKENS) if storage.weight_bits == 4 else (16, 32, 48, TOKENS)
    return StreamConfig(
        dtype,
        storage,
        order="columns" if by_column else "rows",
        scale_per_feature=True,
        tokens=TOKENS,
        row_multiple=heights[0],
        tile_k=8 * row_bytes // storage.weight_bits,
        features=features,
        heights=heights,
        pipeline_bytes=min(shared_bytes, AMPERE.shared_bytes) - _TABLE_BYTES,
        wgmma=wgmma,
    )
