"""dQ, and the per-row terms that the kernel for dK and dV needs. Units are the forward pass's.

Each gradient has one writer, so this path needs no atomics and is always deterministic.
"""

import triton
import triton.language as tl

from dualpath.triton_kernels.attention import gradients, operands, softmax
from dualpath.triton_kernels.attention import scheduler as units
from dualpath.triton_kernels.attention.metadata import QUEUES
from dualpath.triton_kernels.attention.operands import load_rows, make_operand, row_pointers
from dualpath.triton_kernels.attention.padding import clear_padding


@triton.jit
def _step(
    dq: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    seen: tl.tuple,
    scales: tl.tuple,
    first: tl.tensor,
    MASKED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    q, dout, lse, delta = queries
    k, v, entry, k_row, kv_head, end = keys
    columns = tl.arange(0, SHAPE.columns)
    present = columns < (end - first if MASKED else SHAPE.columns)
    k_rows = operands.consecutive_rows(
        k, entry, k_row + first, kv_head, columns, SHAPE.huge_strides
    )
    v_rows = operands.consecutive_rows(
        v, entry, k_row + first, kv_head, columns, SHAPE.huge_strides
    )
    tile = operands.load_pieces(k, k_rows, present, SHAPE)
    values = load_rows(v, v_rows, present, 0, SHAPE.width_v, SHAPE.head_dim_v)
    scores = operands.product_of_pieces(q, tile, SHAPE)
    dweights = tl.dot(dout, tl.trans(values))
    weights, slope = gradients.weights_and_slope(scores, lse[:, None], scales, SHAPE)
    if MASKED:
        weights = tl.where(units.visible(seen, first, SHAPE.columns), weights, 0.0)
    return gradients.add_to_pieces(dq, weights * slope * (dweights - delta[:, None]), tile, SHAPE)


@triton.jit(
    do_not_specialize=[
        *operands.stride_names("q", "k", "v", "dout", "out", "lse", "dlse"),
        *("batch", "dense", "rows_q", "rows_k", "kv_heads", "group"),
        *("bottom_right", "left", "right", "has_dlse", "in_cache"),
    ],
    do_not_specialize_on_alignment=["lse_data", "dlse_data"],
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
) -> None:  # fmt: skip
    UNIT: tl.constexpr = SHAPE.stride_unit
    q = make_operand(q_data, q_entry, q_token, q_head, q_feature, UNIT)
    k = make_operand(k_data, k_entry, k_token, k_head, k_feature, UNIT)
    v = make_operand(v_data, v_entry, v_token, v_head, v_feature, UNIT)
    dout = make_operand(dout_data, dout_entry, dout_token, dout_head, dout_feature, UNIT)
    out = make_operand(out_data, out_entry, out_token, out_head, out_feature, UNIT)
    lse = (lse_data, lse_entry, lse_token, lse_head)
    dlse = (dlse_data, dlse_entry, dlse_token, dlse_head)
    heads = kv_heads * group
    dq = operands.contiguous_operand(dq_data, rows_q, heads, SHAPE.head_dim)
    problem = (batch, dense, rows_q, rows_k, kv_heads, group, bottom_right, left, right, in_cache)

    for turn in tl.range(QUEUES, disable_licm=True):
        counter, queue_end, position = units.open_queue(workspace, turn)
        unit = units.claim(counter)
        while tl.condition(unit < queue_end, disable_licm=True):
            position, rows, columns, seen, bounds = units.describe(
                workspace, problem, unit, position, SHAPE.rows, False
            )
            entry, row, head, live = rows
            dout_rows, out_rows = (
                row_pointers(dout, entry, row, head),
                row_pointers(out, entry, row, head),
            )
            dout_tile = load_rows(dout, dout_rows, live, 0, SHAPE.width_v, SHAPE.head_dim_v)
            out_tile = load_rows(out, out_rows, live, 0, SHAPE.width_v, SHAPE.head_dim_v)
            delta = tl.sum(dout_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
            if has_dlse != 0:
                delta -= tl.load(row_pointers(dlse, entry, row, head), live, 0.0)
            row_lse = tl.load(row_pointers(lse, entry, row, head), live, 0.0) * softmax.LOG2_E
            place = (entry.to(tl.int64) * heads + head) * rows_q + row
            tl.store(lse_in_base_2 + place, row_lse, live)
            tl.store(deltas + place, delta, live)

            q_tile = operands.load_pieces(q, row_pointers(q, entry, row, head), live, SHAPE)
            queries = (q_tile, dout_tile, row_lse, delta)
            keys = (k, v, entry, columns[0], columns[1], bounds[3])
            before, clear, masked = units.count_tiles(bounds, SHAPE.columns, 1)
            sums = gradients.zero_pieces(SHAPE)
            for tile in range(before, before + clear):
                first = bounds[0] + tile * SHAPE.columns
                sums = _step(sums, queries, keys, seen, (scale, softcap), first, False, SHAPE)
            for count in range(masked):
                first = bounds[0] + units.masked_tile(count, before, clear) * SHAPE.columns
                sums = _step(sums, queries, keys, seen, (scale, softcap), first, True, SHAPE)
            unit = units.claim(counter)
            gradients.store_pieces(dq, row_pointers(dq, entry, row, head), live, sums, scale, SHAPE)

    all_rows = rows_q * tl.where(dense != 0, batch, 1)
    clear_padding(workspace, batch, dq, lse, all_rows, rows_q, heads, 1, 0, SHAPE.head_dim)
