"""The loader warpgroup. Q, K and V have a warp each, so that none waits behind another's slot."""

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.block_sm90 import Block
from dualpath.cute_kernels.attention.metadata import Metadata
from dualpath.cute_kernels.attention.scheduler import Cursor, Schedule, Unit, claim
from dualpath.cute_kernels.attention.tma import Tiles
from dualpath.cute_kernels.ring import Ring
from dualpath.specs.attention_metadata import L2_BYTES_IN_USE

# A unit claimed early can't go to a block that frees up sooner; one claimed late stalls the loads.
_CLAIM_AHEAD_TILES = 3


def _q_place(block: Block, unit: Unit, warpgroup: int) -> tuple[Int32, ...]:
    token = warpgroup * block.q.box.tokens
    return unit.entry, unit.q_row + token, unit.tokens - token, unit.head


@cute.jit
def schedule_and_load_queries(block: Block) -> None:
    config = block.config
    schedule = Schedule(
        block.args,
        config.tile_rows // config.packed_heads,
        config.packed_heads,
        L2_BYTES_IN_USE // (2 * (config.head_dim + config.head_dim_v)),
    )
    loaded = cute.make_rmem_tensor(config.warpgroups, Int32)
    loaded.fill(0)
    cursor, item, running = Cursor(Int32(0), Int32(0)), Int32(0), cutlass.Boolean(True)
    while running:
        unit, cursor = claim(Metadata.of(block.args), cursor, Unit, schedule.describe)
        block.units.publish(item, unit)
        if cutlass.const_expr(config.q_slots == 1):
            # The only slot frees late, so bring the tile as far as L2 now.
            for warpgroup in cutlass.range_constexpr(config.warpgroups):
                if block.has_work(unit, warpgroup):
                    block.q.prefetch(_q_place(block, unit, warpgroup))
        for warpgroup in cutlass.range_constexpr(config.warpgroups):
            if block.has_work(unit, warpgroup):
                count = loaded[warpgroup]
                tile, place = block.q_tile(warpgroup, count), _q_place(block, unit, warpgroup)
                block.q.load(block.q_ring(warpgroup), count, tile, place)
                loaded[warpgroup] = count + 1
        running = unit.tokens > 0
        if running:
            cute.arch.mbarrier_wait(block.claim_barrier, item & 1)
        item += 1


@cute.jit
def _load_rows(
    tiles: Tiles, ring: Ring, unit: Unit, first: Int32, end: Int32, count: Int32
) -> Int32:
    for key in cutlass.range(first, end, tiles.box.tokens, unroll=1):
        place = (unit.entry, unit.k_row + key, unit.keys - key, unit.kv_head)
        tiles.load(ring, count, ring.slot(count), place)
        count += 1
    return count


@cute.jit
def load_keys(block: Block) -> None:
    tile_keys = block.config.tile_keys
    item, count = Int32(0), Int32(0)
    unit = block.units.receive(item)
    while unit.tokens > 0:
        block.units.release(item)
        early = cutlass.max(unit.keys // tile_keys - _CLAIM_AHEAD_TILES, 0) * tile_keys
        count = _load_rows(block.k, block.k_ring, unit, Int32(0), early, count)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(block.claim_barrier)
        count = _load_rows(block.k, block.k_ring, unit, early, unit.keys, count)
        item += 1
        unit = block.units.receive(item)


@cute.jit
def load_values(block: Block) -> None:
    item, count = Int32(0), Int32(0)
    unit = block.units.receive(item)
    while unit.tokens > 0:
        block.units.release(item)
        count = _load_rows(block.v, block.v_ring, unit, Int32(0), unit.keys, count)
        item += 1
        unit = block.units.receive(item)
