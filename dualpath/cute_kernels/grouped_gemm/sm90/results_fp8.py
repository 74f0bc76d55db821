"""How a BlockFP8 tile's results leave, while the consumers are already at the next tile.

Registers are full of sums, and shared memory has room of its own for only a quarter of the
results. So the rest go into the tile's last stage. A warp of the producer warpgroup stores them,
and then releases that stage in the consumers' place.
"""

from collections.abc import Sequence

from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL
from dualpath.cute_kernels.grouped_gemm.common.config import PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.epilogue import Values
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile, result_rows
from dualpath.cute_kernels.grouped_gemm.common.tma import shared_pointer
from dualpath.cute_kernels.grouped_gemm.common.tma_block import out_box
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUPS

# Each is an M tile of a warpgroup, and a panel of its features.
_STAGED, _BORROWED = (0, 1), ((0, 0), (1, 0), (1, 1))


def _address(block: Block, count: Int32, index: Int32 | int, m_tile: int, panel: int) -> Int32:
    """Returns where a box of warpgroup `index` waits, in the stage of step `count`."""
    stage, size = block.pipeline.stage(count), out_box(block.config).bytes
    if (m_tile, panel) == _STAGED:
        return block.staging.address(index)
    if panel == 0:
        return block.tokens.address(stage) + (m_tile * WARPGROUPS + index) * size
    return block.weights.address(stage) + index * size


def hand_over(
    block: Block, tile_count: Int32, last: Int32, warp: Int32, m_tiles: Sequence[Values]
) -> None:
    """Every consumer `warp` calls this for every tile, once its MMAs are done."""
    # Addresses kept from one tile to the next would be spilled.
    dtype, lane = element_type(block.config.dtype), ptx.lane_idx_volatile()

    def write(m_tile: int, panel: int) -> None:
        if m_tile < len(m_tiles):
            values, starts = m_tiles[m_tile], range(panel * PANEL // 2, (panel + 1) * PANEL // 2, 2)
            words = [ptx.pack_pair(values[i], values[i + 1], dtype) for i in starts]
            rows = _address(block, last, warp >> 2, m_tile, panel) + (warp & 3) * (16 * PANEL_BYTES)
            wgmma.stmatrix_panel(shared_pointer(dtype, rows), words, lane)

    block.results.producer_acquire(tile_count)
    write(*_STAGED)
    cute.arch.barrier(barrier_id=1, number_of_threads=128 * WARPGROUPS)
    for box in _BORROWED:
        write(*box)
    block.results.producer_commit(tile_count)


@cute.jit
def run_storer(block: Block) -> None:
    lane, cluster = cute.arch.lane_idx(), block.config.cluster
    tile_count, count = Int32(0), Int32(0)
    tile = block.receive_tile(tile_count)
    while tile.group >= 0:
        count += block.steps(tile)
        block.results.consumer_wait(tile_count)
        cute.arch.fence_view_async_shared()
        _store(block, tile, count - 1, _BORROWED)
        _store(block, tile, count - 1, [_STAGED])
        cute.arch.cp_async_bulk_wait_group(1, read=True)
        cute.arch.sync_warp()
        block.release_stage_if(lane < cluster * 4 * WARPGROUPS, lane % cluster, count - 1)
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        block.results.consumer_release(tile_count)
        tile_count += 1
        tile = block.receive_tile(tile_count)


def _store(block: Block, tile: WorkTile, last: Int32, boxes: Sequence[tuple[int, int]]) -> None:
    """Stores these boxes of both warpgroups, as one group of copies."""
    box, (first_row, rows) = out_box(block.config), result_rows(block.config, block.args, tile)

    def store(index: int, m_tile: int, panel: int) -> None:
        lower = (m_tile * WARPGROUPS + index) * box.rows
        place = box.clipped(2 * tile.feature + panel * PANEL_BYTES, first_row + lower, rows - lower)
        source = _address(block, last, index, m_tile, panel)
        when(lower < rows, lambda: box.store(block.descriptors.out, place, source))

    for each in boxes:
        for index in range(WARPGROUPS):
            store(index, *each)
    cute.arch.cp_async_bulk_commit_group()
