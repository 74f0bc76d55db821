"""The epilogue for BlockFP8, whose FP32 scales the tensor cores can't apply.

Each step's MMAs start from 0. Two warpgroups scale their result, and add it to sums in registers.
"""

import cutlass
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import mma, ptx, tcgen05
from dualpath.cute_kernels.common.tcgen05 import FRAGMENT_LANES, LOAD_COLUMNS
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile, result_rows
from dualpath.cute_kernels.grouped_gemm.sm100.block import arrive_at_first_block
from dualpath.cute_kernels.grouped_gemm.sm100.config import CHUNK_TOKENS, TOKENS
from dualpath.cute_kernels.grouped_gemm.sm100.epilogue import CHUNK_BOXES, Counts, Epilogue

_OWN_CHUNKS = TOKENS // CHUNK_TOKENS // 2
_FRAGMENT_VALUES = CHUNK_TOKENS // 2


class BlockFP8Epilogue(Epilogue):
    @cute.jit
    def _store_tile(self, tile: WorkTile, counts: Counts) -> Counts:
        block, config = self.block, self.block.config
        first, stored = counts
        rows, end = result_rows(config, block.args, tile)[1], first + block.steps(tile)
        hook = AccumulatorHook.load(config, block.args, tile)
        sums = cute.make_rmem_tensor((_FRAGMENT_VALUES, 2, _OWN_CHUNKS), Float32)
        mma.clear(sums)
        for count in cutlass.range(first, end, unroll=1):
            block.pipeline.consumer_wait(count)
            block.accumulators.consumer_wait(count)
            tcgen05.fence_after_sync()
            for chunk in cutlass.range_constexpr(_OWN_CHUNKS):
                if self._token(chunk) < rows:
                    self._add(sums, chunk, count)
            tcgen05.fence_before_sync()
            arrive_at_first_block(block.accumulators.empty_barrier(count))
            block.pipeline.consumer_release(count)
        for chunk in cutlass.range_constexpr(_OWN_CHUNKS):
            if self._token(chunk) < rows:
                self._store_chunk(hook, self._token(chunk), _fragments(sums, chunk), stored)
                stored += CHUNK_BOXES
        return Counts(end, stored)

    def _token(self, chunk: int) -> Int32:
        """The warpgroups take turns, so that a short tile loads them evenly."""
        return (2 * chunk + (self.warp >> 2)) * CHUNK_TOKENS

    def _add(self, sums: cute.Tensor, chunk: int, count: Int32) -> None:
        block, lane, token = self.block, cute.arch.lane_idx(), self._token(chunk)
        scales = block.scales.address(block.pipeline.stage(count))
        token_scales = scales + 4 * (token + 2 * (lane & 3))
        feature_scales = scales + 4 * (TOKENS + self.first_feature + (lane >> 2))
        per_feature = block.config.scale_per_feature
        lines = range(0, 2 * FRAGMENT_LANES if per_feature else 1, 8)
        features = [ptx.load_shared_floats(feature_scales + 4 * line, 1)[0] for line in lines]
        for first in range(0, CHUNK_TOKENS, LOAD_COLUMNS):
            columns = range(first, first + LOAD_COLUMNS, 8)
            tokens = [x for i in columns for x in ptx.load_shared_floats(token_scales + 4 * i, 2)]
            tokens = tokens if per_feature else [scale * features[0] for scale in tokens]
            partial = tcgen05.load_fragments(self._accumulator(count) + token + first, LOAD_COLUMNS)
            for half, terms in enumerate(partial):
                for i, term in enumerate(terms):
                    term = term * features[2 * half + i // 2 % 2] if per_feature else term
                    place = first // 2 + i, half, chunk
                    sums[place] = ptx.fma(term, tokens[i // 4 * 2 + i % 2], sums[place])


def _fragments(sums: cute.Tensor, chunk: int) -> list[list[Float32]]:
    return [[sums[i, half, chunk] for i in range(_FRAGMENT_VALUES)] for half in range(2)]
