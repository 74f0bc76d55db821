"""The producer warpgroup. It gathers Q's rows, and loads the keys with TMA where pages allow."""

from functools import partial

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.common.pages import find_page, row_in_page
from dualpath.cute_kernels.attention.common.tma import Place
from dualpath.cute_kernels.attention.latent_attention.schedule import (
    Work,
    clear_merge_record,
    for_each_work,
    write_merge_record,
)
from dualpath.cute_kernels.attention.latent_attention.sm90.block import (
    LATENT_PANELS,
    PANEL_BYTES,
    PANELS,
    TILE_BYTES,
    Block,
    box_of,
)
from dualpath.cute_kernels.attention.latent_attention.sm90.config import TILE_KEYS
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.panels import PANEL, ROW_BYTES, chunk_offset
from dualpath.cute_kernels.common.pipeline import Pipeline

_WARP_ROWS = 16  # A warp gathers this many rows of a tile.


@cute.jit
def produce(block: Block) -> None:
    clear_merge_record(block.args)
    for_each_work(block.args, partial(_load_work, block), (Int32(0), Int32(0)))
    ptx.cp_async_wait_all()


@cute.jit
def _load_work(block: Block, work: Work, counts: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
    q_count, count = counts
    write_merge_record(block.args, work)
    for key in cutlass.range(work.first_key, work.end_key, TILE_KEYS, unroll=1):
        if cutlass.const_expr(block.config.box_rows):
            _load_boxes(block, work, key, count)
        else:
            _gather_keys(block, work, key, count)
        count += 1
        # The previous work gives up a stage of keys before it gives up Q.
        if key == work.first_key:
            _gather_queries(block, work, q_count)
            q_count += 1
    return q_count, count


def _own_row() -> Int32:
    """The row of a tile whose address this thread finds."""
    return cute.arch.warp_idx() * _WARP_ROWS + cute.arch.lane_idx() % _WARP_ROWS


def _gather(
    pipeline: Pipeline, count: Int32, tile: Int32, latent: Int64, rope: Int64, rows: Int32
) -> None:
    """Copies a tile from the addresses of each thread's `_own_row`. Those past `rows` become 0."""
    lane = cute.arch.lane_idx()
    pipeline.producer_acquire(count)
    for step in range(0, _WARP_ROWS, 4):
        source = step + lane // 8
        row, chunk = cute.arch.warp_idx() * _WARP_ROWS + source, lane % 8
        starts = [cute.arch.shuffle_sync(x, source) + Int64(16 * chunk) for x in (latent, rope)]
        for panel in range(PANELS):
            address = starts[0] + panel * ROW_BYTES if panel < LATENT_PANELS else starts[1]
            target = tile + chunk_offset(row, chunk) + panel * PANEL_BYTES
            ptx.cp_async_if(row < rows, target, address)
    cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full_barrier(count))


def _gather_queries(block: Block, work: Work, count: Int32) -> None:
    args, row = block.args, work.first_row + cutlass.min(_own_row(), work.rows - 1)
    token = divide(row, args.heads)
    latent, rope = (
        element_address(x, Int32(0), token, row - token * args.heads, 2)
        for x in (args.q_latent, args.q_rope)
    )
    _gather(block.q_pipeline, count, Int32(block.q.toint()), latent, rope, work.rows)


def _gather_keys(block: Block, work: Work, first: Int32, count: Int32) -> None:
    args, pipeline = block.args, block.key_pipeline
    key = cutlass.min(first + _own_row(), work.end_key - 1)
    page, row = find_page(args.table, work.sequence, key), row_in_page(args.table, key)
    latent, rope = (element_address(x, page, row, Int32(0), 2) for x in (args.latent, args.k_rope))
    tile = Int32(block.keys.toint()) + pipeline.stage(count) * TILE_BYTES
    _gather(pipeline, count, tile, latent, rope, work.end_key - first)


@cute.jit
def _place(block: Block, work: Work, key: Int32) -> Place:
    """A box past the last key repeats the last live one. The mask hides it."""
    table = block.args.table
    key = cutlass.min(key, (work.end_key - 1) & -block.config.box_rows)
    page, row = Int32(0), work.k_start + key
    if table.size != 0:
        page, row = find_page(table, work.sequence, key), row_in_page(table, key)
    return Place(cute.arch.make_warp_uniform(page), row, work.end_key - key, Int32(0))


@cute.jit
def _load_boxes(block: Block, work: Work, first: Int32, count: Int32) -> None:
    pipeline, rows = block.key_pipeline, block.config.box_rows
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp < block.boxes:
        place = _place(block, work, first + warp * rows)
        pipeline.producer_acquire(count)
        pipeline.producer_expect_tx(count, TILE_BYTES // block.boxes)
        offset = (pipeline.stage(count) * PANELS * TILE_KEYS + warp * rows) * PANEL
        _copy_panels(block, offset, place, pipeline.full_barrier(count))


def _copy_panels(block: Block, offset: Int32, place: Place, barrier: cute.Pointer) -> None:
    assert block.descriptors is not None
    box, (latent, k_rope) = box_of(block.config), block.descriptors
    for panel in range(PANELS):
        descriptor, column = (latent, panel) if panel < LATENT_PANELS else (k_rope, 0)
        target = block.keys + cute.assume(offset + panel * TILE_KEYS * PANEL, box.elements)
        shared, source = box.locate(descriptor, target, place, column)
        cute.copy(descriptor.atom, source, shared, tma_bar_ptr=barrier)
