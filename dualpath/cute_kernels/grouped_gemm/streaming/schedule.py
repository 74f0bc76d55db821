"""Cuts the steps of all token tiles into one equal share for each block, as in stream-K."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.streaming.config import TOKENS
from dualpath.cute_kernels.grouped_gemm.streaming.team import Grouping, Team, TokenTile
from dualpath.cute_kernels.grouped_gemm.streaming.weights import Weights

_RESTART_STEPS = 2  # Moving on to another token tile idles a block for about this many steps.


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
    def of(team: Team, grouping: Grouping) -> "Groups":
        firsts, rows = grouping.count(team)
        scan = team.scan(sum(divide_up(count, TOKENS) for count in rows), Int32(0), operator.add)
        return Groups(firsts, rows, scan.exclusive, scan.total)

    def locate(self, team: Team, index: Int32) -> TokenTile:
        tiles = (divide_up(count, TOKENS) for count in self.rows)
        starts = list(itertools.accumulate(tiles, initial=self.tiles_before))
        groups, found = team.own_groups(), [Int32(0)] * 3
        for i, (first, rows) in enumerate(zip(self.firsts, self.rows, strict=True)):
            passed = (index - starts[i]) * TOKENS
            tile = groups[i], first + passed, cutlass.min(rows - passed, TOKENS)
            found = [ptx.select(passed >= 0, *both) for both in zip(tile, found, strict=True)]
        return team.share((index >= starts[0]) & (index < starts[-1]), TokenTile(*found))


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


@cute.jit
def for_each_run(
    team: cutlass.Constexpr,
    grouping: cutlass.Constexpr,
    weights: cutlass.Constexpr,
    action: cutlass.Constexpr,
) -> None:
    """Calls `action` with each of this block's runs. The team must meet within each call."""
    groups, tile_steps = Groups.of(team, grouping), weights.tile_steps
    share, span = Shares.of(groups.all_tiles, tile_steps, weights.args.blocks)
    start = cute.arch.block_idx()[0] * share
    end = cutlass.min(start + share, groups.all_tiles * span)
    while start < end:
        index = divide(start, span)
        first = start - index * span
        steps = cutlass.min(end - start, tile_steps - first)
        if steps > 0:
            action(Run(Groups.locate(groups, team, index), first, steps, share))
        start = (index + 1) * span


def run_of_only_tile(weights: Weights) -> Run:
    """This block's run if all rows are one tile of group 0. It lacks the number of rows."""
    share, _ = Shares.of(Int32(1), weights.tile_steps, weights.args.blocks)
    start, zero = cute.arch.block_idx()[0] * share, Int32(0)
    return Run(
        TokenTile(zero, zero, zero), start, cutlass.min(share, weights.tile_steps - start), share
    )


def wait_for_tokens() -> None:
    """All inputs are final after this, so the next kernel may read them before it waits."""
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
