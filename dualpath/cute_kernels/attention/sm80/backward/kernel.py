"""Attention backward on `mma.sync`: persistent blocks of four value warps and four key warps.

A value warp and a key warp have the same keys, and hold their dV and their dK. So a warp has twice
the keys that it could with both, which halves its reads of Q and dO for each MMA. The two also
share a tensor core, and one's arithmetic on the scores overlaps the other's GEMMs:

    value warp   S, P                    | dV
    key warp     previous step's dQ, dP  | dS, dK
"""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import cute

from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.common.backward.query_rows import QueryRows
from dualpath.cute_kernels.attention.sm80.backward.block import Block
from dualpath.cute_kernels.attention.sm80.backward.config import (
    GROUP_THREADS,
    GROUP_WARPS,
    BackwardConfig,
)
from dualpath.cute_kernels.attention.sm80.backward.key_warp import KeyWarp
from dualpath.cute_kernels.attention.sm80.backward.value_warp import ValueWarp
from dualpath.cute_kernels.jit.entry import entry_point_of


@dataclass(frozen=True)
class BackwardKernel:
    config: BackwardConfig

    @cute.jit
    def __call__(self, args: BackwardArguments, stream: CUstream) -> None:
        rows = QueryRows(self.config)
        rows.launch_before(args, stream)
        self.attention_backward_mma(args).launch(
            grid=[args.forward.blocks, 1, 1],
            block=[2 * GROUP_THREADS, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
        )
        rows.launch_after(args, stream)

    @cute.kernel
    def attention_backward_mma(self, args: BackwardArguments) -> None:
        block = Block.allocate(self.config, args)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if cute.arch.thread_idx()[0] == 0:
            block.work_tiles.begin()
        cute.arch.sync_threads()
        if warp < GROUP_WARPS:
            ValueWarp.create(block, warp).run()
        else:
            KeyWarp.create(block, warp - GROUP_WARPS).run()


def entry_point(config: BackwardConfig) -> tuple[Any, ...]:
    return entry_point_of(BackwardKernel(config), BackwardArguments)
