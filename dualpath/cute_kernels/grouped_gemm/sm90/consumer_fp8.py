"""A consumer warpgroup for BlockFP8. It takes every other M tile of 64 tokens, by all features.

Each step's GEMM starts from 0, and its result is scaled into FP32 accumulators. That also makes up
for the FP8 tensor cores' imprecise accumulation. Tokens are wgmma's A operand here, so that a
thread has only two of their scales to apply. The last step is peeled off, so the others have no
branch.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.common.panels import swizzled
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook, Fragment
from dualpath.cute_kernels.grouped_gemm.common.memory import Buffers
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile, result_rows
from dualpath.cute_kernels.grouped_gemm.common.tma import shared_pointer
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUPS
from dualpath.cute_kernels.grouped_gemm.sm90.results_fp8 import hand_over
from dualpath.cute_kernels.grouped_gemm.sm90.scales_fp8 import FeatureScales, Scales, SquareScales

_MMA_ROWS = 64
_FIRST_PING_PONG_BARRIER = 2  # Barrier 0 is the block's, and 1 is `hand_over`'s.


def _fp8(e5m2: bool) -> Any:
    return cutlass.Float8E5M2 if e5m2 else cutlass.Float8E4M3FN


@dataclass(frozen=True)
class BlockFP8Consumer:
    block: Block
    index: Int32
    warp: Int32  # The index within the warpgroup.
    lane: Int32

    @classmethod
    def create(cls, block: Block, index: Int32, warp: Int32) -> "BlockFP8Consumer":
        # ptxas would read the lane's index again in each step, which waits for the scales' loads.
        lane = cute.arch.shuffle_sync(cute.arch.lane_idx(), cute.arch.lane_idx())
        return cls(block, index, warp, lane)

    @cute.jit
    def run(self) -> WorkTile:
        """Returns the empty work tile that marks the end."""
        block, config = self.block, self.block.config
        tile_count, count = Int32(0), Int32(0)
        ptx.bar_arrive_if(self.index == 1, _FIRST_PING_PONG_BARRIER, 128 * WARPGROUPS)
        tile = block.receive_tile(tile_count)
        while tile.group >= 0:
            stride = _MMA_ROWS * WARPGROUPS
            rows = result_rows(config, block.args, tile)[1]
            own = divide_up(rows - self.index * _MMA_ROWS, stride)
            for m_tiles in cutlass.range_constexpr(config.tokens // stride + 1):
                if own == m_tiles:
                    self._compute(tile, tile_count, count, m_tiles)
            count += block.steps(tile)
            tile_count += 1
            tile = block.receive_tile(tile_count)
        return tile

    def _token(self, m_tile: int) -> Int32:
        """Returns an M tile's first token within the work tile."""
        return (m_tile * WARPGROUPS + self.index) * _MMA_ROWS

    def _tiled_mma(self) -> cute.TiledMma:
        storage = self.block.config.storage
        tokens, weights = _fp8(storage.activations.e5m2), _fp8(storage.weights.e5m2)
        return wgmma.tiled_mma(weights, FEATURES, a_dtype=tokens)

    def _stages(self, buffers: Buffers, first_row: Any, rows: int, e5m2: bool) -> cute.Tensor:
        base = shared_pointer(_fp8(e5m2), buffers.base + first_row * PANEL_BYTES)
        shape = rows, PANEL_BYTES, self.block.config.stages
        layout = cute.make_layout(shape, stride=(PANEL_BYTES, 1, buffers.bytes))
        return cute.make_tensor(swizzled(base), layout)

    @cute.jit
    def _compute(
        self, tile: WorkTile, tile_count: Int32, first: Int32, m_tiles: cutlass.Constexpr
    ) -> None:
        block = self.block
        hook = AccumulatorHook.load(block.config, block.args, tile)
        acc = cute.make_rmem_tensor((FEATURES // 2, max(m_tiles, 1)), Float32)
        partial = wgmma.accumulator(self._tiled_mma())
        partial.fill(0.0)
        last = first + block.steps(tile) - 1
        scales, paired = self._scales(), self._is_paired(tile, m_tiles)
        block.pipeline.consumer_wait(first)
        if cutlass.const_expr(m_tiles > 0):
            for n in cutlass.range_constexpr(FEATURES // 8):
                scales.load_ahead(first, n)
            self._issue(partial, first, 0, paired)
        acc.fill(0.0)
        for count in cutlass.range(first, last, unroll=1):
            self._release_previous(count, first)
            self._step(acc, partial, scales, count, m_tiles, paired, has_next=True)
        self._release_previous(last, first)
        self._step(acc, partial, scales, last, m_tiles, paired, has_next=False)
        # The last stage is not released, since it takes the results.
        self._hand_over(hook, acc, m_tiles, tile_count, last)

    def _is_paired(self, tile: WorkTile, m_tiles: int) -> Boolean | None:
        """Whether both warpgroups have all their M tiles, or None if this one hasn't."""
        config = self.block.config
        if m_tiles * WARPGROUPS * _MMA_ROWS < config.tokens:
            return None
        return result_rows(config, self.block.args, tile)[1] > config.tokens - _MMA_ROWS

    def _hand_over(
        self, hook: AccumulatorHook, acc: cute.Tensor, m_tiles: int, tile_count: Int32, last: Int32
    ) -> None:
        results = [hook.apply(self._fragment(acc, m_tile)) for m_tile in range(m_tiles)]
        hand_over(self.block, tile_count, last, 4 * self.index + self.warp, results)

    def _fragment(self, acc: cute.Tensor, m_tile: int) -> Fragment:
        values = [acc[i, m_tile] for i in range(FEATURES // 2)]
        return Fragment(values, self._token(m_tile) + 16 * self.warp, Int32(0))

    def _step(
        self,
        acc: cute.Tensor,
        partial: cute.Tensor,
        scales: Scales,
        count: Int32,
        m_tiles: int,
        paired: Boolean | None,
        has_next: bool,
    ) -> None:
        """Its first GEMM has been issued, and it issues the next step's.

        Only the scaling lies between two GEMMs. All else is done while one runs.
        """
        block, warp_tokens = self.block, [self._token(m) + 16 * self.warp for m in range(m_tiles)]
        for m_tile, rows in enumerate(scales.row_scales(count, warp_tokens)):
            goes_on = has_next and m_tile == m_tiles - 1
            if goes_on:
                block.pipeline.consumer_wait(count + 1)
            warpgroup.wait_group(0)
            for first in range(0, cute.size(partial), 4):
                pair = scales.pair(count, first // 4)
                for i in range(first, first + 4):
                    term = partial[i] * pair[i % 2] if pair else partial[i]
                    acc[i, m_tile] = ptx.fma(term, scales.of_sum(rows, i), acc[i, m_tile])
                if goes_on:
                    scales.load_ahead(count + 1, first // 4)
            if goes_on:
                self._issue(partial, count + 1, 0, paired)
            elif m_tile + 1 < m_tiles:
                self._issue(partial, count, m_tile + 1, paired)
        if has_next and not m_tiles:
            block.pipeline.consumer_wait(count + 1)

    def _release_previous(self, count: Int32, first: Int32) -> None:
        """At the end of a step, ptxas would put this between the instructions of a GEMM."""
        cute.arch.sync_warp()
        arrives = (self.lane < self.block.config.cluster) & (count > first)
        self.block.release_stage_if(arrives, self.lane, count - 1)

    def _scales(self) -> Scales:
        return (FeatureScales if self.block.config.scale_per_feature else SquareScales)(
            self.block, self.lane
        )

    def _issue(
        self, partial: cute.Tensor, count: Int32, m_tile: int, paired: Boolean | None
    ) -> None:
        """If `paired`, the warpgroups ping-pong.

        Left alone, their MMAs interleave and end together, and then both scale at once.
        """
        block, config, mma = self.block, self.block.config, self._tiled_mma()
        tokens = self._stages(
            block.tokens, self._token(m_tile), _MMA_ROWS, config.storage.activations.e5m2
        )
        weights = self._stages(block.weights, 0, FEATURES, config.storage.weights.e5m2)
        a, b = wgmma.fragment_a(mma, tokens), wgmma.fragment_b(mma, weights)
        in_stage = None, None, None, block.pipeline.stage(count)
        if paired is not None:
            ptx.bar_sync_if(paired, _FIRST_PING_PONG_BARRIER + self.index, 128 * WARPGROUPS)
        wgmma.gemm(mma, partial, a[in_stage], b[in_stage], config.tile_k, False)
        if paired is not None:
            ptx.bar_arrive_if(paired, _FIRST_PING_PONG_BARRIER + 1 - self.index, 128 * WARPGROUPS)
