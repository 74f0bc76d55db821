"""Computes dQ, and the per-row terms that the kernel for dK and dV needs.

The work tiles are the forward pass's. Each gradient has one writer, so this path needs no atomics
and is always deterministic.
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
)
from dualpath.triton_kernels.attention.padding import clear_padding
from dualpath.triton_kernels.attention.work_tile import WorkTile


class Inputs(NamedTuple):
    """What the loop over a work tile's keys reads."""

    q_tile: HeadChunks
    dout_tile: tl.tensor
    lse_log2: tl.tensor
    delta: tl.tensor  # Each row's `dout . out - dlse`.
    k: Operand
    v: Operand
    scale: tl.tensor


@triton.jit
def _step(
    dq_acc: HeadChunks,
    inputs: Inputs,
    work: WorkTile,
    tile_mask: mask.TileMask,
    first: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> HeadChunks:
    """Adds the tile of keys that starts at `first` to dQ."""
    k, v, entry, kv_head = inputs.k, inputs.v, work.entry, work.kv_head
    columns = tl.arange(0, SHAPE.columns)
    present = columns < (end - first if MASKED else SHAPE.columns)
    row = work.k_row + first
    k_rows = consecutive_rows(k, entry, row, kv_head, columns, SHAPE.huge_strides)
    v_rows = consecutive_rows(v, entry, row, kv_head, columns, SHAPE.huge_strides)
    k_tile = operands.load_chunks(k, k_rows, present, SHAPE)
    v_tile = load_rows(v, v_rows, present, 0, SHAPE.width_v, SHAPE.head_dim_v)
    scores = operands.scores_of(inputs.q_tile, k_tile, SHAPE)
    dp = tl.dot(inputs.dout_tile, tl.trans(v_tile))
    position = mask.Position(work.sequence, work.head, work.token, first)
    p, derivative = gradients.probabilities(
        scores, inputs.lse_log2[:, None], inputs.scale, tile_mask, position, False, SHAPE
    )
    if MASKED:
        p = tl.where(mask.visible(tile_mask, position, False, SHAPE), p, 0.0)
    if SHAPE.dropout:
        kept = mask.kept(tile_mask, position, False, SHAPE)
        dp = tl.where(kept, dp * tile_mask.options.drop.keep_scale, 0.0)
    ds = p * derivative * (dp - inputs.delta[:, None])
    return gradients.accumulate(dq_acc, ds, k_tile, SHAPE)


@triton.jit(
    do_not_specialize=[
        *operands.stride_names("q", "k", "v", "dout", "out", "lse", "dlse"),
        *("batch", "dense", "rows_q", "rows_k", "kv_heads", "group"),
        *mask.OPTION_NUMBERS,
        *("has_dlse", "in_cache"),
    ],
    do_not_specialize_on_alignment=["lse_data", "dlse_data", *mask.OPTION_TENSORS],
)
def attention_backward_queries(
    workspace: tl.tensor,
    q_data: tl.tensor, q_entry: tl.int64, q_token: tl.int64, q_head: tl.int64, q_feature: tl.tensor,
    k_data: tl.tensor, k_entry: tl.int64, k_token: tl.int64, k_head: tl.int64, k_feature: tl.tensor,
    v_data: tl.tensor, v_entry: tl.int64, v_token: tl.int64, v_head: tl.int64, v_feature: tl.tensor,
    dout_data: tl.tensor, dout_entry: tl.int64, dout_token: tl.int64, dout_head: tl.int64,
    dout_feature: tl.tensor,
    out_data: tl.tensor, out_entry: tl.int64, out_token: tl.int64, out_head: tl.int64,
    out_feature: tl.tensor,
    lse_data: tl.tensor, lse_entry: tl.int64, lse_token: tl.int64, lse_head: tl.int64,
    dlse_data: tl.tensor, dlse_entry: tl.int64, dlse_token: tl.int64, dlse_head: tl.int64,
    dq_data: tl.tensor, lse_in_base_2: tl.tensor, deltas: tl.tensor,
    batch: tl.int32, dense: tl.int32, rows_q: tl.int32, rows_k: tl.int32,
    kv_heads: tl.int32, group: tl.int32,
    bottom_right: tl.int32, left: tl.int32, right: tl.int32, scale: tl.float32, softcap: tl.float32,
    has_dlse: tl.int32, in_cache: tl.int32,
    SHAPE: tl.constexpr,
    ranges: tl.tensor = None, ranges_entry: tl.tensor = None, ranges_token: tl.tensor = None,
    ranges_end: tl.tensor = None,
    slopes: tl.tensor = None, slopes_sequence: tl.tensor = None, slopes_head: tl.tensor = None,
    rng_state: tl.tensor = None, threshold: tl.tensor = None, keep_scale: tl.tensor = None,
    hulls: tl.tensor = None, TILE_KEYS: tl.constexpr = None,
) -> None:  # fmt: skip
    UNIT: tl.constexpr = SHAPE.stride_unit
    q = make_operand(q_data, q_entry, q_token, q_head, q_feature, UNIT)
    k = make_operand(k_data, k_entry, k_token, k_head, k_feature, UNIT)
    v = make_operand(v_data, v_entry, v_token, v_head, v_feature, UNIT)
    dout = make_operand(dout_data, dout_entry, dout_token, dout_head, dout_feature, UNIT)
    out = make_operand(out_data, out_entry, out_token, out_head, out_feature, UNIT)
    lse = Operand(lse_data, lse_entry, lse_token, lse_head)
    dlse = Operand(dlse_data, dlse_entry, dlse_token, dlse_head)
    heads = kv_heads * group
    dq = operands.contiguous_operand(dq_data, rows_q, heads, SHAPE.head_dim)
    options = mask.make_options(
        mask.Window(bottom_right, left, right), softcap, ranges, ranges_entry, ranges_token,
        ranges_end, slopes, slopes_sequence, slopes_head, rng_state, threshold, keep_scale,
    )  # fmt: skip
    problem = scheduler.Problem(batch, dense, rows_q, rows_k, kv_heads, group, in_cache, options)

    for turn in tl.range(QUEUES, disable_licm=True):
        counter, queue_end, cursor = scheduler.open_queue(workspace, turn)
        claimed = scheduler.claim(counter)
        while tl.condition(claimed < queue_end, disable_licm=True):
            cursor, work, rows, key_range, tile_mask = scheduler.find_tile(
                workspace, problem, claimed, cursor, False, SHAPE
            )
            if SHAPE.key_ranges:  # noqa: SIM102 - only one test is constant
                if work.kv_head == 0:
                    key_ranges.record_queries(
                        hulls, work, rows_k, key_range.begin, key_range.end, TILE_KEYS
                    )
            entry, row, head, live = rows
            dout_rows = row_pointers(dout, entry, row, head)
            out_rows = row_pointers(out, entry, row, head)
            dout_tile = load_rows(dout, dout_rows, live, 0, SHAPE.width_v, SHAPE.head_dim_v)
            out_tile = load_rows(out, out_rows, live, 0, SHAPE.width_v, SHAPE.head_dim_v)
            delta = tl.sum(dout_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
            if has_dlse != 0:
                delta -= tl.load(row_pointers(dlse, entry, row, head), live, 0.0)
            lse_log2 = gradients.lowered_lse_log2(
                tl.load(row_pointers(lse, entry, row, head), live, 0.0)
            )
            offset = (entry.to(tl.int64) * heads + head) * rows_q + row
            tl.store(lse_in_base_2 + offset, lse_log2, live)
            tl.store(deltas + offset, delta, live)

            q_tile = operands.load_chunks(q, row_pointers(q, entry, row, head), live, SHAPE)
            inputs = Inputs(q_tile, dout_tile, lse_log2, delta, k, v, scale)
            tiles = mask.count_tiles(key_range, SHAPE.columns, 1)
            dq_acc = gradients.zero_chunks(SHAPE)
            for tile in range(tiles.first_unmasked, tiles.first_unmasked + tiles.unmasked):
                first = key_range.begin + tile * SHAPE.columns
                dq_acc = _step(dq_acc, inputs, work, tile_mask, first, key_range.end, False, SHAPE)
            for index in range(tiles.masked):
                first = key_range.begin + mask.masked_tile(tiles, index) * SHAPE.columns
                dq_acc = _step(dq_acc, inputs, work, tile_mask, first, key_range.end, True, SHAPE)
            claimed = scheduler.claim(counter)
            dq_rows = row_pointers(dq, entry, row, head)
            gradients.store_chunks(dq, dq_rows, live, dq_acc, scale, SHAPE)

    all_rows = rows_q * tl.where(dense != 0, batch, 1)
    clear_padding(workspace, batch, dq, lse, all_rows, rows_q, heads, 1, 0, SHAPE.head_dim)
