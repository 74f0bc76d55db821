"""The warps that round and store a tile, while the MMAs go on in the other accumulator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import elements, ptx, tcgen05
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.common.panels import PANEL
from dualpath.cute_kernels.common.tcgen05 import FRAGMENT_LANES
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook, Fragment
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile, result_rows
from dualpath.cute_kernels.grouped_gemm.common.tma import write_transposed
from dualpath.cute_kernels.grouped_gemm.common.tma_block import out_box
from dualpath.cute_kernels.grouped_gemm.sm100.block import Block, arrive_at_first_block
from dualpath.cute_kernels.grouped_gemm.sm100.config import BOX_ROWS, CHUNK_TOKENS

CHUNK_BOXES = CHUNK_TOKENS // BOX_ROWS
_BOX_WORDS = BOX_ROWS // 4  # A thread has this many rounded pairs of a fragment in each box.


class Counts(NamedTuple):
    """How many accumulators have been read, and how many boxes stored."""

    sums: Int32
    stored: Int32


@dataclass(frozen=True)
class Epilogue:
    """A warp has 32 features, and two warps share a panel of the staging buffers."""

    block: Block
    warp: Int32  # The index among the epilogue's warps.
    memory: Int32  # The address of tensor memory.

    @cute.jit
    def run(self) -> WorkTile:
        """Returns the empty work tile that marks the end."""
        tile_count, counts = Int32(0), Counts(Int32(0), Int32(0))
        tile = self.block.receive_tile(tile_count)
        while tile.group >= 0:
            counts = self._store_tile(tile, counts)
            tile_count += 1
            tile = self.block.receive_tile(tile_count)
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        return tile

    @property
    def first_feature(self) -> Int32:
        return 32 * (self.warp & 3)

    def _accumulator(self, sum_count: Int32) -> Int32:
        return self.memory + (self.first_feature << 16) + self.block.accumulator_column(sum_count)

    @cute.jit
    def _store_tile(self, tile: WorkTile, counts: Counts) -> Counts:
        block, config = self.block, self.block.config
        count, stored = counts
        hook = AccumulatorHook.load(config, block.args, tile)
        chunks = divide_up(result_rows(config, block.args, tile)[1], CHUNK_TOKENS)
        block.accumulators.consumer_wait(count)
        tcgen05.fence_after_sync()
        for i in cutlass.range(chunks, unroll=1):
            # Where the accumulators overlap, that chunk comes first. The next tile needs no more.
            token = ptx.select((count & 1) == 0, chunks - 1 - i, i) * CHUNK_TOKENS
            fragments = tcgen05.load_fragments(self._accumulator(count) + token, CHUNK_TOKENS)
            if i == (0 if cutlass.const_expr(config.storage.block_scaled) else chunks - 1):
                tcgen05.fence_before_sync()
                arrive_at_first_block(block.accumulators.empty_barrier(count))
            self._store_chunk(hook, token, fragments, stored + i * CHUNK_BOXES)
        return Counts(count + 1, stored + chunks * CHUNK_BOXES)

    def _store_chunk(
        self,
        hook: AccumulatorHook,
        token: Int32,
        fragments: Sequence[list[Float32]],
        stored: Int32,
    ) -> None:
        pairs = []
        for half, acc in enumerate(fragments):
            feature = self.first_feature + FRAGMENT_LANES * half
            values = hook.apply(Fragment(acc, token, feature, transposed=True))
            pairs.append(elements.narrow(values, self.block.config.dtype))
        for i in range(CHUNK_BOXES):
            words = [half[i * _BOX_WORDS : (i + 1) * _BOX_WORDS] for half in pairs]
            self._store_box(hook.tile, token + i * BOX_ROWS, words, stored + i)

    def _store_box(
        self, tile: WorkTile, token: Int32, pairs: Sequence[list[Int32]], index: Int32
    ) -> None:
        """Transposes a box into the next staging buffer, which the panel's first warp stores."""
        block, config = self.block, self.block.config
        box, panel, buffers = out_box(config), self.warp >> 1 & 1, config.staging_buffers
        buffer = (self.warp >> 2) * buffers + Int32(cutlass.Uint32(index) % buffers)
        staging = block.staging.address(buffer) + panel * box.bytes
        for half, words in enumerate(pairs):
            write_transposed(staging, 2 * (self.warp & 1) + half, cute.arch.lane_idx(), words)
        cute.arch.fence_view_async_shared()
        # After the barrier, both warps then know that the next buffer is free.
        cute.arch.cp_async_bulk_wait_group(buffers - 2, read=True)
        cute.arch.barrier(barrier_id=1 + (self.warp >> 1), number_of_threads=64)

        def store() -> None:
            row, rows = result_rows(config, block.args, tile)
            place = box.clipped(2 * (tile.feature + panel * PANEL), row + token, rows - token)
            box.store(block.descriptors.out, place, staging)
            cute.arch.cp_async_bulk_commit_group()

        when((self.warp & 1) == 0, store)
