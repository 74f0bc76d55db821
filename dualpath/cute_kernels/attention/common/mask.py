"""Which keys a query sees: `diagonal - left <= key <= diagonal + right`, within its sequence, and
within its own range if the call has `key_ranges`.

No other device code knows that rule. Schedulers ask about ranges of keys, and main loops hand their
scores to `is_needed` and `apply`. The backward pass asks about ranges with the transposed problem,
in which queries and keys have swapped roles.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Problem, element_address
from dualpath.cute_kernels.attention.common.row_layout import QUADS, RowLayout
from dualpath.cute_kernels.attention.common.score_tile import (
    AnyScoreTile,
    ScoreTile,
    TransposedScoreTile,
)
from dualpath.cute_kernels.common import lanes, ptx
from dualpath.cute_kernels.common.integers import clamp, divide
from dualpath.cute_kernels.common.mma import MMA_ROWS
from dualpath.specs.attention import MAX_ROWS


class Bounds(NamedTuple):
    """Keys from `first` up to `end`. There are none if `end` is not larger."""

    first: Int32
    end: Int32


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


def given_range(args: Arguments, entry: Int32, row: Int32) -> Bounds:
    """Reads the `key_ranges` of a row of Q."""
    addresses = (element_address(args.key_ranges, entry, row, Int32(i), 4) for i in range(2))
    return Bounds(*(clamp(ptx.global_array(Int32, x)[0], MAX_ROWS) for x in addresses))


def within_window(problem: Problem, given: Bounds, diagonal: Int32, k_length: Int32) -> Bounds:
    """Returns the part of its given range that a query on `diagonal` sees."""
    end = cutlass.min(diagonal + problem.right + 1, k_length)
    return Bounds(cutlass.max(given.first, diagonal - problem.left), cutlass.min(given.end, end))


def ranges_of_tile(
    args: Arguments, entry: Int32, row: Int32, diagonal: Int32, tokens: Int32, most_tokens: int,
    k_length: Int32,
) -> tuple[KeyRange, Bounds]:  # fmt: skip
    """Returns `key_range` under the queries' own ranges, and the part that all those ranges share.

    A whole warp calls this. The queries start at `row` of Q.
    """
    first, end = Int32(MAX_ROWS), Int32(0)
    shared_first, shared_end = Int32(0), Int32(MAX_ROWS)
    for base in range(0, most_tokens, 32):
        token = cutlass.min(base + cute.arch.lane_idx(), tokens - 1)
        given = given_range(args, entry, row + token)
        seen = within_window(args.problem, given, diagonal + token, k_length)
        first = cutlass.min(first, ptx.select(seen.first < seen.end, seen.first, MAX_ROWS))
        end = cutlass.max(end, ptx.select(seen.first < seen.end, seen.end, 0))
        shared_first = cutlass.max(shared_first, given.first)
        shared_end = cutlass.min(shared_end, given.end)
    whole_warp = lanes.neighbours(32)
    first, shared_end = (lanes.reduce(x, cutlass.min, whole_warp) for x in (first, shared_end))
    end, shared_first = (lanes.reduce(x, cutlass.max, whole_warp) for x in (end, shared_first))
    first = cutlass.min(first, end)
    return KeyRange(first, end - first), Bounds(shared_first, shared_end)


def rows_in_ranges(args: Arguments, tile: TransposedScoreTile) -> Int32:
    """Returns 16 bits for each of a lane's one or two columns: the rows in that query's range."""
    work, halves = tile.work, []
    for first in range(0, tile.columns, 32):
        token = tile.first_token + divide(first + QUADS.own_column(), tile.heads)
        given = given_range(args, work.entry, work.q_row + cutlass.min(token, work.q_length - 1))
        from_first, from_end = (
            ptx.bits_from(cutlass.max(key - (work.k_position + tile.first_key), 0)) for key in given
        )
        halves.append(from_first & ~from_end)
    return ptx.prmt(halves[0], halves[-1], 0x5410)


def is_needed(args: Arguments, tile: AnyScoreTile) -> Boolean:
    """Says whether `apply` may hide any score of the tile. The whole warp gets the same answer."""
    left, right = args.problem.left, args.problem.right
    diagonal, keys = tile.diagonal, tile.keys_left
    if isinstance(tile, TransposedScoreTile):
        # Queries past the sequence's end need no mask, because their dO and delta are 0.
        crosses_edge = (diagonal + (MMA_ROWS - 1) > right) | (diagonal + left < tile.tokens - 1)
        if tile.in_ranges is not None:
            crosses_edge |= cute.arch.vote_any_sync(tile.in_ranges != -1)
        return crosses_edge | (keys < MMA_ROWS)
    work, (first_diagonal, last_diagonal) = tile.work, _diagonals(tile)
    seen_by_all = cutlass.min(first_diagonal + right + 1, keys)
    needed = (seen_by_all < tile.columns) | (last_diagonal > left)
    if tile.has_ranges:
        first = work.k_position + tile.first_key
        needed |= (first < work.shared_first) | (first + tile.columns > work.shared_end)
    return needed


def unmasked_columns(args: Arguments, tile: ScoreTile) -> tuple[Int32, Int32]:
    """The range that all of the tile's rows see. It may reach beyond the tile's own columns."""
    work, (first_diagonal, last_diagonal) = tile.work, _diagonals(tile)
    begin = last_diagonal - args.problem.left
    end = cutlass.min(first_diagonal + args.problem.right + 1, tile.keys_left)
    if tile.has_ranges:
        first = work.k_position + tile.first_key
        begin = cutlass.max(begin, work.shared_first - first)
        end = cutlass.min(end, work.shared_end - first)
    return begin, end


def _diagonals(tile: ScoreTile) -> tuple[Int32, Int32]:
    """The column on the first row's diagonal, and a bound for that of the last row."""
    first = tile.diagonal + tile.packing.token(tile.first_row, tile.work.heads)
    return first, first + (tile.rows - 1) // tile.packing.narrow


