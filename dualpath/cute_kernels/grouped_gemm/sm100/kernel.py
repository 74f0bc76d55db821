"""Grouped GEMM for Blackwell: persistent pairs of blocks, with accumulators in tensor memory."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import tcgen05
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.scheduler import clear_tail
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.sm90.block import Descriptors
from dualpath.cute_kernels.grouped_gemm.sm90.producer import run_producer, schedule_tiles
from dualpath.cute_kernels.grouped_gemm.sm100 import mma_warp, producer
from dualpath.cute_kernels.grouped_gemm.sm100.block import (
    COPY_WARPS,
    EPILOGUE_WARPS,
    Block,
    describe,
)
from dualpath.cute_kernels.grouped_gemm.sm100.config import PAIR, GemmConfig
from dualpath.cute_kernels.grouped_gemm.sm100.epilogue import Epilogue
from dualpath.cute_kernels.jit.entry import entry_point_of

# The epilogue's warps come first. With block scales, the warps that copy them come last.
_MMA_WARP, _SCHEDULE_WARP, _WEIGHT_WARP, _TOKEN_WARP, _RELAY_WARP, _FIRST_COPY_WARP = range(
    EPILOGUE_WARPS, EPILOGUE_WARPS + 6
)
_ALLOCATION_BARRIER = 3  # The epilogue has the two before it.


@dataclass(frozen=True)
class GemmKernel:
    config: GemmConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        config = self.config
        descriptors = describe(config, args)
        SetupKernel(config.storage, config.tile_k).launch(args, stream)
        self.grouped_gemm_tcgen05(args, descriptors).launch(
            grid=[args.blocks, 1, 1],
            block=[32 * (_FIRST_COPY_WARP + COPY_WARPS * config.scaled), 1, 1],
            cluster=[PAIR, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def grouped_gemm_tcgen05(self, args: Arguments, descriptors: Descriptors) -> None:
        block = Block.create(self.config, args, descriptors)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == _SCHEDULE_WARP:
            with cute.arch.elect_one():
                block.initialize()
        elif warp == _WEIGHT_WARP:
            _prefetch(descriptors)
        _sync_pair()

        if warp <= _MMA_WARP:
            _compute(block, warp)
        else:
            _produce(block, warp)

        # A block's memories must outlive what the other block does to them.
        tcgen05.fence_before_sync()
        _sync_pair()
        if warp == _MMA_WARP:
            tcgen05.fence_after_sync()
            tcgen05.free_all(block.tensor_memory(), PAIR)


def _prefetch(descriptors: Descriptors) -> None:
    for descriptor in descriptors:
        if descriptor is not None:
            cpasync.prefetch_descriptor(descriptor.atom)


def _sync_pair() -> None:
    cute.arch.sync_warp()
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


@cute.jit
def _compute(block: Block, warp: Int32) -> None:
    if warp == _MMA_WARP:
        tcgen05.allocate_all(block.allocation, PAIR)
    cute.arch.barrier(barrier_id=_ALLOCATION_BARRIER, number_of_threads=32 * (_MMA_WARP + 1))
    memory = block.tensor_memory()
    if warp < _MMA_WARP:
        end = Epilogue(block, warp, memory).run()
        if cutlass.const_expr(block.config.order != "gradient"):
            clear_tail(block.args, end.row, cute.arch.thread_idx()[0], 32 * EPILOGUE_WARPS)
    elif block.rank == 0:
        mma_warp.run(block, memory)


@cute.jit
def _produce(block: Block, warp: Int32) -> None:
    if warp == _SCHEDULE_WARP:
        if block.rank == 0:
            schedule_tiles(block)
    elif warp == _RELAY_WARP:
        producer.relay(block)
    elif warp < _RELAY_WARP:
        if cutlass.const_expr(block.config.uses_tma):
            if warp == _WEIGHT_WARP:
                run_producer(block, producer.load_weights)
            else:
                run_producer(block, producer.load_tokens)
    else:
        if cutlass.const_expr(block.config.scaled):
            run_producer(block, producer.copy)


def entry_point(config: GemmConfig) -> tuple[Any, ...]:
    return entry_point_of(GemmKernel(config), Arguments)
