"""The warpgroup that moves data: a warp for K and V, one for Q and dO, and two that write dQ."""

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.scheduler import Cursor, claim
from dualpath.cute_kernels.attention.sm90.backward.block import Block
from dualpath.cute_kernels.attention.sm90.backward.config import SUM_ROW_BYTES, TILE_ROWS, WRITERS
from dualpath.cute_kernels.attention.sm90.backward.scheduler import Step, Unit
from dualpath.cute_kernels.common import ptx

# A unit claimed early can't go to a block that frees up sooner; one claimed late stalls the loads.
_CLAIM_AHEAD_STEPS = 2
_INFINITY = 0x7F800000  # as the LSE of a row past the end, it makes every weight 0


def _load_keys(block: Block, unit: Unit, count: Int32) -> None:
    pipeline, place = block.kv_pipeline, (unit.entry, unit.k_row, unit.keys, unit.kv_head)
    if block.config.kv_slots == 1:
        # The only slot frees late, so bring the tiles as far as L2 now.
        block.k.prefetch(place)
        block.v.prefetch(place)
    pipeline.producer_acquire(count)
    pipeline.producer_expect_tx(count, block.k.bytes + block.v.bytes)
    for tiles in (block.k, block.v):
        tiles.copy_in(pipeline.full_barrier(count), pipeline.stage(count), place)


@cute.jit
def schedule_and_load_keys(block: Block) -> None:
    metadata = Metadata.of(block.args.forward)
    cursor, item, count = Cursor(Int32(0), Int32(0)), Int32(0), Int32(0)
    running = cutlass.Boolean(True)
    while running:
        unit, cursor = claim(metadata, cursor, Unit, block.schedule.describe)
        block.units.send(item, unit)
        if unit.steps > 0:
            _load_keys(block, unit, count)
            count += 1
        running = unit.keys > 0
        if running:
            cute.arch.mbarrier_wait(block.claim_barrier, item & 1)
        item += 1


def _load_queries(block: Block, unit: Unit, step: Step, count: Int32) -> None:
    token, pack = block.schedule.token(step), block.schedule.pack(unit, step)
    place = (
        unit.entry,
        unit.q_row + token,
        unit.q_length - token,
        pack * block.config.packed_heads,
    )
    # A lane fetches the statistics of two rows, while it waits for the slot.
    lane, live_rows = cute.arch.lane_idx(), block.schedule.live_rows(unit, step)
    source = block.scratch.statistics(pack, unit.q_start + token) + 16 * lane
    live = [2 * lane + i < live_rows for i in range(2)]
    loaded = [ptx.load_if(live[i], source + 8 * i, 8) for i in range(2)]
    block.q.load(block.q_pipeline, count, block.q_pipeline.stage(count), place)

    # In this order, a maths thread finds its four values from 16 rows side by side.
    position = (lane & 24) | (lane & 3) << 1 | (lane & 4) >> 2
    target = Int32(block.tile_statistics(count).toint()) + 8 * position
    ptx.store_shared(target, [ptx.select(live[i], loaded[i][0], _INFINITY) for i in range(2)])
    ptx.store_shared(target + 4 * TILE_ROWS, [delta for _, delta in loaded])
    block.q_pipeline.producer_commit(count)
    block.dout.load(block.dout_pipeline, count, block.dout_pipeline.stage(count), place)


@cute.jit
def load_queries(block: Block) -> None:
    item, count = Int32(0), Int32(0)
    unit = block.units.receive(item)
    while unit.keys > 0:
        block.units.release(item)
        step, early = (
            Step(unit.last_tile, Int32(0)),
            cutlass.max(unit.steps - _CLAIM_AHEAD_STEPS, 0),
        )
        for index in cutlass.range(unit.steps + 1, unroll=1):
            if index == early:
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive(block.claim_barrier)
            if index < unit.steps:
                _load_queries(block, unit, step, count)
                step = block.schedule.following(step)
                count += 1
        item += 1
        unit = block.units.receive(item)


@cute.jit
def _add_panel(block: Block, unit: Unit, step: Step, panel: Int32, count: Int32) -> None:
    pipeline, schedule, ordered = block.dq_pipeline, block.schedule, block.config.ordered
    place = (schedule.pack(unit, step), panel, unit.q_start + schedule.token(step))
    counter, turn = (
        ptx.global_array(Int32, block.scratch.turns(*place)).iterator,
        schedule.turn(unit, step),
    )
    if cutlass.const_expr(ordered):
        finished = Int32(0)
        while finished < turn:
            finished = cute.arch.load(counter, Int32, sem="acquire", scope="gpu")
        ptx.fence_proxy_async_global()
    pipeline.consumer_wait(count)
    with cute.arch.elect_one():
        size = schedule.live_rows(unit, step) * SUM_ROW_BYTES
        ptx.cp_reduce_async_bulk_add(block.scratch.sums(*place), block.staged_panel(count), size)
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()
    pipeline.consumer_release(count)
    if cutlass.const_expr(ordered):
        cute.arch.cp_async_bulk_wait_group(0)
        ptx.fence_proxy_async_global()
        with cute.arch.elect_one():
            cute.arch.store(counter, turn + 1, sem="release", scope="gpu")


@cute.jit
def write_sums(block: Block, writer: Int32) -> None:
    """Panels are numbered through all steps, and the writers take them in rotation."""
    panels = block.config.panels
    item, count = Int32(0), Int32(0)
    unit = block.units.receive(item)
    while unit.keys > 0:
        block.units.release(item)
        step = Step(unit.last_tile, Int32(0))
        for _ in cutlass.range(unit.steps, unroll=1):
            for panel in cutlass.range((writer - count) & (WRITERS - 1), panels, WRITERS, unroll=1):
                _add_panel(block, unit, step, panel, count + panel)
            step = block.schedule.following(step)
            count += panels
        item += 1
        unit = block.units.receive(item)
    cute.arch.cp_async_bulk_wait_group(0)
