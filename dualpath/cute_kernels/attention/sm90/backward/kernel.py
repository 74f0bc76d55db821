"""Attention backward for Hopper: persistent blocks of a producer and two or three consumers.

A block keeps a key tile's dK and dV in registers, and adds its share of dQ to an FP32 accumulator
in global memory.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.common.backward.query_rows import QueryRows
from dualpath.cute_kernels.attention.sm90.backward import dq_writer, producer
from dualpath.cute_kernels.attention.sm90.backward.block import Block, Descriptors, describe
from dualpath.cute_kernels.attention.sm90.backward.config import BackwardConfig
from dualpath.cute_kernels.attention.sm90.backward.consumer import Consumer
from dualpath.cute_kernels.jit.entry import entry_point_of

# A thread of the producer and of a consumer has this many, by the number of consumers.
_REGISTERS = {2: (24, 240), 3: (32, 160)}


@dataclass(frozen=True)
class BackwardKernel:
    config: BackwardConfig

    @cute.jit
    def __call__(self, args: BackwardArguments, stream: CUstream) -> None:
        descriptors, rows = describe(self.config, args), QueryRows(self.config)
        rows.launch_before(args, stream)
        self.attention_backward(args, descriptors).launch(
            grid=[args.forward.blocks, 1, 1],
            block=[128 * (1 + self.config.warpgroups), 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
        )
        rows.launch_after(args, stream)

    @cute.kernel
    def attention_backward(self, args: BackwardArguments, descriptors: Descriptors) -> None:
        block = Block.allocate(self.config, args, descriptors)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == 0:
            with cute.arch.elect_one():
                block.initialize()
        elif warp == 1:
            for descriptor in descriptors:
                cpasync.prefetch_descriptor(descriptor.atom)
        cute.arch.sync_threads()

        if warp < 4:
            cute.arch.setmaxregister_decrease(_REGISTERS[self.config.warpgroups][0])
            if warp == 0:
                producer.schedule_and_load_keys(block)
            elif warp == 1:
                producer.load_queries(block)
            else:
                dq_writer.run(block, warp - 2)
        else:
            cute.arch.setmaxregister_increase(_REGISTERS[self.config.warpgroups][1])
            if cutlass.const_expr(not self.config.wide):
                Consumer.create(block, warp - 4, with_dk=True, with_dv=True).run()
            elif warp < 8:
                Consumer.create(block, warp - 4, with_dk=False, with_dv=True).run()
            else:
                Consumer.create(block, warp - 4, with_dk=True, with_dv=False).run()


def entry_point(config: BackwardConfig) -> tuple[Any, ...]:
    return entry_point_of(BackwardKernel(config), BackwardArguments)
