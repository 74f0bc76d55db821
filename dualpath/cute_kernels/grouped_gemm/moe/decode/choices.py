"""Groups the choices by expert. Every block does that for itself, so nothing is ever sorted.

A choice's row is its own index, in the sums and in the hidden values.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import repeat, when
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.moe.common import tables
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Table
from dualpath.cute_kernels.grouped_gemm.streaming.config import MOST_GROUPS
from dualpath.cute_kernels.grouped_gemm.streaming.team import Team, TokenTile

_PASS = 512  # The team reads this many choices at once.


class Choices(NamedTuple):
    ids: Table
    weights: Table
    total: Int32
    top_k: Int32
    experts: Int32
    lane_bits: Int32  # `1 << lane_bits` lanes share the choices of a token when they are combined.


def expert_of(choices: Choices, choice: Int32) -> Int32:
    """Returns the number of experts for a choice of none, or one past the last."""
    token = divide(choice, choices.top_k)
    place = token, choice - token * choices.top_k
    return tables.load_index(choice < choices.total, choices.ids, *place, choices.experts)


@dataclass(frozen=True)
class ByExpert:
    """The streaming GEMM's `Grouping`."""

    choices: Choices
    per_row: Int32  # This many neighbouring choices read the same row of the input.
    counters: cute.Tensor

    @staticmethod
    def create(spare: Int32, choices: Choices, per_row: Int32) -> "ByExpert":
        pointer = cute.make_ptr(Int32, spare, cutlass.AddressSpace.smem, assumed_align=16)
        return ByExpert(choices, per_row, cute.make_tensor(pointer, MOST_GROUPS))

    def count(self, team: Team) -> tuple[Sequence[Int32], Sequence[Int32]]:
        groups = team.own_groups()
        for group in groups:
            self.counters[group] = 0
        team.sync()
        repeat(0, self.choices.total, _PASS, lambda start: self._tally(team, start))
        team.sync()
        return [Int32(0)] * len(groups), [self.counters[group] for group in groups]

    def list_rows(self, team: Team, tile: TokenTile, rows: Int32) -> None:
        """Blocks agree on the tiles, since an expert's choices are ranked in their own order."""
        passed = cute.make_rmem_tensor(1, Int32)
        passed[0] = -tile.first

        def rank_some(start: Int32) -> None:
            own = _own_choices(team, start)
            hits = [Int32(expert == tile.group) for expert in self._experts(own)]
            rank, _, passed[0] = team.scan(sum(hits), passed[0], operator.add)
            for choice, hit in zip(own, hits, strict=True):
                write = functools.partial(ptx.store_shared, rows + 4 * rank, [choice])
                when((hit != 0) & (rank >= 0) & (rank < tile.rows), write)
                rank += hit

        repeat(0, self.choices.total, _PASS, rank_some)

    def token_of(self, row: Int32) -> Int32:
        return divide(row, self.per_row)

    def _tally(self, team: Team, start: Int32) -> None:
        for expert in self._experts(_own_choices(team, start)):
            counter = self.counters.iterator + expert
            add = functools.partial(
                cute.arch.atomic_add, counter, Int32(1), sem="relaxed", scope="cta"
            )
            when(expert < self.choices.experts, add)

    def _experts(self, own: Sequence[Int32]) -> list[Int32]:
        """As `expert_of` for each of some neighbouring choices, with one division."""
        choices, found = self.choices, []
        token = divide(own[0], choices.top_k)
        rank = own[0] - token * choices.top_k
        for choice in own:
            exists = choice < choices.total
            found.append(tables.load_index(exists, choices.ids, token, rank, choices.experts))
            wraps = rank + 1 == choices.top_k
            token, rank = token + Int32(wraps), ptx.select(wraps, Int32(0), rank + 1)
        return found


def _own_choices(team: Team, start: Int32) -> list[Int32]:
    count = _PASS // team.threads
    return [start + count * cute.arch.thread_idx()[0] + i for i in range(count)]
