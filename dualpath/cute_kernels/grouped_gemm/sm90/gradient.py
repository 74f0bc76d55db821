"""The BlockFP8 weight gradient for Hopper. Both operands are transposed, so both are K-major.

Every row and every column of a tile has a new scale in each step. So an accumulator costs a
multiplication and an FMA for each step, which take half of the issue slots that its MMAs leave. A
thread's 32 column scales cost more: reading them takes shared memory half as long as an MMA runs,
while the MMA's operands already take three quarters. So they stay in registers for both M tiles.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.common.panels import Descriptor
from dualpath.cute_kernels.grouped_gemm.common import scales
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Operand
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES
from dualpath.cute_kernels.grouped_gemm.common.groups import (
    GradientScheduler,
    GroupCursor,
    Groups,
    round_up,
)
from dualpath.cute_kernels.grouped_gemm.common.scheduler import TileScheduler, WorkTile
from dualpath.cute_kernels.grouped_gemm.common.tma import Box
from dualpath.cute_kernels.grouped_gemm.common.tma_block import run_producer, schedule_tiles
from dualpath.cute_kernels.grouped_gemm.sm90 import producer
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block, describe_out
from dualpath.cute_kernels.grouped_gemm.sm90.config import TENSOR_MAP_BYTES, GemmConfig
from dualpath.cute_kernels.grouped_gemm.sm90.consumer_fp8 import BlockFP8Consumer
from dualpath.cute_kernels.grouped_gemm.sm90.kernel import GemmKernel
from dualpath.cute_kernels.grouped_gemm.sm90.results_fp8 import run_storer
from dualpath.cute_kernels.grouped_gemm.sm90.scales_fp8 import HeldScales, Scales
from dualpath.cute_kernels.grouped_gemm.sm90.tensor_maps import TensorMap
from dualpath.cute_kernels.jit.entry import entry_point_of

_BOX = Box(FEATURES)
_LEFT, _RIGHT = range(2)


class Descriptors(NamedTuple):
    """With groups, the first two are only the patterns for each group's own."""

    left: Descriptor
    right: Descriptor
    out: Descriptor


def _operands(args: Arguments) -> tuple[tuple[Operand, Int32], ...]:
    """Each operand, with its number of lines."""
    return (args.tokens, args.problem.columns), (args.weights, args.problem.features)


def _tensor_map(args: Arguments, group: Int32, side: int) -> TensorMap:
    return TensorMap(args.reordered + Int64(2 * group + side) * TENSOR_MAP_BYTES)


class _Scheduler(GradientScheduler):
    def locate(self, cursor: Any, index: Int32) -> Any:
        """Descriptors find the data, so the tile's `row` is the padded one, for the scales."""
        tile, cursor = super().locate(cursor, index)
        return WorkTile(tile.group, tile.rows, tile.padded_first, tile.feature, tile.column), cursor


@dataclass(frozen=True)
class _Block(Block):
    def scheduler(self) -> TileScheduler:
        return _Scheduler.of(self.config, self.args, self.config.cluster * FEATURES)


def _acquire_maps(block: Block, tile: WorkTile) -> None:
    for side in (_LEFT, _RIGHT) if block.config.storage.grouped_a else ():
        _tensor_map(block.args, tile.group, side).acquire()


def _load_box(
    block: Block, tile: WorkTile, side: int, place: Any, target: Int32, count: Int32, **options: Any
) -> None:
    barrier, (step, line) = block.pipeline.full_barrier(count), place
    # An empty group's descriptor is shorter than a step, so its second step is all zeros.
    place = (step + Int32(tile.rows == 0)) * block.config.tile_k, line
    if block.config.storage.grouped_a:
        _tensor_map(block.args, tile.group, side).load(place, target, barrier, **options)
    else:
        _BOX.load(block.descriptors[side], place, target, barrier, **options)


