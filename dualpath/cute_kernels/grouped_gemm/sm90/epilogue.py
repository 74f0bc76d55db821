"""Stores a consumer warpgroup's transposed results, one TMA box of rows at a time."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile, result_rows
from dualpath.cute_kernels.grouped_gemm.common.tma import Place, write_transposed
from dualpath.cute_kernels.grouped_gemm.common.tma_block import out_box
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUP_FEATURES

_BYTE, _ROW, _ROWS_LEFT, _STORED = range(4)


@dataclass(frozen=True)
class Epilogue:
    """Holds rounded results in registers, so the epilogue overlaps the next tile's first MMAs."""

    block: Block
    index: Int32  # The warpgroup's index.
    warp: Int32
    words: cute.Tensor  # Rounded pairs in accumulator order, starting with the next box.
    state: cute.Tensor

    @staticmethod
    def create(block: Block, index: Int32, warp: Int32) -> "Epilogue":
        words, state = (
            cute.make_rmem_tensor(size, Int32) for size in (block.config.tokens // 4, 4)
        )
        words.fill(0)
        state.fill(0)
        return Epilogue(block, index, warp, words, state)

    def hold(self, tile: WorkTile, pairs: list[Int32]) -> None:
        """Takes a tile's rounded results. The previous tile must have been stored."""
        row, rows = result_rows(self.block.config, self.block.args, tile)
        self.state[_BYTE] = 2 * (tile.feature + self.index * WARPGROUP_FEATURES)
        self.state[_ROW], self.state[_ROWS_LEFT] = row, rows
        for i in range(cute.size(self.words)):
            self.words[i] = pairs[i] if i < len(pairs) else Int32(0)

    @cute.jit
    def store_all_but(self, boxes: Int32) -> None:
        while self.state[_ROWS_LEFT] > boxes * out_box(self.block.config).rows:
            self._store_box()

    @cute.jit
    def store_one(self) -> None:
        if self.state[_ROWS_LEFT] > 0:
            self._store_box()

    def finish(self) -> None:
        self.store_all_but(Int32(0))
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    @cute.jit
    def _store_box(self) -> None:
        """Transposes a box into one of two staging buffers, which the first warp stores."""
        block, state, words = self.block, self.state, self.words
        box = out_box(block.config)
        staging = block.staging.address(self.index) + (state[_STORED] & 1) * box.bytes
        self._write_box(staging, [words[i] for i in range(box.rows // 4)])
        cute.arch.fence_view_async_shared()
        # After the barrier, every warp then knows that the other buffer is free.
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.barrier(barrier_id=1 + self.index, number_of_threads=128)
        if self.warp == 0:
            place = self._place(state[_BYTE], state[_ROW], state[_ROWS_LEFT])
            box.store(block.descriptors.out, place, staging)
            cute.arch.cp_async_bulk_commit_group()
        state[_ROW] += box.rows
        state[_ROWS_LEFT] -= box.rows
        state[_STORED] += 1
        for i in cutlass.range_constexpr(box.rows // 4, cute.size(words)):
            words[i - box.rows // 4] = words[i]

    def _write_box(self, staging: Int32, words: list[Int32]) -> None:
        write_transposed(staging, self.warp, cute.arch.lane_idx(), words)

    def _place(self, byte: Int32, row: Int32, rows_left: Int32) -> Place:
        return out_box(self.block.config).clipped(byte, row, rows_left)
