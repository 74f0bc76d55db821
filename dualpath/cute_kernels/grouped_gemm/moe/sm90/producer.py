"""The warps that gather rows with `cp.async`, and the one that hands them to the tensor cores."""

import functools
from typing import Any

import cutlass
from cutlass import Int16, Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import either, repeat, when
from dualpath.cute_kernels.common.panels import ROW_BYTES, chunk_offset
from dualpath.cute_kernels.grouped_gemm.common import scales
from dualpath.cute_kernels.grouped_gemm.common.arguments import Operand
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.moe.common.routing import word
from dualpath.cute_kernels.grouped_gemm.moe.sm90.block import GateBlock, GatherBlock
from dualpath.cute_kernels.grouped_gemm.moe.sm90.config import STRIPS
from dualpath.cute_kernels.grouped_gemm.sm90 import producer
from dualpath.cute_kernels.grouped_gemm.sm90.block import weight_box

_ROWS = 64  # Each loader gathers this many rows of one panel for a stage.
_STEPS_AHEAD = 2  # A weight gradient's tokens are loaded for this many steps at once.
_CHUNK = 16
_ROW_LANES = ROW_BYTES // _CHUNK


@cute.jit
def run_loader(block: GatherBlock, loader: Int32) -> None:
    tile_count, count = Int32(0), Int32(0)
    tile = block.receive_tile(tile_count)
    while tile.group >= 0:
        _load_tile(block, loader, tile, count)
        count += block.steps(tile)
        tile_count += 1
        tile = block.receive_tile(tile_count)


@cute.jit
def run_relay(block: GatherBlock) -> None:
    """wgmma sees `cp.async` only through a proxy fence.

    In a loader that fence would hold up the next stage's copies, and in a consumer it would wait
    for the epilogue's loads and stores. So a warp of its own makes it.
    """
    tile_count, count = Int32(0), Int32(0)
    tile = block.receive_tile(tile_count)
    while tile.group >= 0:
        for _ in cutlass.range(block.steps(tile), unroll=1):
            block.copies.consumer_wait(count)
            cute.arch.fence_view_async_shared()
            block.pipeline.producer_commit(count)
            count += 1
        tile_count += 1
        tile = block.receive_tile(tile_count)


def _load_tile(block: GatherBlock, loader: Int32, tile: WorkTile, count: Int32) -> None:
    """A load of tokens returns only after all earlier copies have, so none is used at once."""
    steps, load = block.steps(tile), functools.partial(_load_stage, block, loader, tile, count)
    if block.config.order != "gradient":
        tokens = _tokens(block, tile, loader * _ROWS, _ROWS)
        repeat(0, steps, 1, lambda step: load(step, tokens))
        return
    rows, each = _STEPS_AHEAD * _ROWS, _ROWS // 32
    ahead = cute.make_rmem_tensor(_STEPS_AHEAD * each, Int32)

    def fetch(step: Int32) -> None:
        for i, token in enumerate(_tokens(block, tile, step * _ROWS, rows)):
            ahead[i] = token

    def load_some(first: Int32) -> None:
        tokens = [ahead[i] for i in range(cute.size(ahead))]
        fetch(first + _STEPS_AHEAD)
        for i in range(_STEPS_AHEAD):
            own = tokens[i * each : (i + 1) * each]
            when(first + i < steps, functools.partial(load, first + i, own))

    fetch(Int32(0))
    repeat(0, steps, _STEPS_AHEAD, load_some)


