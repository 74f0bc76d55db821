"""A maths warpgroup for BlockFP8: every other run of 64 tokens, by all of the tile's features.

Each step's product starts from 0 and is added to FP32 sums with its scales. That also makes up for
the FP8 tensor cores' short accumulator. Tokens are wgmma's A operand here, so that a thread has
only two of their scales to apply.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.common.panels import PANEL, swizzled
from dualpath.cute_kernels.grouped_gemm.common.scheduler import Tile
from dualpath.cute_kernels.grouped_gemm.sm90.block import WARP_STAGING_BYTES, Block, Slots
from dualpath.cute_kernels.grouped_gemm.sm90.config import FEATURES, PANEL_BYTES, WARPGROUPS
from dualpath.cute_kernels.grouped_gemm.sm90.tma import shared_pointer

_RUN = 64
_PRODUCT_DEPTH = 32


def _fp8(e5m2: bool) -> Any:
    return cutlass.Float8E5M2 if e5m2 else cutlass.Float8E4M3FN


@dataclass(frozen=True)
class BlockFP8Warpgroup:
    block: Block
    index: Int32
    warp: Int32  # within the warpgroup

    @cute.jit
    def run(self) -> Tile:
        """Returns the record that ended the work."""
        block, config = self.block, self.block.config
        item, count = Int32(0), Int32(0)
        tile = block.receive_tile(item)
        while tile.group >= 0:
            stride = _RUN * WARPGROUPS
            own = divide_up(tile.rows - self.index * _RUN, stride)
            for runs in cutlass.range_constexpr(config.tokens // stride + 1):
                if own == runs:
                    self._compute(tile, count, runs)
            count += block.steps(tile)
            item += 1
            tile = block.receive_tile(item)
        return tile

    def _token(self, run: int) -> Int32:
        """The first of a run, within the tile."""
        return (run * WARPGROUPS + self.index) * _RUN

    def _product(self) -> cute.TiledMma:
        config, major = self.block.config, OperandMajorMode.K
        dtypes = _fp8(config.storage.activations.e5m2), _fp8(config.storage.weights.e5m2), Float32
        shape, source = (_RUN, FEATURES, _PRODUCT_DEPTH), warpgroup.OperandSource.SMEM
        return cute.make_tiled_mma(warpgroup.MmaF8Op(*dtypes, shape, source, major, major))

    def _stages(self, slots: Slots, first_row: Any, rows: int, e5m2: bool) -> cute.Tensor:
        base = shared_pointer(_fp8(e5m2), slots.base + first_row * PANEL_BYTES)
        shape = rows, PANEL_BYTES, self.block.config.stages
        layout = cute.make_layout(shape, stride=(PANEL_BYTES, 1, slots.bytes))
        return cute.make_tensor(swizzled(base), layout)

    @cute.jit
    def _compute(self, tile: Tile, first: Int32, runs: cutlass.Constexpr) -> None:
        block = self.block
        sums = cute.make_rmem_tensor((FEATURES // 2, max(runs, 1)), Float32)
        sums.fill(0.0)
        partial = wgmma.accumulator(self._product())
        partial.fill(0.0)
        for count in cutlass.range(first, first + block.steps(tile), unroll=1):
            block.pipeline.consumer_wait(count)
            self._step(sums, partial, count, runs)
        for run in cutlass.range_constexpr(runs):
            self._store(sums[None, run], tile, run)

    def _step(self, sums: cute.Tensor, partial: cute.Tensor, count: Int32, runs: int) -> None:
        block, config, lane = self.block, self.block.config, cute.arch.lane_idx()
        slot, per_feature = block.pipeline.stage(count), config.scale_per_feature
        token_scales = block.scales.address(slot) + 4 * (16 * self.warp + lane // 4)
        feature_scales = block.scales.address(slot) + 4 * config.tokens
        for run in range(runs):
            self._issue(partial, slot, run)
            rows = [
                ptx.load_shared_floats(token_scales + 4 * (self._token(run) + i), 1)[0]
                for i in (0, 8)
            ]
            if not per_feature:
                (square,) = ptx.load_shared_floats(feature_scales, 1)
                rows = [scale * square for scale in rows]
            warpgroup.wait_group(0)
            if run == runs - 1 and not per_feature:
                cute.arch.sync_warp()
                block.release_stage(count)
            for first in range(0, cute.size(partial), 4):
                if per_feature:
                    columns = ptx.load_shared_floats(feature_scales + 8 * (first + lane % 4), 2)
                for i in range(first, first + 4):
                    term = partial[i] * columns[i % 2] if per_feature else partial[i]
                    sums[i, run] = ptx.fma(term, rows[i // 2 % 2], sums[i, run])
        if per_feature or not runs:
            cute.arch.sync_warp()
            block.release_stage(count)

    def _issue(self, partial: cute.Tensor, slot: Int32, run: int) -> None:
        block, config, product = self.block, self.block.config, self._product()
        tokens = self._stages(block.tokens, self._token(run), _RUN, config.storage.activations.e5m2)
        weights = self._stages(block.weights, 0, FEATURES, config.storage.weights.e5m2)
        a, b = wgmma.fragment_a(product, tokens), wgmma.fragment_b(product, weights)
        stage = None, None, None, slot
        wgmma.gemm(product, partial, a[stage], b[stage], config.depth, False)

    def _store(self, sums: cute.Tensor, tile: Tile, run: int) -> None:
        """Each warp turns its 16 rows into whole lines through shared memory.

        There is room for one panel only, so waiting for TMA to read it would stall the next.
        """
        args, config, lane = self.block.args, self.block.config, ptx.lane_idx_volatile()
        dtype, features = element_type(config.dtype), args.problem.features
        staging = self.block.staging.address(self.index) + self.warp * WARP_STAGING_BYTES
        token = self._token(run) + 16 * self.warp + lane // 8
        for first in range(0, FEATURES, PANEL):
            starts = range(first // 2, (first + PANEL) // 2, 2)
            words = [ptx.pack_pair(sums[i], sums[i + 1], dtype) for i in starts]
            cute.arch.sync_warp()
            wgmma.stmatrix_panel(shared_pointer(dtype, staging), words)
            cute.arch.sync_warp()
            feature = tile.feature + first + lane % 8 * 8
            for lower in range(0, 16, 4):
                row = lane // 8 + lower
                line = ptx.load_shared(staging + row * PANEL_BYTES + 16 * (lane % 8 ^ row % 8), 16)
                element = Int64(tile.row + token + lower) * Int64(features) + Int64(feature)
                inside = (token + lower < tile.rows) & (feature < features)
                ptx.store_if(inside, args.out + 2 * element, 16, line)
