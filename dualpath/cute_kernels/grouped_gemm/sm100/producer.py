"""The warps that fill a stage, and the one that tells the pair's first block of it."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.panels import chunk_offset
from dualpath.cute_kernels.grouped_gemm.common import scales
from dualpath.cute_kernels.grouped_gemm.common.block_scaled import data_of, row_bytes, scales_of
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.memory import Region
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.sm100.block import (
    Block,
    arrive_at_first_block,
    token_box,
    weight_box,
)
from dualpath.cute_kernels.grouped_gemm.sm100.config import (
    ATOM_BYTES,
    PAIR,
    TOKEN_ATOMS,
    WEIGHT_BYTES,
)
from dualpath.specs.scale_layout import TILE_LINES

# A tile claimed early can't go to a block that frees up sooner, but one claimed late stalls the
# loads.
_CLAIM_AHEAD_STEPS = 6
_COPY_THREADS = 128


@cute.jit
def _ask_for_work(block: Block, tile: WorkTile, step: Int32, asks: Boolean) -> None:
    is_time = step == cutlass.max(block.steps(tile) - _CLAIM_AHEAD_STEPS, 0)
    if asks & is_time & (block.rank == 0):
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(block.claim_barrier)


def load(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    _load_weights(block, tile, step, count)
    _load_tokens(block, tile, step, count)
    _ask_for_work(block, tile, step, Boolean(True))


@cute.jit
def _load_tokens(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    config, pipeline, box = block.config, block.pipeline, token_box(block.config)
    target, barrier = block.tokens.address(pipeline.stage(count)), pipeline.full_barrier(count)
    half = divide(block.width(tile), PAIR)
    pipeline.producer_expect_tx(count, half * config.token_row_bytes)
    if cutlass.const_expr(config.order == "gradient"):
        first, row = row_bytes(config, tile.column + block.rank * half), step * config.tile_k
        for panel in cutlass.range_constexpr(config.token_bytes // box.bytes):
            place = box.clipped(first + panel * PANEL_BYTES, tile.row + row, tile.rows - row)
            box.load(block.descriptors.tokens, place, target + panel * box.bytes, barrier)
    else:
        for lower in cutlass.range(0, half, box.rows, unroll=1):
            for panel in cutlass.range_constexpr(config.token_row_bytes // PANEL_BYTES):
                byte = step * config.token_row_bytes + panel * PANEL_BYTES
                place = (byte, tile.row + block.rank * half + lower)
                address = target + panel * config.token_panel_bytes + lower * PANEL_BYTES
                box.load(block.descriptors.tokens, place, address, barrier)


def _load_weights(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    config, pipeline, box = block.config, block.pipeline, weight_box(block.config)
    target, barrier = block.weights.address(pipeline.stage(count)), pipeline.full_barrier(count)
    pipeline.producer_expect_tx(count, WEIGHT_BYTES)
    for panel in range(WEIGHT_BYTES // box.bytes):
        byte, row = row_bytes(config, tile.feature) + panel * PANEL_BYTES, step * config.tile_k
        place: tuple[Int32, ...]
        if config.order == "rows":
            place = (step * PANEL_BYTES, tile.feature, tile.group)
        elif config.order == "columns":
            place = (byte, row, tile.group)
        else:
            place = box.clipped(byte, tile.row + row, tile.rows - row)
        box.load(block.descriptors.weights, place, target + panel * box.bytes, barrier)


def copy_decoded_scales(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    config, target = block.config, block.scales.address(block.pipeline.stage(count))
    column, shape = step * config.tile_k, (FEATURES, config.scale_words)
    scales.copy_decoded_scales(block.args, config.storage, tile, column, shape, target)
    cute.arch.cp_async_mbarrier_arrive_noinc(block.pipeline.full_barrier(count))


def copy(block: Block, tile: WorkTile, step: Int32, count: Int32) -> None:
    """Copies with `cp.async` what TMA can't."""
    config, stage = block.config, block.pipeline.stage(count)
    thread = cute.arch.thread_idx()[0] & _COPY_THREADS - 1
    copy_scales = _copy_float_scales if config.storage.fp8_mma else _gather_scales
    copy_scales(block, tile, step, thread, block.scales.address(stage))
    if not config.uses_tma:
        tokens, weights = data_of(config, block.args, tile)
        tokens = tokens.moved(block.rank * FEATURES, 0)
        _copy_panel(tokens, step, thread, block.tokens.address(stage))
        _copy_panel(weights, step, thread, block.weights.address(stage))
        _ask_for_work(block, tile, step, cute.arch.make_warp_uniform(thread >> 5) == 0)
    cute.arch.cp_async_mbarrier_arrive_noinc(block.pipeline.full_barrier(count))


def _gather_scales(block: Block, tile: WorkTile, step: Int32, thread: Int32, target: Int32) -> None:
    """Thread i copies word i of every atom, so a tile may start at any line of the scales.

    The atoms of the weights come first.
    """
    config, line = block.config, (thread >> 2) + 32 * (thread & 3)
    tokens, weights = scales_of(config, block.args, tile)
    target += 4 * thread
    for i in range(config.scale_words):
        word = step * config.scale_words + i
        weights.copy_word(line, word, target + i * ATOM_BYTES)
        for lower in range(TOKEN_ATOMS):
            atom = config.scale_words + i * TOKEN_ATOMS + lower
            tokens.copy_word(line + lower * TILE_LINES, word, target + atom * ATOM_BYTES)


def _copy_float_scales(block: Block, tile: Any, step: Int32, thread: Int32, target: Int32) -> None:
    """Each warp copies a quarter of BlockFP8's scales. The tokens' come before the features'."""
    config, args, share = block.config, block.args, block.config.tokens // 4
    token, feature = (thread >> 5) * share, thread & -32
    of_tokens, of_features = target + 4 * token, target + 4 * (config.tokens + feature)
    tile = tile._replace(feature=tile.feature + feature)
    if config.order == "gradient":
        strip, lane = divide(tile.padded_first, config.tile_k) + step, thread & 31
        tile = tile._replace(column=tile.column + token)
        scales.copy_column_scales(args, tile, 0, strip, share, of_tokens + 4 * lane)
        scales.copy_column_scales(args, tile, 1, strip, 32, of_features + 4 * lane)
    else:
        tile = tile._replace(row=tile.row + token, rows=tile.rows - token)
        scales.copy_token_scales(args, tile, step, share, of_tokens)
        scales.copy_feature_scales(args, config.storage, tile, step, 32, of_features)


def _copy_panel(source: Region, step: Int32, thread: Int32, target: Int32) -> None:
    chunks = PANEL_BYTES // 16
    row, chunk = divide(thread, chunks), thread & chunks - 1
    mine = source.moved(row, step * PANEL_BYTES + 16 * chunk)
    rows, target = ptx.select(mine.bytes > 0, mine.rows, 0), target + chunk_offset(row, chunk)
    for lower in range(0, FEATURES, _COPY_THREADS // chunks):
        address = mine.address + lower * mine.row_stride
        ptx.cp_async_if(lower < rows, target + lower * PANEL_BYTES, address)


def relay(block: Block, count: Int32) -> None:
    """A `cp.async` can signal only its own block, and the tensor cores need a fence after it."""
    block.pipeline.consumer_wait(count)
    if block.config.storage.block_scaled or not block.config.uses_tma:
        cute.arch.fence_view_async_shared()
    arrive_at_first_block(block.ready.full_barrier(count))
