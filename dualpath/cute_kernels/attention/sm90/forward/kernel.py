"""Attention forward for Hopper: persistent blocks of a producer and 2 or 3 consumer warpgroups.

MXFP8 adds two decoder warpgroups between them.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.metadata import Metadata, SetupKernel
from dualpath.cute_kernels.attention.common.padding import clear_padding
from dualpath.cute_kernels.attention.common.split_kv import COUNTERS
from dualpath.cute_kernels.attention.common.tma_operands import Descriptors, describe
from dualpath.cute_kernels.attention.sm90.forward import producer
from dualpath.cute_kernels.attention.sm90.forward.block import Block, boxes_of, packing_of
from dualpath.cute_kernels.attention.sm90.forward.config import WARPGROUP_ROWS, ForwardConfig
from dualpath.cute_kernels.attention.sm90.forward.consumer import Consumer
from dualpath.cute_kernels.attention.sm90.forward.decoder import decode_keys, decode_values
from dualpath.cute_kernels.attention.sm90.forward.transposer import transpose_values
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit.entry import entry_point_of


class Registers(NamedTuple):
    """Registers per thread in each kind of warpgroup. Together they use all that a block gets."""

    producer: int
    consumer: int
    key_decoder: int = 0
    value_decoder: int = 0


# The keys are the numbers of decoder and of consumer warpgroups.
_REGISTERS = {
    (0, 2): Registers(producer=40, consumer=232),
    (0, 3): Registers(producer=32, consumer=160),
    (2, 2): Registers(producer=24, consumer=192, key_decoder=32, value_decoder=40),
}


@dataclass(frozen=True)
class ForwardKernel:
    config: ForwardConfig

    @cute.jit
    def __call__(self, args: Arguments, serving: Serving, stream: CUstream) -> None:
        config = self.config
        table = serving.table if cutlass.const_expr(config.page_rows) else None
        descriptors = describe(boxes_of(config), args, table)
        SetupKernel(
            packing_of(config),
            WARPGROUP_ROWS,
            COUNTERS * config.split_warps,
            config.page_rows > 0,
            config.microscaled,
            config.features.dropout,
        ).launch(args, stream, serving)
        self.attention_forward(args, serving, descriptors).launch(
            grid=[args.blocks, 1, 1],
            block=[128 * (1 + config.decoders + config.warpgroups), 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def attention_forward(
        self, args: Arguments, serving: Serving, descriptors: Descriptors
    ) -> None:
        config = self.config
        block = Block.allocate(config, args, serving, descriptors)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == 0:
            with cute.arch.elect_one():
                block.initialize()
        elif warp == 1:
            descriptors.prefetch()
        block.clear_unloaded()
        cute.arch.sync_threads()

        registers = _REGISTERS[config.decoders, config.warpgroups]
        first_consumer_warp = 4 * (1 + config.decoders)
        if warp < 4:
            cute.arch.setmaxregister_decrease(registers.producer)
            _produce(block, warp)
        elif warp < first_consumer_warp:
            _decode(block, warp, registers)
        else:
            cute.arch.setmaxregister_increase(registers.consumer)
            Consumer.create(block, warp - first_consumer_warp).run()


@cute.jit
def _produce(block: Block, warp: Int32) -> None:
    # Only these warps wait for the setup kernel. The others touch no global memory until they get a
    # work tile.
    ptx.griddepcontrol_wait()
    if warp == 0:
        producer.schedule_and_load_queries(block)
    elif warp == 1:
        block.work_tiles.for_each(partial(producer.load_keys, block), Int32(0))
    elif warp == 2:
        block.work_tiles.for_each(_value_job(block, 0), Int32(0))
    else:
        if cutlass.const_expr(block.config.fp8):
            block.work_tiles.for_each(_value_job(block, 1), Int32(0))
        clear_padding(block.args, Metadata.of(block.args), block.config.out_dtype.itemsize)


def _value_job(block: Block, index: int) -> Any:
    if block.config.fp8:
        return partial(transpose_values, block, index)
    return partial(producer.load_values, block)


@cute.jit
def _decode(block: Block, warp: Int32, registers: cutlass.Constexpr) -> None:
    if cutlass.const_expr(block.config.microscaled):
        if warp < 8:
            cute.arch.setmaxregister_decrease(registers.key_decoder)
            block.work_tiles.for_each(partial(decode_keys, block), (Int32(0), Int32(0)))
        else:
            cute.arch.setmaxregister_decrease(registers.value_decoder)
            block.work_tiles.for_each(partial(decode_values, block), Int32(0))


def entry_point(config: ForwardConfig) -> tuple[Any, ...]:
    return entry_point_of(ForwardKernel(config), Arguments, Serving)