def _load_left(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    """The blocks of a cluster divide the boxes, and multicast each to all of them."""
    config, stage = block.config, block.tokens.address(block.pipeline.stage(count))
    block.pipeline.producer_expect_tx(count, block.tokens.bytes)
    for first in range(0, config.tokens // _BOX.rows, config.cluster):
        box, everyone = first + block.rank, Int16((1 << config.cluster) - 1)
        place, target = (step, tile.column + box * _BOX.rows), stage + box * _BOX.bytes
        _load_box(block, tile, _LEFT, place, target, count, mcast_mask=everyone)


def _load_right(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    block.pipeline.producer_expect_tx(count, block.weights.bytes)
    target = block.weights.address(block.pipeline.stage(count))
    _load_box(block, tile, _RIGHT, (step, tile.feature), target, count)
    producer.signal_claim(block, tile, step)


def _load_operands(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    _load_left(block, tile, step, count)
    _load_right(block, tile, step, count)


def _load_scales(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    """Of every 16 features, the four whose scales one thread needs become neighbours.

    Each pair is swapped, which puts a scale and the sums that it multiplies in different register
    banks.
    """
    config, lane = block.config, cute.arch.lane_idx()
    target = block.scales.address(block.pipeline.stage(count))
    slot = (lane & 17 ^ 1) | (lane & 6) << 1 | (lane & 8) >> 2
    targets = target + 4 * lane, target + 4 * (config.tokens + slot)
    strip, shape = divide(tile.row, config.tile_k) + step, (config.tokens, FEATURES)
    for side in (_LEFT, _RIGHT):
        scales.copy_column_scales(block.args, tile, side, strip, shape[side], targets[side])
    cute.arch.cp_async_mbarrier_arrive_noinc(block.pipeline.full_barrier(count))


class _Consumer(BlockFP8Consumer):
    def _scales(self) -> Scales:
        return HeldScales(self.block, self.lane, cute.make_rmem_tensor(FEATURES // 4, Float32))


@dataclass(frozen=True)
class GradientKernel(GemmKernel):
    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        descriptors, warps = self._describe(args), divide_up(args.problem.groups, 32)
        self.gradient_setup(args, descriptors).launch(
            grid=[warps, 1, 1], block=[32, 1, 1], stream=stream
        )
        self._launch(self.quantized_gradient(args, descriptors), args, stream)

    def _describe(self, args: Arguments) -> Descriptors:
        storage, described = self.config.storage, []
        loads = cpasync.CopyBulkTensorTileG2SMulticastOp(), cpasync.CopyBulkTensorTileG2SOp()
        length = Int32(storage.weights.packing) if storage.grouped_a else args.problem.rows
        for load, (operand, lines) in zip(loads, _operands(args), strict=True):
            stride = Int64(length) if storage.grouped_a else operand.row_stride
            described.append(_BOX.describe(load, (operand.address, stride), (length, lines)))
        left, right = described
        return Descriptors(left, right, describe_out(self.config, args))

    @cute.kernel
    def gradient_setup(self, args: Arguments, descriptors: Descriptors) -> None:
        """Zeroes the tile counter. With groups, each lane writes one group's descriptors."""
        ptx.griddepcontrol_launch_dependents()
        first = 32 * cute.arch.block_idx()[0]
        ptx.store_if(first + cute.arch.lane_idx() == 0, args.counter, 4, [Int32(0)])
        if cutlass.const_expr(self.config.storage.grouped_a):
            groups = Groups(args, False, self.config.storage.weights.packing)
            own = groups.seek(GroupCursor.before_first(), first)[1]
            if own.group < args.problem.groups:
                self._write_tensor_maps(args, descriptors, own)

    def _write_tensor_maps(self, args: Arguments, like: Descriptors, own: GroupCursor) -> None:
        length = round_up(cutlass.max(own.rows, 1), self.config.storage.weights.packing)
        # An empty group may start at the buffer's end, and a descriptor needs a valid address.
        first = Int64(ptx.select(own.rows > 0, own.packed_first, 0))
        for side, (operand, lines) in enumerate(_operands(args)):
            data = operand.address + first * Int64(lines)
            _tensor_map(args, own.group, side).write(like[side], data, length)

    @cute.kernel
    def quantized_gradient(self, args: Arguments, descriptors: Descriptors) -> None:
        self._run(self._block(args, descriptors))

    def _block(self, args: Arguments, descriptors: Any) -> Block:
        block = Block.allocate(self.config, args, descriptors)
        return _Block(**vars(block))

    def _consume(self, block: Block, index: Int32, warp: Int32) -> None:
        _Consumer.create(block, index, warp).run()

    @cute.jit
    def _produce(self, block: Block, warp: Int32) -> None:
        if warp == 0:
            if block.rank == 0:
                schedule_tiles(block)
        elif warp == 1:
            run_storer(block)
        elif warp == 3:
            run_producer(block, _load_scales)
        else:
            if cutlass.const_expr(self.config.storage.grouped_a):
                ptx.griddepcontrol_wait()
            run_producer(block, _load_operands, _acquire_maps)


def entry_point(config: GemmConfig) -> tuple[Any, ...]:
    return entry_point_of(GradientKernel(config), Arguments)
