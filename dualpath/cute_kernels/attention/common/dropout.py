"""The dropout mask of a tile of scores, as `specs.dropout` defines it."""

from collections.abc import Iterator
from typing import Any

from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Dropout
from dualpath.cute_kernels.attention.common.score_tile import AnyScoreTile, ScoreTile
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.philox import narrow_word
from dualpath.specs import dropout as spec


def _word(work: Any, position: Int32, stream: Int32 | int) -> Int32:
    return narrow_word(work.dropout_key, position, work.dropout_salt ^ stream) | 1


def _row_and_column_words(tile: AnyScoreTile) -> tuple[list[Int32], list[Int32]]:
    """Returns the words of this thread's rows, and its share of the columns' words."""
    work, layout = tile.work, tile.layout
    columns = [first + layout.own_column() for first in range(0, tile.columns, 32)]
    if isinstance(tile, ScoreTile):
        rows = [tile.query(row) for row in range(layout.rows)]
        queries = [(tile.work.q_position + token, work.head + head) for token, head in rows]
        keys = [work.k_position + tile.first_key + column for column in columns]
    else:
        keys = [work.k_position + tile.first_key + tile.row(row) for row in range(layout.rows)]
        queries = [
            (tile.first_token + divide(column, tile.heads), tile.head(column)) for column in columns
        ]
    of_queries = [_word(work, token, head + spec.FIRST_QUERY_STREAM) for token, head in queries]
    of_keys = [_word(work, key, spec.KEY_STREAM) for key in keys]
    return (of_queries, of_keys) if isinstance(tile, ScoreTile) else (of_keys, of_queries)


def kept(
    dropout: Dropout, scores: cute.Tensor, tile: AnyScoreTile
) -> Iterator[tuple[int, Boolean]]:
    """Yields the index of each of this thread's scores, and whether its probability stays."""
    layout, (row_words, column_words) = tile.layout, _row_and_column_words(tile)
    rows = [layout.elements(scores, row) for row in range(layout.rows)]
    for index, elements in enumerate(zip(*rows, strict=True)):
        column_word = layout.spread(column_words, index)
        for i, row_word in zip(elements, row_words, strict=True):
            yield i, row_word * column_word >= dropout.threshold
