"""What the warps of one Hopper block share: TMA descriptors, shared memory and pipelines."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Operand
from dualpath.cute_kernels.grouped_gemm.common.memory import Buffers
from dualpath.cute_kernels.grouped_gemm.common.scheduler import (
    TileScheduler,
    WorkTile,
    count_steps,
)
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.sm90.config import (
    FEATURES,
    PANEL_BYTES,
    WARPGROUPS,
    GemmConfig,
)
from dualpath.cute_kernels.grouped_gemm.sm90.tma import Box

TILE_STAGES = 4
TILE_BYTES = 4 * len(WorkTile._fields)
WARP_STAGING_BYTES = 16 * PANEL_BYTES


class Descriptors(NamedTuple):
    tokens: Descriptor
    weights: Descriptor
    out: Descriptor


def token_box(config: GemmConfig) -> Box:
    return Box(config.tile_k if config.order == "gradient" else config.box_rows)


def weight_box(config: GemmConfig) -> Box:
    if config.order != "rows":
        return Box(config.tile_k)
    return Box(FEATURES, min(config.weight_row_bytes, PANEL_BYTES))


def out_box(config: GemmConfig) -> Box:
    return Box(config.box_rows)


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
class Block:
    config: GemmConfig
    args: Arguments
    descriptors: Descriptors
    tokens: Buffers  # One per stage, as for the weights and the scales.
    weights: Buffers
    staging: Buffers  # One per consumer warpgroup.
    scales: Buffers
    tiles: Buffers
    pipeline: Pipeline
    tile_pipeline: (
        # Only a cluster's first block produces work tiles, so all blocks release them to it.
        Pipeline
    )
    claim_barrier: cute.Pointer  # Completes once per work tile, when it is time to claim the next.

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

    @property
    def rank(self) -> Int32:
        return cute.arch.block_idx()[0] % self.config.cluster

    @property
    def tile_type(self) -> Any:
        """What the scheduler finds. It starts with the fields of a `WorkTile`."""
        return WorkTile

    def scheduler(self) -> TileScheduler:
        config, gradient = self.config, self.config.order == "gradient"
        features = config.cluster * FEATURES
        return TileScheduler(self.args, config.tokens, config.row_multiple, features, gradient)

    def steps(self, tile: WorkTile) -> Int32:
        return count_steps(self.config, self.args, tile)

    def release_stage(self, count: Int32) -> None:
        """Every block of the cluster multicasts into the stage, so each of them gets an arrival."""
        if self.config.cluster == 1:
            self.pipeline.consumer_release(count)
        else:
            lane = cute.arch.lane_idx()
            barrier = self.pipeline.empty_barrier(count)
            ptx.mbarrier_arrive_cluster_if(lane < self.config.cluster, lane, Int32(barrier.toint()))

    @cute.jit
    def send_tile(self, tile_count: Int32, tile: WorkTile) -> None:
        """Lane r sends the tile to the block of rank r."""
        address = self.tiles.address(self.tile_pipeline.stage(tile_count))
        lane = cute.arch.lane_idx()
        barrier = self.tile_pipeline.full_barrier(tile_count)
        self.tile_pipeline.producer_acquire(tile_count)
        if lane < self.config.cluster:
            if cutlass.const_expr(self.config.cluster == 1):
                for i in cutlass.range_constexpr(len(tile)):
                    ptx.store_shared(address + 4 * i, [tile[i]])
                cute.arch.mbarrier_arrive(barrier)
            else:
                ptx.st_async_cluster(lane, address, Int32(barrier.toint()), tile)
        cute.arch.sync_warp()

    def receive_tile(self, tile_count: Int32) -> WorkTile:
        self.tile_pipeline.consumer_wait(tile_count)
        address = self.tiles.address(self.tile_pipeline.stage(tile_count))
        words = (ptx.load_shared(address + at, 4)[0] for at in range(0, self.tiles.bytes, 4))
        tile: WorkTile = self.tile_type(*map(cute.arch.make_warp_uniform, words))
        cute.arch.sync_warp()
        if self.config.cluster == 1:
            self.tile_pipeline.consumer_release(tile_count)
        else:
            barrier = Int32(self.tile_pipeline.empty_barrier(tile_count).toint())
            ptx.mbarrier_arrive_cluster_if(cute.arch.lane_idx() == 0, Int32(0), barrier)
        return self.own_share(tile)

    def own_share(self, tile: WorkTile) -> WorkTile:
        """This block's part of its cluster's work tile."""
        return tile._replace(feature=tile.feature + self.rank * FEATURES)
