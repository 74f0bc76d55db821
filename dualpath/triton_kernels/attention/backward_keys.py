"""Computes dK and dV on the transposed problem, so scores here are keys by queries.

A work tile is a tile of keys, against one of `parts` runs of the queries that see it, over all the
query heads of its KV head. To the scheduler and in the outputs, each part is a head of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.triton_kernels.attention import gradients, key_ranges, mask, operands, scheduler
from dualpath.triton_kernels.attention.metadata import QUEUES
from dualpath.triton_kernels.attention.operands import (
    HeadChunks,
    Operand,
    consecutive_rows,
    load_rows,
    make_operand,
    row_pointers,
    store_rows,
)
from dualpath.triton_kernels.attention.padding import clear_padding
from dualpath.triton_kernels.attention.work_tile import WorkTile


class Inputs(NamedTuple):
    """What the loop over a work tile's queries reads."""

    k_tile: HeadChunks
    v_tile: tl.tensor
    q: Operand
    dout: Operand
    lse_log2: tl.tensor  # This and `deltas` point to the batch entry's (head, token) values.
    deltas: tl.tensor
    rows_q: tl.tensor
    scale: tl.tensor


class Accumulators(NamedTuple):
    dk: HeadChunks
    dv: tl.tensor


@triton.jit
def _step(
    acc: Accumulators,
    inputs: Inputs,
    work: WorkTile,
    tile_mask: mask.TileMask,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
    SHAPE: tl.constexpr,
) -> Accumulators:
    """Adds one head's tile of queries that starts at `first` to dK, dV or both."""
    dk, dv = acc
    q, dout, entry = inputs.q, inputs.dout, work.entry
    columns = tl.arange(0, SHAPE.columns)
    present = columns < (end - first if MASKED else SHAPE.columns)
    row = work.k_row + first  # The transposed problem's keys are the queries.
    q_rows = consecutive_rows(q, entry, row, head, columns, SHAPE.huge_strides)
    dout_rows = consecutive_rows(dout, entry, row, head, columns, SHAPE.huge_strides)
    offset = head.to(tl.int64) * inputs.rows_q + row
    q_tile = operands.load_chunks(q, q_rows, present, SHAPE)
    dout_tile = load_rows(dout, dout_rows, present, 0, SHAPE.width_v, SHAPE.head_dim_v)
    lse_log2 = tl.load(inputs.lse_log2 + offset + columns, present, 0.0)
    scores = operands.scores_of(inputs.k_tile, q_tile, SHAPE)
    position = mask.Position(work.sequence, head, work.token, first)
    p, derivative = gradients.probabilities(
        scores, lse_log2[None, :], inputs.scale, tile_mask, position, True, SHAPE
    )
    if MASKED:
        p = tl.where(mask.visible(tile_mask, position, True, SHAPE), p, 0.0)
    kept_p = p
    if SHAPE.dropout:
        kept = mask.kept(tile_mask, position, True, SHAPE)
        kept_p = tl.where(kept, p, 0.0)
    if WITH_DV:
        dv = tl.dot(kept_p.to(dout_tile.dtype), dout_tile, dv)
    if WITH_DK:
        delta = tl.load(inputs.deltas + offset + columns, present, 0.0)
        dp = tl.dot(inputs.v_tile, tl.trans(dout_tile))
        if SHAPE.dropout:
            dp = tl.where(kept, dp * tile_mask.options.drop.keep_scale, 0.0)
        ds = p * derivative * (dp - delta[None, :])
        dk = gradients.accumulate(dk, ds, q_tile, SHAPE)
    return Accumulators(dk, dv)


