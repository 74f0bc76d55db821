"""Tile shapes and pipeline depths of the Blackwell grouped GEMM. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.common.limits import BLACKWELL_TILE_BYTES
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, PANEL_BYTES, TmaTiling
from dualpath.specs.grouped_gemm import Storage
from dualpath.specs.scale_layout import TILE_BLOCKS, TILE_LINES

PAIR = 2  # Blocks with neighbouring features, which share each MMA.
TOKENS, TOKENS_WHEN_DECODING = 256, 128  # Decoded weights take half of tensor memory.
CHUNK_TOKENS = 64  # An MMA's width is a multiple of this, and the epilogue takes this many at once.
BOX_ROWS = 32  # Tokens per TMA box, for both loads and stores.
WEIGHT_BYTES = FEATURES * PANEL_BYTES  # A stage has one panel of weights.
ATOM_BYTES = TILE_LINES * TILE_BLOCKS
TOKEN_ATOMS = TOKENS // TILE_LINES
STAGING_BYTES = BOX_ROWS * 2 * FEATURES
DECODING_WARPGROUPS = 2  # Each decodes a slice of every step.
# With BlockFP8, two warpgroups keep the sums in registers, and take those of the other two.
PRODUCER_REGISTERS, SUM_REGISTERS = 48, 208
_LEAST_STAGING = 3


@dataclass(frozen=True)
class GemmConfig(TmaTiling):
    @property
    def box_rows(self) -> int:
        return BOX_ROWS

    @property
    def token_row_bytes(self) -> int:
        return 2 * self.tile_k if self.storage.decoded else PANEL_BYTES

    @property
    def token_panel_bytes(self) -> int:
        """A block has half of the tokens."""
        return self.tokens // PAIR * PANEL_BYTES

    @property
    def token_bytes(self) -> int:
        return self.tokens // PAIR * self.token_row_bytes

    @property
    def uses_tma(self) -> bool:
        """A weight gradient's transposed data has a row stride for each group, so it can't."""
        return self.order != "gradient" or self.storage.a is None or not self.storage.a.transposes

    @property
    def mn_major(self) -> tuple[bool, bool]:
        """Whether K runs down the panels of the weights, and of the tokens."""
        return self.order != "rows" and self.uses_tma, self.order == "gradient" and self.uses_tma

    @property
    def slice_k(self) -> int:
        """Elements of K that a warpgroup decodes at a time."""
        return self.tile_k // DECODING_WARPGROUPS

    @property
    def epilogue_warpgroups(self) -> int:
        return 2 if self.storage.fp8_mma else 1

    @property
    def helper_warpgroups(self) -> int:
        """These decode the weights, or else copy what TMA can't."""
        return DECODING_WARPGROUPS if self.storage.decoded else int(self.storage.a is not None)

    @property
    def scale_bytes(self) -> int:
        if self.storage.b is None:
            return 0
        return 4 * self.scale_words * (FEATURES + (0 if self.storage.decoded else self.tokens))

    @property
    def stage_bytes(self) -> int:
        return WEIGHT_BYTES + self.token_bytes + self.scale_bytes

    @property
    def staging_buffers(self) -> int:
        """Each of the epilogue's warpgroups has this many."""
        room = BLACKWELL_TILE_BYTES - self.stages * self.stage_bytes
        return room // (self.epilogue_warpgroups * STAGING_BYTES)


@functools.cache
def choose(dtype: torch.dtype, storage: Storage, order: str, per_feature: bool) -> GemmConfig:
    """The MMAs' width follows each tile's rows, so one configuration serves groups of any size."""
    tokens = TOKENS_WHEN_DECODING if storage.decoded else TOKENS
    # Where tokens run along a panel's rows, each block's half of them must be whole panels.
    row_multiple = tokens if order == "gradient" else CHUNK_TOKENS
    tiling = dtype, storage, order, per_feature, tokens, row_multiple
    config = functools.partial(
        GemmConfig, *tiling, tile_k=8 * PANEL_BYTES // storage.weight_bits, cluster=PAIR
    )
    one = config(stages=1)
    room = BLACKWELL_TILE_BYTES - _LEAST_STAGING * one.epilogue_warpgroups * STAGING_BYTES
    return config(stages=room // one.stage_bytes)
