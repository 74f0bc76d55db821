"""Where a warp's tile of scores lies, which the mask and the score changes are told."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.row_layout import QUADS, RowLayout

if TYPE_CHECKING:  # These modules import this one.
    from dualpath.cute_kernels.attention.common.backward.scheduler import (
        WorkTile as BackwardWorkTile,
    )
    from dualpath.cute_kernels.attention.common.packing import Packing, Query
    from dualpath.cute_kernels.attention.common.scheduler import WorkTile


@dataclass(frozen=True)
class ScoreTile:
    """Where a warp's scores lie in a forward kernel. Rows are packed queries, and columns keys.

    Row r is the query `packing.token_and_head(first_row + r, work.heads)`, counted from
    `work.q_row` and `work.head`. Column c is row `work.k_row + first_key + c` of K.
    """

    work: "WorkTile"
    packing: "Packing"
    first_row: Int32
    first_key: Int32
    rows: int
    columns: int
    has_ranges: bool
    layout: RowLayout = QUADS

    def token(self, row: int) -> Int32:
        """Returns the token of one of this thread's rows. A dead row's may be past the last."""
        return self.packing.token(self._row(row), self.work.heads)

    def query(self, row: int) -> "Query":
        return self.packing.token_and_head(self._row(row), self.work.heads)

    def _row(self, row: int) -> Int32:
        return self.first_row + cute.arch.lane_idx() // self.layout.lanes + 8 * row

    @property
    def diagonal(self) -> Int32:
        """The column on the diagonal of the work tile's first token."""
        return self.work.diagonal - self.first_key

    @property
    def keys_left(self) -> Int32:
        """The work tile's keys from the first column on."""
        return self.work.keys - self.first_key


@dataclass(frozen=True)
class TransposedScoreTile:
    """Where a warp's scores lie in the backward kernel. Its 16 rows are keys, and columns queries.

    Row r is row `work.k_row + first_key + r` of K. Column c is row
    `work.q_row + first_token + c // heads` of Q, and query head `first_head + c % heads`.
    """

    work: "BackwardWorkTile"
    first_key: Int32
    first_token: Int32
    first_head: Int32
    tokens: int
    heads: int
    in_ranges: Int32 | None = None  # With key ranges, this is from `mask.rows_in_ranges`.
    layout: RowLayout = QUADS

    @property
    def columns(self) -> int:
        return self.tokens * self.heads

    def row(self, row: int) -> Int32:
        """Returns which of the 16 rows is this thread's first or second."""
        return cute.arch.lane_idx() // 4 + 8 * row

    def head(self, column: Int32) -> Int32:
        return self.first_head + (column & self.heads - 1)

    @property
    def diagonal(self) -> Int32:
        """The token on the first row's diagonal, counted from `first_token`."""
        return self.work.diagonal + self.first_key - self.first_token

    @property
    def keys_left(self) -> Int32:
        """The work tile's keys from the first row on."""
        return self.work.keys - self.first_key


AnyScoreTile = ScoreTile | TransposedScoreTile
