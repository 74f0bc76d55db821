"""FP8 wgmma needs V's keys contiguous, so two warps transpose each tile in shared memory."""

import itertools

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.sm90.forward.block import Block
from dualpath.cute_kernels.attention.sm90.forward.config import TRANSPOSED_KEYS
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import unhoisted
from dualpath.cute_kernels.common.panels import ROW_BYTES, chunk_offset


def _transpose(block: Block, index: int, kv_count: Int32) -> None:
    """Moves blocks of 16 features x 32 keys, leaving keys in `wgmma.acc_to_operand`'s order.

    `ldmatrix` transposes pairs of bytes, so a thread gets two features, which `prmt` separates.
    """
    config, v, lane = block.config, block.v, unhoisted(cute.arch.lane_idx(), kv_count)
    source = v.raw.address(v.raw_pipeline.stage(kv_count)) + chunk_offset(lane, 0)

    # The upper features put their odd one first, so that a matrix's rows fall in distinct banks.
    feature = lane % 8 * 2 + ((lane >> 2 ^ lane >> 3) & 1)
    first_selector = ptx.select(lane < 16, Int32(ptx.EVEN_BYTES), ptx.ODD_BYTES)
    selectors = (first_selector, first_selector ^ ptx.EVEN_BYTES ^ ptx.ODD_BYTES)
    target = v.ready.address(v.pipeline.stage(kv_count)) + feature * TRANSPOSED_KEYS
    target += (lane >> 4 ^ lane & 3) << 4

    def load(square: tuple[int, int]) -> list[Int32]:
        chunk, key_block = square
        offset = chunk // 8 * v.raw.panel_bytes + key_block * 32 * ROW_BYTES
        return ptx.ldmatrix((source ^ chunk % 8 << 4) + offset, transposed=True)

    squares = list(itertools.product(range(config.head_dim_v // 16), range(config.tile_keys // 32)))
    share = len(squares) // config.transposers
    own = squares[index * share : (index + 1) * share]
    for (chunk, key_block), words in v.convert(kv_count, own, load, ahead=3):
        separated = [
            ptx.prmt(words[i], words[i + 1], selector) for i in (0, 2) for selector in selectors
        ]
        offset = key_block // 2 * v.ready.panel_bytes + chunk * 16 * TRANSPOSED_KEYS
        ptx.stmatrix((target ^ key_block % 2 << 5) + offset, separated)


@cute.jit
def transpose_values(
    block: Block, index: cutlass.Constexpr, work: WorkTile, kv_count: Int32
) -> Int32:
    for _ in cutlass.range(0, work.keys, block.config.tile_keys, unroll=1):
        _transpose(block, index, kv_count)
        kv_count += 1
    return kv_count
