"""An expert layer's first BlockFP8 GEMM for Hopper, whose epilogue activates and quantizes.

A block's tile has 64 gates and their 64 linear operands, so a cluster's has a strip of hidden rows.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import Descriptor
from dualpath.cute_kernels.grouped_gemm.common import scales
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, GateArguments
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.common.tma import DealtBox
from dualpath.cute_kernels.grouped_gemm.common.tma_block import run_producer, schedule_tiles
from dualpath.cute_kernels.grouped_gemm.sm90 import producer
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block, describe_tokens
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUPS, GateConfig
from dualpath.cute_kernels.grouped_gemm.sm90.consumer_fp8 import BlockFP8Consumer
from dualpath.cute_kernels.grouped_gemm.sm90.gate_epilogue import Exchange, Gate, GateEpilogue
from dualpath.cute_kernels.grouped_gemm.sm90.kernel import GemmKernel
from dualpath.cute_kernels.grouped_gemm.sm90.scales_fp8 import Scales, SquareScales
from dualpath.cute_kernels.jit.entry import entry_point_of


class Descriptors(NamedTuple):
    tokens: Descriptor
    weights: Descriptor


def _weight_box(config: GateConfig) -> DealtBox:
    return DealtBox(FEATURES // config.parts)


@dataclass(frozen=True)
class _Block(Block):
    gate: Gate = field(kw_only=True)

    def initialize(self) -> None:
        self.gate.exchange.initialize()
        super().initialize()


def _load_weights(block: _Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    pipeline, box = block.pipeline, _weight_box(block.gate.config)
    target, barrier = block.weights.address(pipeline.stage(count)), pipeline.full_barrier(count)
    pipeline.producer_expect_tx(count, block.weights.bytes)
    for part, first in enumerate(block.gate.first_features(tile)):
        place = box.place(step * box.row_bytes, first, tile.group)
        box.load(block.descriptors.weights, place, target + part * box.bytes, barrier)
    producer.signal_claim(block, tile, step)


def _load_scales(block: _Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    config, args, firsts = block.config, block.args, block.gate.first_features(tile)
    target = block.scales.address(block.pipeline.stage(count))
    scales.copy_token_scales(args, tile, step, config.tokens, target)
    feature = ptx.select(cute.arch.lane_idx() == 0, firsts[0], firsts[-1])
    scales.copy_lane_scales(args, config.storage, tile, step, feature, target + 4 * config.tokens)
    cute.arch.cp_async_mbarrier_arrive_noinc(block.pipeline.full_barrier(count))


class _Consumer(BlockFP8Consumer):
    block: _Block

    def _scales(self) -> Scales:
        return SquareScales(self.block, self.lane, self.block.gate.config.parts)

    def _hand_over(
        self, hook: AccumulatorHook, acc: cute.Tensor, m_tiles: int, tile_count: Int32, last: Int32
    ) -> None:
        self._release_previous(last + 1, last)
        warp, first_token = 4 * self.index + self.warp, self._token(0) + 16 * self.warp
        epilogue = GateEpilogue(self.block, self.block.gate, hook, tile_count, warp, first_token)
        epilogue.write([self._fragment(acc, m_tile).acc for m_tile in range(m_tiles)])


@dataclass(frozen=True)
class GateKernel(GemmKernel):
    gate: GateConfig

    @cute.jit
    def __call__(self, args: Arguments, own: GateArguments, stream: CUstream) -> None:
        descriptors = self._describe(args)
        SetupKernel(self.config.storage, self.config.tile_k).launch(args, stream)
        self._launch(self.gated_gemm(args, own, descriptors), args, stream)

    def _describe(self, args: Arguments) -> Descriptors:
        (groups, _, features, depth), load = args.problem, cpasync.CopyBulkTensorTileG2SOp()
        weights = _weight_box(self.gate).describe_stack(
            load, args.weights, (depth, features, groups)
        )
        return Descriptors(describe_tokens(self.config, args), weights)

    @cute.kernel
    def gated_gemm(self, args: Arguments, own: GateArguments, descriptors: Descriptors) -> None:
        self._run(self._block(args, own, descriptors))

    def _block(self, args: Arguments, own: GateArguments, descriptors: Any) -> Block:
        block = Block.allocate(self.config, args, descriptors)
        barriers = cutlass.memory.SmemAllocator().allocate_array(Int64, Exchange.SLOTS)
        gate = Gate(self.gate, own, Exchange(barriers, block.staging.base))
        return _Block(**vars(replace(block, results=None)), gate=gate)

    def _consume(self, block: Any, index: Int32, warp: Int32) -> None:
        end = _Consumer.create(block, index, warp).run()
        thread = cute.arch.thread_idx()[0] - 128
        block.gate.clear_tail(block.args, end.row, thread, 128 * WARPGROUPS)

    @cute.jit
    def _produce(self, block: Block, warp: Int32) -> None:
        if warp == 0:
            if block.rank == 0:
                schedule_tiles(block)
        elif warp == 1:
            run_producer(block, _load_weights)
        elif warp == 2:
            run_producer(block, producer.load_tokens)
        else:
            run_producer(block, _load_scales)


def entry_point(config: GateConfig) -> tuple[Any, ...]:
    return entry_point_of(GateKernel(config.gemm, config), Arguments, GateArguments)
