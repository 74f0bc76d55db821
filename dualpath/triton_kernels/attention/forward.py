"""Attention forward: persistent programs that claim units from the metadata's counters."""

import triton
import triton.language as tl

from dualpath.triton_kernels.attention import metadata, microscaling, operands, serving, softmax
from dualpath.triton_kernels.attention import scheduler as units
from dualpath.triton_kernels.attention import split_kv as pieces
from dualpath.triton_kernels.attention.operands import (
    consecutive_rows,
    load_rows,
    make_operand,
    row_pointers,
    store_rows,
)
from dualpath.triton_kernels.attention.padding import clear_padding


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
    k, v, entry, k_row, kv_head, end, pages, block_scales = keys
    scale, softcap = scales
    columns = tl.arange(0, SHAPE.columns)
    # Rows past the end read as 0. A NaN there would survive its weight of 0.
    present = columns < (end - first if MASKED else SHAPE.columns)
    if SHAPE.paged and not SHAPE.page_per_tile:
        page, row = serving.find_key(pages, first + columns, present)
        k_rows, v_rows = row_pointers(k, page, row, kv_head), row_pointers(v, page, row, kv_head)
    else:
        row = k_row + first
        if SHAPE.paged:
            entry, row = serving.find_key(pages, first, first < end)
        k_rows = consecutive_rows(k, entry, row, kv_head, columns, SHAPE.huge_strides)
        v_rows = consecutive_rows(v, entry, row, kv_head, columns, SHAPE.huge_strides)

    tile = operands.load_pieces(k, k_rows, present, SHAPE)
    if SHAPE.microscaled:
        tile = microscaling.decode_pieces(tile, block_scales[0], first + columns, present, SHAPE)
    else:
        tile = serving.decode_pieces(tile, SHAPE)
    scores = operands.product_of_pieces(queries, tile, SHAPE)
    if SHAPE.softcap:
        scores, scale = softmax.tanh(scores * (scale / softcap)), softcap
    elif SHAPE.scale_first:
        scores, scale = scores * scale, 1.0
    if MASKED:
        scores = tl.where(units.visible(seen, first, SHAPE.columns), scores, float("-inf"))
    weights, correction, peak, total = softmax.update(scores, scale * softmax.LOG2_E, peak, total)
    values = load_rows(v, v_rows, present, 0, SHAPE.width_v, SHAPE.head_dim_v)
    if SHAPE.microscaled:
        values = microscaling.decode_values(values, block_scales[1], first, end, SHAPE)
    else:
        values = serving.decode(values, SHAPE)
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
    before, clear, masked = units.count_tiles(bounds, SHAPE.columns, 1)
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH_V: tl.constexpr = SHAPE.width_v
    state = (
        tl.zeros([ROWS, WIDTH_V], tl.float32),
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    for tile in range(before, before + clear):
        first = bounds[0] + tile * SHAPE.columns
        state = _step(state, queries, keys, seen, scales, first, False, SHAPE)
    for count in range(masked):
        first = bounds[0] + units.masked_tile(count, before, clear) * SHAPE.columns
        state = _step(state, queries, keys, seen, scales, first, True, SHAPE)
    return state


@triton.jit
def _write(
    state: tl.tuple,
    rows: tl.tuple,
    results: tl.tuple,
    v_factor: tl.tensor,
    sinks: tl.tensor,
    out_scale: tl.tensor,
    amax: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    output, peak, total = state
    entry, row, head, live = rows
    out, lse, write_lse, sinks_stride = results
    if sinks is None:
        sink = tl.zeros_like(total) - float("inf")
    else:
        sink = tl.load(sinks + head.to(tl.int64) * sinks_stride).to(tl.float32)
    factor, row_lse = softmax.finish(peak, total, sink)
    if SHAPE.descaled:
        factor = tl.where(total == 0, 0.0, factor * v_factor)
    result = output * factor[:, None]
    if amax is not None:
        serving.raise_amax(amax, result, live)
    if SHAPE.out_exponent_bits:
        result = serving.encode(result, out_scale, SHAPE)
    out_rows = row_pointers(out, entry, row, head)
    store_rows(out, out_rows, live, result, SHAPE.width_v, SHAPE.head_dim_v)
    if write_lse != 0:
        tl.store(row_pointers(lse, entry, row, head), row_lse, live)


@triton.jit(
    do_not_specialize=[
        *operands.stride_names("q", "k", "v", "out", "lse"),
        *("sinks_stride", "batch", "dense", "rows_q", "rows_k", "kv_heads", "group"),
        *("bottom_right", "left", "right", "clear_out", "write_lse", "in_cache", "slots"),
        *("table_row", "table_column", "last_page", "page_bits"),
        *(f"{x}_{axis}" for x in "qkv" for axis in ("row", "column")),
    ],
    do_not_specialize_on_alignment=[
        "sinks",
        "table",
        "q_descale",
        "k_descale",
        "v_descale",
        "out_scale",
    ],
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
    clear_out: tl.int32, write_lse: tl.int32, in_cache: tl.int32,
    partials: tl.tensor, slots: tl.int32,
    SHAPE: tl.constexpr,
    table: tl.tensor = None, table_row: tl.tensor = None, table_column: tl.tensor = None,
    last_page: tl.tensor = None, page_bits: tl.tensor = None,
    q_descale: tl.tensor = None, q_row: tl.tensor = None, q_column: tl.tensor = None,
    q_byte: tl.tensor = None,
    k_descale: tl.tensor = None, k_row: tl.tensor = None, k_column: tl.tensor = None,
    k_byte: tl.tensor = None,
    v_descale: tl.tensor = None, v_row: tl.tensor = None, v_column: tl.tensor = None,
    v_byte: tl.tensor = None,
    out_scale: tl.tensor = None, amax: tl.tensor = None,
) -> None:  # fmt: skip
    q = make_operand(q_data, q_entry, q_token, q_head, q_feature, SHAPE.stride_unit)
    k = make_operand(k_data, k_entry, k_token, k_head, k_feature, SHAPE.stride_unit)
    v = make_operand(v_data, v_entry, v_token, v_head, v_feature, SHAPE.stride_unit)
    out = make_operand(out_data, out_entry, out_token, out_head, out_feature, SHAPE.stride_unit)
    lse = (lse_data, lse_entry, lse_token, lse_head)
    problem = (batch, dense, rows_q, rows_k, kv_heads, group, bottom_right, left, right, in_cache)
    results = (out, lse, write_lse, sinks_stride)
    ring = (partials, metadata.ring_counters(workspace, batch), slots)
    if SHAPE.exponent_bits:
        of_q, of_k = (q_descale, q_row, q_column, q_byte), (k_descale, k_row, k_column, k_byte)
        of_v = (v_descale, v_row, v_column, v_byte)
    MERGED_ROWS: tl.constexpr = SHAPE.rows // pieces.MERGE_STEPS

    # Addresses hoisted out of these two loops would take registers from the loops over keys.
    for turn in tl.range(metadata.QUEUES, disable_licm=True):
        counter, queue_end, position = units.open_queue(workspace, turn)
        unit = units.claim(counter)
        while tl.condition(unit < queue_end, disable_licm=True):
            position, rows, columns, seen, bounds, piece = units.describe_piece(
                workspace, problem, unit, position, SHAPE.rows
            )
            entry, row, head, live = rows
            queries = operands.load_pieces(q, row_pointers(q, entry, row, head), live, SHAPE)
            first_key, kv_head, sequence = columns
            span = metadata.span_of(workspace, sequence)
            pages, block_scales, unit_scale, v_factor = (0, 0, 0, 0), (0, 0), scale, 1.0
            if SHAPE.paged:
                own_table = table + sequence.to(tl.int64) * table_row
                pages = (own_table, table_column, last_page, page_bits)
            if SHAPE.descaled:
                queries = serving.decode_pieces(queries, SHAPE)
                unit_scale *= serving.descale(of_q, sequence, kv_head)
                unit_scale *= serving.descale(of_k, sequence, kv_head)
                v_factor = serving.descale(of_v, sequence, kv_head)
            if SHAPE.microscaled:
                token = row + entry * rows_q - tl.load(span + metadata.Q_START)
                q_scales = microscaling.scales_of(of_q, head, tl.load(span + metadata.Q_SCALE_TILE))
                queries = microscaling.decode_pieces(queries, q_scales, token, live, SHAPE)
                k_tile = tl.load(span + metadata.K_SCALE_TILE)
                block_scales = (
                    microscaling.scales_of(of_k, kv_head, k_tile),
                    microscaling.scales_of(of_v, kv_head, k_tile),
                )
                # Key tiles start where V's blocks do.
                bounds = (bounds[0] & -microscaling.BLOCK, bounds[1], bounds[2], bounds[3])
            bounds = pieces.own_bounds(bounds, piece, SHAPE.columns)
            keys = (k, v, entry, first_key, kv_head, bounds[3], pages, block_scales)
            state = _attend(queries, keys, seen, (unit_scale, softcap), bounds, SHAPE)
            unit = units.claim(counter)

            if piece[2] == 1:
                _write(state, rows, results, v_factor, sinks, out_scale, amax, SHAPE)
            elif pieces.hand_in(ring, piece, state, live, SHAPE):
                for first in range(0, tl.load(span + metadata.Q_LENGTH) * group, MERGED_ROWS):
                    pair = first + tl.arange(0, MERGED_ROWS)
                    some = units.rows_of_first_tile(workspace, problem, columns, pair)
                    merged = pieces.merge(ring, piece, pair, some[3], SHAPE)
                    _write(merged, some, results, v_factor, sinks, out_scale, amax, SHAPE)
                pieces.free_slots(ring, piece)

    all_rows, heads = rows_q * tl.where(dense != 0, batch, 1), kv_heads * group
    clear_padding(
        workspace, batch, out, lse, all_rows, rows_q, heads, clear_out, write_lse, SHAPE.head_dim_v
    )
