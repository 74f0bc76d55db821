"""Cuts the steps of all token tiles into one equal share for each block, as in stream-K."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.common.lanes import block_scan
from dualpath.cute_kernels.grouped_gemm.streaming.config import THREAD_GROUPS, TOKENS

_RESTART_STEPS = 2  # Moving on to another token tile idles a block for about this many steps.


class TokenTile(NamedTuple):
    group: Int32
    first: Int32  # This counts on from the `first` that its group was given.
    rows: Int32


class Run(NamedTuple):
    """A block's part of one token tile."""

    tile: TokenTile
    start: Int32
    steps: Int32
    share: Int32  # Each of the next blocks takes this many steps.


class Groups(NamedTuple):
    """The neighbouring groups that this thread holds."""

    firsts: Sequence[Int32]
    rows: Sequence[Int32]
    tiles_before: Int32
    all_tiles: Int32

    @staticmethod
    def of(firsts: Sequence[Int32], rows: Sequence[Int32], warp_totals: cute.Tensor) -> "Groups":
        tiles = sum(divide_up(count, TOKENS) for count in rows)
        scan = block_scan(tiles, Int32(0), operator.add, warp_totals)
        return Groups(firsts, rows, scan.exclusive, scan.total)

    def locate(self, index: Int32, record: Int32) -> TokenTile:
        """The thread that holds the token tile tells the block, through 16 shared bytes."""
        tiles = (divide_up(count, TOKENS) for count in self.rows)
        starts = list(itertools.accumulate(tiles, initial=self.tiles_before))
        first_group, found = THREAD_GROUPS * cute.arch.thread_idx()[0], [Int32(0)] * 3
        for i, (first, rows) in enumerate(zip(self.firsts, self.rows, strict=True)):
            passed = (index - starts[i]) * TOKENS
            tile = first_group + i, first + passed, cutlass.min(rows - passed, TOKENS)
            found = [ptx.select(passed >= 0, *both) for both in zip(tile, found, strict=True)]
        holds = (index >= starts[0]) & (index < starts[-1])
        when(holds, lambda: ptx.store_shared(record, [*found, Int32(0)]))
        cute.arch.sync_threads()
        return TokenTile(*map(cute.arch.make_warp_uniform, ptx.load_shared(record, 16)[:3]))


class Shares(NamedTuple):
    share: Int32
    span: Int32  # Token tiles start this many steps apart, which may be more than one has.

    @staticmethod
    def of(tiles: Int32, tile_steps: Int32, blocks: Int32) -> "Shares":
        """Where it costs little, each token tile gets whole blocks."""
        even = divide_up(tiles * tile_steps, blocks)
        tile_blocks = divide(blocks, cutlass.max(tiles, 1))
        whole = divide_up(tile_steps, cutlass.max(tile_blocks, 1))
        aligns = (tile_blocks > 0) & (whole <= even + (even >> 5) + _RESTART_STEPS)
        return Shares(
            ptx.select(aligns, whole, even), ptx.select(aligns, whole * tile_blocks, tile_steps)
        )
