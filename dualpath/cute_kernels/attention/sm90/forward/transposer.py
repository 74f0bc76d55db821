"""FP8 products need V's keys contiguous, so one warp transposes each tile in shared memory."""

import itertools

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.scheduler import Unit
from dualpath.cute_kernels.attention.sm90.forward.block import Block
from dualpath.cute_kernels.attention.sm90.forward.config import TRANSPOSED_KEYS
from dualpath.cute_kernels.attention.sm90.forward.lookahead import unhoisted
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import ROW_BYTES, chunk_offset


def _transpose(block: Block, tile: Int32) -> None:
    """Moves squares of 16 features x 32 keys. The keys end up in the order of `wgmma.convert`.

    `ldmatrix` transposes pairs of bytes, so a thread gets two features, and parts them.
    """
    config, v, lane = block.config, block.v, unhoisted(cute.arch.lane_idx(), tile)
    source = v.raw.address(v.raw_pipeline.stage(tile)) + chunk_offset(lane, 0)

    # The upper features put their odd one first, so that a matrix's rows fall in distinct banks.
    feature = lane % 8 * 2 + ((lane >> 2 ^ lane >> 3) & 1)
    first_pick = ptx.select(lane < 16, Int32(ptx.EVEN_BYTES), ptx.ODD_BYTES)
    picks = (first_pick, first_pick ^ ptx.EVEN_BYTES ^ ptx.ODD_BYTES)
    target = v.ready.address(v.pipeline.stage(tile)) + feature * TRANSPOSED_KEYS
    target += (lane >> 4 ^ lane & 3) << 4

    def load(square: tuple[int, int]) -> list[Int32]:
        chunk, band = square
        offset = chunk // 8 * v.raw.panel_bytes + band * 32 * ROW_BYTES
        return ptx.ldmatrix((source ^ chunk % 8 << 4) + offset, transposed=True)

    squares = list(itertools.product(range(config.head_dim_v // 16), range(config.tile_keys // 32)))
    for (chunk, band), words in v.convert(tile, squares, load, ahead=3):
        parted = [ptx.prmt(words[i], words[i + 1], pick) for i in (0, 2) for pick in picks]
        offset = band // 2 * v.ready.panel_bytes + chunk * 16 * TRANSPOSED_KEYS
        ptx.stmatrix((target ^ band % 2 << 5) + offset, parted)


@cute.jit
def transpose_values(block: Block, unit: Unit, tile: Int32) -> Int32:
    for _ in cutlass.range(0, unit.keys, block.config.tile_keys, unroll=1):
        _transpose(block, tile)
        tile += 1
    return tile