def apply(args: Arguments, scores: cute.Tensor, tile: AnyScoreTile) -> None:
    """Sets the hidden ones of this thread's scores to -inf."""
    if isinstance(tile, ScoreTile):
        _hide_keys(args, scores, tile)
        return
    _hide_queries(args.problem, scores, tile)
    if tile.in_ranges is not None:
        _hide_outside_ranges(scores, tile.in_ranges)


def _hide_keys(args: Arguments, scores: cute.Tensor, tile: ScoreTile) -> None:
    problem, work = args.problem, tile.work
    for row in range(tile.layout.rows):
        token = tile.token(row)
        own = tile.diagonal + token
        first, end = own - problem.left, cutlass.min(own + problem.right + 1, tile.keys_left)
        if tile.has_ranges:
            given = given_range(args, work.entry, work.q_row + cutlass.min(token, work.tokens - 1))
            first = cutlass.max(first, given.first - (work.k_position + tile.first_key))
            end = cutlass.min(end, given.end - (work.k_position + tile.first_key))
        _hide_outside(scores, tile.layout, row, first, end)


def _hide_queries(problem: Problem, scores: cute.Tensor, tile: TransposedScoreTile) -> None:
    def column(token: Int32) -> Int32:
        return cutlass.min(cutlass.max(token, 0), tile.tokens) * tile.heads

    for row in range(2):
        key = tile.row(row)
        end = ptx.select(key < tile.keys_left, tile.diagonal + key + problem.left + 1, 0)
        first = tile.diagonal + key - problem.right
        _hide_outside(scores, QUADS, row, column(first), column(end))


def _hide_outside_ranges(scores: cute.Tensor, in_ranges: Int32) -> None:
    per_row = cute.size(scores) // 2
    for index in range(min(per_row, 8)):
        bits = QUADS.spread([in_ranges], index) >> (cute.arch.lane_idx() // 4)
        for half in range(-(-per_row // 8)):
            for row in range(2):
                i = QUADS.elements(scores, row)[8 * half + index]
                seen = (bits & 1 << 16 * half + 8 * row) != 0
                scores[i] = ptx.select(seen, scores[i], -Float32.inf)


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
