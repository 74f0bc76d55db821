"""The producer warpgroup. Q, K and V have a warp each, so none waits for another's stage."""

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.page_rows import GATHERED
from dualpath.cute_kernels.attention.common.pages import Gather, finish_gathers
from dualpath.cute_kernels.attention.common.scheduler import Cursor, TileScheduler, WorkTile, claim
from dualpath.cute_kernels.attention.common.tma import Place, Tiles
from dualpath.cute_kernels.attention.common.tma_operands import key_places
from dualpath.cute_kernels.attention.sm90.forward.block import Block, KVStages
from dualpath.cute_kernels.attention.sm90.forward.config import WARPGROUP_ROWS
from dualpath.cute_kernels.common import ptx
from dualpath.specs.attention_metadata import L2_BYTES_IN_USE

# A work tile claimed early can't go to a block that frees up sooner, but one claimed late stalls
# the loads.
_CLAIM_AHEAD_TILES = 3


def _q_source(block: Block, work: WorkTile, warpgroup: int) -> tuple[Place, range]:
    """Returns where a warpgroup's Q starts, and which of its panels to load."""
    token = block.first_token(work, warpgroup)
    first = block.feature_split(warpgroup) * block.q.panels
    place = Place(work.entry, work.q_row + token, work.tokens - token, work.head)
    return place, range(block.k.live_panels)[first : first + block.q.panels]


def _load_queries(block: Block, work: WorkTile, warpgroup: int, count: Int32) -> None:
    pipeline, (place, panels) = block.raw_q_pipeline(warpgroup), _q_source(block, work, warpgroup)

    def load(tiles: Tiles) -> None:
        pipeline.producer_expect_tx(count, len(panels) * tiles.copy_box.bytes)
        tiles.copy_in(
            pipeline.full_barrier(count), block.q_tile(warpgroup, count), place, 0, panels
        )

    def load_wide() -> None:
        if block.config.fp8 and WARPGROUP_ROWS % block.config.wide_heads:
            _clear_unused_rows(block, block.q_tile(warpgroup, count))
        load(block.wide_q)

    block.q_pipeline(warpgroup).producer_acquire(count)
    block.packing.branch(work.heads, lambda: load(block.q), load_wide)


@cute.jit
def _clear_unused_rows(block: Block, tile: Int32) -> None:
    """In FP8 a warp's rows move their maxima together, so an earlier query would change bits."""
    tiles, own = block.q, block.wide_q.copy_box.bytes + 16 * cute.arch.lane_idx()
    for offset in cutlass.range(own, tiles.panel_bytes, 16 * 32, unroll=1):
        for panel in cutlass.range_constexpr(tiles.panels):
            address = tiles.address(tile) + panel * tiles.panel_bytes + offset
            ptx.store_shared(address, [Int32(0)] * 4)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()


def _prefetch_queries(block: Block, work: WorkTile, warpgroup: int) -> None:
    source = _q_source(block, work, warpgroup)
    block.packing.branch(
        work.heads, lambda: block.q.prefetch(*source), lambda: block.wide_q.prefetch(*source)
    )


def _scheduler(block: Block) -> TileScheduler:
    config = block.config
    key_bytes = (
        config.dtype.itemsize * config.feature_splits * (config.head_dim + config.head_dim_v)
    )
    return TileScheduler(
        block.args,
        block.packing,
        L2_BYTES_IN_USE // key_bytes,
        config.tile_keys,
        config.key_alignment,
        block.serving.scaling if config.fp8 else None,
        config.microscaled,
        config.features,
    )


@cute.jit
def schedule_and_load_queries(block: Block) -> None:
    config, scheduler = block.config, _scheduler(block)
    q_counts = cute.make_rmem_tensor(config.warpgroups, Int32)
    q_counts.fill(0)
    cursor, work_count, running = Cursor(Int32(0), Int32(0)), Int32(0), cutlass.Boolean(True)
    while running:
        work, cursor = claim(Metadata.of(block.args), cursor, WorkTile, scheduler.describe)
        block.work_tiles.send(work_count, work)
        if cutlass.const_expr(config.q_stages == 1):
            # The only stage is released late, so prefetch the tile into L2 now.
            for warpgroup in cutlass.range_constexpr(config.warpgroups):
                if block.has_work(work, warpgroup):
                    _prefetch_queries(block, work, warpgroup)
        for warpgroup in cutlass.range_constexpr(config.warpgroups):
            if block.has_work(work, warpgroup):
                _load_queries(block, work, warpgroup, q_counts[warpgroup])
                q_counts[warpgroup] += 1
        running = work.tokens > 0
        if running:
            cute.arch.mbarrier_wait(block.claim_barrier, work_count & 1)
        work_count += 1


def _load_tile(block: Block, kv: KVStages, work: WorkTile, key: Int32, count: Int32) -> None:
    tiles, pipeline = kv.raw, kv.raw_pipeline
    places = key_places(work, key, block.serving.table, block.config.page_rows, tiles.stack)
    pipeline.producer_acquire(count)
    pipeline.producer_expect_tx(count, kv.live_panels * tiles.panel_bytes)
    for box_index, place in enumerate(map(places, range(tiles.stack))):
        panels = range(kv.live_panels)
        tiles.copy_in(pipeline.full_barrier(count), pipeline.stage(count), place, box_index, panels)


def _gather_tiles(
    block: Block, operands: list[KVStages], work: WorkTile, key: Int32, count: Int32
) -> None:
    args = block.args
    for kv in operands:
        source = (
            (args.k, args.problem.head_dim) if kv is block.k else (args.v, args.problem.head_dim_v)
        )
        kv.raw_pipeline.producer_acquire(count)
        gather = Gather(kv.raw, *source, block.serving.table)
        gather.start(work, key, kv.raw_pipeline.stage(count), range(kv.live_panels))
    finish_gathers()
    for kv in operands:
        kv.raw_pipeline.producer_commit(count)


def _load_tiles(block: Block, values: bool, work: WorkTile, key: Int32, count: Int32) -> None:
    operands = [block.v if values else block.k]
    if block.config.fp8:  # V's warps are busy transposing.
        operands.append(block.v)
    if block.config.page_rows == GATHERED:
        _gather_tiles(block, operands, work, key, count)
        return
    for kv in operands:
        _load_tile(block, kv, work, key, count)


@cute.jit
def _load_rows(
    block: Block, values: cutlass.Constexpr, work: WorkTile, first: Int32, end: Int32, count: Int32
) -> Int32:
    for key in cutlass.range(first, end, block.config.tile_keys, unroll=1):
        _load_tiles(block, values, work, key, count)
        count += 1
    return count


@cute.jit
def load_keys(block: Block, work: WorkTile, count: Int32) -> Int32:
    tile_keys = block.config.tile_keys
    early = cutlass.max(work.keys // tile_keys - _CLAIM_AHEAD_TILES, 0) * tile_keys
    count = _load_rows(block, False, work, Int32(0), early, count)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(block.claim_barrier)
    return _load_rows(block, False, work, early, work.keys, count)


def load_values(block: Block, work: WorkTile, count: Int32) -> Int32:
    return _load_rows(block, True, work, Int32(0), work.keys, count)
