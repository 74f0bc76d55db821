"""Attention forward: persistent programs that claim units from the metadata's counters.

A tile's rows are (token, query head) pairs of one KV head, heads fastest.
"""

import triton
import triton.language as tl

from dualpath.triton_kernels.attention import softmax
from dualpath.triton_kernels.attention.metadata import (
    K_LENGTH,
    K_START,
    MEMORY_BLOCKS_IN_8,
    NEXT_UNIT,
    Q_LENGTH,
    Q_START,
    QUEUE_END,
    QUEUE_FIRST,
    QUEUES,
    locate,
    span_of,
)
from dualpath.triton_kernels.attention.operands import (
    consecutive_rows,
    load_rows,
    make_operand,
    row_pointers,
    store_rows,
)
from dualpath.triton_kernels.attention.padding import clear_padding

_FEWEST_CLEAR_TILES = tl.constexpr(4)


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
def _step(
    state: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    seen: tl.tuple,
    scales: tl.tuple,
    first: tl.tensor,
    MASKED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Adds the key tile that starts at `first` to `state` = (unnormalised output, peak, total)."""
    output, peak, total = state
    k, v, entry, k_row, kv_head, end = keys
    scale, softcap = scales
    columns = tl.arange(0, SHAPE.keys)
    k_rows = consecutive_rows(k, entry, k_row + first, kv_head, columns, SHAPE.huge_strides)
    v_rows = consecutive_rows(v, entry, k_row + first, kv_head, columns, SHAPE.huge_strides)
    # Rows past the end read as 0. A NaN there would survive its weight of 0.
    present = columns < (end - first if MASKED else SHAPE.keys)

    tile = load_rows(k, k_rows, present, 0, SHAPE.width, SHAPE.head_dim)
    scores = tl.dot(queries[0], tl.trans(tile))
    if SHAPE.tail_width:
        tail = load_rows(k, k_rows, present, SHAPE.width, SHAPE.tail_width, SHAPE.head_dim)
        scores = tl.dot(queries[1], tl.trans(tail), scores)
    if SHAPE.softcap:
        scores, scale = softmax.tanh(scores * (scale / softcap)), softcap
    elif SHAPE.scale_first:
        scores, scale = scores * scale, 1.0
    if MASKED:
        # Unsigned, one comparison tests both bounds.
        first_seen, count = seen
        offset = (columns[None, :] + (first - first_seen)[:, None]).to(tl.uint32)
        scores = tl.where(offset < count.to(tl.uint32)[:, None], scores, float("-inf"))
    weights, correction, peak, total = softmax.update(scores, scale * softmax.LOG2_E, peak, total)
    values = load_rows(v, v_rows, present, 0, SHAPE.width_v, SHAPE.head_dim_v)
    return tl.dot(weights.to(values.dtype), values, output * correction[:, None]), peak, total


@triton.jit
def _attend(
    queries: tl.tuple,
    keys: tl.tuple,
    seen: tl.tuple,
    scales: tl.tuple,
    bounds: tl.tuple,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Runs the tiles that every row sees whole, and then those on either side of them."""
    begin, clear_begin, clear_end, end = bounds
    before = tl.cdiv(tl.maximum(clear_begin - begin, 0), SHAPE.keys)
    clear = (clear_end - begin) // SHAPE.keys - before
    # Each loop pays for filling its pipeline, which a few unmasked tiles don't win back.
    clear = tl.where(clear < _FEWEST_CLEAR_TILES, 0, clear)

    ROWS: tl.constexpr = SHAPE.rows
    WIDTH_V: tl.constexpr = SHAPE.width_v
    state = (
        tl.zeros([ROWS, WIDTH_V], tl.float32),
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    for tile in range(before, before + clear):
        state = _step(state, queries, keys, seen, scales, begin + tile * SHAPE.keys, False, SHAPE)
    for count in range(tl.cdiv(end - begin, SHAPE.keys) - clear):
        first = begin + tl.where(count < before, count, count + clear) * SHAPE.keys
        state = _step(state, queries, keys, seen, scales, first, True, SHAPE)
    return state


_STRIDES = [
    f"{x}_{axis}" for x in ("q", "k", "v", "out", "lse") for axis in ("entry", "token", "head")
]


@triton.jit(
    do_not_specialize=[
        *_STRIDES,
        *("sinks_stride", "batch", "dense", "rows_q", "rows_k", "kv_heads", "group"),
        *("bottom_right", "left", "right", "clear_out", "write_lse", "keys_in_cache"),
    ],
    do_not_specialize_on_alignment=["sinks"],
)
def attention_forward(
    workspace: tl.tensor,
    q_data: tl.tensor, q_entry: tl.int64, q_token: tl.int64, q_head: tl.int64, q_feature: tl.tensor,
    k_data: tl.tensor, k_entry: tl.int64, k_token: tl.int64, k_head: tl.int64, k_feature: tl.tensor,
    v_data: tl.tensor, v_entry: tl.int64, v_token: tl.int64, v_head: tl.int64, v_feature: tl.tensor,
    out_data: tl.tensor, out_entry: tl.int64, out_token: tl.int64, out_head: tl.int64,
    out_feature: tl.tensor,
    lse_data: tl.tensor, lse_entry: tl.int64, lse_token: tl.int64, lse_head: tl.int64,
    sinks: tl.tensor, sinks_stride: tl.int64,
    batch: tl.int32, dense: tl.int32, rows_q: tl.int32, rows_k: tl.int32,
    kv_heads: tl.int32, group: tl.int32,
    bottom_right: tl.int32, left: tl.int32, right: tl.int32, scale: tl.float32, softcap: tl.float32,
    clear_out: tl.int32, write_lse: tl.int32, keys_in_cache: tl.int32,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    q = make_operand(q_data, q_entry, q_token, q_head, q_feature, SHAPE.stride_unit)
    k = make_operand(k_data, k_entry, k_token, k_head, k_feature, SHAPE.stride_unit)
    v = make_operand(v_data, v_entry, v_token, v_head, v_feature, SHAPE.stride_unit)
    out = make_operand(out_data, out_entry, out_token, out_head, out_feature, SHAPE.stride_unit)
    lse = (lse_data, lse_entry, lse_token, lse_head)

    for turn in range(QUEUES):
        queue = (tl.program_id(0) % 8 < MEMORY_BLOCKS_IN_8).to(tl.int32) ^ turn
        queue_end = tl.load(workspace + QUEUE_END + queue)
        position = tl.load(workspace + QUEUE_FIRST + queue)
        unit = tl.atomic_add(workspace + NEXT_UNIT + queue, 1, sem="relaxed")
        while unit < queue_end:
            position, sequence, units_after = locate(workspace, batch, unit, position)
            span = span_of(workspace, sequence)
            entry = dense * sequence
            q_row, q_length = tl.load(span + Q_START) - entry * rows_q, tl.load(span + Q_LENGTH)
            k_row, k_length = tl.load(span + K_START) - entry * rows_k, tl.load(span + K_LENGTH)
            tiles = tl.cdiv(q_length.to(tl.int64) * group, SHAPE.rows).to(tl.int32)
            tile, kv_head = _tile_and_head(
                units_after, tiles, keys_in_cache // (k_length + 1), kv_heads
            )

            first_pair = tile.to(tl.int64) * SHAPE.rows
            first_token, skipped_heads = (
                (first_pair // group).to(tl.int32),
                (first_pair % group).to(tl.int32),
            )
            last_token = tl.minimum(
                first_token + (skipped_heads + SHAPE.rows - 1) // group, q_length - 1
            )
            pair = skipped_heads + tl.arange(0, SHAPE.rows)
            token, head = first_token + pair // group, kv_head * group + pair % group
            live = token < q_length

            shift = bottom_right * (k_length - q_length)
            bounds = (
                tl.maximum(first_token + shift - left, 0),
                last_token + shift - left,
                tl.minimum(first_token + shift + right + 1, k_length),
                tl.minimum(last_token + shift + right + 1, k_length),
            )
            first_seen = token + shift - left
            seen = (
                first_seen,
                tl.maximum(tl.minimum(token + shift + right + 1, k_length) - first_seen, 0),
            )
            q_rows = row_pointers(q, entry, q_row + token, head)
            front = load_rows(q, q_rows, live, 0, SHAPE.width, SHAPE.head_dim)
            tail = front  # unused unless the head size comes in two pieces
            if SHAPE.tail_width:
                tail = load_rows(q, q_rows, live, SHAPE.width, SHAPE.tail_width, SHAPE.head_dim)
            keys = (k, v, entry, k_row, kv_head, bounds[3])
            output, peak, total = _attend(
                (front, tail), keys, seen, (scale, softcap), bounds, SHAPE
            )
            unit = tl.atomic_add(workspace + NEXT_UNIT + queue, 1, sem="relaxed")

            if sinks is None:
                sink = tl.zeros_like(total) - float("inf")
            else:
                sink = tl.load(sinks + head.to(tl.int64) * sinks_stride).to(tl.float32)
            factor, row_lse = softmax.finish(peak, total, sink)
            out_rows = row_pointers(out, entry, q_row + token, head)
            store_rows(
                out, out_rows, live, output * factor[:, None], SHAPE.width_v, SHAPE.head_dim_v
            )
            if write_lse != 0:
                tl.store(row_pointers(lse, entry, q_row + token, head), row_lse, live)

    rows = rows_q * tl.where(dense != 0, batch, 1)
    clear_padding(
        workspace, batch, out, lse, rows, rows_q, kv_heads * group, clear_out, write_lse,
        SHAPE.width_v, SHAPE.head_dim_v,
    )  # fmt: skip
