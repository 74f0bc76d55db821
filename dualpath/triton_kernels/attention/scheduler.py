"""From a claimed unit to its rows, and to the columns that they see.

A tile's rows are (token, query head) pairs of one KV head, heads fastest. The kernel for dK and dV
passes the problem transposed: its rows are keys and its columns queries.
"""

import triton
import triton.language as tl

from dualpath.triton_kernels.attention.metadata import (
    FIRST_SPLIT,
    K_LENGTH,
    K_START,
    MEMORY_BLOCKS_IN_8,
    NEXT_WORK_TILE,
    Q_LENGTH,
    Q_START,
    QUEUE_END,
    QUEUE_FIRST,
    SPLITS,
    locate,
    span_of,
)

_FEWEST_CLEAR_TILES = tl.constexpr(4)


@triton.jit
def open_queue(workspace: tl.tensor, turn: tl.tensor) -> tl.tuple:
    """(claim counter, one past the last unit, first position) of this program's `turn`th queue."""
    words = workspace + ((tl.program_id(0) % 8 < MEMORY_BLOCKS_IN_8).to(tl.int32) ^ turn)
    return words + NEXT_WORK_TILE, tl.load(words + QUEUE_END), tl.load(words + QUEUE_FIRST)


@triton.jit
def claim(counter: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit
def _tile_and_head(
    units_after: tl.tensor, tiles: tl.tensor, section: tl.tensor, kv_heads: tl.tensor
) -> tl.tuple:
    """Heads go in sections whose K and V fit L2, and a section's last rows go first."""
    section = tl.minimum(tl.maximum(section, 1), kv_heads)
    first_head = units_after // (section * tiles) * section
    heads = tl.minimum(section, kv_heads - first_head)
    in_section = units_after - first_head * tiles
    return in_section // heads, first_head + in_section % heads


@triton.jit
def describe(
    workspace: tl.tensor,
    problem: tl.tuple,
    unit: tl.tensor,
    position: tl.tensor,
    ROWS: tl.constexpr,
    FIRST_ROWS_FIRST: tl.constexpr,
) -> tl.tuple:
    """(position, rows, columns, seen, bounds) of a unit in a launch that splits nothing."""
    position, sequence, units_after = locate(workspace, problem[0], unit, position)
    rows, columns, seen, bounds = _describe(
        workspace, problem, sequence, units_after, ROWS, FIRST_ROWS_FIRST
    )
    return position, rows, columns, seen, bounds


@triton.jit
def describe_piece(
    workspace: tl.tensor,
    problem: tl.tuple,
    unit: tl.tensor,
    position: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """As `describe`, followed by the `piece` of `pieces`. The bounds are the whole unit's."""
    position, sequence, after = locate(workspace, problem[0], unit, position)
    span, kv_heads = span_of(workspace, sequence), problem[4]
    splits, first_piece = tl.load(span + SPLITS), tl.load(span + FIRST_SPLIT)
    units_after = after // splits
    rows, columns, seen, bounds = _describe(workspace, problem, sequence, units_after, ROWS, False)
    first_piece += (kv_heads - 1 - units_after) * splits
    piece = (first_piece, (units_after + 1) * splits - 1 - after, splits)
    return position, rows, columns, seen, bounds, piece


@triton.jit
def rows_of_first_tile(
    workspace: tl.tensor, problem: tl.tuple, columns: tl.tuple, pair: tl.tensor
) -> tl.tuple:
    """The `rows` at the places `pair` in a sequence's first tile."""
    _, kv_head, sequence = columns
    span, entry, group = span_of(workspace, sequence), problem[1] * sequence, problem[5]
    q_row, token = tl.load(span + Q_START) - entry * problem[2], pair // group
    return entry, q_row + token, kv_head * group + pair % group, token < tl.load(span + Q_LENGTH)


@triton.jit
def _describe(
    workspace: tl.tensor,
    problem: tl.tuple,
    sequence: tl.tensor,
    units_after: tl.tensor,
    ROWS: tl.constexpr,
    FIRST_ROWS_FIRST: tl.constexpr,
) -> tl.tuple:
    """(rows, columns, seen, bounds).

    `rows` is (entry, row, head, live) and `columns` (first row, KV head, sequence). A row sees
    `seen[1]` columns from `seen[0]` on. `bounds` is (begin, clear begin, clear end, end): some row
    sees each column from begin to end, and all see the clear ones.
    """
    _, dense, rows_q, rows_k, kv_heads, group, bottom_right, left, right, in_cache = problem
    span = span_of(workspace, sequence)
    entry = dense * sequence
    q_row, q_length = tl.load(span + Q_START) - entry * rows_q, tl.load(span + Q_LENGTH)
    k_row, k_length = tl.load(span + K_START) - entry * rows_k, tl.load(span + K_LENGTH)
    tiles = tl.cdiv(q_length.to(tl.int64) * group, ROWS).to(tl.int32)
    tile, kv_head = _tile_and_head(units_after, tiles, in_cache // (k_length + 1), kv_heads)
    if FIRST_ROWS_FIRST:
        tile = tiles - 1 - tile

    first_pair = tile.to(tl.int64) * ROWS
    first_token = (first_pair // group).to(tl.int32)
    skipped_heads = (first_pair % group).to(tl.int32)
    last_token = tl.minimum(first_token + (skipped_heads + ROWS - 1) // group, q_length - 1)
    pair = skipped_heads + tl.arange(0, ROWS)
    token, head = first_token + pair // group, kv_head * group + pair % group

    shift = bottom_right * (k_length - q_length)
    bounds = (
        tl.maximum(first_token + shift - left, 0),
        last_token + shift - left,
        tl.minimum(first_token + shift + right + 1, k_length),
        tl.minimum(last_token + shift + right + 1, k_length),
    )
    first_seen = token + shift - left
    seen = first_seen, tl.maximum(tl.minimum(token + shift + right + 1, k_length) - first_seen, 0)
    return (entry, q_row + token, head, token < q_length), (k_row, kv_head, sequence), seen, bounds


@triton.jit
def count_tiles(bounds: tl.tuple, COLUMNS: tl.constexpr, repeats: tl.tensor) -> tl.tuple:
    """(tiles before the clear ones, clear tiles, tiles that need a mask)."""
    begin, clear_begin, clear_end, end = bounds
    before = tl.cdiv(tl.maximum(clear_begin - begin, 0), COLUMNS)
    clear = (clear_end - begin) // COLUMNS - before
    # Each loop pays for filling its pipeline, which a few unmasked tiles don't win back.
    clear = tl.where(tl.maximum(clear, 0) * repeats < _FEWEST_CLEAR_TILES, 0, clear)
    return before, clear, tl.cdiv(tl.maximum(end - begin, 0), COLUMNS) - clear


@triton.jit
def masked_tile(count: tl.tensor, before: tl.tensor, clear: tl.tensor) -> tl.tensor:
    return tl.where(count < before, count, count + clear)


@triton.jit
def visible(seen: tl.tuple, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    # Unsigned, one comparison tests both bounds.
    offset = (tl.arange(0, COLUMNS)[None, :] + (first - seen[0])[:, None]).to(tl.uint32)
    return offset < seen[1].to(tl.uint32)[:, None]
