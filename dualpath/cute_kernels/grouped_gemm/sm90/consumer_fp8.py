"""A consumer warpgroup for BlockFP8. It takes every other M tile of 64 tokens, by all features.

Each step's GEMM starts from 0, and its result is scaled into FP32 accumulators. That also makes up
for the FP8 tensor cores' imprecise accumulation. Tokens are wgmma's A operand here, so that a
thread has only two of their scales to apply.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.common.panels import PANEL, swizzled
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook, Fragment, Values
from dualpath.cute_kernels.grouped_gemm.common.memory import Buffers
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile, result_rows
from dualpath.cute_kernels.grouped_gemm.common.tma import shared_pointer
from dualpath.cute_kernels.grouped_gemm.sm90.block import WARP_STAGING_BYTES, Block
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUPS

# It gives the scales of this thread's two columns among the nth eight.
ColumnScales = Callable[[int], list[Float32]]

_MMA_ROWS = 64


def _fp8(e5m2: bool) -> Any:
    return cutlass.Float8E5M2 if e5m2 else cutlass.Float8E4M3FN


@dataclass(frozen=True)
class BlockFP8Consumer:
    block: Block
    index: Int32
    warp: Int32  # The index within the warpgroup.

    @cute.jit
    def run(self) -> WorkTile:
        """Returns the empty work tile that marks the end."""
        block, config = self.block, self.block.config
        tile_count, count = Int32(0), Int32(0)
        tile = block.receive_tile(tile_count)
        while tile.group >= 0:
            stride = _MMA_ROWS * WARPGROUPS
            rows = result_rows(config, block.args, tile)[1]
            own = divide_up(rows - self.index * _MMA_ROWS, stride)
            for m_tiles in cutlass.range_constexpr(config.tokens // stride + 1):
                if own == m_tiles:
                    self._compute(tile, count, m_tiles)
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
    def _compute(self, tile: WorkTile, first: Int32, m_tiles: cutlass.Constexpr) -> None:
        block = self.block
        hook = AccumulatorHook.load(block.config, block.args, tile)
        acc = cute.make_rmem_tensor((FEATURES // 2, max(m_tiles, 1)), Float32)
        acc.fill(0.0)
        partial = wgmma.accumulator(self._tiled_mma())
        partial.fill(0.0)
        last = first + block.steps(tile) - 1
        block.pipeline.consumer_wait(first)
        if cutlass.const_expr(m_tiles > 0):
            self._issue(partial, first, 0)
        for count in cutlass.range(first, last + 1, unroll=1):
            self._step(acc, partial, count, m_tiles, count < last)
        warpgroup.wait_group(0)
        for m_tile in cutlass.range_constexpr(m_tiles):
            self._store(hook.apply(self._fragment(acc, m_tile)), tile, m_tile)

    def _fragment(self, acc: cute.Tensor, m_tile: int) -> Fragment:
        values = [acc[i, m_tile] for i in range(FEATURES // 2)]
        return Fragment(values, self._token(m_tile) + 16 * self.warp, Int32(0))

    def _step(
        self, acc: cute.Tensor, partial: cute.Tensor, count: Int32, m_tiles: int, has_next: Boolean
    ) -> None:
        """Its first GEMM has been issued, and it issues the next step's.

        Only the scaling lies between two GEMMs. All else is done while one runs.
        """
        block, reads_late = self.block, self._reads_scales_late

        def wait_for_next() -> None:
            when(has_next, lambda: block.pipeline.consumer_wait(count + 1))

        def release() -> None:
            cute.arch.sync_warp()
            block.release_stage(count)

        if not m_tiles:
            release()
            wait_for_next()
            return
        scales = block.scales.address(block.pipeline.stage(count))
        square, column_scale = self._feature_scales(scales + 4 * block.config.tokens)
        for m_tile in range(m_tiles):
            own = scales + 4 * (self._token(m_tile) + 16 * self.warp + cute.arch.lane_idx() // 4)
            rows = [ptx.load_shared_floats(own + 4 * i, 1)[0] for i in (0, 8)]
            rows = rows if square is None else [scale * square for scale in rows]
            ends = m_tile == m_tiles - 1
            if ends:
                wait_for_next()
            warpgroup.wait_group(0)
            if ends and not reads_late:
                release()
            for first in range(0, cute.size(partial), 4):
                columns = column_scale(first // 4)
                for i in range(first, first + 4):
                    term = partial[i] * columns[i % 2] if columns else partial[i]
                    acc[i, m_tile] = ptx.fma(term, rows[i // 2 % 2], acc[i, m_tile])
            if ends:
                when(has_next, lambda: self._issue(partial, count + 1, 0))
            else:
                self._issue(partial, count, m_tile + 1)
        if reads_late:
            release()

    @property
    def _reads_scales_late(self) -> bool:
        return self.block.config.scale_per_feature

    def _feature_scales(self, address: Int32) -> tuple[Float32 | None, ColumnScales]:
        """Returns the scale that all features share, or else those of their columns."""
        if not self.block.config.scale_per_feature:
            return ptx.load_shared_floats(address, 1)[0], lambda _: []
        own = address + 8 * (cute.arch.lane_idx() % 4)
        return None, lambda n: ptx.load_shared_floats(own + 32 * n, 2)

    def _issue(self, partial: cute.Tensor, count: Int32, m_tile: int) -> None:
        block, config, mma = self.block, self.block.config, self._tiled_mma()
        tokens = self._stages(
            block.tokens, self._token(m_tile), _MMA_ROWS, config.storage.activations.e5m2
        )
        weights = self._stages(block.weights, 0, FEATURES, config.storage.weights.e5m2)
        a, b = wgmma.fragment_a(mma, tokens), wgmma.fragment_b(mma, weights)
        in_stage = None, None, None, block.pipeline.stage(count)
        wgmma.gemm(mma, partial, a[in_stage], b[in_stage], config.tile_k, False)

    def _store(self, values: Values, tile: WorkTile, m_tile: int) -> None:
        """Each warp passes its 16 rows through shared memory, so that it stores whole lines.

        It doesn't use TMA: there is room for one panel only, so the next would wait for TMA's read.
        """
        args, config, lane = self.block.args, self.block.config, ptx.lane_idx_volatile()
        dtype, features = element_type(config.dtype), args.problem.features
        staging = self.block.staging.address(self.index) + self.warp * WARP_STAGING_BYTES
        token = self._token(m_tile) + 16 * self.warp + lane // 8
        first_row, rows = result_rows(config, args, tile)
        for first in range(0, FEATURES, PANEL):
            starts = range(first // 2, (first + PANEL) // 2, 2)
            words = [ptx.pack_pair(values[i], values[i + 1], dtype) for i in starts]
            cute.arch.sync_warp()
            wgmma.stmatrix_panel(shared_pointer(dtype, staging), words)
            cute.arch.sync_warp()
            feature = tile.feature + first + lane % 8 * 8
            for lower in range(0, 16, 4):
                row = lane // 8 + lower
                line = ptx.load_shared(staging + row * PANEL_BYTES + 16 * (lane % 8 ^ row % 8), 16)
                element = Int64(first_row + token + lower) * Int64(features) + Int64(feature)
                inside = (token + lower < rows) & (feature < features)
                ptx.store_if(inside, args.out + 2 * element, 16, line)
