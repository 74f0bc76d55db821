"""The warp of a pair's first block that issues the MMAs of both.

It computes the transposed result. Weights are the A operand. Tokens are the B operand, whose width
is a run-time field of the instruction, and follows the rows that a tile has.
"""

import cutlass
import torch
from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.common import tcgen05
from dualpath.cute_kernels.common.tcgen05 import SCALE_COLUMNS, Gemm, Panels, Scales
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.sm90.config import PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.sm100.block import SCALE_COLUMN, Block
from dualpath.cute_kernels.grouped_gemm.sm100.config import ATOM_BYTES, PAIR, TOKEN_ATOMS
from dualpath.specs.encoding import Encoding


@cute.jit
def run(block: Block, memory: Int32) -> None:
    tile_count, count = Int32(0), Int32(0)
    tile = block.receive_tile(tile_count)
    while tile.group >= 0:
        # An accumulator that overlaps the other waits for the last tile, not the one before it.
        block.accumulators.producer_acquire(tile_count + int(block.config.scaled))
        tcgen05.fence_after_sync()
        acc = memory + block.accumulator_column(tile_count)
        for step in cutlass.range(block.steps(tile), unroll=1):
            block.ready.consumer_wait(count)
            with cute.arch.elect_one():
                _issue(block, memory, acc, tile, block.pipeline.stage(count), step > 0)
                tcgen05.commit_to_pair(block.pipeline.empty_barrier(count))
            count += 1
        with cute.arch.elect_one():
            tcgen05.commit_to_pair(block.accumulators.full_barrier(tile_count))
        tile_count += 1
        tile = block.receive_tile(tile_count)


def _issue(
    block: Block, memory: Int32, acc: Int32, tile: WorkTile, stage: Int32, accumulate: Boolean
) -> None:
    config, panel_bytes = block.config, block.config.tile_k * PANEL_BYTES
    a, b = (_dtype(config.dtype, x) for x in (config.storage.b, config.storage.a))
    Gemm(a, b, block.width(tile), PAIR).issue(
        acc,
        Panels(block.weights.address(stage), panel_bytes, config.mn_major[0]),
        Panels(block.tokens.address(stage), panel_bytes, config.mn_major[1]),
        PANEL_BYTES // b.itemsize,
        accumulate,
        _copy_scales(block, memory + SCALE_COLUMN, stage) if config.scaled else None,
    )


def _dtype(plain: torch.dtype, encoding: Encoding | None) -> torch.dtype:
    if encoding is None:
        return plain
    return torch.float4_e2m1fn_x2 if encoding.per_byte == 2 else encoding.element_type.dtype


def _copy_scales(block: Block, target: Int32, stage: Int32) -> Scales:
    """Copies and MMAs run in the order of issue, so every step can use the same columns."""
    for atom in range(block.config.atoms):
        source = block.scales.address(stage) + atom * ATOM_BYTES
        tcgen05.copy_scales(target + atom * SCALE_COLUMNS, source, PAIR)
    return Scales(target, target + block.config.scale_words * SCALE_COLUMNS, TOKEN_ATOMS)
