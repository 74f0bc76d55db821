"""Which keys a query sees, and how a score becomes a logit.

The forward kernel and both backward kernels go through the same four functions:

- `for_tile` gives a work tile's key range, and the `TileMask` that the others take. The
  scheduler calls it for each work tile that it hands out.
- `visible` is the element mask of one tile of scores.
- `modify_scores` changes one tile of scores, and gives the derivative of that change.
- `kept` is the dropout mask of one tile of probabilities.

Scores are queries by keys. With `TRANSPOSED`, as in the kernel for dK and dV, they are keys by
queries: a work tile's rows are keys, and its "key range" is a range of queries.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.triton_kernels.attention import dropout, key_ranges, softmax
from dualpath.triton_kernels.attention.work_tile import WorkTile

_FEWEST_UNMASKED_TILES = tl.constexpr(4)
_LANE_BITS = tl.constexpr(6)  # In NVIDIA's MMAs, these bits of a column say which lane holds it.
# Of the kernels' arguments for `make_options`, these must not pick a compiled variant.
OPTION_NUMBERS = (
    *("bottom_right", "left", "right", "ranges_entry", "ranges_token", "ranges_end"),
    *("slopes_sequence", "slopes_head", "threshold"),
)
OPTION_TENSORS = "ranges", "slopes", "rng_state"


class Window(NamedTuple):
    """A query sees from `left` keys before its diagonal to `right` keys after it."""

    bottom_right: tl.tensor  # 1 if the diagonal meets the last key, and 0 if it meets the first.
    left: tl.tensor
    right: tl.tensor


class Slopes(NamedTuple):
    pointer: tl.tensor
    sequence_stride: tl.tensor
    head_stride: tl.tensor


class Options(NamedTuple):
    """A call's run-time options, whether or not the scores are transposed. Unused ones are `()`."""

    window: Window
    softcap: tl.tensor
    ranges: key_ranges.KeyRanges
    slopes: Slopes
    drop: dropout.Dropout


class KeyRange(NamedTuple):
    """No row of a work tile sees a key outside [begin, end). All rows see the unmasked ones."""

    begin: tl.tensor
    unmasked_begin: tl.tensor
    unmasked_end: tl.tensor
    end: tl.tensor


class TileMask(NamedTuple):
    """What is computed once per work tile. Kernels pass it on without looking inside."""

    options: Options
    work: WorkTile
    diagonal: tl.tensor  # The column on each row's diagonal.
    generator: dropout.Generator
    row_words: tl.tensor
    first_visible: tl.tensor  # Each row sees `visible_count` columns from this one on.
    visible_count: tl.tensor


class Position(NamedTuple):
    """Where a tile of scores lies. Tokens count from the start of the sequence."""

    sequence: tl.tensor
    head: tl.tensor  # Each row's query head or, if transposed, the one head of all the columns.
    row_token: tl.tensor  # Each row's token.
    first_column: tl.tensor  # The first column's token. The other columns follow it.


class TileCounts(NamedTuple):
    """A key range in tiles. One run of them needs no mask, and those on either side of it do."""

    first_unmasked: tl.tensor
    unmasked: tl.tensor
    masked: tl.tensor


@triton.jit
def make_options(
    window: Window, softcap: tl.tensor,
    ranges: tl.tensor, ranges_entry: tl.tensor, ranges_token: tl.tensor, ranges_end: tl.tensor,
    slopes: tl.tensor, slopes_sequence: tl.tensor, slopes_head: tl.tensor,
    rng_state: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
) -> Options:  # fmt: skip
    of_ranges: tl.tuple = ()
    of_alibi: tl.tuple = ()
    of_dropout: tl.tuple = ()
    if ranges is not None:
        of_ranges = key_ranges.KeyRanges(ranges, ranges_entry, ranges_token, ranges_end)
    if slopes is not None:
        of_alibi = Slopes(slopes, slopes_sequence, slopes_head)
    if rng_state is not None:
        of_dropout = dropout.Dropout(rng_state, threshold, keep_scale)
    return Options(window, softcap, of_ranges, of_alibi, of_dropout)


