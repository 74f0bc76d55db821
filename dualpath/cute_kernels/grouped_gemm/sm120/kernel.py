"""Grouped GEMM of MXFP8 or NVFP4 operands, for sm_12x."""

from typing import Any

from dualpath.cute_kernels.grouped_gemm.common import block_scaled
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.scheduler import TileScheduler
from dualpath.cute_kernels.grouped_gemm.sm80 import kernel as warp_mma
from dualpath.cute_kernels.grouped_gemm.sm80.mainloop import Warp
from dualpath.cute_kernels.grouped_gemm.sm120.config import GemmConfig
from dualpath.cute_kernels.grouped_gemm.sm120.mainloop import BlockScaledWarp
from dualpath.cute_kernels.grouped_gemm.sm120.stages import Stages
from dualpath.cute_kernels.jit.entry import entry_point_of


class GemmKernel(warp_mma.GemmKernel):
    def _warp(self, shared: Any, args: Arguments) -> Warp:
        return BlockScaledWarp.create(Stages.allocate(shared, self.config, args))

    def _scheduler(self, args: Arguments) -> TileScheduler:
        return block_scaled.scheduler_of(self.config, args, self.config.features)


def entry_point(config: GemmConfig) -> tuple[Any, ...]:
    return entry_point_of(GemmKernel(config), Arguments)
