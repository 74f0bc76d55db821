"""The Hopper GEMMs that gather rows, and the layer's entry point.

The producer warpgroup has a warp that claims tiles, one that fences, and two that load.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import Descriptor
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Operand
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.common.tma_block import out_box, schedule_tiles
from dualpath.cute_kernels.grouped_gemm.moe.common import layer
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Hidden, Routing
from dualpath.cute_kernels.grouped_gemm.moe.common.gate import clear_spare_rows
from dualpath.cute_kernels.grouped_gemm.moe.sm90 import producer
from dualpath.cute_kernels.grouped_gemm.moe.sm90.block import GateBlock, GatherBlock
from dualpath.cute_kernels.grouped_gemm.moe.sm90.config import GateConfig, GradientConfig
from dualpath.cute_kernels.grouped_gemm.moe.sm90.consumer import GateConsumer
from dualpath.cute_kernels.grouped_gemm.moe.sm90.epilogue import BackwardEpilogue, ForwardEpilogue
from dualpath.cute_kernels.grouped_gemm.moe.sm90.transposed import TransposedEpilogue
from dualpath.cute_kernels.grouped_gemm.sm90.block import describe_weights, token_box
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUPS
from dualpath.cute_kernels.grouped_gemm.sm90.consumer import Consumer
from dualpath.cute_kernels.grouped_gemm.sm90.epilogue import Epilogue
from dualpath.cute_kernels.grouped_gemm.sm90.kernel import GemmKernel


class _GateDescriptors(NamedTuple):
    weights: Descriptor


class _GradientDescriptors(NamedTuple):
    tokens: Descriptor
    out: Descriptor


def _shared_load(cluster: int) -> Any:
    if cluster > 1:
        return cpasync.CopyBulkTensorTileG2SMulticastOp()
    return cpasync.CopyBulkTensorTileG2SOp()


class _GatherKernel(GemmKernel):
    @cute.jit
    def _produce(self, block: GatherBlock, warp: Int32) -> None:
        if warp == 0:
            if block.rank == 0:
                schedule_tiles(block)
        elif warp == 1:
            producer.run_relay(block)
        else:
            if cutlass.const_expr(self.config.storage.decoded):
                ptx.griddepcontrol_wait()
            producer.run_loader(block, warp - 2)


@dataclass(frozen=True)
class _GateKernel(_GatherKernel):
    config: GateConfig

    @cute.jit
    def __call__(self, args: Arguments, routing: Routing, hidden: Hidden, stream: CUstream) -> None:
        config = self.config
        descriptors = _GateDescriptors(describe_weights(config, args, _shared_load(config.cluster)))
        of_tokens = args._replace(problem=args.problem._replace(rows=routing.tokens))
        SetupKernel(config.storage, config.tile_k).launch(of_tokens, stream)
        self._launch(self.moe_gate(args, descriptors, routing, hidden), args, stream)

    @cute.kernel
    def moe_gate(
        self, args: Arguments, descriptors: _GateDescriptors, routing: Routing, hidden: Hidden
    ) -> None:
        self._run(GateBlock.of(self.config, args, descriptors, routing, hidden))

    def _consume(self, block: Any, index: Int32, warp: Int32) -> None:
        kind = BackwardEpilogue if self.config.backward else ForwardEpilogue
        end = GateConsumer(block, index, warp, kind.create(block, index, warp)).run()
        thread = cute.arch.thread_idx()[0] - 128
        clear_spare_rows(
            block.args, block.hidden, self.config.backward, end.row, thread, 128 * WARPGROUPS
        )


@dataclass(frozen=True)
class _GradientKernel(_GatherKernel):
    config: GradientConfig

    @cute.jit
    def __call__(self, args: Arguments, routing: Routing, hidden: Hidden, stream: CUstream) -> None:
        descriptors = self._describe(args)
        SetupKernel(self.config.storage, self.config.tile_k).launch(args, stream)
        self._launch(self.moe_weight_gradient(args, descriptors, routing, hidden), args, stream)

    def _describe(self, args: Arguments) -> _GradientDescriptors:
        config, (groups, rows, features, columns) = self.config, args.problem
        height, width = (features, columns) if config.transposed else (columns, features)
        load, store = _shared_load(config.cluster), cpasync.CopyBulkTensorTileS2GOp()
        out = Operand(args.out, Int64(2 * width), Int64(0))
        return _GradientDescriptors(
            token_box(config).describe_clipped(load, args.tokens, 2 * columns, rows),
            out_box(config).describe_clipped(store, out, 2 * width, groups * height),
        )

    @cute.kernel
    def moe_weight_gradient(
        self, args: Arguments, descriptors: _GradientDescriptors, routing: Routing, hidden: Hidden
    ) -> None:
        self._run(GatherBlock.of(self.config, args, descriptors, routing, hidden))

    def _consume(self, block: Any, index: Int32, warp: Int32) -> None:
        kind = TransposedEpilogue if self.config.transposed else Epilogue
        Consumer(block, index, warp, kind.create(block, index, warp)).run()


class _PlainKernel(GemmKernel):
    """Nothing reads its rows of no expert. Under expert parallelism, they are most of them."""

    def _consume(self, block: Any, index: Int32, warp: Int32) -> None:
        Consumer.create(block, index, warp).run()


def _gather_kernel(config: GateConfig | GradientConfig) -> GemmKernel:
    return _GateKernel(config) if isinstance(config, GateConfig) else _GradientKernel(config)


def entry_point(config: Any) -> tuple[Any, ...]:
    return layer.entry_point(config, _gather_kernel, _PlainKernel)
