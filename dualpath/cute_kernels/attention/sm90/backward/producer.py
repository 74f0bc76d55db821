"""The producer warps: one claims work tiles and loads K and V, and one loads Q and dO."""

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.common.backward.scheduler import Step, WorkTile
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.scheduler import Cursor, claim
from dualpath.cute_kernels.attention.common.tma import Place
from dualpath.cute_kernels.attention.sm90.backward.block import Block
from dualpath.cute_kernels.attention.sm90.backward.config import TILE_ROWS
from dualpath.cute_kernels.common import ptx

# A work tile claimed early can't go to a block that frees up sooner, but one claimed late stalls
# the loads.
_CLAIM_AHEAD_STEPS = 2
_INFINITY = 0x7F800000  # As the LSE of a row past the end, this makes all of its P 0.


def _load_keys(block: Block, work: WorkTile, count: Int32) -> None:
    pipeline, place = block.kv_pipeline, Place(work.entry, work.k_row, work.keys, work.kv_head)
    if block.config.kv_stages == 1:
        # The only stage is released late, so prefetch the tiles into L2 now.
        block.k.prefetch(place)
        block.v.prefetch(place)
    pipeline.producer_acquire(count)
    pipeline.producer_expect_tx(count, block.k.bytes + block.v.bytes)
    for tiles in (block.k, block.v):
        tiles.copy_in(pipeline.full_barrier(count), pipeline.stage(count), place)


@cute.jit
def schedule_and_load_keys(block: Block) -> None:
    metadata = Metadata.of(block.args.forward)
    cursor, work_count, count = Cursor(Int32(0), Int32(0)), Int32(0), Int32(0)
    running = cutlass.Boolean(True)
    while running:
        work, cursor = claim(metadata, cursor, WorkTile, block.scheduler.describe)
        block.work_tiles.send(work_count, work)
        if work.steps > 0:
            _load_keys(block, work, count)
            count += 1
        running = work.keys > 0
        if running:
            cute.arch.mbarrier_wait(block.claim_barrier, work_count & 1)
        work_count += 1


def _load_queries(block: Block, work: WorkTile, step: Step, count: Int32) -> None:
    token, pack = block.scheduler.token(step), block.scheduler.pack(work, step)
    place = block.query_place(work, step)
    # Each lane fetches the statistics of two rows while it waits for the stage.
    lane, live_rows = cute.arch.lane_idx(), block.scheduler.live_rows(work, step)
    source = block.scratch.statistics(pack, work.q_start + token) + 16 * lane
    live = [2 * lane + i < live_rows for i in range(2)]
    loaded = [ptx.load_if(live[i], source + 8 * i, 8) for i in range(2)]
    if block.config.features.key_ranges:  # The consumers read these in the middle of a step.
        row = place.row + cutlass.min(2 * lane, live_rows - 1) // block.config.packed_heads
        ptx.prefetch_l1(
            element_address(block.args.forward.key_ranges, work.entry, row, Int32(0), 4)
        )
    block.q.load(block.q_pipeline, count, block.q_pipeline.stage(count), place)

    # In this order, a consumer thread finds its four values from 16 rows side by side.
    position = (lane & 24) | (lane & 3) << 1 | (lane & 4) >> 2
    target = Int32(block.tile_statistics(count).toint()) + 8 * position
    lses, deltas = zip(*loaded, strict=True)
    ptx.store_shared(target, [ptx.select(live[i], lses[i], _INFINITY) for i in range(2)])
    ptx.store_shared(target + 4 * TILE_ROWS, deltas)
    block.q_pipeline.producer_commit(count)
    block.dout.load(block.dout_pipeline, count, block.dout_pipeline.stage(count), place)


@cute.jit
def load_queries(block: Block) -> None:
    work_count, count = Int32(0), Int32(0)
    work = block.work_tiles.receive(work_count)
    while work.keys > 0:
        block.work_tiles.release(work_count)
        step = Step(work.last_tile, Int32(0))
        early = cutlass.max(work.steps - _CLAIM_AHEAD_STEPS, 0)
        for index in cutlass.range(work.steps + 1, unroll=1):
            if index == early:
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive(block.claim_barrier)
            if index < work.steps:
                _load_queries(block, work, step, count)
                step = block.scheduler.following(step)
                count += 1
        work_count += 1
        work = block.work_tiles.receive(work_count)
