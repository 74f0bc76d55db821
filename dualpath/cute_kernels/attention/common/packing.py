"""Packs the query heads of a KV head into a tile's rows, as FlashAttention's PackGQA does.

Heads vary fastest, then tokens. A *narrow* pack of heads is a power of two, so it wastes no row and
a warp has whole tokens. A *wide* pack is the whole group, or as much of it as fits: keys are read
once for all of it, but the rows left over in each segment are dead. Every sequence takes the pack
that costs it less.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Uint32

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.arguments import Problem
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import either
from dualpath.cute_kernels.common.integers import divide, divide_up

_NO_TOKEN = 1 << 16
# Wide packs store their output without TMA, so they must save more than this.
_WIDE_COST = 1.125


class Query(NamedTuple):
    """The token and the query head of one row of a tile."""

    token: Int32
    head: Int32


@dataclass(frozen=True)
class Packing:
    tile_rows: int
    # A tile is cut into segments, each of which starts with a token's first head.
    segment_rows: int
    narrow: int = 1
    wide: int = 1

    @property
    def has_choice(self) -> bool:
        return self.wide != self.narrow

    def choose(self, problem: Problem, q_length: Int32, k_length: Int32) -> Any:
        """Returns the number of heads in each of a sequence's packs."""
        if not self.has_choice:
            return self.narrow

        def cost(heads: int) -> Float32:
            keys = mask.max_keys(problem, self.tokens(heads), k_length)
            return Float32(self.work_tiles(problem, q_length, heads)) * Float32(keys)

        saves = cost(self.wide) * _WIDE_COST < cost(self.narrow)
        return ptx.select(saves, Int32(self.wide), self.narrow)

    def per_pack(self, heads: Any, value: Callable[[int], Any]) -> Any:
        """Returns `value(heads)`, evaluated with `heads` as a compile-time constant."""
        if isinstance(heads, int):
            return value(heads)
        if not self.has_choice:
            return value(self.narrow)
        return ptx.select(self.is_wide(heads), Int32(value(self.wide)), value(self.narrow))

    def branch(self, heads: Int32, narrow: Callable[[], None], wide: Callable[[], None]) -> None:
        """Runs the action that is for a pack of `heads`."""
        if self.has_choice:
            either(self.is_wide(heads), wide, narrow)
        else:
            narrow()

    def is_wide(self, heads: Int32) -> Boolean:
        return heads == self.wide

    def tokens(self, heads: Any) -> Any:
        """Query tokens per tile."""
        return self.per_pack(
            heads, lambda n: self.tile_rows // self.segment_rows * (self.segment_rows // n)
        )

    def tiles(self, q_length: Int32, heads: Any) -> Int32:
        return self.per_pack(heads, lambda n: divide_up(q_length, self.tokens(n)))

    def packs(self, query_heads: Int32, heads: Any) -> Int32:
        return self.per_pack(heads, lambda n: divide(query_heads, n))

    def work_tiles(self, problem: Problem, q_length: Int32, heads: Any) -> Int32:
        return self.tiles(q_length, heads) * self.packs(problem.heads_q, heads)

    def token(self, row: Int32, heads: Any) -> Int32:
        """Returns a row's token within the tile. A dead row gets the token after its segment."""

        def token(n: int) -> Int32:
            if self.segment_rows % n == 0 or self.segment_rows == self.tile_rows:
                return divide(row, n)
            return divide(row, self.segment_rows) * (self.segment_rows // n) + divide(
                self._row_in_segment(row), n
            )

        return self.per_pack(heads, token)

    def token_and_head(self, row: Int32, heads: Any) -> Query:
        """Returns a row's token and its head in the pack. A dead row's token is past any tile."""

        def token(n: int) -> Int32:
            found, live_rows = self.token(row, n), self.segment_rows // n * n
            if live_rows == self.segment_rows:
                return found
            return ptx.select(self._row_in_segment(row) < live_rows, found, _NO_TOKEN)

        def head(n: int) -> Int32:
            return Int32(Uint32(self._row_in_segment(row) if self.segment_rows % n else row) % n)

        return Query(self.per_pack(heads, token), self.per_pack(heads, head))

    def _row_in_segment(self, row: Int32) -> Int32:
        return Int32(Uint32(row) % self.segment_rows)
