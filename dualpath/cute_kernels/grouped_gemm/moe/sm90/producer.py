"""The warps that gather rows with `cp.async`, and the one that hands them to the tensor cores."""

import functools
from typing import Any, NamedTuple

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
from dualpath.cute_kernels.grouped_gemm.moe.sm90.block import LOADERS, GateBlock, GatherBlock
from dualpath.cute_kernels.grouped_gemm.moe.sm90.config import STRIPS
from dualpath.cute_kernels.grouped_gemm.sm90 import producer
from dualpath.cute_kernels.grouped_gemm.sm90.block import weight_box

_STEPS_AHEAD = 2  # A weight gradient's tokens are loaded for this many steps at once.
_CHUNK = 16
_ROW_LANES = ROW_BYTES // _CHUNK
_ROWS_AT_ONCE = 32 // _ROW_LANES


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
    load = _load_gradient_tile if block.config.order == "gradient" else _load_gate_tile
    load(block, loader, tile, count)


def _load_gate_tile(block: Any, loader: Int32, tile: WorkTile, first: Int32) -> None:
    """A loader has the same 64 tokens in every step."""
    config, source, rows = block.config, block.args.tokens, block.config.tokens // LOADERS
    row_bytes = 2 * block.args.problem.columns
    if config.storage.decoded:
        source = SetupKernel(config.storage, config.tile_k).reordered(block.args)
        row_bytes = Int32(source.row_stride)
    starts = range(0, rows, 32)
    gather = _Gather.of([_token(block, tile, loader * rows + i) for i in starts], source, row_bytes)

    def load(step: Int32) -> None:
        count, stage = first + step, block.pipeline.stage(first + step)
        _acquire(block, loader, tile, step, count, _load_weights)
        gather.copy(step * ROW_BYTES, [block.tokens.address(stage) + loader * (rows * ROW_BYTES)])
        if config.storage.decoded:
            _load_scales(block, loader, tile, step, stage)
        cute.arch.cp_async_mbarrier_arrive_noinc(block.copies.full_barrier(count))

    repeat(0, block.steps(tile), 1, load)


def _load_gradient_tile(block: GatherBlock, loader: Int32, tile: WorkTile, first: Int32) -> None:
    """A loader has both panels of 32 new tokens in every step.

    A load of tokens returns only after all earlier copies have, so none is used at once.
    """
    steps, tile_k = block.steps(tile), block.config.tile_k
    ahead = cute.make_rmem_tensor(_STEPS_AHEAD, Int32)

    def fetch(step: Int32) -> None:
        for i in range(_STEPS_AHEAD):
            ahead[i] = _token(block, tile, (step + i) * tile_k + 32 * loader)

    def load(step: Int32, tokens: Int32) -> None:
        count = first + step
        gather = _Gather.of([tokens], block.args.weights, 2 * block.args.problem.features)
        _acquire(block, loader, tile, step, count, producer.load_tokens)
        target = block.weights.address(block.pipeline.stage(count)) + loader * (32 * ROW_BYTES)
        gather.copy(2 * tile.feature, [target, target + tile_k * ROW_BYTES])
        cute.arch.cp_async_mbarrier_arrive_noinc(block.copies.full_barrier(count))

    def load_some(step: Int32) -> None:
        tokens = [ahead[i] for i in range(_STEPS_AHEAD)]
        fetch(step + _STEPS_AHEAD)
        for i, own in enumerate(tokens):
            when(step + i < steps, functools.partial(load, step + i, own))

    fetch(Int32(0))
    repeat(0, steps, _STEPS_AHEAD, load_some)


def _acquire(
    block: GatherBlock, loader: Int32, tile: WorkTile, step: Int32, count: Int32, load_shared: Any
) -> None:
    """Waits for a stage. One loader then starts the copy of the operand that a cluster shares."""
    block.pipeline.producer_acquire(count)
    either(
        loader == 0,
        lambda: load_shared(block, tile, step, count),
        lambda: producer.signal_claim(block, tile, step),
    )


def _token(block: GatherBlock, tile: WorkTile, first: Int32) -> Int32:
    """Returns this lane's among those of 32 rows, with -1 past the tile's rows."""
    row = first + cute.arch.lane_idx()
    load = "mov.b32 $0, -1; { .reg .pred p; setp.lt.s32 p, $1, $2; @p ld.global.nc.b32 $0, [$3]; }"
    # A `select` of the loaded value would wait for it.
    address = word(block.routing.token_of_row, tile.row + row)
    return ptx.asm_load(1, load, row, tile.rows, address)[0]


class _Gather(NamedTuple):
    """Copies rows that lie anywhere, eight lanes to a row. What doesn't exist arrives as zeros.

    While wgmma runs, a warp issues slowly, and a multiplication with a 64-bit result takes dozens
    of cycles. So a copy's address is only a shift and an addition.
    """

    address: Int64
    row_bytes: Int32
    offsets: list[Int32]  # This lane's rows start at these chunks. An absent one has -1.

    @staticmethod
    def of(tokens: list[Int32], source: Operand, row_bytes: Int32) -> "_Gather":
        stride, row = Int32(source.row_stride >> 4), cute.arch.lane_idx() >> 3
        own = [token * stride | token >> 31 for token in tokens]
        lowers = range(0, 32, _ROWS_AT_ONCE)
        offsets = [cute.arch.shuffle_sync(x, lower + row) for x in own for lower in lowers]
        return _Gather(source.address, row_bytes, offsets)

    def copy(self, byte: Int32, panels: list[Int32]) -> None:
        """Fills each of `panels` with the next 128 bytes of every row."""
        lane = cute.arch.lane_idx()
        row, chunk = lane >> 3, lane & _ROW_LANES - 1
        byte += _CHUNK * chunk
        start, place = self.address + Int64(byte), chunk_offset(row, chunk)
        for i, offset in enumerate(self.offsets):
            address, lower = ptx.add_scaled(start, offset, 4), i * _ROWS_AT_ONCE
            for panel, target in enumerate(panels):
                # Rows lie far apart, so taking the next panel along halves the trips to memory.
                ptx.cp_async_if(
                    (offset != -1) & (byte + panel * ROW_BYTES < self.row_bytes),
                    target + (place ^ lower % 8 * _CHUNK) + lower * ROW_BYTES,
                    address + panel * ROW_BYTES,
                    l2_prefetch=2 * ROW_BYTES,
                )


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