def _load_stage(
    block: Any, loader: Int32, tile: WorkTile, count: Int32, step: Int32, tokens: list[Int32]
) -> None:
    count += step
    config, args, stage = block.config, block.args, block.pipeline.stage(count)
    if config.order == "gradient":
        source, row_bytes, buffers = args.weights, 2 * args.problem.features, block.weights
        byte = 2 * tile.feature + loader * ROW_BYTES
        load_shared_operand = producer.load_tokens
    else:
        source, row_bytes, buffers = args.tokens, 2 * args.problem.columns, block.tokens
        byte = step * ROW_BYTES
        load_shared_operand = _load_weights
    if config.storage.decoded:
        source = SetupKernel(config.storage, config.tile_k).reordered(args)
        row_bytes = Int32(source.row_stride)

    block.pipeline.producer_acquire(count)
    either(
        loader == 0,
        lambda: load_shared_operand(block, tile, step, count),
        lambda: producer.signal_claim(block, tile, step),
    )
    target = buffers.address(stage) + loader * (_ROWS * ROW_BYTES)
    _gather(tokens, source, byte, row_bytes, target)
    if config.storage.decoded:
        _load_scales(block, loader, tile, step, stage)
    cute.arch.cp_async_mbarrier_arrive_noinc(block.copies.full_barrier(count))


def _tokens(block: GatherBlock, tile: WorkTile, first: Int32, count: int) -> list[Int32]:
    """Returns this lane's among those of `count` rows, with -1 past the tile's rows."""
    rows = [first + lower + cute.arch.lane_idx() for lower in range(0, count, 32)]
    load = "mov.b32 $0, -1; { .reg .pred p; setp.lt.s32 p, $1, $2; @p ld.global.nc.b32 $0, [$3]; }"
    # A `select` of the loaded value would wait for it.
    return [
        ptx.asm_load(1, load, row, tile.rows, word(block.routing.token_of_row, tile.row + row))[0]
        for row in rows
    ]


def _gather(
    tokens: list[Int32], source: Operand, byte: Int32, row_bytes: Int32, target: Int32
) -> None:
    """Copies a panel's width of each lane's tokens. What doesn't exist arrives as zeros."""
    lane = cute.arch.lane_idx()
    row, chunk = lane >> 3, lane & _ROW_LANES - 1
    byte += _CHUNK * chunk
    start, least = source.address + Int64(byte), ptx.select(byte < row_bytes, Int32(0), 2**31 - 1)
    offset, stride = chunk_offset(row, chunk), Int32(source.row_stride)
    for lower in range(0, _ROWS, 32 // _ROW_LANES):
        token = cute.arch.shuffle_sync(tokens[lower // 32], lower % 32 + row)
        address = ptx.asm(Int64, "mad.wide.s32 $0, $1, $2, $3;", token, stride, start)
        place = target + (offset ^ lower % 8 * _CHUNK) + lower * ROW_BYTES
        # Rows lie far apart, so taking the next panel along halves the trips to memory.
        ptx.cp_async_if(token >= least, place, address, l2_prefetch=2 * ROW_BYTES)


def _load_weights(block: GateBlock, tile: WorkTile, step: Int32, count: Int32) -> None:
    """In a cluster, each block multicasts one strip."""
    config, pipeline, box = block.config, block.pipeline, weight_box(block.config)
    pipeline.producer_expect_tx(count, block.weights.bytes)
    target, barrier = block.weights.address(pipeline.stage(count)), pipeline.full_barrier(count)
    options = {"mcast_mask": Int16((1 << config.cluster) - 1)} if config.cluster > 1 else {}
    strip_bytes = block.weights.bytes // STRIPS
    for strip in (first + block.rank for first in range(0, STRIPS, config.cluster)):
        feature = block.strip_feature(tile, strip)
        for panel in range(strip_bytes // box.bytes):
            place = step * config.weight_row_bytes, feature, tile.group
            if config.order == "columns":
                place = 2 * feature + panel * ROW_BYTES, step * config.tile_k, tile.group
            address = target + strip * strip_bytes + panel * box.bytes
            box.load(block.descriptors.weights, place, address, barrier, **options)


def _load_scales(block: GateBlock, strip: Int32, tile: WorkTile, step: Int32, stage: Int32) -> None:
    config, own = block.config, tile._replace(feature=block.strip_feature(tile, strip))
    target = block.scales.address(stage) + strip * (block.scales.bytes // STRIPS)
    shape = FEATURES, config.scale_words
    scales.copy_decoded_scales(block.args, config.storage, own, step * config.tile_k, shape, target)
