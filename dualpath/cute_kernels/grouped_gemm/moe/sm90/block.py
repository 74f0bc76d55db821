"""What the warps of a block that gathers rows share."""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES
from dualpath.cute_kernels.grouped_gemm.common.memory import Buffers
from dualpath.cute_kernels.grouped_gemm.common.scheduler import TileScheduler, WorkTile
from dualpath.cute_kernels.grouped_gemm.common.tma_block import TILE_STAGES, out_box
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Hidden, Routing
from dualpath.cute_kernels.grouped_gemm.moe.common.gate import Gate
from dualpath.cute_kernels.grouped_gemm.moe.sm90.config import STRIPS, GateConfig
from dualpath.cute_kernels.grouped_gemm.sm90.block import TILE_BYTES, Block
from dualpath.cute_kernels.grouped_gemm.sm90.config import (
    WARPGROUP_FEATURES,
    WARPGROUPS,
    GemmConfig,
)

LOADERS = 2  # These warps gather.


@dataclass(frozen=True)
class GatherBlock(Block):
    routing: Routing
    hidden: Hidden
    copies: Pipeline  # Its full barriers complete when a stage's `cp.async` copies have landed.

    @classmethod
    def of(
        cls, config: Any, args: Arguments, descriptors: Any, routing: Routing, hidden: Hidden
    ) -> Any:
        shared, (features, staging) = cutlass.memory.SmemAllocator(), cls._sizes(config)
        buffers = functools.partial(Buffers.allocate, shared)
        scale_words = features * config.scale_words if config.storage.decoded else 0
        return cls(
            config=config,
            args=args,
            descriptors=descriptors,
            tokens=buffers(config.stages, config.tokens * config.token_row_bytes),
            weights=buffers(config.stages, features * config.weight_row_bytes),
            staging=buffers(WARPGROUPS, staging),
            scales=buffers(config.stages, 4 * scale_words, 16),
            tiles=buffers(TILE_STAGES, TILE_BYTES, 16),
            pipeline=Pipeline.allocate(shared, config.stages),
            tile_pipeline=Pipeline.allocate(shared, TILE_STAGES),
            claim_barrier=shared.allocate_array(Int64, 1),
            routing=routing,
            hidden=hidden,
            copies=Pipeline.allocate(shared, config.stages),
        )

    @staticmethod
    def _sizes(config: GemmConfig) -> tuple[int, int]:
        """Returns a tile's features, and each consumer warpgroup's bytes of staging."""
        return FEATURES, 2 * out_box(config).bytes

    def initialize(self) -> None:
        """A stage is full after its TMA copies and the relay warp's arrival."""
        cluster, consumer_warps = self.config.cluster, 4 * WARPGROUPS
        self.pipeline.initialize(cluster * consumer_warps, 2)
        self.copies.initialize(1, 32 * LOADERS)
        self.tile_pipeline.initialize(cluster * (consumer_warps + LOADERS + 1))
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()


@dataclass(frozen=True)
class GateBlock(GatherBlock):
    """A cluster divides a work tile's tokens. Each consumer warpgroup has two panels of weights."""

    config: GateConfig

    @staticmethod
    def _sizes(config: Any) -> tuple[int, int]:
        return STRIPS * FEATURES, config.staging_bytes

    @property
    def gate(self) -> Gate:
        return Gate(self.config.activation, self.config.dtype)

    def scheduler(self) -> TileScheduler:
        config, cluster = self.config, self.config.cluster
        heights = cluster * config.tokens, cluster * config.row_multiple
        return TileScheduler(self.args, *heights, STRIPS * FEATURES, gradient=False)

    def own_share(self, tile: WorkTile) -> WorkTile:
        config = self.config
        if config.cluster == 1:
            return tile
        share = divide_up(tile.rows, config.cluster * config.row_multiple) * config.row_multiple
        rows = cutlass.min(tile.rows - self.rank * share, share)
        return tile._replace(row=tile.row + self.rank * share, rows=rows)

    def first_hidden(self, tile: WorkTile, warpgroup: Any) -> Int32:
        """Returns the first hidden feature of a consumer warpgroup."""
        if self.config.backward:
            return tile.feature + warpgroup * FEATURES
        return divide(tile.feature, 2) + warpgroup * WARPGROUP_FEATURES

    def strip_feature(self, tile: WorkTile, strip: Any) -> Int32:
        """Returns a strip's first row of the weights."""
        if not self.config.strips_are_operands:
            return tile.feature + strip * FEATURES
        gate, linear = self.gate.operand_columns(self.first_hidden(tile, 0), self.hidden.inner)
        return ptx.select(Int32(strip) == 0, gate, linear)

    def panel(self, warpgroup: Int32, m_tile: int) -> Int32:
        """Returns which 64 of a stage's rows of weights an M tile multiplies."""
        if self.config.strips_are_operands:
            return WARPGROUPS * m_tile + warpgroup
        return STRIPS * warpgroup + m_tile
