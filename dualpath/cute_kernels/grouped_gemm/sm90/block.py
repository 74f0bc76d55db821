"""What the warps of one Hopper block share: TMA descriptors, shared memory and pipelines."""

import functools
from dataclasses import dataclass, field
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute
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


def token_box(config: GemmConfig) -> Box:
    return Box(config.tile_k if config.order == "gradient" else config.box_rows)


def weight_box(config: GemmConfig) -> Box:
    if config.order != "rows":
        return Box(config.tile_k)
    return Box(FEATURES, min(config.weight_row_bytes, PANEL_BYTES))


def describe(config: GemmConfig, args: Arguments) -> Descriptors:
    _, rows, features, columns = args.problem
    load, box = cpasync.CopyBulkTensorTileG2SOp(), weight_box(config)
    if config.order == "gradient":
        return Descriptors(
            box.describe_clipped(_shared_load(config), args.tokens, 2 * columns, rows),
            box.describe_clipped(load, args.weights, 2 * features, rows),
            describe_out(config, args),
        )
    return Descriptors(
        describe_tokens(config, args),
        describe_weights(config, args, load),
        describe_out(config, args),
    )


def _shared_load(config: GemmConfig) -> Any:
    if config.cluster > 1:
        return cpasync.CopyBulkTensorTileG2SMulticastOp()
    return cpasync.CopyBulkTensorTileG2SOp()


def describe_tokens(config: GemmConfig, args: Arguments) -> Descriptor:
    _, rows, _, columns = args.problem
    tokens, token_bytes = args.tokens, columns * (config.token_row_bytes // config.tile_k)
    if config.storage.decoded:
        tokens = SetupKernel(config.storage, config.tile_k).reordered(args)
        token_bytes = Int32(tokens.row_stride)
    # A token reaches only its own row of the result, so it is enough to clip the stores.
    operand = tokens.address, tokens.row_stride
    return token_box(config).describe(_shared_load(config), operand, (token_bytes, rows))


def describe_out(config: GemmConfig, args: Arguments) -> Descriptor:
    groups, rows, features, columns = args.problem
    store, out = cpasync.CopyBulkTensorTileS2GOp(), Operand(args.out, Int64(2 * features), Int64(0))
    height = groups * columns if config.order == "gradient" else rows
    return out_box(config).describe_clipped(store, out, 2 * features, height)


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
    # With FP8 MMAs, the consumers hand each tile's results to a warp that stores them.
    results: Any = field(default=None, kw_only=True)

    @staticmethod
    def allocate(config: GemmConfig, args: Arguments, descriptors: Descriptors) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        buffers = functools.partial(Buffers.allocate, shared)
        scale_words, staging = 0, 2 * out_box(config).bytes
        if config.storage.decoded:
            scale_words = FEATURES * config.scale_words
        elif config.storage.fp8_mma:
            scale_words, staging = config.tokens + FEATURES, out_box(config).bytes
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
            results=Pipeline.allocate(shared, 1) if config.storage.fp8_mma else None,
        )

    def initialize(self) -> None:
        """One thread calls this, before a cluster-wide barrier."""
        config, has_scales = self.config, self.config.storage.b is not None
        consumer_warps = 4 * WARPGROUPS
        # Every lane of the warp that copies scales arrives by itself.
        self.pipeline.initialize(config.cluster * consumer_warps, 2 + 32 * has_scales)
        self.tile_pipeline.initialize(config.cluster * (consumer_warps + 2 + has_scales))
        if self.results is not None:
            self.results.initialize(1, consumer_warps)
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
            self.release_stage_if(lane < self.config.cluster, lane, count)

    def release_stage_if(self, condition: Boolean, rank: Int32, count: Int32) -> None:
        """Each lane for which `condition` holds arrives as one warp, at the block of `rank`."""
        barrier = Int32(self.pipeline.empty_barrier(count).toint())
        ptx.mbarrier_arrive_cluster_if(condition, rank, barrier)