@triton.jit
def _mainloop(
    inputs: Inputs,
    work: WorkTile,
    tile_mask: mask.TileMask,
    query_range: mask.KeyRange,
    first_head: tl.tensor,
    group: tl.tensor,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
    SHAPE: tl.constexpr,
) -> Accumulators:
    """Runs the query tiles that need no mask, and then those on either side of them."""
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH_V: tl.constexpr = SHAPE.width_v
    acc = Accumulators(gradients.zero_chunks(SHAPE), tl.zeros([ROWS, WIDTH_V], tl.float32))
    begin, end = query_range.begin, query_range.end
    tiles = mask.count_tiles(query_range, SHAPE.columns, group)
    # Heads and tiles share a loop, so that its pipeline fills only once.
    for step in range(tiles.unmasked * group):
        first = begin + (tiles.first_unmasked + step // group) * SHAPE.columns
        head = first_head + step % group
        acc = _step(acc, inputs, work, tile_mask, head, first, end, False, WITH_DK, WITH_DV, SHAPE)
    for step in range(tiles.masked * group):
        first = begin + mask.masked_tile(tiles, step // group) * SHAPE.columns
        head = first_head + step % group
        acc = _step(acc, inputs, work, tile_mask, head, first, end, True, WITH_DK, WITH_DV, SHAPE)
    return acc


@triton.jit
def _own_queries(
    query_range: mask.KeyRange, part: tl.tensor, parts: tl.tensor, COLUMNS: tl.constexpr
) -> mask.KeyRange:
    """Cuts the range of queries to this part's share, which is a whole number of tiles."""
    begin, end = query_range.begin, query_range.end
    share = tl.cdiv(tl.maximum(end - begin, 0), parts * COLUMNS) * COLUMNS
    begin += part * share
    return mask.narrow(query_range, begin, tl.minimum(end, begin + share))


@triton.jit(
    do_not_specialize=[
        *operands.stride_names("q", "k", "v", "dout"),
        *("batch", "dense", "rows_q", "rows_k", "kv_heads", "group"),
        *mask.OPTION_NUMBERS,
        *("parts", "in_cache"),
    ],
    do_not_specialize_on_alignment=mask.OPTION_TENSORS,
)
def attention_backward_keys(
    workspace: tl.tensor,
    q_data: tl.tensor, q_entry: tl.int64, q_token: tl.int64, q_head: tl.int64, q_feature: tl.tensor,
    k_data: tl.tensor, k_entry: tl.int64, k_token: tl.int64, k_head: tl.int64, k_feature: tl.tensor,
    v_data: tl.tensor, v_entry: tl.int64, v_token: tl.int64, v_head: tl.int64, v_feature: tl.tensor,
    dout_data: tl.tensor, dout_entry: tl.int64, dout_token: tl.int64, dout_head: tl.int64,
    dout_feature: tl.tensor,
    dk_data: tl.tensor, dv_data: tl.tensor, lse_in_base_2: tl.tensor, deltas: tl.tensor,
    batch: tl.int32, dense: tl.int32, rows_q: tl.int32, rows_k: tl.int32,
    kv_heads: tl.int32, group: tl.int32,
    bottom_right: tl.int32, left: tl.int32, right: tl.int32, scale: tl.float32, softcap: tl.float32,
    parts: tl.int32, in_cache: tl.int32,
    SHAPE: tl.constexpr,
    ranges: tl.tensor = None, ranges_entry: tl.tensor = None, ranges_token: tl.tensor = None,
    ranges_end: tl.tensor = None,
    slopes: tl.tensor = None, slopes_sequence: tl.tensor = None, slopes_head: tl.tensor = None,
    rng_state: tl.tensor = None, threshold: tl.tensor = None, keep_scale: tl.tensor = None,
    hulls: tl.tensor = None,
) -> None:  # fmt: skip
    UNIT: tl.constexpr = SHAPE.stride_unit
    q = make_operand(q_data, q_entry, q_token, q_head, q_feature, UNIT)
    k = make_operand(k_data, k_entry, k_token, k_head, k_feature, UNIT)
    v = make_operand(v_data, v_entry, v_token, v_head, v_feature, UNIT)
    dout = make_operand(dout_data, dout_entry, dout_token, dout_head, dout_feature, UNIT)
    heads = kv_heads * parts
    dk = operands.contiguous_operand(dk_data, rows_k, heads, SHAPE.head_dim)
    dv = operands.contiguous_operand(dv_data, rows_k, heads, SHAPE.head_dim_v)
    options = mask.make_options(
        mask.Window(bottom_right, left, right), softcap, ranges, ranges_entry, ranges_token,
        ranges_end, slopes, slopes_sequence, slopes_head, rng_state, threshold, keep_scale,
    )  # fmt: skip
    transposed = scheduler.Problem(batch, dense, rows_k, rows_q, heads, 1, in_cache, options)

    for turn in tl.range(QUEUES, disable_licm=True):
        counter, queue_end, cursor = scheduler.open_queue(workspace, turn)
        claimed = scheduler.claim(counter)
        while tl.condition(claimed < queue_end, disable_licm=True):
            cursor, work, rows, query_range, tile_mask = scheduler.find_tile(
                workspace, transposed, claimed, cursor, True, SHAPE
            )
            if SHAPE.key_ranges:
                first, end = key_ranges.queries_of(hulls, work, rows_k, SHAPE.rows)
                query_range = mask.within_hull(query_range, first, end)
            entry, row, _, live = rows
            out_head = work.kv_head
            kv_head = out_head // parts
            query_range = _own_queries(query_range, out_head % parts, parts, SHAPE.columns)
            k_tile = operands.load_chunks(k, row_pointers(k, entry, row, kv_head), live, SHAPE)
            v_rows = row_pointers(v, entry, row, kv_head)
            v_tile = load_rows(v, v_rows, live, 0, SHAPE.width_v, SHAPE.head_dim_v)
            start = entry.to(tl.int64) * kv_heads * group * rows_q
            inputs = Inputs(
                k_tile, v_tile, q, dout, lse_in_base_2 + start, deltas + start, rows_q, scale
            )

            # Wide heads take two passes, since registers hold only one of the accumulators.
            ONE_PASS: tl.constexpr = SHAPE.width + SHAPE.tail_width + SHAPE.width_v <= 256
            first_head = kv_head * group
            acc = _mainloop(
                inputs, work, tile_mask, query_range, first_head, group, ONE_PASS, True, SHAPE
            )
            dv_rows = row_pointers(dv, entry, row, out_head)
            dv_tile = acc.dv * keep_scale if SHAPE.dropout else acc.dv
            store_rows(dv, dv_rows, live, dv_tile, SHAPE.width_v, SHAPE.head_dim_v)
            if not ONE_PASS:
                acc = _mainloop(
                    inputs, work, tile_mask, query_range, first_head, group, True, False, SHAPE
                )
            claimed = scheduler.claim(counter)
            dk_rows = row_pointers(dk, entry, row, out_head)
            gradients.store_chunks(dk, dk_rows, live, acc.dk, scale, SHAPE)

    all_rows, no_lse = rows_k * tl.where(dense != 0, batch, 1), Operand(deltas, 0, 0, 0)
    clear_padding(workspace, batch, dk, no_lse, all_rows, rows_k, heads, 1, 0, SHAPE.head_dim)
    clear_padding(workspace, batch, dv, no_lse, all_rows, rows_k, heads, 1, 0, SHAPE.head_dim_v)
