"""Stores a maths warpgroup's transposed results, a box of rows at a time."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.grouped_gemm.common.scheduler import Tile, result_rows
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block, out_box
from dualpath.cute_kernels.grouped_gemm.sm90.config import PANEL_BYTES, WARPGROUP_FEATURES

_BYTE, _ROW, _ROWS_LEFT, _STORED = range(4)


@dataclass(frozen=True)
class Epilogue:
    """Rounded results wait in registers, so that they can leave under the next tile's products."""

    block: Block
    index: Int32  # of the warpgroup
    warp: Int32
    words: cute.Tensor  # pairs in accumulator order, starting with the next box
    state: cute.Tensor

    @staticmethod
    def create(block: Block, index: Int32, warp: Int32) -> "Epilogue":
        words, state = (
            cute.make_rmem_tensor(size, Int32) for size in (block.config.tokens // 4, 4)
        )
        words.fill(0)
        state.fill(0)
        return Epilogue(block, index, warp, words, state)

    def take(self, tile: Tile, pairs: list[Int32]) -> None:
        """The previous tile must have left."""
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
        """Transposes it into one of two staging slots, from which the first warp sends it on."""
        block, state, words = self.block, self.state, self.words
        box, lane = out_box(block.config), cute.arch.lane_idx()
        staging = block.staging.address(self.index) + (state[_STORED] & 1) * box.bytes
        chunk = (2 * self.warp + lane // 8 % 2) ^ (lane % 8)
        address = staging + (lane // 16 * 8 + lane % 8) * PANEL_BYTES + 16 * chunk
        for token in cutlass.range_constexpr(0, box.rows, 16):
            four = [words[token // 4 + i] for i in range(4)]
            ptx.stmatrix_trans(address + token * PANEL_BYTES, four)
        cute.arch.fence_view_async_shared()
        # Past the barrier, every warp then knows that the other slot is free.
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.barrier(barrier_id=1 + self.index, number_of_threads=128)
        if self.warp == 0:
            place = box.clipped(state[_BYTE], state[_ROW], state[_ROWS_LEFT])
            box.store(block.descriptors.out, place, staging)
            cute.arch.cp_async_bulk_commit_group()
        state[_ROW] += box.rows
        state[_ROWS_LEFT] -= box.rows
        state[_STORED] += 1
        for i in cutlass.range_constexpr(box.rows // 4, cute.size(words)):
            words[i - box.rows // 4] = words[i]
