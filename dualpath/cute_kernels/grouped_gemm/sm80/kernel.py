"""Grouped GEMM on `mma.sync`, for sm_8x and sm_12x: persistent blocks of eight equal warps."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.scheduler import (
    TileScheduler,
    WorkTile,
    claim_if,
    clear_tail,
)
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.sm80 import mainloop
from dualpath.cute_kernels.grouped_gemm.sm80.config import CLAIM_BYTES, THREADS, GemmConfig
from dualpath.cute_kernels.grouped_gemm.sm80.mainloop import Warp
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Stages
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced


@dataclass(frozen=True)
class GemmKernel:
    config: GemmConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        SetupKernel(self.config.storage, self.config.tile_k).launch(args, stream)
        self._launch(self.grouped_gemm_mma(args), args, stream)

    def _launch(self, kernel: Any, args: Arguments, stream: CUstream) -> None:
        kernel.launch(
            grid=[args.blocks, 1, 1],
            block=[THREADS, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=traced().overlaps_launches,
        )

    @cute.kernel
    def grouped_gemm_mma(self, args: Arguments) -> None:
        shared = cutlass.memory.SmemAllocator()
        self._run(shared, self._warp(shared, args))

    @cute.jit
    def _run(self, shared: cutlass.Constexpr, warp: cutlass.Constexpr) -> None:
        config, args = self.config, warp.stages.args
        claimed = Int32(shared.allocate(CLAIM_BYTES, CLAIM_BYTES).toint())
        stages, thread, scheduler = warp.stages, cute.arch.thread_idx()[0], self._scheduler(args)

        # Every warp finds the block's tile for itself. The first needs no claim.
        tile, cursor = scheduler.locate(scheduler.first_cursor(), cute.arch.block_idx()[0])
        ptx.griddepcontrol_wait()
        stages.start_tile(tile)
        while tile.group >= 0:
            self._compute_shortest(warp, tile, claimed, config.tokens)
            index = cute.arch.make_warp_uniform(ptx.load_shared(claimed, 4)[0])
            following, cursor = scheduler.locate(cursor, args.blocks + index)
            # Loading the next tile's first stages overlaps this tile's epilogue.
            stages.start_tile(following)
            warp.store(tile)
            tile = following
        self._finish(warp, tile.row, thread)

    def _finish(self, warp: Warp, end: Int32, thread: Int32) -> None:
        """Runs after the block's last tile. The rows from `end` on are in no group."""
        if self.config.order != "gradient":
            clear_tail(warp.stages.args, end, thread, THREADS)

    def _warp(self, shared: Any, args: Arguments) -> Warp:
        return mainloop.create(Stages.allocate(shared, self.config, args))

    def _scheduler(self, args: Arguments) -> TileScheduler:
        config, gradient = self.config, self.config.order == "gradient"
        return TileScheduler(args, config.tokens, config.row_multiple, config.features, gradient)

    @cute.jit
    def _compute_shortest(
        self, warp: cutlass.Constexpr, tile: WorkTile, claimed: Int32, rows: cutlass.Constexpr
    ) -> None:
        """Picks the shortest height that fits. Each has its own loop, which needs no branch."""
        lower = rows - self.config.row_multiple
        if cutlass.const_expr(lower == 0):  # noqa: SIM114
            self._compute(warp, tile, claimed, rows)
        elif tile.rows > lower:
            self._compute(warp, tile, claimed, rows)
        else:
            self._compute_shortest(warp, tile, claimed, lower)

    @cute.jit
    def _compute(
        self, warp: cutlass.Constexpr, tile: WorkTile, claimed: Int32, rows: cutlass.Constexpr
    ) -> None:
        """Runs the main loop. It leaves every stage free, and the next claim in `claimed`."""
        m_tiles, claims = self.config.m_tiles(rows), cute.arch.thread_idx()[0] == 0
        before = claim_if(claims, warp.stages.args)
        warp.begin()
        for step in cutlass.range(warp.stages.steps(tile), unroll=1):
            self._step(warp, tile, step, m_tiles)
        if claims:
            ptx.store_shared(claimed, [before])
        # Stages of zeros may still be loading, and must not overwrite the next tile's.
        ptx.cp_async_wait_all()
        cute.arch.sync_threads()
        warp.finish(m_tiles)

    def _step(self, warp: Warp, tile: WorkTile, step: Int32, m_tiles: int) -> None:
        stages, ahead = warp.stages, self.config.stages - 1
        ptx.cp_async_wait_group(ahead - 1)
        # After this barrier, this step's stage is complete and nobody reads the previous one.
        cute.arch.sync_threads()
        warp.step(stages.of(step), step, m_tiles, lambda: stages.start_load(tile, step + ahead))


def entry_point(config: GemmConfig) -> tuple[Any, ...]:
    return entry_point_of(GemmKernel(config), Arguments)
