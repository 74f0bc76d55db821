"""The warp-MMA GEMMs that gather rows, and the layer's entry point."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.moe.common import layer
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Hidden, Routing
from dualpath.cute_kernels.grouped_gemm.moe.common.gate import clear_spare_rows
from dualpath.cute_kernels.grouped_gemm.moe.sm80.config import GateConfig, GradientConfig
from dualpath.cute_kernels.grouped_gemm.moe.sm80.epilogue import gate_warp
from dualpath.cute_kernels.grouped_gemm.moe.sm80.stages import GateStages, GradientStages
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS
from dualpath.cute_kernels.grouped_gemm.sm80.kernel import GemmKernel
from dualpath.cute_kernels.grouped_gemm.sm80.mainloop import PlainWarp, Warp


@dataclass(frozen=True)
class _GateKernel(GemmKernel):
    config: GateConfig

    @cute.jit
    def __call__(self, args: Arguments, routing: Routing, hidden: Hidden, stream: CUstream) -> None:
        of_tokens = args._replace(problem=args.problem._replace(rows=routing.tokens))
        SetupKernel(self.config.storage, self.config.tile_k).launch(of_tokens, stream)
        self._launch(self.moe_gate(args, routing, hidden), args, stream)

    @cute.kernel
    def moe_gate(self, args: Arguments, routing: Routing, hidden: Hidden) -> None:
        shared = cutlass.memory.SmemAllocator()
        self._run(
            shared, gate_warp(GateStages.of_layer(shared, self.config, args, routing, hidden))
        )

    def _finish(self, warp: Any, end: Int32, thread: Int32) -> None:
        stages = warp.stages
        clear_spare_rows(stages.args, stages.hidden, self.config.backward, end, thread, THREADS)


@dataclass(frozen=True)
class _GradientKernel(GemmKernel):
    config: GradientConfig

    @cute.jit
    def __call__(self, args: Arguments, routing: Routing, hidden: Hidden, stream: CUstream) -> None:
        own = _swapped(args) if self.config.transposed else args
        SetupKernel(self.config.storage, self.config.tile_k).launch(own, stream)
        self._launch(self.moe_weight_gradient(own, routing, hidden), own, stream)

    @cute.kernel
    def moe_weight_gradient(self, args: Arguments, routing: Routing, hidden: Hidden) -> None:
        shared = cutlass.memory.SmemAllocator()
        stages = GradientStages.of_layer(shared, self.config, args, routing, hidden)
        self._run(shared, PlainWarp.create(stages))


def _swapped(args: Arguments) -> Arguments:
    """The weight gradient whose result is the transpose."""
    problem = args.problem._replace(features=args.problem.columns, columns=args.problem.features)
    return args._replace(problem=problem, tokens=args.weights, weights=args.tokens)


class _PlainKernel(GemmKernel):
    def _finish(self, warp: Warp, end: Int32, thread: Int32) -> None:
        """Nothing reads its rows of no expert. Under expert parallelism, they are most of them."""


def _gather_kernel(config: GateConfig | GradientConfig) -> GemmKernel:
    return _GateKernel(config) if isinstance(config, GateConfig) else _GradientKernel(config)


def entry_point(config: Any) -> tuple[Any, ...]:
    return layer.entry_point(config, _gather_kernel, _PlainKernel)
