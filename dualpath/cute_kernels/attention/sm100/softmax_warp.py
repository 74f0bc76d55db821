"""A softmax warp, in which each thread has one whole row of scores and of the output.

It also rescales the output. That is rare, so it has no warps of its own.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.row_layout import WHOLE_ROWS
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.score_mod import ScoreMod
from dualpath.cute_kernels.attention.common.score_tile import ScoreTile
from dualpath.cute_kernels.attention.common.softmax import Softmax, thread_maxima
from dualpath.cute_kernels.attention.sm100.block import (
    OUTPUT_COLUMN,
    PROBS_BYTES,
    REGION_COLUMNS,
    Block,
)
from dualpath.cute_kernels.attention.sm100.config import SCORE_BUFFERS, WARP_ROWS
from dualpath.cute_kernels.attention.sm100.epilogue import Epilogue, pack_row
from dualpath.cute_kernels.common import ptx, tcgen05
from dualpath.cute_kernels.common.control import rarely, when
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.common.panels import chunk_offset


@dataclass(frozen=True)
class SoftmaxWarp:
    block: Block
    warp: Int32  # The index among the softmax warps.
    lanes: Int32  # The address of the warp's lanes of tensor memory.
    score_mod: ScoreMod
    softmax: Softmax

    @staticmethod
    def create(block: Block, warp: Int32, memory: Int32) -> "SoftmaxWarp":
        score_mod = ScoreMod.create(block.args, block.config)
        return SoftmaxWarp(
            block,
            warp,
            memory + ((warp & 3) * WARP_ROWS << 16),
            score_mod,
            Softmax.create(block.config.dtype.itemsize == 1, score_mod.keep_scale, WHOLE_ROWS),
        )

    def run(self) -> None:
        self.block.work_tiles.for_each(self._process, Int32(0))
        self._epilogue.drain()

    @property
    def _warpgroup(self) -> Int32:
        return self.warp >> 2

    @property
    def _output(self) -> Int32:
        return self.lanes + OUTPUT_COLUMN + self._warpgroup * REGION_COLUMNS

    @property
    def _epilogue(self) -> Epilogue:
        return Epilogue(self.block, self.warp, self._output, self.softmax)

    @cute.jit
    def _process(self, work: WorkTile, count: Int32) -> Int32:
        block, config = self.block, self.block.config
        last_warpgroup, tiles = block.last_warpgroup(work), divide_up(work.keys, config.tile_keys)
        if self._warpgroup <= last_warpgroup:
            for value_pass in cutlass.range(config.passes, unroll=1):
                self.softmax.reset()
                for tile in cutlass.range(tiles, unroll=1):
                    step = (tile << last_warpgroup) + self._warpgroup
                    self._step(work, tile, step & (SCORE_BUFFERS - 1), count)
                    count += 1
                if tiles > 0:
                    self._wait_pv(count - 1)
                self._epilogue.finish_pass(work, value_pass)
        return count

    def _step(self, work: WorkTile, key_tile: Int32, buffer: Int32, count: Int32) -> None:
        block, config = self.block, self.block.config
        score_mod, softmax = self.score_mod, self.softmax
        keys, pipeline = config.tile_keys, block.scores(self._warpgroup)
        place = self.warp * WARP_ROWS, key_tile * keys, WARP_ROWS, keys
        tile = ScoreTile(work, block.packing, *place, config.features.key_ranges, WHOLE_ROWS)
        scores, scale_log2 = cute.make_rmem_tensor(keys, Float32), score_mod.logit_scale(tile)

        def handle_edges() -> None:
            score_mod.prescale(scores, tile)
            mask.apply(block.args, scores, tile)

        def rescale() -> None:
            self._wait_pv(count - 1)
            rarely(softmax.row_scale[0] != 1.0, self._rescale_output)

        pipeline.consumer_wait(count)
        tcgen05.fence_after_sync()
        tcgen05.load(self.lanes + buffer * REGION_COLUMNS, scores)
        score_mod.apply(scores, tile)
        when(mask.is_needed(block.args, tile) | score_mod.needs_prescale(tile), handle_edges)
        maxima = thread_maxima(scores, WHOLE_ROWS)
        softmax.row_scale.fill(1.0)
        rarely(
            softmax.needs_update(maxima, scale_log2),
            lambda: softmax.update_row_max(scores, maxima, scale_log2),
        )
        score_mod.to_probs(scores, tile, softmax, volatile=False)
        self._store_probs(buffer, pack_row(WHOLE_ROWS.values(scores, 0), config.probs_dtype))
        when(key_tile > 0, rescale)
        tcgen05.wait_store()
        tcgen05.fence_before_sync()
        cute.arch.sync_warp()
        pipeline.consumer_release(count)

    def _store_probs(self, buffer: Int32, words: list[Int32]) -> None:
        """Block-scaled MMAs are known to work with A in shared memory, so MXFP8's P goes there."""
        if not self.block.config.microscaled:
            tcgen05.store(self.lanes + buffer * REGION_COLUMNS, words)
            return
        row = self.warp * WARP_ROWS + cute.arch.lane_idx()
        first = self.block.probs + buffer * PROBS_BYTES + chunk_offset(row, 0)
        for chunk in range(len(words) // 4):
            ptx.store_shared(first ^ chunk << 4, words[4 * chunk : 4 * chunk + 4])
        cute.arch.fence_view_async_shared()

    def _wait_pv(self, count: Int32) -> None:
        cute.arch.mbarrier_wait(self.block.output_barriers + self._warpgroup, count & 1)
        tcgen05.fence_after_sync()

    @cute.jit
    def _rescale_output(self) -> None:
        config, size = self.block.config, tcgen05.LOAD_COLUMNS
        acc_o = cute.make_rmem_tensor(size, Float32)
        for first in cutlass.range(
            0, config.slices_per_pass * config.slice_features, size, unroll=1
        ):
            tcgen05.load(self._output + first, acc_o)
            self.softmax.rescale_output(acc_o)
            words = [ptx.reinterpret(value, Int32) for value in WHOLE_ROWS.values(acc_o, 0)]
            tcgen05.store(self._output + first, words)
