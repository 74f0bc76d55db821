"""A consumer warpgroup of the GEMMs around the activation. It has two M tiles of 64 features."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.control import either
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook, Fragment
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.moe.sm90.block import GateBlock
from dualpath.cute_kernels.grouped_gemm.moe.sm90.config import STRIPS, WIDTHS
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUP_FEATURES
from dualpath.cute_kernels.grouped_gemm.sm90.consumer import Consumer, zeros


@dataclass(frozen=True)
class GateConsumer(Consumer):
    block: GateBlock
    epilogue: Any

    def _compute_narrowest(self, tile: WorkTile, count: Int32, width: int) -> None:
        """An MMA's width is part of the instruction, so each width has its own loop."""
        block = self.block
        has_features = block.first_hidden(tile, self.index) < block.hidden.inner
        self._compute_among(tile, count, ptx.select(has_features, tile.rows, 0), (0, *WIDTHS))

    def _compute_among(self, tile: WorkTile, count: Int32, rows: Int32, widths: Any) -> None:
        *narrower, width = widths
        if not narrower:
            self._pass_over(tile, count)
            return
        either(
            rows > narrower[-1],
            lambda: self._compute(tile, count, width),
            lambda: self._compute_among(tile, count, rows, narrower),
        )

    @cute.jit
    def _pass_over(self, tile: WorkTile, first: Int32) -> None:
        """With nothing of its own in a tile, it leaves the tensor cores to the other warpgroup."""
        for count in cutlass.range(first, first + self.block.steps(tile), unroll=1):
            self.block.pipeline.consumer_wait(count)
            self.block.release_stage(count)
            self.epilogue.store_one()

    def _m_tiles(self) -> list[Consumer]:
        """Each reads the operands as the plain GEMM's consumer of that panel would."""
        panels = (self.block.panel(self.index, m_tile) for m_tile in range(STRIPS))
        return [dataclasses.replace(self, index=panel) for panel in panels]

    def _compute(self, tile: WorkTile, count: Int32, width: int) -> None:
        config = self.block.config
        source = "registers" if config.storage.decoded else config.order
        mma = wgmma.tiled_mma(self._dtype, width, source)
        accumulators = [zeros(mma) for _ in range(STRIPS)]
        mainloop = self._mainloop_decoded if config.storage.decoded else self._mainloop
        mainloop(mma, accumulators, tile, count)
        panels = [m_tile.index for m_tile in self._m_tiles()]
        rounded = [self._rounded(tile, *each) for each in zip(panels, accumulators, strict=True)]
        self.epilogue.hold(tile, rounded)

    def _rounded(self, tile: WorkTile, panel: Int32, acc: cute.Tensor) -> list[Int32]:
        block = self.block
        strip = tile._replace(feature=block.strip_feature(tile, panel >> 1))
        hook = AccumulatorHook.load(block.config, block.args, strip)
        first_feature = (panel & 1) * WARPGROUP_FEATURES + self.warp * 16
        values = hook.apply(Fragment(acc.load(), Int32(0), first_feature, transposed=True))
        starts = range(0, cute.size(acc), 2)
        return [ptx.pack_pair(values[i], values[i + 1], self._dtype) for i in starts]

    @cute.jit
    def _mainloop(
        self, mma: cute.TiledMma, accumulators: cutlass.Constexpr, tile: WorkTile, first: Int32
    ) -> None:
        block, pipeline, end = self.block, self.block.pipeline, first + self.block.steps(tile)
        pause = self.epilogue.pause(end - first)
        for count in cutlass.range(first, end, unroll=1):
            pipeline.consumer_wait(count)
            self._issue(mma, accumulators, pipeline.stage(count))
            warpgroup.wait_group(STRIPS)
            if count > first:
                block.release_stage(count - 1)
            if (count - first + 1 + self.index) & pause == 0:
                self.epilogue.store_one()
        warpgroup.wait_group(0)
        block.release_stage(end - 1)

    def _issue(self, mma: cute.TiledMma, accumulators: list[cute.Tensor], stage: Int32) -> None:
        in_stage, tile_k = (None, None, None, stage), self.block.config.tile_k
        tokens = self._tokens(mma)[in_stage]
        for m_tile, acc in zip(self._m_tiles(), accumulators, strict=True):
            wgmma.gemm(mma, acc, m_tile._weights(mma)[in_stage], tokens, tile_k, True)

    @cute.jit
    def _mainloop_decoded(
        self, mma: cute.TiledMma, accumulators: cutlass.Constexpr, tile: WorkTile, first: Int32
    ) -> None:
        block, pipeline = self.block, self.block.pipeline
        for count in cutlass.range(first, first + block.steps(tile), unroll=1):
            pipeline.consumer_wait(count)
            self._issue_decoded(mma, accumulators, pipeline.stage(count), count - first)
            self.epilogue.store_one()
            warpgroup.wait_group(0)
            cute.arch.sync_warp()  # One lane releases what all of them have read.
            block.release_stage(count)

    def _issue_decoded(
        self, mma: cute.TiledMma, accumulators: list[cute.Tensor], stage: Int32, step: Int32
    ) -> None:
        tokens = self._tokens(mma)[None, None, None, stage]
        operands = [m_tile._decoded(mma, stage, step) for m_tile in self._m_tiles()]
        for weights, acc in zip(operands, accumulators, strict=True):
            wgmma.gemm(mma, acc, weights, tokens, self.block.config.tile_k, True)
