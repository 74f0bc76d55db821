"""The MMAs on a decoded stage, as a warp on `mma.sync` or as part of a warpgroup on wgmma."""

from collections.abc import Sequence
from typing import Any

import cutlass
import torch
from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.common import wgmma
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.common.tma import shared_pointer
from dualpath.cute_kernels.grouped_gemm.sm80.mainloop import Action, Warp, b_operands
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Panel

_WGMMA_ROWS = 64


class SyncWarp(Warp):
    def multiply(self, stage: Int32, decodes: Sequence[Action]) -> None:
        """Decoding the next stage is spread among the MMAs, whose waits it fills."""
        config = self.config
        for k_block in range(config.tile_k // 16):
            weights = b_operands(self._read_weights(stage, k_block))
            for m_tile in range(config.m_tiles(config.tokens)):
                a = self._read_tokens(stage, m_tile, k_block)
                for n_tile, b in enumerate(weights):
                    self._mma(a, b, n_tile, m_tile)
            if k_block < len(decodes):
                decodes[k_block]()

    def publish(self) -> None:
        """Ends a step. The stage that was decoded is then whole, and the next one is free."""
        cute.arch.sync_threads()

    @property
    def _mma_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def _hook(self, tile: WorkTile) -> AccumulatorHook:
        shortfall = decoding.nvfp4_shortfall(cutlass.BFloat16) ** 2
        return AccumulatorHook.load(self.config, self.stages.args, tile, shortfall)


class AsyncWarp(SyncWarp):
    """Each warp has 16 rows of all features, so its accumulators have wgmma's layout."""

    def begin(self) -> None:
        self._accumulator().fill(0.0)

    def multiply(self, stage: Int32, decodes: Sequence[Action]) -> None:
        config, tiled = self.config, self._tiled_mma()
        first = cute.arch.make_warp_uniform(self.first_token & -_WGMMA_ROWS)
        a = wgmma.fragment_a(tiled, _matrix(stage, self.stages.tokens, first, _WGMMA_ROWS))
        b = wgmma.fragment_b(tiled, _matrix(stage, self.stages.weights, 0, config.features))
        only = None, None, None, 0
        wgmma.gemm(tiled, self._accumulator(), a[only], b[only], config.tile_k, True)
        for decode in decodes:
            decode()

    def publish(self) -> None:
        cute.arch.fence_view_async_shared()
        warpgroup.wait_group(1)
        cute.arch.sync_threads()

    def finish(self, m_tiles: int) -> None:
        """The next tile's first stage may be the one that the other warpgroup still reads."""
        warpgroup.wait_group(0)
        cute.arch.sync_threads()

    def _tiled_mma(self) -> cute.TiledMma:
        return wgmma.tiled_mma(cutlass.BFloat16, self.config.features)

    def _accumulator(self) -> cute.Tensor:
        shape = self._tiled_mma().partition_shape_C((_WGMMA_ROWS, self.config.features))
        return cute.make_tensor(self.acc.iterator, cute.make_layout(shape))


def _matrix(stage: Int32, panel: Panel, first_row: Any, rows: int) -> cute.Tensor:
    base = shared_pointer(cutlass.BFloat16, stage + panel.start + first_row * panel.row_bytes)
    return wgmma.matrices(base, rows, (1, 0), (1, 0))
