"""Tile shapes and pipeline depths of the Blackwell grouped GEMM. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.common.limits import BLACKWELL_TILE_BYTES
from dualpath.cute_kernels.grouped_gemm.sm90 import config as hopper
from dualpath.cute_kernels.grouped_gemm.sm90.config import FEATURES, PANEL_BYTES
from dualpath.specs.grouped_gemm import Storage
from dualpath.specs.scale_layout import TILE_BLOCKS, TILE_LINES

PAIR = 2  # Blocks with neighbouring features, which share each MMA.
TOKENS = 256
CHUNK_TOKENS = 64  # An MMA's width is a multiple of this, and the epilogue takes this many at once.
BOX_ROWS = 32  # Tokens per TMA box, for both loads and stores.
OPERAND_BYTES = FEATURES * PANEL_BYTES  # A stage has this much of weights, and as much of tokens.
ATOM_BYTES = TILE_LINES * TILE_BLOCKS
TOKEN_ATOMS = TOKENS // TILE_LINES
STAGING_BYTES = BOX_ROWS * 2 * FEATURES
_LEAST_STAGING = 3


@dataclass(frozen=True)
class GemmConfig(hopper.GemmConfig):
    @property
    def box_rows(self) -> int:
        return BOX_ROWS

    @property
    def scaled(self) -> bool:
        return self.storage.block_scaled

    @property
    def uses_tma(self) -> bool:
        """Transposed data has a row stride for each group, which no one TMA descriptor can."""
        return not (self.order == "gradient" and self.scaled and self.storage.weights.transposes)

    @property
    def mn_major(self) -> tuple[bool, bool]:
        """Whether K runs down the panels of the weights, and of the tokens."""
        transposed = self.scaled and self.storage.weights.transposes
        return self.order != "rows" and not transposed, self.order == "gradient" and not transposed

    @property
    def atoms(self) -> int:
        """Atoms of scales per stage. Those of the weights come first."""
        return self.scale_words * (1 + TOKEN_ATOMS) if self.scaled else 0

    @property
    def stage_bytes(self) -> int:
        return 2 * OPERAND_BYTES + self.atoms * ATOM_BYTES

    @property
    def staging_buffers(self) -> int:
        return (BLACKWELL_TILE_BYTES - self.stages * self.stage_bytes) // STAGING_BYTES


@functools.cache
def choose(dtype: torch.dtype, storage: Storage, order: str, per_feature: bool) -> GemmConfig:
    """The MMAs' width follows each tile's rows, so one configuration serves groups of any size."""
    # Where tokens run along a panel's rows, each block's half of them must be whole panels.
    row_multiple = TOKENS if order == "gradient" else CHUNK_TOKENS
    tiling = dtype, storage, order, per_feature, TOKENS, row_multiple
    config = functools.partial(
        GemmConfig, *tiling, tile_k=8 * PANEL_BYTES // storage.weight_bits, cluster=PAIR
    )
    room = BLACKWELL_TILE_BYTES - _LEAST_STAGING * STAGING_BYTES
    return config(stages=room // config(stages=1).stage_bytes)
