"""What the warps of one Hopper block share: TMA descriptors, shared memory and pipelines."""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Operand
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.memory import Buffers
from dualpath.cute_kernels.grouped_gemm.common.scheduler import (
    TileScheduler,
    WorkTile,
)
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.common.tma import Box
from dualpath.cute_kernels.grouped_gemm.common.tma_block import (
    TILE_STAGES,
    Descriptors,
    TmaBlock,
    out_box,
)
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUPS, GemmConfig

TILE_BYTES = 4 * len(WorkTile._fields)
WARP_STAGING_BYTES = 16 * PANEL_BYTES


def token_box(config: GemmConfig) -> Box:
    return Box(config.tile_k if config.order == "gradient" else config.box_rows)


def weight_box(config: GemmConfig) -> Box:
    if config.order != "rows":
        return Box(config.tile_k)
    return Box(FEATURES, min(config.weight_row_bytes, PANEL_BYTES))


def describe(config: GemmConfig, args: Arguments) -> Descriptors:
    groups, rows, features, columns = args.problem
    load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    shared_load = cpasync.CopyBulkTensorTileG2SMulticastOp() if config.cluster > 1 else load
    box, out = weight_box(config), Operand(args.out, Int64(2 * features), Int64(0))
    if config.order == "gradient":
        return Descriptors(
            box.describe_clipped(shared_load, args.tokens, 2 * columns, rows),
            box.describe_clipped(load, args.weights, 2 * features, rows),
            out_box(config).describe_clipped(store, out, 2 * features, groups * columns),
        )
    tokens, token_bytes = args.tokens, columns * (config.token_row_bytes // config.tile_k)
    if config.storage.decoded:
        tokens = SetupKernel(config.storage, config.tile_k).reordered(args)
        token_bytes = Int32(tokens.row_stride)
    return Descriptors(
        # A token reaches only its own row of the result, so it is enough to clip the stores.
        token_box(config).describe(
            shared_load, (tokens.address, tokens.row_stride), (token_bytes, rows)
        ),
        describe_weights(config, args, load),
        out_box(config).describe_clipped(store, out, 2 * features, rows),
    )


def describe_weights(config: GemmConfig, args: Arguments, load: Any) -> Descriptor:
    groups, _, features, columns = args.problem
    if config.order == "columns":
        matrix = 2 * features, columns
    else:
        matrix = columns * (2 * config.weight_row_bytes // config.tile_k) // 2, features
    return weight_box(config).describe(load, args.weights, (*matrix, groups))


@dataclass(frozen=True)
class Block(TmaBlock):
    config: GemmConfig

    @staticmethod
    def allocate(config: GemmConfig, args: Arguments, descriptors: Descriptors) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        buffers = functools.partial(Buffers.allocate, shared)
        scale_words, staging = 0, 2 * out_box(config).bytes
        if config.storage.decoded:
            scale_words = FEATURES * config.scale_words
        elif config.storage.fp8_mma:
            scale_words, staging = config.tokens + FEATURES, 4 * WARP_STAGING_BYTES
        return Block(
            config,
            args,
            descriptors,
            buffers(config.stages, config.tokens * config.token_row_bytes),
            buffers(config.stages, FEATURES * config.weight_row_bytes),
            buffers(WARPGROUPS, staging),
            buffers(config.stages, 4 * scale_words, 16),
            buffers(TILE_STAGES, TILE_BYTES, 16),
            Pipeline.allocate(shared, config.stages),
            Pipeline.allocate(shared, TILE_STAGES),
            shared.allocate_array(Int64, 1),
        )

    def initialize(self) -> None:
        """One thread calls this, before a cluster-wide barrier."""
        config, has_scales = self.config, self.config.storage.b is not None
        consumer_warps = 4 * WARPGROUPS
        # Every lane of the warp that copies scales arrives by itself.
        self.pipeline.initialize(config.cluster * consumer_warps, 2 + 32 * has_scales)
        self.tile_pipeline.initialize(config.cluster * (consumer_warps + 2 + has_scales))
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()

    def scheduler(self) -> TileScheduler:
        config, gradient = self.config, self.config.order == "gradient"
        features = config.cluster * FEATURES
        return TileScheduler(self.args, config.tokens, config.row_multiple, features, gradient)

    def release_stage(self, count: Int32) -> None:
        """Every block of the cluster multicasts into the stage, so each of them gets an arrival."""
        if self.config.cluster == 1:
            self.pipeline.consumer_release(count)
        else:
            lane = cute.arch.lane_idx()
            barrier = self.pipeline.empty_barrier(count)
            ptx.mbarrier_arrive_cluster_if(lane < self.config.cluster, lane, Int32(barrier.toint()))
