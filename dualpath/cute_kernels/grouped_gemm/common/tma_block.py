"""What Hopper and Blackwell blocks have in common: how their warps get work tiles and stages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, TmaTiling
from dualpath.cute_kernels.grouped_gemm.common.memory import Buffers
from dualpath.cute_kernels.grouped_gemm.common.scheduler import (
    TileScheduler,
    WorkTile,
    claim_if,
    count_steps,
)
from dualpath.cute_kernels.grouped_gemm.common.tma import Box

TILE_STAGES = 4


class Descriptors(NamedTuple):
    tokens: Descriptor
    weights: Descriptor
    out: Descriptor


def out_box(config: TmaTiling) -> Box:
    return Box(config.box_rows)


@dataclass(frozen=True)
class TmaBlock:
    config: TmaTiling
    args: Arguments
    descriptors: Descriptors
    tokens: Buffers  # One per stage, as for the weights and the scales.
    weights: Buffers
    staging: Buffers  # One per consumer warpgroup.
    scales: Buffers
    tiles: Buffers
    pipeline: Pipeline
    # Only a cluster's first block produces work tiles, so all blocks release them to it.
    tile_pipeline: Pipeline
    claim_barrier: cute.Pointer  # Completes once per work tile, when it is time to claim the next.

    @property
    def rank(self) -> Int32:
        return cute.arch.block_idx()[0] % self.config.cluster

    @property
    def tile_type(self) -> Any:
        """What the scheduler finds. It starts with the fields of a `WorkTile`."""
        return WorkTile

    def scheduler(self) -> TileScheduler:
        raise NotImplementedError

    def steps(self, tile: WorkTile) -> Int32:
        return count_steps(self.config, self.args, tile)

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


@cute.jit
def schedule_tiles(block: TmaBlock) -> None:
    config, args, scheduler = block.config, block.args, block.scheduler()
    # The first tile needs no claim, so it doesn't wait for the setup kernel.
    index, cursor = cute.arch.block_idx()[0] // config.cluster, scheduler.first_cursor()
    tile_count, running = Int32(0), Boolean(True)
    while running:
        tile, cursor = scheduler.locate(cursor, index)
        block.send_tile(tile_count, tile)
        ptx.griddepcontrol_wait()
        running = tile.group >= 0
        if running:
            cute.arch.mbarrier_wait(block.claim_barrier, tile_count & 1)
            before = claim_if(cute.arch.lane_idx() == 0, args)
            index = args.blocks // config.cluster + cute.arch.shuffle_sync(before, 0)
        tile_count += 1


@cute.jit
def run_producer(
    block: TmaBlock, load_stage: cutlass.Constexpr, start_tile: cutlass.Constexpr = None
) -> None:
    tile_count, count = Int32(0), Int32(0)
    tile = block.receive_tile(tile_count)
    while tile.group >= 0:
        if cutlass.const_expr(start_tile is not None):
            start_tile(block, tile)
        for step in cutlass.range(block.steps(tile), unroll=1):
            block.pipeline.producer_acquire(count)
            load_stage(block, tile, step, count)
            count += 1
        tile_count += 1
        tile = block.receive_tile(tile_count)
