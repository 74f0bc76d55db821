"""What the warps of one Blackwell block share: shared memory, tensor memory and pipelines.

A lane of tensor memory is a feature, and a column is a token. Work tiles alternate between two
accumulators. Block scales need columns too, so with them the accumulators overlap by one chunk.
Decoded weights take the columns after two narrower accumulators.
"""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx, tcgen05
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Operand
from dualpath.cute_kernels.grouped_gemm.common.block_scaled import (
    row_bytes,
    scheduler_of,
    tile_type,
)
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES
from dualpath.cute_kernels.grouped_gemm.common.memory import Buffers
from dualpath.cute_kernels.grouped_gemm.common.scheduler import TileScheduler, WorkTile, result_rows
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.common.tma import Box
from dualpath.cute_kernels.grouped_gemm.common.tma_block import (
    TILE_STAGES,
    Descriptors,
    TmaBlock,
    out_box,
)
from dualpath.cute_kernels.grouped_gemm.sm100.config import (
    CHUNK_TOKENS,
    PAIR,
    STAGING_BYTES,
    TOKENS,
    WEIGHT_BYTES,
    GemmConfig,
)

SCALE_COLUMN = 2 * TOKENS - CHUNK_TOKENS


def token_box(config: GemmConfig) -> Box:
    return Box(config.tile_k if config.order == "gradient" else config.box_rows)


def weight_box(config: GemmConfig) -> Box:
    return Box(FEATURES if config.order == "rows" else config.tile_k)


def setup_of(config: GemmConfig) -> SetupKernel:
    return SetupKernel(config.storage, config.slice_k)


def describe(config: GemmConfig, args: Arguments) -> Descriptors:
    groups, rows, features, columns = args.problem
    load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    box, out = weight_box(config), Operand(args.out, Int64(2 * features), Int64(0))
    across, along = row_bytes(config, features), row_bytes(config, columns)
    if config.order == "gradient":
        results = out_box(config).describe_clipped(store, out, 2 * features, groups * columns)
        if not config.uses_tma:
            unused: Any = None
            return Descriptors(unused, unused, results)
        return Descriptors(
            box.describe_clipped(load, args.tokens, along, rows),
            box.describe_clipped(load, args.weights, across, rows),
            results,
        )
    matrix = (across, columns) if config.order == "columns" else (along, features)
    tokens = args.tokens
    if config.storage.decoded:
        tokens = setup_of(config).reordered(args)
        along = Int32(tokens.row_stride)
    return Descriptors(
        # A token reaches only its own row of the result, so it is enough to clip the stores.
        token_box(config).describe(load, tokens[:2], (along, rows)),
        box.describe(load, args.weights, (*matrix, groups)),
        out_box(config).describe_clipped(store, out, 2 * features, rows),
    )


@dataclass(frozen=True)
class Block(TmaBlock):
    """`pipeline` is full when this block's loads have landed, and an MMA's commit releases it."""

    config: GemmConfig
    # The first block's is full when both blocks have a stage, or a slice of decoded weights.
    ready: Pipeline
    accumulators: Pipeline  # Both blocks release them to the first.
    allocation: Int32  # Where in shared memory the address of tensor memory is.

    @staticmethod
    def create(config: GemmConfig, args: Arguments, descriptors: Descriptors) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        buffers = functools.partial(Buffers.allocate, shared)
        slices = (tcgen05.COLUMNS - 2 * config.tokens) // (config.slice_k // 2)
        return Block(
            config,
            args,
            descriptors,
            tokens=buffers(config.stages, config.token_bytes),
            weights=buffers(config.stages, WEIGHT_BYTES),
            staging=buffers(config.epilogue_warpgroups * config.staging_buffers, STAGING_BYTES),
            scales=buffers(config.stages, config.scale_bytes, 128),
            tiles=buffers(TILE_STAGES, 4 * len(tile_type(config)._fields), 16),
            pipeline=Pipeline.allocate(shared, config.stages),
            tile_pipeline=Pipeline.allocate(shared, TILE_STAGES),
            claim_barrier=shared.allocate_array(Int64, 1),
            ready=Pipeline.allocate(shared, slices if config.storage.decoded else config.stages),
            accumulators=Pipeline.allocate(shared, 2),
            allocation=Int32(shared.allocate_array(Int32, 1).toint()),
        )

    def initialize(self) -> None:
        config, storage = self.config, self.config.storage
        epilogue_warps, helpers = 4 * config.epilogue_warpgroups, 4 * config.helper_warpgroups
        # TMA's warp arrives for each operand, and every lane that copies arrives by itself.
        arrivals = 2 * config.uses_tma + 32 * (1 if storage.decoded else helpers)
        self.pipeline.initialize(1 + epilogue_warps * storage.fp8_mma, arrivals)
        self.ready.initialize(1, PAIR * (4 if storage.decoded else 1))
        self.accumulators.initialize(PAIR * epilogue_warps)
        # Each block's relay warp reads work tiles too, and so does the one MMA warp.
        self.tile_pipeline.initialize(PAIR * (config.uses_tma + helpers + epilogue_warps + 1) + 1)
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()

    @property
    def tile_type(self) -> Any:
        return tile_type(self.config)

    def scheduler(self) -> TileScheduler:
        return scheduler_of(self.config, self.args, PAIR * FEATURES)

    def tensor_memory(self) -> Int32:
        return cute.arch.make_warp_uniform(ptx.load_shared_volatile(self.allocation))

    def accumulator_column(self, sum_count: Int32) -> Int32:
        overlap = CHUNK_TOKENS * self.config.storage.block_scaled
        return (sum_count & 1) * (self.config.tokens - overlap)

    def slice_column(self, slice_count: Int32) -> Int32:
        return 2 * self.config.tokens + self.ready.stage(slice_count) * (self.config.slice_k // 2)

    def width(self, tile: WorkTile) -> Int32:
        """Returns the tokens that the tile's MMAs cover. Each block loads half of them."""
        if self.config.row_multiple == self.config.tokens:
            return Int32(self.config.tokens)
        _, rows = result_rows(self.config, self.args, tile)
        return divide_up(rows, self.config.row_multiple) * self.config.row_multiple


def arrive_at_first_block(barrier: cute.Pointer) -> None:
    """Arrives once, for all that this warp has done."""
    cute.arch.sync_warp()
    ptx.mbarrier_arrive_cluster_if(cute.arch.lane_idx() == 0, Int32(0), Int32(barrier.toint()))
