"""The BlockFP8 weight gradient on `mma.sync`.

Both operands are transposed, so a stage looks as it does for weights with a scale for each feature.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.common import block_scaled, scales
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.groups import GradientScheduler
from dualpath.cute_kernels.grouped_gemm.common.memory import Region
from dualpath.cute_kernels.grouped_gemm.common.scheduler import TileScheduler
from dualpath.cute_kernels.grouped_gemm.sm80.config import GemmConfig
from dualpath.cute_kernels.grouped_gemm.sm80.kernel import GemmKernel
from dualpath.cute_kernels.grouped_gemm.sm80.mainloop import BlockFP8Warp, Warp
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Panel, Stages
from dualpath.cute_kernels.jit.entry import entry_point_of


class _Stages(Stages):
    @classmethod
    def panels(cls, config: GemmConfig) -> tuple[Panel, Panel]:
        left = Panel(0, config.tokens, config.token_row_bytes, False)
        return left, Panel(left.end, config.features, config.weight_row_bytes, False)

    def _sources(self, tile: Any) -> tuple[Region, Region]:
        return block_scaled.data_of(self.config, self.args, tile)

    @cute.jit
    def _start_scales(self, tile: Any, step: Int32, target: Int32) -> None:
        config, args, warp = self.config, self.args, cute.arch.thread_idx()[0] >> 5
        strip, own = divide(tile.padded_first, config.tile_k) + step, 4 * cute.arch.lane_idx()
        if step < self.steps(tile):
            if warp == 0:
                scales.copy_column_scales(args, tile, 0, strip, config.tokens, target + own)
            elif warp == 1:
                after = target + 4 * config.tokens
                scales.copy_column_scales(args, tile, 1, strip, config.features, after + own)


@dataclass(frozen=True)
class GradientKernel(GemmKernel):
    def _warp(self, shared: Any, args: Arguments) -> Warp:
        return BlockFP8Warp.create(_Stages.allocate(shared, self.config, args))

    def _scheduler(self, args: Arguments) -> TileScheduler:
        return GradientScheduler.of(self.config, args, self.config.features)


def entry_point(config: GemmConfig) -> tuple[Any, ...]:
    return entry_point_of(GradientKernel(config), Arguments)