@triton.jit
def _diagonal(window: Window, q_length: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    """Returns the key on the first query's diagonal."""
    return window.bottom_right * (k_length - q_length)


@triton.jit
def most_keys_per_query(window: Window) -> tl.tensor:
    return window.left + window.right + 1


@triton.jit
def keys_of_sequence(window: Window, q_length: tl.tensor, k_length: tl.tensor) -> tl.tensor:
    """Counts the keys that any of a sequence's queries sees."""
    diagonal = _diagonal(window, q_length, k_length)
    end = tl.minimum(q_length + diagonal + window.right, k_length)
    return tl.maximum(end - tl.maximum(diagonal - window.left, 0), 0)


@triton.jit
def for_tile(
    options: Options, work: WorkTile, TRANSPOSED: tl.constexpr, SHAPE: tl.constexpr
) -> tuple[KeyRange, TileMask]:
    """If transposed, the range ignores the queries' `key_ranges`. See `within_hull`."""
    left, right = options.window.left, options.window.right
    if TRANSPOSED:
        left, right = right, left
    diagonal = _diagonal(options.window, work.q_length, work.k_length)
    key_range = KeyRange(
        begin=tl.maximum(work.first_token + diagonal - left, 0),
        unmasked_begin=work.last_token + diagonal - left,
        unmasked_end=tl.minimum(work.first_token + diagonal + right + 1, work.k_length),
        end=tl.minimum(work.last_token + diagonal + right + 1, work.k_length),
    )
    first_visible = work.token + diagonal - left
    visible_end = tl.minimum(work.token + diagonal + right + 1, work.k_length)
    if SHAPE.key_ranges and not TRANSPOSED:
        row = work.q_row + tl.minimum(work.token, work.last_token)
        starts, ends = key_ranges.load(options.ranges, work.entry, row)
        starts, ends = _clamp(starts, work.k_length), _clamp(ends, work.k_length)
        first_visible = tl.maximum(first_visible, starts)
        visible_end = tl.minimum(visible_end, ends)
        some = (first_visible < visible_end) & (work.token <= work.last_token)
        end = tl.max(tl.where(some, visible_end, 0))
        key_range = KeyRange(
            begin=tl.min(tl.where(some, first_visible, end)),
            unmasked_begin=tl.maximum(key_range.unmasked_begin, tl.max(starts)),
            unmasked_end=tl.minimum(key_range.unmasked_end, tl.min(ends)),
            end=end,
        )
    generator: tl.tuple = ()
    row_words: tl.tuple = ()
    if SHAPE.dropout:
        generator = dropout.generator_of(options.drop.rng_state, work.sequence)
        stream = dropout.KEY_STREAM if TRANSPOSED else work.head + dropout.FIRST_QUERY_STREAM
        row_words = dropout.words(generator, work.token, stream)
    count = tl.maximum(visible_end - first_visible, 0)
    return key_range, TileMask(
        options, work, work.token + diagonal, generator, row_words, first_visible, count
    )


@triton.jit
def _clamp(positions: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(positions, 0), length)


@triton.jit
def within_hull(query_range: KeyRange, begin: tl.tensor, end: tl.tensor) -> KeyRange:
    """Cuts a key tile's queries to those whose `key_ranges` may reach it. All need the mask."""
    begin = tl.maximum(query_range.begin, begin)
    return KeyRange(begin, begin, begin, tl.minimum(query_range.end, end))


@triton.jit
def visible(
    tile_mask: TileMask, position: Position, TRANSPOSED: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Says which scores of a tile count. Kernels skip this within the unmasked range."""
    column = tl.arange(0, SHAPE.columns)[None, :]
    offset = (position.first_column - tile_mask.first_visible)[:, None]
    if SHAPE.columns <= 32:  # With wider tiles, this makes ptxas spill predicates.
        # Apart from its lane's bits, a thread's column is a constant, which needs no register.
        offset, column = offset + (column & _LANE_BITS), column & ~_LANE_BITS
    offset += column
    # One unsigned comparison tests both bounds.
    seen = offset.to(tl.uint32) < tile_mask.visible_count.to(tl.uint32)[:, None]
    if SHAPE.key_ranges and TRANSPOSED:
        work, key = tile_mask.work, position.row_token[:, None]
        token = tl.minimum(position.first_column + tl.arange(0, SHAPE.columns), work.k_length - 1)
        starts, ends = key_ranges.load(tile_mask.options.ranges, work.entry, work.k_row + token)
        seen &= (key >= starts[None, :]) & (key < ends[None, :])
    return seen


@triton.jit
def kept(
    tile_mask: TileMask, position: Position, TRANSPOSED: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Says which probabilities of a tile dropout keeps. The caller applies `keep_scale`."""
    stream = position.head + dropout.FIRST_QUERY_STREAM if TRANSPOSED else dropout.KEY_STREAM
    columns = position.first_column + tl.arange(0, SHAPE.columns)
    column_words = dropout.words(tile_mask.generator, columns, stream)
    products = tl.mul(tile_mask.row_words[:, None], column_words[None, :], sanitize_overflow=False)
    return products >= tile_mask.options.drop.threshold


@triton.jit
def modify_scores(
    scores: tl.tensor,
    scale: tl.tensor,
    tile_mask: TileMask,
    position: Position,
    TRANSPOSED: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Returns new scores and a new scale, whose product is the logits, and a derivative.

    The derivative is that of the logits with respect to the given `scores * scale`. The scale stays
    apart so that the softmax can fold it into its exponent. `SCALE_FIRST` makes the new scale
    positive even if the given one is not.
    """
    derivative = 1.0
    if SHAPE.softcap:
        softcap = tile_mask.options.softcap
        scores = _tanh(scores * (scale / softcap))
        derivative = 1 - scores * scores
        if SHAPE.alibi:
            scores *= softcap
    elif SCALE_FIRST or SHAPE.alibi:
        scores = scores * scale
    if SHAPE.alibi:
        scores -= _slope_times_distance(tile_mask, position, TRANSPOSED, SHAPE)
    return scores, logit_scale(scale, tile_mask, SCALE_FIRST, SHAPE), derivative


@triton.jit
def _slope_times_distance(
    tile_mask: TileMask, position: Position, TRANSPOSED: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    slopes = tile_mask.options.slopes
    own = slopes.pointer + position.sequence.to(tl.int64) * slopes.sequence_stride
    slope = tl.load(own + position.head.to(tl.int64) * slopes.head_stride)
    if not TRANSPOSED:
        slope = slope[:, None]
    first = (position.first_column - tile_mask.diagonal).to(tl.float32)
    return slope * tl.abs(first[:, None] + tl.arange(0, SHAPE.columns).to(tl.float32)[None, :])


@triton.jit
def logit_scale(
    scale: tl.tensor, tile_mask: TileMask, SCALE_FIRST: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Returns the scale that goes with the scores of `modify_scores`."""
    if SHAPE.softcap and not SHAPE.alibi:
        scale = tile_mask.options.softcap
    elif SCALE_FIRST or SHAPE.alibi:
        scale = tl.full([], 1.0, tl.float32)
    return scale


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Uses exp2, which every backend has. Near 0 that form cancels, so a series takes over."""
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 2**-6, series, 1 - 2 / (tl.exp2(x * (2 * softmax.LOG2_E)) + 1))


@triton.jit
def narrow(key_range: KeyRange, begin: tl.tensor, end: tl.tensor) -> KeyRange:
    """Returns the part [begin, end) of a range that several programs share."""
    return KeyRange(begin, key_range.unmasked_begin, tl.minimum(key_range.unmasked_end, end), end)


@triton.jit
def align_begin(key_range: KeyRange, MULTIPLE: tl.constexpr) -> KeyRange:
    """Moves the start back to a multiple of a power of two. The added keys are masked."""
    begin, unmasked_begin, unmasked_end, end = key_range
    return KeyRange(begin & -MULTIPLE, unmasked_begin, unmasked_end, end)


@triton.jit
def count_tiles(
    key_range: KeyRange, COLUMNS: tl.constexpr, steps_per_tile: tl.tensor
) -> TileCounts:
    """Cuts a range into tiles of `COLUMNS` keys, counted from its beginning."""
    begin, unmasked_begin, unmasked_end, end = key_range
    first_unmasked = tl.cdiv(tl.maximum(unmasked_begin - begin, 0), COLUMNS)
    unmasked = (unmasked_end - begin) // COLUMNS - first_unmasked
    # Each loop pays for filling its pipeline, which a few unmasked tiles don't win back.
    too_few = tl.maximum(unmasked, 0) * steps_per_tile < _FEWEST_UNMASKED_TILES
    unmasked = tl.where(too_few, 0, unmasked)
    masked = tl.cdiv(tl.maximum(end - begin, 0), COLUMNS) - unmasked
    return TileCounts(first_unmasked, unmasked, masked)


@triton.jit
def masked_tile(tiles: TileCounts, index: tl.tensor) -> tl.tensor:
    """Returns the number, within the range, of the `index`th tile that needs a mask."""
    return tl.where(index < tiles.first_unmasked, index, index + tiles.unmasked)
