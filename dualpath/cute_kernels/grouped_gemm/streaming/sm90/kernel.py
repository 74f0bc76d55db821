"""One warpgroup plans and loads, and four decode weights and multiply.

Decoding takes most of the issue slots, and a warp idles while its MMAs run. So each scheduler has
four such warps, which do little else.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common.control import either, when
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.panels import Descriptor
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import StreamConfig
from dualpath.cute_kernels.grouped_gemm.streaming.sm90 import consumer, producer
from dualpath.cute_kernels.grouped_gemm.streaming.sm90.block import (
    BOX,
    CONSUMER_WARPS,
    PRODUCER_WARPS,
    Block,
)
from dualpath.cute_kernels.grouped_gemm.streaming.team import Grouping

_THREADS = 32 * (PRODUCER_WARPS + CONSUMER_WARPS)
# Bounds of this many threads give each 80 registers. The rest let the next kernel start early.
_MOST_THREADS = 768


@dataclass(frozen=True)
class HopperBlock:
    block: Block

    @staticmethod
    def shape() -> dict[str, Any]:
        return {"block": [_THREADS, 1, 1], "max_number_threads": [_MOST_THREADS, 1, 1]}

    @staticmethod
    def describe(args: StreamArguments) -> tuple[Descriptor, ...]:
        extents = divide(args.columns, 2), args.features, args.groups
        return (BOX.describe(cpasync.CopyBulkTensorTileG2SOp(), args.weights, extents),)

    @staticmethod
    def allocate(
        shared: Any, config: StreamConfig, args: StreamArguments, boxes: tuple[Descriptor, ...]
    ) -> "HopperBlock":
        block = Block.allocate(shared, config, args, *boxes)
        when(cute.arch.thread_idx()[0] == 0, block.initialize)
        cpasync.prefetch_descriptor(block.boxes.atom)
        cute.arch.sync_threads()
        return HopperBlock(block)

    @property
    def spare(self) -> Int32:
        return self.block.tokens.base

    def run(self, grouping: Grouping, is_only_tile: Boolean) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        either(
            warp < PRODUCER_WARPS,
            lambda: producer.run(self.block, grouping, warp),
            lambda: consumer.run(self.block, warp - PRODUCER_WARPS, is_only_tile),
        )
