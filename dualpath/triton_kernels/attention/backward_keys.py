"""dK and dV. A unit is a tile of keys, against one part of the queries of all heads that see it."""

import triton
import triton.language as tl

from dualpath.triton_kernels.attention import gradients, operands
from dualpath.triton_kernels.attention import scheduler as units
from dualpath.triton_kernels.attention.metadata import QUEUES
from dualpath.triton_kernels.attention.operands import (
    load_rows,
    make_operand,
    row_pointers,
    store_rows,
)
from dualpath.triton_kernels.attention.padding import clear_padding


@triton.jit
def _step(
    sums: tl.tuple,
    keys: tl.tuple,
    queries: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    MASKED: tl.constexpr,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Matrices are transposed here: keys by queries."""
    dk, dv = sums
    k, values, seen, scales = keys
    q, dout, lse, deltas, rows_q, entry, q_row, end = queries
    columns = tl.arange(0, SHAPE.columns)
    present = columns < (end - first if MASKED else SHAPE.columns)
    row = q_row + first
    q_rows = operands.consecutive_rows(q, entry, row, head, columns, SHAPE.huge_strides)
    dout_rows = operands.consecutive_rows(dout, entry, row, head, columns, SHAPE.huge_strides)
    place = head.to(tl.int64) * rows_q + row
    tile = operands.load_pieces(q, q_rows, present, SHAPE)
    dout_tile = load_rows(dout, dout_rows, present, 0, SHAPE.width_v, SHAPE.head_dim_v)
    row_lse = tl.load(lse + place + columns, present, 0.0)
    scores = operands.product_of_pieces(k, tile, SHAPE)
    weights, slope = gradients.weights_and_slope(scores, row_lse[None, :], scales, SHAPE)
    if MASKED:
        weights = tl.where(units.visible(seen, first, SHAPE.columns), weights, 0.0)
    if WITH_DV:
        dv = tl.dot(weights.to(dout_tile.dtype), dout_tile, dv)
    if WITH_DK:
        delta = tl.load(deltas + place + columns, present, 0.0)
        dscores = weights * slope * (tl.dot(values, tl.trans(dout_tile)) - delta[None, :])
        dk = gradients.add_to_pieces(dk, dscores, tile, SHAPE)
    return dk, dv


@triton.jit
def _sum_over_queries(
    keys: tl.tuple,
    queries: tl.tuple,
    bounds: tl.tuple,
    first_head: tl.tensor,
    group: tl.tensor,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH_V: tl.constexpr = SHAPE.width_v
    sums = (gradients.zero_pieces(SHAPE), tl.zeros([ROWS, WIDTH_V], tl.float32))
    before, clear, masked = units.count_tiles(bounds, SHAPE.columns, group)
    # Heads and tiles share a loop, so that its pipeline fills only once.
    for step in range(clear * group):
        first = bounds[0] + (before + step // group) * SHAPE.columns
        head = first_head + step % group
        sums = _step(sums, keys, queries, head, first, False, WITH_DK, WITH_DV, SHAPE)
    for step in range(masked * group):
        first = bounds[0] + units.masked_tile(step // group, before, clear) * SHAPE.columns
        head = first_head + step % group
        sums = _step(sums, keys, queries, head, first, True, WITH_DK, WITH_DV, SHAPE)
    return sums


@triton.jit
def _part_of(bounds: tl.tuple, part: tl.tensor, parts: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    begin, clear_begin, clear_end, end = bounds
    share = tl.cdiv(tl.maximum(end - begin, 0), parts * SHAPE.columns) * SHAPE.columns
    begin += part * share
    end = tl.minimum(end, begin + share)
    return begin, clear_begin, tl.minimum(clear_end, end), end


@triton.jit(
    do_not_specialize=[
        *operands.stride_names("q", "k", "v", "dout"),
        *("batch", "dense", "rows_q", "rows_k", "kv_heads", "group"),
        *("bottom_right", "left", "right", "parts", "in_cache"),
    ]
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
) -> None:  # fmt: skip
    UNIT: tl.constexpr = SHAPE.stride_unit
    q = make_operand(q_data, q_entry, q_token, q_head, q_feature, UNIT)
    k = make_operand(k_data, k_entry, k_token, k_head, k_feature, UNIT)
    v = make_operand(v_data, v_entry, v_token, v_head, v_feature, UNIT)
    dout = make_operand(dout_data, dout_entry, dout_token, dout_head, dout_feature, UNIT)
    heads = kv_heads * parts
    dk = operands.contiguous_operand(dk_data, rows_k, heads, SHAPE.head_dim)
    dv = operands.contiguous_operand(dv_data, rows_k, heads, SHAPE.head_dim_v)
    transposed = (batch, dense, rows_k, rows_q, heads, 1, bottom_right, right, left, in_cache)

    for turn in tl.range(QUEUES, disable_licm=True):
        counter, queue_end, position = units.open_queue(workspace, turn)
        unit = units.claim(counter)
        while tl.condition(unit < queue_end, disable_licm=True):
            position, rows, columns, seen, bounds = units.describe(
                workspace, transposed, unit, position, SHAPE.rows, True
            )
            entry, row, _, live = rows
            q_row, head, _ = columns
            kv_head, bounds = head // parts, _part_of(bounds, head % parts, parts, SHAPE)
            k_tile = operands.load_pieces(k, row_pointers(k, entry, row, kv_head), live, SHAPE)
            v_rows = row_pointers(v, entry, row, kv_head)
            values = load_rows(v, v_rows, live, 0, SHAPE.width_v, SHAPE.head_dim_v)
            keys = (k_tile, values, seen, (scale, softcap))
            start = entry.to(tl.int64) * kv_heads * group * rows_q
            queries = (
                q,
                dout,
                lse_in_base_2 + start,
                deltas + start,
                rows_q,
                entry,
                q_row,
                bounds[3],
            )

            # Wide heads take two passes, since registers hold only one of the sums.
            AT_ONCE: tl.constexpr = SHAPE.width + SHAPE.tail_width + SHAPE.width_v <= 256
            dk_sums, dv_sums = _sum_over_queries(
                keys, queries, bounds, kv_head * group, group, AT_ONCE, True, SHAPE
            )
            dv_rows = row_pointers(dv, entry, row, head)
            store_rows(dv, dv_rows, live, dv_sums, SHAPE.width_v, SHAPE.head_dim_v)
            if not AT_ONCE:
                dk_sums = _sum_over_queries(
                    keys, queries, bounds, kv_head * group, group, True, False, SHAPE
                )[0]
            unit = units.claim(counter)
            dk_rows = row_pointers(dk, entry, row, head)
            gradients.store_pieces(dk, dk_rows, live, dk_sums, scale, SHAPE)

    all_rows, no_lse = rows_k * tl.where(dense != 0, batch, 1), (deltas, 0, 0, 0)
    clear_padding(workspace, batch, dk, no_lse, all_rows, rows_k, heads, 1, 0, SHAPE.head_dim)
    clear_padding(workspace, batch, dv, no_lse, all_rows, rows_k, heads, 1, 0, SHAPE.head_dim_v)
