"""The warp of a pair's first block that issues the MMAs of both.

It computes the transposed result. Weights are the A operand. Tokens are the B operand, whose width
is a run-time field of the instruction, and follows the rows that a tile has.
"""

import cutlass
import torch
from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.common import tcgen05
from dualpath.cute_kernels.common.panels import PANEL
from dualpath.cute_kernels.common.tcgen05 import SCALE_COLUMNS, Gemm, Panels, Scales
from dualpath.cute_kernels.grouped_gemm.common.config import PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.sm100.block import SCALE_COLUMN, Block
from dualpath.cute_kernels.grouped_gemm.sm100.config import (
    ATOM_BYTES,
    DECODING_WARPGROUPS,
    PAIR,
    TOKEN_ATOMS,
)
from dualpath.specs.encoding import Encoding


@cute.jit
def run(block: Block, memory: Int32) -> None:
    tile_count, count = Int32(0), Int32(0)
    tile = block.receive_tile(tile_count)
    while tile.group >= 0:
        if cutlass.const_expr(block.config.storage.fp8_mma):
            for step in cutlass.range(block.steps(tile), unroll=1):
                _sum(block, memory, tile, count + step, count + step, Int32(1))
        else:
            _sum(block, memory, tile, tile_count, count, block.steps(tile))
        count += block.steps(tile)
        tile_count += 1
        tile = block.receive_tile(tile_count)


@cute.jit
def _sum(
    block: Block, memory: Int32, tile: WorkTile, sum_count: Int32, first: Int32, steps: Int32
) -> None:
    """Sums some steps in the next accumulator, and hands that to the epilogue."""
    storage = block.config.storage
    # An accumulator that overlaps the other waits for the last sum, not the one before it.
    block.accumulators.producer_acquire(sum_count + int(storage.block_scaled))
    tcgen05.fence_after_sync()
    acc = memory + block.accumulator_column(sum_count)
    for step in cutlass.range(steps, unroll=1):
        if cutlass.const_expr(storage.decoded):
            _issue_decoded(block, memory, acc, tile, first + step, step > 0)
        else:
            _issue(block, memory, acc, tile, first + step, step > 0)
    with cute.arch.elect_one():
        tcgen05.commit_to_pair(block.accumulators.full_barrier(sum_count))


def _issue(
    block: Block, memory: Int32, acc: Int32, tile: WorkTile, count: Int32, accumulate: Boolean
) -> None:
    config, stage = block.config, block.pipeline.stage(count)
    storage, panel_bytes = config.storage, config.tile_k * PANEL_BYTES
    a, b = (_dtype(config.dtype, x) for x in (storage.b, storage.a))
    block.ready.consumer_wait(count)
    with cute.arch.elect_one():
        Gemm(a, b, block.width(tile), PAIR).issue(
            acc,
            Panels(block.weights.address(stage), panel_bytes, config.mn_major[0]),
            Panels(block.tokens.address(stage), panel_bytes, config.mn_major[1]),
            PANEL_BYTES // b.itemsize,
            accumulate,
            _copy_scales(block, memory + SCALE_COLUMN, stage) if storage.block_scaled else None,
        )
        tcgen05.commit_to_pair(block.pipeline.empty_barrier(count))


def _issue_decoded(
    block: Block, memory: Int32, acc: Int32, tile: WorkTile, count: Int32, accumulate: Boolean
) -> None:
    config, panel_bytes = block.config, block.config.token_panel_bytes
    tokens = block.tokens.address(block.pipeline.stage(count))
    for i in range(DECODING_WARPGROUPS):
        slice_count = DECODING_WARPGROUPS * count + i
        block.ready.consumer_wait(slice_count)
        tcgen05.fence_after_sync()
        with cute.arch.elect_one():
            Gemm(config.dtype, config.dtype, block.width(tile), PAIR).issue(
                acc,
                memory + block.slice_column(slice_count),
                Panels(tokens + i * config.slice_k // PANEL * panel_bytes, panel_bytes),
                config.slice_k,
                i > 0 or accumulate,
            )
            tcgen05.commit_to_pair(block.ready.empty_barrier(slice_count))
            if i == DECODING_WARPGROUPS - 1:
                tcgen05.commit_to_pair(block.pipeline.empty_barrier(count))


def _dtype(plain: torch.dtype, encoding: Encoding | None) -> torch.dtype:
    if encoding is None:
        return plain
    return torch.float4_e2m1fn_x2 if encoding.per_byte == 2 else encoding.element_type.dtype


def _copy_scales(block: Block, target: Int32, stage: Int32) -> Scales:
    """Copies and MMAs run in the order of issue, so every step can use the same columns."""
    for atom in range(block.scales.bytes // ATOM_BYTES):
        source = block.scales.address(stage) + atom * ATOM_BYTES
        tcgen05.copy_scales(target + atom * SCALE_COLUMNS, source, PAIR)
    return Scales(target, target + block.config.scale_words * SCALE_COLUMNS, TOKEN_ATOMS)
