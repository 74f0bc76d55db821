"""The loader warpgroup. Q, K and V have a warp each, so that none waits behind another's slot."""

from collections.abc import Iterable, Iterator

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import load_integer
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.scheduler import Cursor, Schedule, Unit, claim
from dualpath.cute_kernels.attention.sm90.forward.block import Block, Stream
from dualpath.cute_kernels.attention.sm90.tma import Tiles
from dualpath.specs.attention_metadata import L2_BYTES_IN_USE

# A unit claimed early can't go to a block that frees up sooner; one claimed late stalls the loads.
_CLAIM_AHEAD_TILES = 3

Place = tuple[Int32, ...]


def _q_source(block: Block, unit: Unit, warpgroup: int) -> tuple[Place, range]:
    """(place, panels)."""
    token, first = block.first_token(unit, warpgroup), block.share(warpgroup) * block.q.panels
    place = (unit.entry, unit.q_row + token, unit.tokens - token, unit.head)
    return place, range(block.k.live_panels)[first : first + block.q.panels]


def _load_queries(block: Block, unit: Unit, warpgroup: int, count: Int32) -> None:
    pipeline, (place, panels) = block.raw_q_pipeline(warpgroup), _q_source(block, unit, warpgroup)

    def load(tiles: Tiles) -> None:
        pipeline.producer_expect_tx(count, len(panels) * tiles.moved.bytes)
        tiles.copy_in(
            pipeline.full_barrier(count), block.q_tile(warpgroup, count), place, 0, panels
        )

    block.q_pipeline(warpgroup).producer_acquire(count)
    block.by_pack(unit, lambda: load(block.q), lambda: load(block.wide_q))


def _prefetch_queries(block: Block, unit: Unit, warpgroup: int) -> None:
    source = _q_source(block, unit, warpgroup)
    block.by_pack(unit, lambda: block.q.prefetch(*source), lambda: block.wide_q.prefetch(*source))


def _schedule(block: Block) -> Schedule:
    config = block.config
    key_bytes = config.dtype.itemsize * config.sharers * (config.head_dim + config.head_dim_v)
    return Schedule(
        block.args,
        block.packing,
        L2_BYTES_IN_USE // key_bytes,
        config.tile_keys,
        config.key_alignment,
        block.serving.scaling if config.fp8 else None,
        config.microscaled,
    )


@cute.jit
def schedule_and_load_queries(block: Block) -> None:
    config, schedule = block.config, _schedule(block)
    loaded = cute.make_rmem_tensor(config.warpgroups, Int32)
    loaded.fill(0)
    cursor, item, running = Cursor(Int32(0), Int32(0)), Int32(0), cutlass.Boolean(True)
    while running:
        unit, cursor = claim(Metadata.of(block.args), cursor, Unit, schedule.describe)
        block.units.send(item, unit)
        if cutlass.const_expr(config.q_slots == 1):
            # The only slot frees late, so bring the tile as far as L2 now.
            for warpgroup in cutlass.range_constexpr(config.warpgroups):
                if block.has_work(unit, warpgroup):
                    _prefetch_queries(block, unit, warpgroup)
        for warpgroup in cutlass.range_constexpr(config.warpgroups):
            if block.has_work(unit, warpgroup):
                _load_queries(block, unit, warpgroup, loaded[warpgroup])
                loaded[warpgroup] += 1
        running = unit.tokens > 0
        if running:
            cute.arch.mbarrier_wait(block.claim_barrier, item & 1)
        item += 1


def _paged_places(block: Block, unit: Unit, first: Int32, boxes: int) -> Iterator[Place]:
    """Boxes past the last key repeat the last live one. The mask hides them."""
    table, rows = block.serving.table, block.config.page_rows
    last = (unit.keys - 1) & -rows
    address = table.first_row.address + Int64(unit.sequence) * table.row_bytes
    key = cutlass.min(first + cute.arch.lane_idx() % boxes * rows, last)
    entry = load_integer(
        table.first_row._replace(address=address), (unit.k_row + key) >> table.page_bits
    )
    pages = Int32(cutlass.min(cutlass.max(entry, Int64(0)), Int64(table.pages - 1)))

    def place(box: int) -> Place:
        key = cutlass.min(first + box * rows, last)
        row = (unit.k_row + key) & ((Int32(1) << table.page_bits) - 1)
        return cute.arch.shuffle_sync(pages, box), row, unit.keys - key, unit.kv_head

    return map(place, range(boxes))


def _load_tile(block: Block, stream: Stream, unit: Unit, key: Int32, count: Int32) -> None:
    tiles, pipeline = stream.raw, stream.raw_pipeline
    places: Iterable[Place] = [(unit.entry, unit.k_row + key, unit.keys - key, unit.kv_head)]
    if block.config.page_rows:
        places = _paged_places(block, unit, key, tiles.stack)
    pipeline.producer_acquire(count)
    pipeline.producer_expect_tx(count, stream.live_panels * tiles.panel_bytes)
    for level, place in enumerate(places):
        panels = range(stream.live_panels)
        tiles.copy_in(pipeline.full_barrier(count), pipeline.stage(count), place, level, panels)


@cute.jit
def _load_rows(
    block: Block, stream: Stream, unit: Unit, first: Int32, end: Int32, count: Int32
) -> Int32:
    for key in cutlass.range(first, end, block.config.tile_keys, unroll=1):
        _load_tile(block, stream, unit, key, count)
        if cutlass.const_expr(block.config.fp8):  # V's warp is busy transposing
            _load_tile(block, block.v, unit, key, count)
        count += 1
    return count


@cute.jit
def load_keys(block: Block, unit: Unit, count: Int32) -> Int32:
    tile_keys = block.config.tile_keys
    early = cutlass.max(unit.keys // tile_keys - _CLAIM_AHEAD_TILES, 0) * tile_keys
    count = _load_rows(block, block.k, unit, Int32(0), early, count)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(block.claim_barrier)
    return _load_rows(block, block.k, unit, early, unit.keys, count)


def load_values(block: Block, unit: Unit, count: Int32) -> Int32:
    return _load_rows(block, block.v, unit, Int32(0), unit.keys, count)
