"""Grouped GEMM for Blackwell: persistent pairs of blocks, with accumulators in tensor memory."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx, tcgen05
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.scheduler import clear_tail
from dualpath.cute_kernels.grouped_gemm.common.tma_block import (
    Descriptors,
    run_producer,
    schedule_tiles,
)
from dualpath.cute_kernels.grouped_gemm.sm100 import mma_warp, producer
from dualpath.cute_kernels.grouped_gemm.sm100.block import Block, describe, setup_of
from dualpath.cute_kernels.grouped_gemm.sm100.config import (
    PAIR,
    PRODUCER_REGISTERS,
    SUM_REGISTERS,
    GemmConfig,
)
from dualpath.cute_kernels.grouped_gemm.sm100.decoding import decode_step
from dualpath.cute_kernels.grouped_gemm.sm100.epilogue import Epilogue
from dualpath.cute_kernels.grouped_gemm.sm100.epilogue_fp8 import BlockFP8Epilogue
from dualpath.cute_kernels.jit.entry import entry_point_of

# The helper warpgroups follow these warps, and the epilogue's come last.
_MMA_WARP, _SCHEDULE_WARP, _TMA_WARP, _RELAY_WARP, _FIRST_HELPER = range(5)
_ALLOCATION_BARRIER = 5  # The epilogue has the four before it.


@dataclass(frozen=True)
class GemmKernel:
    config: GemmConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        config = self.config
        descriptors = describe(config, args)
        setup_of(config).launch(args, stream)
        self.grouped_gemm_tcgen05(args, descriptors).launch(
            grid=[args.blocks, 1, 1],
            block=[128 * (1 + config.helper_warpgroups + config.epilogue_warpgroups), 1, 1],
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
        elif warp == _TMA_WARP:
            _prefetch(descriptors)
        _sync_pair()

        first_epilogue_warp = _FIRST_HELPER + 4 * self.config.helper_warpgroups
        if warp < first_epilogue_warp:
            if cutlass.const_expr(self.config.storage.fp8_mma):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            _produce(block, warp)
        else:
            if cutlass.const_expr(self.config.storage.fp8_mma):
                cute.arch.setmaxregister_increase(SUM_REGISTERS)
            _finish(block, warp - first_epilogue_warp)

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


def _allocated(block: Block) -> Int32:
    """Waits with every warp that uses tensor memory, and returns its address."""
    config = block.config
    warpgroups = config.epilogue_warpgroups + config.helper_warpgroups * config.storage.decoded
    cute.arch.barrier(barrier_id=_ALLOCATION_BARRIER, number_of_threads=32 + 128 * warpgroups)
    return block.tensor_memory()


def _finish(block: Block, warp: Int32) -> None:
    config = block.config
    kind = BlockFP8Epilogue if config.storage.fp8_mma else Epilogue
    end = kind(block, warp, _allocated(block)).run()
    if config.order != "gradient":
        thread = 32 * warp + cute.arch.lane_idx()
        clear_tail(block.args, end.row, thread, 128 * config.epilogue_warpgroups)


@cute.jit
def _produce(block: Block, warp: Int32) -> None:
    config, decodes = block.config, block.config.storage.decoded
    if warp == _MMA_WARP:
        tcgen05.allocate_all(block.allocation, PAIR)
        memory = _allocated(block)
        if block.rank == 0:
            mma_warp.run(block, memory)
    elif warp == _SCHEDULE_WARP:
        if block.rank == 0:
            schedule_tiles(block)
    elif warp == _TMA_WARP:
        if cutlass.const_expr(decodes):
            ptx.griddepcontrol_wait()
        if cutlass.const_expr(config.uses_tma):
            run_producer(block, producer.load)
    elif warp == _RELAY_WARP:
        if cutlass.const_expr(decodes):  # The decoding warps relay, so this one is free.
            run_producer(block, producer.copy_decoded_scales)
        else:
            _for_each_step(block, partial(producer.relay, block))
    else:
        _help(block, warp - _FIRST_HELPER)


def _help(block: Block, warp: Int32) -> None:
    if block.config.storage.decoded:
        _for_each_step(block, partial(decode_step, block, warp, _allocated(block)))
    elif block.config.helper_warpgroups:
        run_producer(block, producer.copy)


@cute.jit
def _for_each_step(block: Block, action: cutlass.Constexpr) -> None:
    tile_count, count = Int32(0), Int32(0)
    tile = block.receive_tile(tile_count)
    while tile.group >= 0:
        for _ in cutlass.range(block.steps(tile), unroll=1):
            action(count)
            count += 1
        tile_count += 1
        tile = block.receive_tile(tile_count)


def entry_point(config: GemmConfig) -> tuple[Any, ...]:
    return entry_point_of(GemmKernel(config), Arguments)
