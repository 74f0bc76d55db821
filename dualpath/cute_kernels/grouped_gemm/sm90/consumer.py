"""A maths warpgroup for 16-bit tokens: 64 features of each tile.

It computes the transposed result. Weights are wgmma's A operand, which may come from registers,
where they are decoded. Tokens are its B operand, whose width can follow the rows a tile has.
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
from dualpath.cute_kernels.grouped_gemm.common.scheduler import Tile
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block
from dualpath.cute_kernels.grouped_gemm.sm90.config import (
    FEATURES,
    PANEL_BYTES,
    WARPGROUP_FEATURES,
)
from dualpath.cute_kernels.grouped_gemm.sm90.epilogue import Epilogue
from dualpath.cute_kernels.grouped_gemm.sm90.tma import shared_pointer


@dataclass(frozen=True)
class Consumer:
    block: Block
    index: Int32
    warp: Int32  # within the warpgroup
    epilogue: Epilogue

    @staticmethod
    def create(block: Block, index: Int32, warp: Int32) -> "Consumer":
        return Consumer(block, index, warp, Epilogue.create(block, index, warp))

    @cute.jit
    def run(self) -> Tile:
        """Returns the record that ended the work."""
        block, config = self.block, self.block.config
        item, count = Int32(0), Int32(0)
        tile = block.receive_tile(item)
        while tile.group >= 0:
            self.epilogue.store_all_but(block.steps(tile))  # each step stores a box
            self._compute_narrowest(tile, count, config.tokens)
            count += block.steps(tile)
            item += 1
            tile = block.receive_tile(item)
        self.epilogue.finish()
        return tile

    @property
    def _dtype(self) -> Any:
        return element_type(self.block.config.dtype)

    @cute.jit
    def _compute_narrowest(self, tile: Tile, count: Int32, width: cutlass.Constexpr) -> None:
        """A product's width is part of the instruction, so each has a loop of its own."""
        narrower = width - self.block.config.granule
        if cutlass.const_expr(narrower == 0):  # noqa: SIM114
            self._compute(tile, count, width)
        elif tile.rows > narrower:
            self._compute(tile, count, width)
        else:
            self._compute_narrowest(tile, count, narrower)

    def _compute(self, tile: Tile, count: Int32, width: int) -> None:
        config, factor = self.block.config, None
        if config.storage.tensor_scale:
            factor = decoding.nvfp4_gain(self.block.args.amax, tile.group, self._dtype)
        if config.storage.decoded:
            product = wgmma.tiled_mma(self._dtype, width, "registers")
            sums = self._multiply_decoded(product, tile, count)
        else:
            a = "rows" if config.order == "rows" else "columns"
            b = "columns" if config.order == "gradient" else "rows"
            sums = self._multiply(wgmma.tiled_mma(self._dtype, width, a, b), tile, count)
        values = sums.load()
        if factor is not None:
            values *= factor
        starts = range(0, width // 2, 2)
        self.epilogue.take(
            tile, [ptx.pack_pair(values[i], values[i + 1], self._dtype) for i in starts]
        )

    def _tokens(self, product: cute.TiledMma) -> cute.Tensor:
        config, slots = self.block.config, self.block.tokens
        base, stages = shared_pointer(self._dtype, slots.base), (config.stages, slots.bytes // 2)
        if config.order == "gradient":
            panels = config.tokens // PANEL, config.depth * PANEL
            return wgmma.fragment_b(
                product, wgmma.matrices(base, config.depth, panels, stages, True)
            )
        panels, width = (config.depth // PANEL, config.tokens * PANEL), product.op.shape_mnk[1]
        return wgmma.fragment_b(product, wgmma.matrices(base, width, panels, stages))

    def _weights(self, product: cute.TiledMma) -> cute.Tensor:
        config, slots = self.block.config, self.block.weights
        rows = WARPGROUP_FEATURES if config.order == "rows" else config.depth
        base = shared_pointer(self._dtype, slots.base + self.index * (rows * PANEL_BYTES))
        panels = config.depth // PANEL if config.order == "rows" else 1, FEATURES * PANEL
        stages = config.stages, slots.bytes // 2
        matrices = wgmma.matrices(base, rows, panels, stages, config.order != "rows")
        return wgmma.fragment_a(product, matrices)

    @cute.jit
    def _multiply(self, product: cute.TiledMma, tile: Tile, first: Int32) -> cute.Tensor:
        block, pipeline = self.block, self.block.pipeline
        weights, tokens = self._weights(product), self._tokens(product)
        sums, end = _zeros(product), first + block.steps(tile)
        for count in cutlass.range(first, end, unroll=1):
            pipeline.consumer_wait(count)
            stage = (None, None, None, pipeline.stage(count))
            wgmma.gemm(product, sums, weights[stage], tokens[stage], block.config.depth, True)
            warpgroup.wait_group(1)
            if count > first:
                block.release_stage(count - 1)
            self.epilogue.store_one()
        warpgroup.wait_group(0)
        block.release_stage(end - 1)
        return sums

    @cute.jit
    def _multiply_decoded(self, product: cute.TiledMma, tile: Tile, first: Int32) -> cute.Tensor:
        """While this warpgroup decodes, another one has the tensor cores."""
        block, pipeline = self.block, self.block.pipeline
        tokens, sums = self._tokens(product), _zeros(product)
        for count in cutlass.range(first, first + block.steps(tile), unroll=1):
            pipeline.consumer_wait(count)
            slot = pipeline.stage(count)
            self._multiply_stage(product, sums, tokens[None, None, None, slot], slot, count - first)
            block.release_stage(count)
        return sums

    def _multiply_stage(
        self,
        product: cute.TiledMma,
        sums: cute.Tensor,
        tokens: cute.Tensor,
        slot: Int32,
        step: Int32,
    ) -> None:
        config = self.block.config
        weights = wgmma.register_operand(product, config.depth)
        words = cute.recast_tensor(weights, Int32)
        for lower, row in enumerate([self._load_quarter(slot, step, lower) for lower in (0, 8)]):
            for i, pair in enumerate(decoding.decode(config.storage, *row, self._dtype)):
                words[2 * i + lower] = pair
        wgmma.gemm(product, sums, weights, tokens, config.depth, True)
        self.epilogue.store_one()
        warpgroup.wait_group(0)

    def _load_quarter(
        self, slot: Int32, step: Int32, lower: int
    ) -> tuple[list[Int32], list[Int32]]:
        """This thread's quarter of a row of weights, and the factors of its blocks."""
        block, config, lane = self.block, self.block.config, cute.arch.lane_idx()
        row = self.index * WARPGROUP_FEATURES + self.warp * 16 + lane // 4 + lower
        size, row_bytes = config.weight_row_bytes // 4, min(config.weight_row_bytes, PANEL_BYTES)
        words = []
        for piece in range(0, size, 16):
            byte = lane % 4 * size + piece
            if row_bytes == PANEL_BYTES:
                byte = (byte & -128) * FEATURES + (byte & 127 ^ lane // 4 * 16)
            address = block.weights.address(slot) + row * row_bytes + byte
            words += ptx.load_shared(address, min(size, 16))

        scales = block.scales.address(slot) + row * (4 * config.scale_words)
        return words, decoding.read_factors(config, scales, step, self._dtype)


def _zeros(product: cute.TiledMma) -> cute.Tensor:
    """Left undefined, the sums of all widths would count as live at once."""
    sums = wgmma.accumulator(product)
    sums.fill(0.0)
    return sums
