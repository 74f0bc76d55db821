"""Grouped GEMM for Hopper: persistent blocks of one producer and two consumer warpgroups."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.scheduler import clear_tail
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.common.tma_block import (
    Descriptors,
    run_producer,
    schedule_tiles,
)
from dualpath.cute_kernels.grouped_gemm.sm90 import producer
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block, describe
from dualpath.cute_kernels.grouped_gemm.sm90.config import (
    WARPGROUPS,
    GemmConfig,
)
from dualpath.cute_kernels.grouped_gemm.sm90.consumer import Consumer
from dualpath.cute_kernels.grouped_gemm.sm90.consumer_fp8 import BlockFP8Consumer
from dualpath.cute_kernels.grouped_gemm.sm90.results_fp8 import run_storer
from dualpath.cute_kernels.jit.entry import entry_point_of


@dataclass(frozen=True)
class GemmKernel:
    config: GemmConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        descriptors = describe(self.config, args)
        SetupKernel(self.config.storage, self.config.tile_k).launch(args, stream)
        self._launch(self.grouped_gemm(args, descriptors), args, stream)

    @cute.kernel
    def grouped_gemm(self, args: Arguments, descriptors: Descriptors) -> None:
        self._run(Block.allocate(self.config, args, descriptors))

    def _launch(self, kernel: Any, args: Arguments, stream: CUstream) -> None:
        kernel.launch(
            grid=[args.blocks, 1, 1],
            block=[128 * (1 + WARPGROUPS), 1, 1],
            cluster=[self.config.cluster, 1, 1] if self.config.cluster > 1 else None,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.jit
    def _run(self, block: Block) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == 0:
            with cute.arch.elect_one():
                block.initialize()
        elif warp == 1:
            for descriptor in block.descriptors:
                cpasync.prefetch_descriptor(descriptor.atom)
        self._sync_cluster()

        producer_registers, consumer_registers = self.config.registers
        if warp < 4:
            cute.arch.setmaxregister_decrease(producer_registers)
            self._produce(block, warp)
        else:
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consume(block, warp // 4 - 1, warp % 4)
        if cutlass.const_expr(self.config.cluster > 1):
            # A block's barriers must outlive the arrivals that other blocks send them.
            self._sync_cluster()

    def _consume(self, block: Block, index: cutlass.Int32, warp: cutlass.Int32) -> None:
        consumer = BlockFP8Consumer if self.config.storage.fp8_mma else Consumer
        end = consumer.create(block, index, warp).run()
        if self.config.order != "gradient":
            clear_tail(block.args, end.row, cute.arch.thread_idx()[0] - 128, 128 * WARPGROUPS)

    @cute.jit
    def _produce(self, block: Block, warp: cutlass.Int32) -> None:
        storage = self.config.storage
        if warp == 0:
            if block.rank == 0:
                schedule_tiles(block)
        elif warp == 1:
            if cutlass.const_expr(storage.fp8_mma):
                run_storer(block)
            else:
                run_producer(block, producer.load_weights)
        elif warp == 2:
            if cutlass.const_expr(storage.decoded):
                ptx.griddepcontrol_wait()
            run_producer(block, producer.load_operands if storage.fp8_mma else producer.load_tokens)
        else:
            if cutlass.const_expr(storage.b is not None):
                run_producer(block, producer.load_scales)

    def _sync_cluster(self) -> None:
        if self.config.cluster == 1:
            cute.arch.sync_threads()
        else:
            cute.arch.sync_warp()
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()


def entry_point(config: GemmConfig) -> tuple[Any, ...]:
    return entry_point_of(GemmKernel(config), Arguments)
