"""The loads of tokens, weights and scales. They run in the producer warpgroup."""

import cutlass
from cutlass import Int16, Int32, cute

from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.grouped_gemm.common import scales
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block, token_box, weight_box

# A tile claimed early can't go to a block that frees up sooner, but one claimed late stalls the
# loads.
_CLAIM_AHEAD_STEPS, _FP8_CLAIM_AHEAD_STEPS = 2, 4


@cute.jit
def load_tokens(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    """The blocks of a cluster divide the boxes, and multicast each to all of them."""
    config, pipeline, box = block.config, block.pipeline, token_box(block.config)
    target, barrier = block.tokens.address(pipeline.stage(count)), pipeline.full_barrier(count)
    everyone = Int16((1 << config.cluster) - 1)
    if cutlass.const_expr(config.order == "gradient"):
        pipeline.producer_expect_tx(count, block.tokens.bytes)
        row = step * config.tile_k
        for first in cutlass.range_constexpr(0, block.tokens.bytes // box.bytes, config.cluster):
            panel = first + block.rank
            byte = 2 * tile.column + panel * PANEL_BYTES
            place = box.clipped(byte, tile.row + row, tile.rows - row)
            address = target + panel * box.bytes
            box.load(block.descriptors.tokens, place, address, barrier, mcast_mask=everyone)
    else:
        boxes = divide_up(tile.rows, box.rows)
        pipeline.producer_expect_tx(count, boxes * (box.rows * config.token_row_bytes))
        for i in cutlass.range(block.rank, boxes, config.cluster, unroll=1):
            for byte in cutlass.range_constexpr(0, config.token_row_bytes, PANEL_BYTES):
                place = (step * config.token_row_bytes + byte, tile.row + i * box.rows)
                address = target + byte * config.tokens + i * box.bytes
                box.load(block.descriptors.tokens, place, address, barrier, mcast_mask=everyone)


@cute.jit
def load_weights(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    config, pipeline, box = block.config, block.pipeline, weight_box(block.config)
    target, barrier = block.weights.address(pipeline.stage(count)), pipeline.full_barrier(count)
    pipeline.producer_expect_tx(count, block.weights.bytes)
    for panel in cutlass.range_constexpr(block.weights.bytes // box.bytes):
        byte, row = panel * box.row_bytes, step * config.tile_k
        if cutlass.const_expr(config.order == "rows"):
            place = (step * config.weight_row_bytes + byte, tile.feature, tile.group)
        elif cutlass.const_expr(config.order == "columns"):
            place = (2 * tile.feature + byte, row, tile.group)
        else:
            place = box.clipped(2 * tile.feature + byte, tile.row + row, tile.rows - row)
        address = target + panel * box.bytes
        box.load(block.descriptors.weights, place, address, barrier)
    signal_claim(block, tile, step)


def load_operands(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    load_tokens(block, tile, step, count)
    load_weights(block, tile, step, count)
    # That step's stage is free only once the previous tile's results have left it.
    late = block.config.stages - 1
    when((step == late - 1) & (late < block.steps(tile)), lambda: _prefetch(block, tile, late))


def _prefetch(block: Block, tile: WorkTile, step: int) -> None:
    """Brings a step of FP8 operands to L2."""
    config, box, byte = block.config, token_box(block.config), Int32(step * PANEL_BYTES)
    weight_box(config).prefetch(block.descriptors.weights, (byte, tile.feature, tile.group))
    for first in range(0, config.tokens, config.cluster * box.rows):
        row = cutlass.min(first + block.rank * box.rows, tile.rows - 1)
        box.prefetch(block.descriptors.tokens, (byte, tile.row + row))


@cute.jit
def signal_claim(block: Block, tile: WorkTile, step: Int32) -> None:
    """Near a tile's last step, this tells the scheduler to claim the next."""
    ahead = _FP8_CLAIM_AHEAD_STEPS if block.config.storage.fp8_mma else _CLAIM_AHEAD_STEPS
    if (step == cutlass.max(block.steps(tile) - ahead, 0)) & (block.rank == 0):
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(block.claim_barrier)


def load_scales(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    config, args, pipeline = block.config, block.args, block.pipeline
    target = block.scales.address(pipeline.stage(count))
    if config.storage.decoded:
        shape = FEATURES, config.scale_words
        scales.copy_decoded_scales(args, config.storage, tile, step * config.tile_k, shape, target)
    else:
        scales.copy_token_scales(args, tile, step, config.tokens, target)
        features = FEATURES if config.scale_per_feature else 32
        target += 4 * config.tokens
        scales.copy_feature_scales(args, config.storage, tile, step, features, target)
    cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full_barrier(count))
