"""Loads MXFP8 or NVFP4 operands and their scales into shared memory."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.common import block_scaled
from dualpath.cute_kernels.grouped_gemm.common.memory import Region
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.sm80 import stages as warp_mma
from dualpath.specs.scale_layout import TILE_BLOCKS


@dataclass(frozen=True)
class Panel(warp_mma.Panel):
    """If it is `transposed`, its elements are bytes."""

    @property
    def rows(self) -> int:
        return self.line_bytes if self.transposed else self.lines

    @property
    def row_bytes(self) -> int:
        return self.lines if self.transposed else self.line_bytes

    def read(self, stage: Int32, first: Int32, line: int, k_block: int, as_a: bool) -> list[Int32]:
        if not self.transposed:
            return super().read(stage, first, line, k_block, as_a)
        mine = self.offset(cute.arch.lane_idx(), first) ^ line
        words = ptx.ldmatrix_bytes_trans(stage + mine + 32 * k_block * self.row_bytes)
        return words if as_a else words[0::2] + words[1::2]


@dataclass(frozen=True)
class Stages(warp_mma.Stages):
    """Each word of a stage's scales is an array with the tokens' first, and then the features'."""

    @classmethod
    def panels(cls, config: Any) -> tuple[Panel, Panel]:
        across = config.order != "rows" and not config.storage.weights.transposes
        tokens = Panel(
            0, config.tokens, config.token_row_bytes, across and config.order == "gradient"
        )
        return tokens, Panel(tokens.end, config.features, config.weight_row_bytes, across)

    def scale_address(self, stage: Int32, word: int, line: Int32) -> Int32:
        lines = self.config.tokens + self.config.features
        return stage + self.weights.end + 4 * (word * lines + line)

    def _sources(self, tile: WorkTile) -> tuple[Region, Region]:
        return block_scaled.data_of(self.config, self.args, tile)

    def _start_scales(self, tile: WorkTile, step: Int32, target: Int32) -> None:
        """A step of less than a word copies all of that word."""
        config, thread = self.config, cute.arch.thread_idx()[0]
        first = divide(step * config.tile_k, TILE_BLOCKS * config.storage.weights.block)
        tokens, weights = block_scaled.scales_of(config, self.args, tile)

        def copy(scales: block_scaled.Scales, before: int) -> None:
            for word in range(config.scale_words):
                place = self.scale_address(self.of(step), word, before + thread)
                scales.copy_word(thread, first + word, place)

        when(thread < config.tokens, lambda: copy(tokens, 0))
        when(thread < config.features, lambda: copy(weights, config.tokens))
