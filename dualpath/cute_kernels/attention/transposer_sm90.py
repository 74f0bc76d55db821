"""The converter warpgroup of an FP8 call: wgmma needs V's keys contiguous, so it transposes V."""

import itertools

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels import ptx
from dualpath.cute_kernels.attention.block_sm90 import CONVERTER_WARPS, TRANSPOSED_KEYS, Block
from dualpath.cute_kernels.attention.scheduler import Unit
from dualpath.cute_kernels.attention.tma import ROW_BYTES, chunk_offset

_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531


def _transpose(block: Block, warp: Int32, tile: Int32) -> None:
    """Moves squares of 32 keys x 16 features. The keys end up in the order of `wgmma.convert`.

    `ldmatrix` transposes pairs of bytes, so a thread gets two features, and parts them.
    """
    config, v, lane = block.config, block.v, cute.arch.lane_idx()
    chunks = config.head_dim_v // 16 // CONVERTER_WARPS
    first_chunk = warp * chunks
    source = v.raw.address(v.raw_ring.slot(tile)) + (first_chunk >> 3) * v.raw.panel_bytes
    source += chunk_offset(lane, first_chunk & 7)

    # The upper features put their odd one first, so that a matrix's rows fall in distinct banks.
    feature = 16 * first_chunk + lane % 8 * 2 + ((lane >> 2 ^ lane >> 3) & 1)
    first_pick = ptx.select(lane < 16, Int32(_EVEN_BYTES), _ODD_BYTES)
    picks = (first_pick, first_pick ^ _EVEN_BYTES ^ _ODD_BYTES)
    target = v.ready.address(v.ring.slot(tile)) + feature * TRANSPOSED_KEYS
    target += (lane >> 4 ^ lane & 3) << 4

    def load(band: int, chunk: int) -> list[Int32]:
        return ptx.read_matrices((source ^ chunk << 4) + band * 32 * ROW_BYTES, transposed=True)

    squares = list(itertools.product(range(config.tile_keys // 32), range(chunks)))
    for (band, chunk), words in v.convert(tile, squares, lambda square: load(*square), 4):
        parted = [ptx.pick_bytes(words[i], words[i + 1], pick) for i in (0, 2) for pick in picks]
        offset = band // 2 * v.ready.panel_bytes + chunk * 16 * TRANSPOSED_KEYS
        ptx.store_matrices((target ^ band % 2 << 5) + offset, parted)


@cute.jit
def transpose_values(block: Block, unit: Unit, tile: Int32) -> Int32:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx()) & 3
    for _ in cutlass.range(0, unit.keys, block.config.tile_keys, unroll=1):
        _transpose(block, warp, tile)
        tile += 1
    return tile
