"""Attention forward for Blackwell: persistent blocks with accumulators in tensor memory.

The first warpgroup has three warps that load and one that issues the MMAs. One or two softmax
warpgroups follow it, with 128 query rows each.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.metadata import Metadata, SetupKernel
from dualpath.cute_kernels.attention.common.padding import clear_padding
from dualpath.cute_kernels.attention.common.split_kv import COUNTERS
from dualpath.cute_kernels.attention.common.tma_operands import Descriptors, describe
from dualpath.cute_kernels.attention.sm100 import producer, scales
from dualpath.cute_kernels.attention.sm100.block import Block, boxes_of, packing_of
from dualpath.cute_kernels.attention.sm100.config import (
    SPLIT_WARPS,
    WARP_ROWS,
    WARPGROUP_ROWS,
    ForwardConfig,
)
from dualpath.cute_kernels.attention.sm100.mma_warp import MmaWarp
from dualpath.cute_kernels.attention.sm100.softmax_warp import SoftmaxWarp
from dualpath.cute_kernels.common import ptx, tcgen05
from dualpath.cute_kernels.jit.entry import entry_point_of

_Q_WARP, _K_WARP, _V_WARP, _MMA_WARP, _FIRST_SOFTMAX_WARP = range(5)
# Three warpgroups share a block's registers like this. Two can each have the most that there is.
_PRODUCER_REGISTERS, _SOFTMAX_REGISTERS = 56, 224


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
            SPLIT_WARPS * WARP_ROWS,
            COUNTERS * config.split_warps,
            config.page_rows > 0,
            config.microscaled,
            config.features.dropout,
        ).launch(args, stream, serving)
        self.attention_forward(args, serving, descriptors).launch(
            grid=[args.blocks, 1, 1],
            block=[128 * (1 + config.warpgroups), 1, 1],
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
        if warp == _Q_WARP:
            with cute.arch.elect_one():
                block.initialize()
        elif warp == _K_WARP:
            descriptors.prefetch()
        elif warp == _MMA_WARP:
            tcgen05.allocate_all(block.allocation)
            if cutlass.const_expr(config.microscaled):
                scales.store(block, Int32(0), scales.of_probs())
        if cutlass.const_expr(WARPGROUP_ROWS % config.wide_heads):
            # TMA never writes a wide pack's dead rows, and NaN there would keep rescaling its warp.
            block.q.tiles.clear()
        _synchronize()

        if warp < _FIRST_SOFTMAX_WARP:
            if cutlass.const_expr(config.warpgroups == 2):
                cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            _produce(block, warp)
        else:
            if cutlass.const_expr(config.warpgroups == 2):
                cute.arch.setmaxregister_increase(_SOFTMAX_REGISTERS)
            SoftmaxWarp.create(block, warp - _FIRST_SOFTMAX_WARP, block.tensor_memory()).run()

        _synchronize()
        if warp == _MMA_WARP:
            tcgen05.free_all(block.tensor_memory())


def _synchronize() -> None:
    """A block-wide barrier that orders accesses to tensor memory too."""
    tcgen05.fence_before_sync()
    cute.arch.sync_threads()
    tcgen05.fence_after_sync()


@cute.jit
def _produce(block: Block, warp: Int32) -> None:
    # Only these warps wait for the setup kernel. The others touch no global memory until they get a
    # work tile.
    ptx.griddepcontrol_wait()
    if warp == _Q_WARP:
        producer.schedule_and_load_queries(block)
        clear_padding(block.args, Metadata.of(block.args), block.config.out_dtype.itemsize)
    elif warp == _K_WARP:
        block.work_tiles.for_each(partial(producer.load_keys, block), Int32(0))
    elif warp == _V_WARP:
        block.work_tiles.for_each(partial(producer.load_values, block), Int32(0))
    else:
        MmaWarp(block, block.tensor_memory()).run()


def entry_point(config: ForwardConfig) -> tuple[Any, ...]:
    return entry_point_of(ForwardKernel(config), Arguments, Serving)
