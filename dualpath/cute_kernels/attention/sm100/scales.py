"""Gathers MXFP8 scales into atoms in shared memory, which the MMA warp copies to tensor memory.

Each lane has 16 bytes of an atom: the four scales of each of rows `lane + 32 * (0, 1, 2, 3)`. Rows
past the end hold zeros, and must not meet a scale of NaN.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.block_scales import row_scales, scale_address
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.sm100.block import Block
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.specs.sequence_scales import BLOCK, TILE

Atom = list[Int32]
_FOUR_ONES = 0x7F7F7F7F


def _lines() -> list[Int32]:
    return [cute.arch.lane_idx() + first for first in range(0, TILE, 32)]


def of_probs() -> list[Atom]:
    """The softmax has scaled P into E4M3's range already."""
    return [[Int32(_FOUR_ONES)] * 4]


def of_queries(block: Block, work: WorkTile) -> list[Atom]:
    places = []
    for row in _lines():
        token, head = block.packing.token_and_head(row, work.heads)
        places.append((work.head + head, work.q_scale_row + cutlass.min(token, work.tokens - 1)))
    scales, panels = block.serving.scaling.q, range(block.config.panels)
    return [[row_scales(scales, *place, panel) for place in places] for panel in panels]


def of_keys(block: Block, work: WorkTile, first: Int32) -> list[Atom]:
    rows = [work.k_scale_row + cutlass.min(first + key, work.keys - 1) for key in _lines()]
    scales, panels = block.serving.scaling.k, range(block.config.panels)
    return [[row_scales(scales, work.kv_head, row, panel) for row in rows] for panel in panels]


def of_values(block: Block, work: WorkTile, first: Int32, panel: Int32) -> list[Atom]:
    """A line is a feature, and its bytes are the tile's four blocks of keys."""
    live = ~ptx.bits_from(8 * divide_up(cutlass.min(work.keys - first, TILE), BLOCK))
    place = (block.serving.scaling.v, work.kv_head, work.k_scale_row + first, panel)
    return [[ptx.load_if(True, scale_address(*place, line), 4)[0] & live for line in _lines()]]


def store(block: Block, first_atom: Int32, atoms: Sequence[Atom]) -> None:
    for i, words in enumerate(atoms):
        ptx.store_shared(block.atom_address(first_atom + i) + 16 * cute.arch.lane_idx(), words)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()
