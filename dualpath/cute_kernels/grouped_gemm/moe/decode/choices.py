"""Groups the choices by expert. Every block does that for itself, so nothing is ever sorted.

A choice's row is its own index, in the sums and in the hidden values.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.lanes import block_scan
from dualpath.cute_kernels.grouped_gemm.moe.common import tables
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Table
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS
from dualpath.cute_kernels.grouped_gemm.streaming.config import MOST_GROUPS, THREAD_GROUPS
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import TokenTile

_LOADS_AHEAD = 4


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
    def create(shared: Any, choices: Choices, per_row: Int32) -> "ByExpert":
        counters = shared.allocate_tensor(Int32, MOST_GROUPS, byte_alignment=16)
        for i in range(THREAD_GROUPS):
            counters[THREAD_GROUPS * cute.arch.thread_idx()[0] + i] = 0
        cute.arch.sync_threads()
        return ByExpert(choices, per_row, counters)

    def count(self, warp_totals: cute.Tensor) -> tuple[Sequence[Int32], Sequence[Int32]]:
        self._tally()
        cute.arch.sync_threads()
        first = THREAD_GROUPS * cute.arch.thread_idx()[0]
        return [Int32(0)] * THREAD_GROUPS, [self.counters[first + i] for i in range(THREAD_GROUPS)]

    @cute.jit
    def list_rows(self, tile: TokenTile, rows: cute.Tensor, warp_totals: cute.Tensor) -> None:
        """Blocks agree on the tiles, since an expert's choices are ranked in their own order."""
        passed = Int32(0)
        for start in cutlass.range(0, self.choices.total, _LOADS_AHEAD * THREADS, unroll=1):
            own = self._own_choices(start)
            hits = [Int32(expert_of(self.choices, choice) == tile.group) for choice in own]
            scan = block_scan(sum(hits), passed, operator.add, warp_totals)
            rank, passed = scan.exclusive - tile.first, scan.total
            for i in cutlass.range_constexpr(_LOADS_AHEAD):
                if (hits[i] != 0) & (rank >= 0) & (rank < tile.rows):
                    rows[rank] = own[i]
                rank += hits[i]

    def token_of(self, row: Int32) -> Int32:
        return divide(row, self.per_row)

    @cute.jit
    def _tally(self) -> None:
        for start in cutlass.range(0, self.choices.total, _LOADS_AHEAD * THREADS, unroll=1):
            experts = [expert_of(self.choices, choice) for choice in self._own_choices(start)]
            for i in cutlass.range_constexpr(_LOADS_AHEAD):
                if experts[i] < self.choices.experts:
                    counter = self.counters.iterator + experts[i]
                    cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="cta")

    def _own_choices(self, start: Int32) -> list[Int32]:
        return [start + _LOADS_AHEAD * cute.arch.thread_idx()[0] + i for i in range(_LOADS_AHEAD)]
