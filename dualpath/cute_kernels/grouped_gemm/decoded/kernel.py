"""Multiplies two MXFP8 or NVFP4 operands by decoding both to BF16 in shared memory.

Persistent blocks of eight equal warps take every `blocks`th tile. While one stage is multiplied,
each thread decodes its shares of the next from registers, and fetches those of the one after.
"""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.grouped_gemm.common import block_scaled
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.scheduler import clear_tail
from dualpath.cute_kernels.grouped_gemm.decoded.config import DecodedConfig
from dualpath.cute_kernels.grouped_gemm.decoded.shares import LINES, Share
from dualpath.cute_kernels.grouped_gemm.decoded.warps import AsyncWarp, SyncWarp
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Panel, Stages
from dualpath.cute_kernels.jit.entry import entry_point_of


@dataclass(frozen=True)
class DecodedKernel:
    config: DecodedConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        self.grouped_gemm_decoded(args).launch(
            grid=[args.blocks, 1, 1], block=[THREADS, 1, 1], min_blocks_per_mp=1, stream=stream
        )

    @cute.kernel
    def grouped_gemm_decoded(self, args: Arguments) -> None:
        config = self.config
        warp = (AsyncWarp if config.wgmma else SyncWarp).create(self._stages(args))
        scheduler = block_scaled.scheduler_of(config, args, config.features)
        index = cute.arch.block_idx()[0]
        tile, cursor = scheduler.locate(scheduler.first_cursor(), index)
        while tile.group >= 0:
            self._compute(warp, tile)
            index += args.blocks
            tile, cursor = scheduler.locate(cursor, index)
        if cutlass.const_expr(config.order != "gradient"):
            clear_tail(args, tile.row, cute.arch.thread_idx()[0], THREADS)

    def _stages(self, args: Arguments) -> Stages:
        config, shared = self.config, cutlass.memory.SmemAllocator()
        base = shared.allocate(config.stages * config.stage_bytes, 1024).toint()
        tokens = Panel(0, config.tokens, 2 * config.tile_k, False)
        weights = Panel(tokens.end, config.features, 2 * config.tile_k, False)
        return Stages(config, args, Int32(base), tokens, weights)

    def _compute(self, warp: Any, tile: Any) -> None:
        config, stages = self.config, warp.stages
        operands = zip(
            block_scaled.data_of(config, stages.args, tile),
            block_scaled.scales_of(config, stages.args, tile),
            (stages.tokens, stages.weights),
            strict=True,
        )
        shares = [
            Share.create(*x, first) for x in operands for first in range(0, x[2].lines, LINES)
        ]

        def decode(share: Share, step: Int32) -> None:
            share.write(stages.of(step))
            share.fetch(step + 1)

        def run_step(step: Int32) -> None:
            warp.multiply(stages.of(step), [functools.partial(decode, x, step + 1) for x in shares])
            warp.publish()

        for share in shares:
            share.fetch(Int32(0))
        for share in shares:
            decode(share, Int32(0))
        warp.begin()
        warp.publish()
        _repeat(run_step, stages.steps(tile))
        warp.finish(config.m_tiles(config.tokens))
        warp.store(tile)


@cute.jit
def _repeat(run_step: cutlass.Constexpr, steps: Int32) -> None:
    for step in cutlass.range(steps, unroll=1):
        run_step(step)


def entry_point(config: DecodedConfig) -> tuple[Any, ...]:
    return entry_point_of(DecodedKernel(config), Arguments)
