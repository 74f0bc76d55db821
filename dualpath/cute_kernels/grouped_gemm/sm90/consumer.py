"""A consumer warpgroup for 16-bit tokens, which computes 64 features of each tile.

It computes the transposed result. Weights are wgmma's A operand, which may come from registers,
where they are decoded. Tokens are its B operand, whose width can follow the rows that a tile has.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook, Fragment
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.common.tma import shared_pointer
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUP_FEATURES
from dualpath.cute_kernels.grouped_gemm.sm90.epilogue import Epilogue


@dataclass(frozen=True)
class Consumer:
    block: Block
    index: Int32
    warp: Int32  # The index within the warpgroup.
    epilogue: Epilogue

    @staticmethod
    def create(block: Block, index: Int32, warp: Int32) -> "Consumer":
        return Consumer(block, index, warp, Epilogue.create(block, index, warp))

    @cute.jit
    def run(self) -> WorkTile:
        """Returns the empty work tile that marks the end."""
        block, config = self.block, self.block.config
        tile_count, count = Int32(0), Int32(0)
        tile = block.receive_tile(tile_count)
        while tile.group >= 0:
            self.epilogue.store_all_but(block.steps(tile))  # Each step stores one box.
            self._compute_narrowest(tile, count, config.tokens)
            count += block.steps(tile)
            tile_count += 1
            tile = block.receive_tile(tile_count)
        self.epilogue.finish()
        return tile

    @property
    def _dtype(self) -> Any:
        return element_type(self.block.config.dtype)

    @cute.jit
    def _compute_narrowest(self, tile: WorkTile, count: Int32, width: cutlass.Constexpr) -> None:
        """An MMA's width is part of the instruction, so each width has its own loop."""
        narrower = width - self.block.config.row_multiple
        if cutlass.const_expr(narrower == 0):  # noqa: SIM114
            self._compute(tile, count, width)
        elif tile.rows > narrower:
            self._compute(tile, count, width)
        else:
            self._compute_narrowest(tile, count, narrower)

    def _compute(self, tile: WorkTile, count: Int32, width: int) -> None:
        config = self.block.config
        hook = AccumulatorHook.load(config, self.block.args, tile)
        if config.storage.decoded:
            mma = wgmma.tiled_mma(self._dtype, width, "registers")
            acc = self._mainloop_decoded(mma, tile, count)
        else:
            a = "rows" if config.order == "rows" else "columns"
            b = "columns" if config.order == "gradient" else "rows"
            acc = self._mainloop(wgmma.tiled_mma(self._dtype, width, a, b), tile, count)
        first_feature = self.index * WARPGROUP_FEATURES + self.warp * 16
        values = hook.apply(Fragment(acc.load(), Int32(0), first_feature, transposed=True))
        starts = range(0, width // 2, 2)
        self.epilogue.hold(
            tile, [ptx.pack_pair(values[i], values[i + 1], self._dtype) for i in starts]
        )

    def _tokens(self, mma: cute.TiledMma) -> cute.Tensor:
        config, buffers = self.block.config, self.block.tokens
        base = shared_pointer(self._dtype, buffers.base)
        stages = config.stages, buffers.bytes // 2
        if config.order == "gradient":
            panels = config.tokens // PANEL, config.tile_k * PANEL
            return wgmma.fragment_b(mma, wgmma.matrices(base, config.tile_k, panels, stages, True))
        panels, width = (config.tile_k // PANEL, config.tokens * PANEL), mma.op.shape_mnk[1]
        return wgmma.fragment_b(mma, wgmma.matrices(base, width, panels, stages))

    def _weights(self, mma: cute.TiledMma) -> cute.Tensor:
        config, buffers = self.block.config, self.block.weights
        rows = WARPGROUP_FEATURES if config.order == "rows" else config.tile_k
        base = shared_pointer(self._dtype, buffers.base + self.index * (rows * PANEL_BYTES))
        panels = config.tile_k // PANEL if config.order == "rows" else 1, FEATURES * PANEL
        stages = config.stages, buffers.bytes // 2
        matrices = wgmma.matrices(base, rows, panels, stages, config.order != "rows")
        return wgmma.fragment_a(mma, matrices)

    @cute.jit
    def _mainloop(self, mma: cute.TiledMma, tile: WorkTile, first: Int32) -> cute.Tensor:
        block, pipeline = self.block, self.block.pipeline
        weights, tokens = self._weights(mma), self._tokens(mma)
        acc, end = zeros(mma), first + block.steps(tile)
        for count in cutlass.range(first, end, unroll=1):
            pipeline.consumer_wait(count)
            in_stage = (None, None, None, pipeline.stage(count))
            wgmma.gemm(mma, acc, weights[in_stage], tokens[in_stage], block.config.tile_k, True)
            warpgroup.wait_group(1)
            if count > first:
                block.release_stage(count - 1)
            self.epilogue.store_one()
        warpgroup.wait_group(0)
        block.release_stage(end - 1)
        return acc

    @cute.jit
    def _mainloop_decoded(self, mma: cute.TiledMma, tile: WorkTile, first: Int32) -> cute.Tensor:
        """While this warpgroup decodes, another one has the tensor cores."""
        block, pipeline = self.block, self.block.pipeline
        tokens, acc = self._tokens(mma), zeros(mma)
        for count in cutlass.range(first, first + block.steps(tile), unroll=1):
            pipeline.consumer_wait(count)
            stage = pipeline.stage(count)
            self._gemm_decoded(mma, acc, tokens[None, None, None, stage], stage, count - first)
            cute.arch.sync_warp()  # One lane releases what all of them have read.
            block.release_stage(count)
        return acc

    def _gemm_decoded(
        self, mma: cute.TiledMma, acc: cute.Tensor, tokens: cute.Tensor, stage: Int32, step: Int32
    ) -> None:
        weights = self._decoded(mma, stage, step)
        wgmma.gemm(mma, acc, weights, tokens, self.block.config.tile_k, True)
        self.epilogue.store_one()
        warpgroup.wait_group(0)

    def _decoded(self, mma: cute.TiledMma, stage: Int32, step: Int32) -> cute.Tensor:
        config = self.block.config
        weights = wgmma.register_operand(mma, config.tile_k)
        words = cute.recast_tensor(weights, Int32)
        for lower, row in enumerate([self._load_quarter(stage, step, lower) for lower in (0, 8)]):
            for i, pair in enumerate(decoding.decode(config.storage, *row, self._dtype)):
                words[2 * i + lower] = pair
        return weights

    def _load_quarter(
        self, stage: Int32, step: Int32, lower: int
    ) -> tuple[list[Int32], list[Int32]]:
        """Returns this thread's quarter of a row of weights, and the factors of its blocks."""
        block, config, lane = self.block, self.block.config, cute.arch.lane_idx()
        row = self.index * WARPGROUP_FEATURES + self.warp * 16 + lane // 4 + lower
        size, row_bytes = config.weight_row_bytes // 4, min(config.weight_row_bytes, PANEL_BYTES)
        words = []
        for chunk in range(0, size, 16):
            byte = lane % 4 * size + chunk
            if row_bytes == PANEL_BYTES:
                byte = (byte & -128) * FEATURES + (byte & 127 ^ lane // 4 * 16)
            address = block.weights.address(stage) + row * row_bytes + byte
            words += ptx.load_shared(address, min(size, 16))

        scales = block.scales.address(stage) + row * (4 * config.scale_words)
        return words, decoding.read_factors(config, scales, step, self._dtype)


def zeros(mma: cute.TiledMma) -> cute.Tensor:
    """Left undefined, the accumulators of all widths would count as live at once."""
    acc = wgmma.accumulator(mma)
    acc.fill(0.0)
    return acc
