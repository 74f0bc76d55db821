"""Which keys a query sees: `diagonal - left <= key <= diagonal + right`, within its sequence.

No other device code knows that rule. Schedulers ask about ranges of keys, and main loops hand their
scores to `is_needed` and `apply`. The backward pass asks about ranges with the transposed problem,
in which queries and keys have swapped roles.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Problem
from dualpath.cute_kernels.attention.common.row_layout import QUADS, RowLayout
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.mma import MMA_ROWS

if TYPE_CHECKING:  # These modules import this one.
    from dualpath.cute_kernels.attention.common.packing import Packing
    from dualpath.cute_kernels.attention.common.scheduler import WorkTile
    from dualpath.cute_kernels.attention.sm90.backward.scheduler import WorkTile as BackwardWorkTile


class KeyRange(NamedTuple):
    first: Int32
    keys: Int32


def diagonal(problem: Problem, token: Int32 | int, q_length: Int32, k_length: Int32) -> Int32:
    """Returns the key on the diagonal of a sequence's query `token`."""
    return token + problem.bottom_right * (k_length - q_length)


def first_key(problem: Problem, diagonal: Int32) -> Int32:
    """Returns the first key that a query on `diagonal` sees, if the sequence is that long."""
    return cutlass.max(diagonal - problem.left, 0)


def key_range(problem: Problem, diagonal: Int32, tokens: Int32, k_length: Int32) -> KeyRange:
    """Returns the keys that any of `tokens` adjacent queries sees. The first is on `diagonal`."""
    first = cutlass.min(first_key(problem, diagonal), k_length)
    end = cutlass.min(diagonal + tokens + problem.right, k_length)
    return KeyRange(first, cutlass.max(end - first, 0))


def max_keys(problem: Problem, tokens: Int32 | int, k_length: Int32) -> Int32:
    """Returns the most keys that `tokens` adjacent queries can see, wherever they are."""
    return cutlass.min(k_length, problem.left + problem.right + tokens)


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
    keys: int
    layout: RowLayout = QUADS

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

    @property
    def diagonal(self) -> Int32:
        """The token on the first row's diagonal, counted from `first_token`."""
        return self.work.diagonal + self.first_key - self.first_token

    @property
    def keys_left(self) -> Int32:
        """The work tile's keys from the first row on."""
        return self.work.keys - self.first_key


AnyScoreTile = ScoreTile | TransposedScoreTile


def is_needed(args: Arguments, tile: AnyScoreTile) -> Boolean:
    """Says whether `apply` may hide any score of the tile. The whole warp gets the same answer."""
    left, right = args.problem.left, args.problem.right
    diagonal, keys = tile.diagonal, tile.keys_left
    if isinstance(tile, TransposedScoreTile):
        # Queries past the sequence's end need no mask, because their LSE is infinite.
        crosses_edge = (diagonal + (MMA_ROWS - 1) > right) | (diagonal + left < tile.tokens - 1)
        return crosses_edge | (keys < MMA_ROWS)
    first_diagonal = diagonal + tile.packing.token(tile.first_row, tile.work.heads)
    last_diagonal = first_diagonal + (tile.rows - 1) // tile.packing.narrow
    seen_by_all = cutlass.min(first_diagonal + right + 1, keys)
    return (seen_by_all < tile.keys) | (last_diagonal > left)


def apply(args: Arguments, scores: cute.Tensor, tile: AnyScoreTile) -> None:
    """Sets the hidden ones of this thread's scores to -inf."""
    if isinstance(tile, TransposedScoreTile):
        _hide_queries(args.problem, scores, tile)
    else:
        _hide_keys(args.problem, scores, tile)


def _hide_keys(problem: Problem, scores: cute.Tensor, tile: ScoreTile) -> None:
    first_row = tile.first_row + cute.arch.lane_idx() // tile.layout.lanes
    for row in range(tile.layout.rows):
        own = tile.diagonal + tile.packing.token(first_row + 8 * row, tile.work.heads)
        first, end = own - problem.left, cutlass.min(own + problem.right + 1, tile.keys_left)
        _hide_outside(scores, tile.layout, row, first, end)


def _hide_queries(problem: Problem, scores: cute.Tensor, tile: TransposedScoreTile) -> None:
    def column(token: Int32) -> Int32:
        return cutlass.min(cutlass.max(token, 0), tile.tokens) * tile.heads

    for row in range(2):
        key = cute.arch.lane_idx() // 4 + 8 * row
        end = ptx.select(key < tile.keys_left, tile.diagonal + key + problem.left + 1, 0)
        first = tile.diagonal + key - problem.right
        _hide_outside(scores, QUADS, row, column(first), column(end))


def _hide_outside(
    scores: cute.Tensor, layout: RowLayout, row: int, first_column: Int32, end_column: Int32
) -> None:
    first, end = layout.elements_before(first_column), layout.elements_before(end_column)
    elements = layout.elements(scores, row)
    # With a bit mask, each element costs one select. Two comparisons would triple that.
    for base in range(0, len(elements), 32):
        from_first = ptx.bits_from(cutlass.max(first - base, 0))
        visible = from_first & ~ptx.bits_from(cutlass.max(end - base, 0))
        for bit, i in enumerate(elements[base : base + 32]):
            seen = (cutlass.Uint32(visible) & cutlass.Uint32(1 << bit)) != 0
            scores[i] = ptx.select(seen, scores[i], -Float32.inf)
