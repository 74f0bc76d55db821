"""The converter warpgroup of an FP8 call: wgmma needs V's keys contiguous, so it transposes V."""

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels import ptx
from dualpath.cute_kernels.attention.block_sm90 import Block
from dualpath.cute_kernels.attention.tma import ROW_BYTES, chunk_offset

_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531
_BATCH = 4  # squares in registers at once


def _transpose(block: Block, warp: Int32, tile: Int32) -> None:
    """Moves squares of 32 keys x 16 features. The keys end up in the order of `wgmma.convert`.

    `ldmatrix` transposes pairs of bytes, so a thread gets two features, and parts them.
    """
    config, v, lane = block.config, block.v, cute.arch.lane_idx()
    bands = config.tile_keys // 32
    squares = config.head_dim_v // 16 * bands // 4
    key, first_square = warp % bands * 32, warp // bands * squares
    source = v.raw.address(v.raw_ring.slot(tile)) + first_square // 8 * v.raw.panel_bytes
    source += chunk_offset(key + lane, first_square % 8)

    # The upper features put their odd one first, so that a matrix's rows fall in distinct banks.
    feature = 16 * first_square + lane % 8 * 2 + ((lane >> 2 ^ lane >> 3) & 1)
    first_pick = ptx.select(lane < 16, Int32(_EVEN_BYTES), _ODD_BYTES)
    picks = (first_pick, first_pick ^ _EVEN_BYTES ^ _ODD_BYTES)
    column = v.ring.slot(tile) * config.tile_keys + key
    target = v.ready.address(0) + column // ROW_BYTES * v.ready.panel_bytes
    target += chunk_offset(feature, column % ROW_BYTES // 16 + lane // 16)

    for first in range(0, squares, _BATCH):
        batch = range(first, min(first + _BATCH, squares))
        loaded = [ptx.read_matrices(source ^ (square << 4), transposed=True) for square in batch]
        for square, words in zip(batch, loaded, strict=True):
            parted = [ptx.pick_bytes(*words[i : i + 2], pick) for i in (0, 2) for pick in picks]
            ptx.store_matrices(target + square * 16 * ROW_BYTES, parted)


@cute.jit
def transpose_values(block: Block, warp: Int32) -> None:
    item, tile = Int32(0), Int32(0)
    unit = block.units.receive(item)
    while unit.tokens > 0:
        block.units.release(item)
        for _ in cutlass.range(0, unit.keys, block.config.tile_keys, unroll=1):
            block.v.begin_conversion(tile)
            _transpose(block, warp, tile)
            block.v.end_conversion(tile)
            tile += 1
        item += 1
        unit = block.units.receive(item)
