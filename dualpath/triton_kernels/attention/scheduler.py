"""The tile scheduler: programs claim work tiles by number, and look up where each one lies."""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.triton_kernels.attention import mask
from dualpath.triton_kernels.attention.division import carried, quotient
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
from dualpath.triton_kernels.attention.split_kv import Split
from dualpath.triton_kernels.attention.work_tile import Rows, WorkTile


class Problem(NamedTuple):
    """A call's sizes and mask. The kernel for dK and dV swaps the sizes of queries and keys."""

    batch: tl.tensor
    dense: tl.tensor  # 1 if the tensors have a batch axis, and 0 if they are packed.
    rows_q: tl.tensor  # The extent of Q's token axis.
    rows_k: tl.tensor
    kv_heads: tl.tensor
    group: tl.tensor  # Query heads per KV head.
    rows_in_cache: tl.tensor  # How many rows of K and V can be in use at once and stay in L2.
    mask_options: mask.Options


@triton.jit
def open_queue(workspace: tl.tensor, turn: tl.tensor) -> tl.tuple:
    """Returns the claim counter, the end and the first cursor of this program's `turn`th queue.

    A cursor is an index into the sorted sequences, from which the next look-up searches forward.
    """
    words = workspace + ((tl.program_id(0) % 8 < MEMORY_BLOCKS_IN_8).to(tl.int32) ^ turn)
    return words + NEXT_WORK_TILE, tl.load(words + QUEUE_END), tl.load(words + QUEUE_FIRST)


@triton.jit
def claim(counter: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit
def find_tile(
    workspace: tl.tensor,
    problem: Problem,
    claimed: tl.tensor,
    cursor: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, WorkTile, Rows, mask.KeyRange, mask.TileMask]:
    """Returns the new cursor and the claimed work tile with its mask, if there are no KV splits."""
    cursor, sequence, tiles_after = locate(workspace, problem.batch, claimed, cursor)
    work, rows, key_range, tile_mask = _work_tile(
        workspace, problem, sequence, tiles_after, TRANSPOSED, SHAPE
    )
    return cursor, work, rows, key_range, tile_mask


@triton.jit
def find_split(
    workspace: tl.tensor,
    problem: Problem,
    claimed: tl.tensor,
    cursor: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, WorkTile, Rows, mask.KeyRange, mask.TileMask, Split]:
    """Returns what `find_tile` does, and the claimed KV split. The key range is not yet split."""
    cursor, sequence, splits_after = locate(workspace, problem.batch, claimed, cursor)
    span = span_of(workspace, sequence)
    splits, first_split = tl.load(span + SPLITS), tl.load(span + FIRST_SPLIT)
    tiles_after = quotient(splits_after, splits)
    work, rows, key_range, tile_mask = _work_tile(
        workspace, problem, sequence, tiles_after, False, SHAPE
    )
    first_split += (problem.kv_heads - 1 - tiles_after) * splits
    split = Split(first_split, (tiles_after + 1) * splits - 1 - splits_after, splits)
    return cursor, work, rows, key_range, tile_mask, split


@triton.jit
def _tokens_and_heads(
    first_token: tl.tensor, kv_head: tl.tensor, skipped_heads: tl.tensor, group: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    row = tl.arange(0, SHAPE.rows)
    tokens = carried(skipped_heads, row, group)
    return first_token + tokens, (kv_head - tokens) * group + skipped_heads + row


@triton.jit
def rows_again(work: WorkTile, group: tl.tensor, later: tl.tensor, SHAPE: tl.constexpr) -> Rows:
    """Works out a tile's rows after the non-negative `later`, so no register holds them before."""
    skipped_heads = work.skipped_heads + (later >> 31)
    token, head = _tokens_and_heads(work.first_token, work.kv_head, skipped_heads, group, SHAPE)
    return Rows(work.entry, work.q_row + token, head, token < work.q_length)


@triton.jit
def rows_of_first_tile(
    workspace: tl.tensor, problem: Problem, work: WorkTile, tile_row: tl.tensor
) -> Rows:
    """Returns the rows `tile_row` of a work tile that is the first of its sequence and KV head."""
    span, entry = span_of(workspace, work.sequence), problem.dense * work.sequence
    q_row, token = tl.load(span + Q_START) - entry * problem.rows_q, tile_row // problem.group
    return Rows(
        entry=entry,
        row=q_row + token,
        head=work.kv_head * problem.group + tile_row % problem.group,
        live=token < tl.load(span + Q_LENGTH),
    )


@triton.jit
def _tile_and_head(
    tiles_after: tl.tensor, tiles_per_head: tl.tensor, section: tl.tensor, kv_heads: tl.tensor
) -> tl.tuple:
    """Heads run in sections whose K and V fit L2, and a section's last rows run first."""
    section = tl.minimum(tl.maximum(section, 1), kv_heads)
    first_head = quotient(tiles_after, section * tiles_per_head) * section
    heads = tl.minimum(section, kv_heads - first_head)
    in_section = tiles_after - first_head * tiles_per_head
    tile = quotient(in_section, heads)
    return tile, first_head + in_section - tile * heads


@triton.jit
def _work_tile(
    workspace: tl.tensor,
    problem: Problem,
    sequence: tl.tensor,
    tiles_after: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[WorkTile, Rows, mask.KeyRange, mask.TileMask]:
    """Describes the work tile that `tiles_after` others of its sequence follow."""
    ROWS: tl.constexpr = SHAPE.rows
    span, group = span_of(workspace, sequence), problem.group
    entry = problem.dense * sequence
    q_row, q_length = tl.load(span + Q_START) - entry * problem.rows_q, tl.load(span + Q_LENGTH)
    k_row, k_length = tl.load(span + K_START) - entry * problem.rows_k, tl.load(span + K_LENGTH)
    tiles_per_head = tl.cdiv(q_length.to(tl.int64) * group, ROWS).to(tl.int32)
    section = quotient(problem.rows_in_cache, k_length + 1)
    tile, kv_head = _tile_and_head(tiles_after, tiles_per_head, section, problem.kv_heads)
    if TRANSPOSED:  # Under a causal mask, the first keys have the most work, so they run first.
        tile = tiles_per_head - 1 - tile

    first_pair = tile.to(tl.int64) * ROWS
    first_token = quotient(first_pair, group)
    skipped_heads = (first_pair - first_token.to(tl.int64) * group).to(tl.int32)
    last_token = first_token + carried(skipped_heads, ROWS - 1, group)
    last_token = tl.minimum(last_token, q_length - 1)
    token, head = _tokens_and_heads(first_token, kv_head, skipped_heads, group, SHAPE)
    work = WorkTile(
        sequence=sequence,
        entry=entry,
        q_row=q_row,
        q_length=q_length,
        k_row=k_row,
        k_length=k_length,
        kv_head=kv_head,
        head=head,
        token=token,
        first_token=first_token,
        last_token=last_token,
        skipped_heads=skipped_heads,
    )
    key_range, tile_mask = mask.for_tile(problem.mask_options, work, TRANSPOSED, SHAPE)
    return work, Rows(entry, q_row + token, head, token < q_length), key_range, tile_mask
