"""The warps that load. Q, K and V have one each, so none waits for another's stage."""

from collections.abc import Sequence

import cutlass
from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.page_rows import GATHERED
from dualpath.cute_kernels.attention.common.pages import Gather, finish_gathers
from dualpath.cute_kernels.attention.common.scheduler import Cursor, TileScheduler, WorkTile, claim
from dualpath.cute_kernels.attention.common.tma import Place, Tiles
from dualpath.cute_kernels.attention.common.tma_operands import Places, key_places
from dualpath.cute_kernels.attention.sm100 import scales
from dualpath.cute_kernels.attention.sm100.block import Block, Stages
from dualpath.specs.attention_metadata import L2_BYTES_IN_USE

# A work tile claimed early can't go to a block that frees up sooner, but one claimed late stalls
# the loads.
_CLAIM_AHEAD_TILES = 2


@cute.jit
def _for_each_box(boxes: cutlass.Constexpr, action: cutlass.Constexpr) -> None:
    """Unrolled, the addresses of small pages' boxes would spill."""
    for box in cutlass.range(boxes, unroll=1):
        action(box)


def _fill(
    block: Block,
    stages: Stages,
    tiles: Tiles,
    count: Int32,
    places: Places,
    panels: Sequence[Int32],
    atoms: Sequence[scales.Atom],
) -> None:
    pipeline = stages.pipeline
    pipeline.producer_acquire(count)
    if atoms:
        scales.store(block, stages.atom(count), atoms)
    pipeline.producer_expect_tx(count, tiles.stack * len(panels) * tiles.copy_box.bytes)
    barrier, stage = pipeline.full_barrier(count), pipeline.stage(count)
    _for_each_box(tiles.stack, lambda box: tiles.copy_in(barrier, stage, places(box), box, panels))


def _q_place(block: Block, work: WorkTile, warpgroup: Int32) -> Place:
    token = block.first_token(work, warpgroup)
    return Place(work.entry, work.q_row + token, work.tokens - token, work.head)


def _prefetch_queries(block: Block, work: WorkTile, warpgroup: Int32) -> None:
    place = _q_place(block, work, warpgroup)
    block.packing.branch(
        work.heads, lambda: block.q.tiles.prefetch(place), lambda: block.wide_q.prefetch(place)
    )


def _load_queries(block: Block, work: WorkTile, warpgroup: Int32, count: Int32) -> None:
    atoms = scales.of_queries(block, work) if block.config.microscaled else []
    place = _q_place(block, work, warpgroup)
    source = (count, lambda _: place, range(block.config.panels), atoms)
    block.packing.branch(
        work.heads,
        lambda: _fill(block, block.q, block.q.tiles, *source),
        lambda: _fill(block, block.q, block.wide_q, *source),
    )


def _scheduler(block: Block) -> TileScheduler:
    config = block.config
    features = config.head_dim + config.panels_v * config.panel_features
    return TileScheduler(
        block.args,
        block.packing,
        L2_BYTES_IN_USE // (features * config.dtype.itemsize),
        config.tile_keys,
        config.key_alignment,
        block.serving.scaling if config.fp8 else None,
        config.microscaled,
        config.features,
    )


@cute.jit
def schedule_and_load_queries(block: Block) -> None:
    config, scheduler = block.config, _scheduler(block)
    cursor, running = Cursor(Int32(0), Int32(0)), Boolean(True)
    work_count, q_count = Int32(0), Int32(0)
    while running:
        work, cursor = claim(Metadata.of(block.args), cursor, WorkTile, scheduler.describe)
        block.work_tiles.send(work_count, work)
        if work.keys > 0:
            warpgroups = block.last_warpgroup(work) + 1
            if cutlass.const_expr(config.q_stages < 2 * config.warpgroups):
                # The stages are released late, so bring the tiles to L2 now.
                for warpgroup in cutlass.range(warpgroups, unroll=1):
                    _prefetch_queries(block, work, warpgroup)
            for warpgroup in cutlass.range(warpgroups, unroll=1):
                _load_queries(block, work, warpgroup, q_count)
                q_count += 1
        running = work.tokens > 0
        if running:
            cute.arch.mbarrier_wait(block.claim_barrier, work_count & 1)
        work_count += 1


def _fill_keys(
    block: Block,
    values: bool,
    work: WorkTile,
    key: Int32,
    count: Int32,
    panels: Sequence[Int32],
    atoms: Sequence[scales.Atom],
) -> None:
    """Fills a stage of K, or of V."""
    args, table, page_rows = block.args, block.serving.table, block.config.page_rows
    stages = block.v if values else block.k
    if page_rows != GATHERED:
        places = key_places(work, key, table, page_rows, stages.tiles.stack)
        _fill(block, stages, stages.tiles, count, places, panels, atoms)
        return
    source = (args.v, args.problem.head_dim_v) if values else (args.k, args.problem.head_dim)
    stages.pipeline.producer_acquire(count)
    Gather(stages.tiles, *source, table).start(work, key, stages.pipeline.stage(count), panels)
    finish_gathers()
    stages.pipeline.producer_commit(count)


def _load_key_tile(block: Block, work: WorkTile, key: Int32, count: Int32) -> None:
    atoms = scales.of_keys(block, work, key) if block.config.microscaled else []
    for i, panels in enumerate(block.config.k_chunks):
        _fill_keys(block, False, work, key, count + i, panels, atoms)


def _load_value_tile(
    block: Block, work: WorkTile, key: Int32, value_pass: Int32, count: Int32
) -> None:
    config = block.config
    for i in range(config.slices_per_pass):
        first = block.first_panel_v(value_pass * config.slices_per_pass + i)
        atoms = scales.of_values(block, work, key, first) if config.microscaled else []
        panels = [first + panel for panel in range(config.slice_panels)]
        _fill_keys(block, True, work, key, count + i, panels, atoms)


@cute.jit
def _ask_for_work(block: Block, now: Boolean) -> None:
    if now:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(block.claim_barrier)


@cute.jit
def load_keys(block: Block, work: WorkTile, count: Int32) -> Int32:
    config = block.config
    early = cutlass.max(work.keys // config.tile_keys - _CLAIM_AHEAD_TILES, 0) * config.tile_keys
    _ask_for_work(block, work.keys == 0)
    for value_pass in cutlass.range(config.passes, unroll=1):
        for key in cutlass.range(0, work.keys, config.tile_keys, unroll=1):
            _ask_for_work(block, (key == early) & (value_pass == config.passes - 1))
            _load_key_tile(block, work, key, count)
            count += len(config.k_chunks)
    return count


@cute.jit
def load_values(block: Block, work: WorkTile, count: Int32) -> Int32:
    config = block.config
    for value_pass in cutlass.range(config.passes, unroll=1):
        for key in cutlass.range(0, work.keys, config.tile_keys, unroll=1):
            _load_value_tile(block, work, key, value_pass, count)
            count += config.slices_per_pass
    return count
