"""The threads that plan a block's work, and how they learn which rows each group has."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.lanes import Combine, Scan, whole_warp_scan
from dualpath.cute_kernels.grouped_gemm.streaming.config import MOST_GROUPS


class TokenTile(NamedTuple):
    group: Int32
    first: Int32  # This counts on from the `first` that its group was given.
    rows: Int32


@dataclass(frozen=True)
class Team:
    """The block's first `threads` threads. They call each method together."""

    threads: int
    warp_totals: Int32
    record: Int32

    @staticmethod
    def allocate(shared: Any, threads: int) -> "Team":
        return Team(threads, *(Int32(shared.allocate(n, 16).toint()) for n in (threads // 8, 16)))

    def own_groups(self) -> list[Int32]:
        """Returns the neighbouring groups that this thread holds."""
        count = MOST_GROUPS // self.threads
        return [count * cute.arch.thread_idx()[0] + i for i in range(count)]

    def sync(self) -> None:
        cute.arch.barrier(barrier_id=1, number_of_threads=self.threads)

    def scan(self, value: Int32, carry: Int32, combine: Combine) -> Scan:
        """0 must be neutral for `combine`."""
        warp, in_warp = cute.arch.thread_idx()[0] >> 5, whole_warp_scan(value, Int32(0), combine)
        self.sync()
        own = self.warp_totals + 4 * warp
        when(cute.arch.lane_idx() == 0, lambda: ptx.store_shared(own, [in_warp.total]))
        self.sync()
        starts = range(0, self.threads // 8, 16)
        totals = [x for at in starts for x in ptx.load_shared(self.warp_totals + at, 16)]
        earlier = (ptx.select(i < warp, total, 0) for i, total in enumerate(totals[:-1]))
        before = functools.reduce(combine, earlier, carry)
        return Scan(
            combine(before, in_warp.exclusive),
            combine(before, in_warp.inclusive),
            functools.reduce(combine, totals, carry),
        )

    def share(self, holds: Any, tile: TokenTile) -> TokenTile:
        """Gives every thread the tile of the one that `holds` it."""
        when(holds, lambda: ptx.store_shared(self.record, [*tile, Int32(0)]))
        self.sync()
        return TokenTile(*map(cute.arch.make_warp_uniform, ptx.load_shared(self.record, 16)[:3]))


class Grouping(Protocol):
    """Says which rows each group has."""

    def count(self, team: Team) -> tuple[Sequence[Int32], Sequence[Int32]]:
        """Returns the first row of each of `team.own_groups`, and how many rows each has."""

    def list_rows(self, team: Team, tile: TokenTile, rows: Int32) -> None:
        """Writes the tile's rows to shared memory, a word each."""

    def token_of(self, row: Int32) -> Int32:
        """Returns the row of `args.tokens` that a row reads."""
