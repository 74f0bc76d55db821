"""The setup kernel, and look-ups in the workspace that `specs.attention_metadata` lays out."""

import triton
import triton.language as tl

from dualpath.specs import attention_metadata as layout
from dualpath.specs.sequence_scales import TILE
from dualpath.triton_kernels.attention import mask
from dualpath.triton_kernels.common.scans import running_maximum

NEXT_WORK_TILE = tl.constexpr(layout.NEXT_WORK_TILE)
QUEUE_END = tl.constexpr(layout.QUEUE_END)
QUEUE_FIRST = tl.constexpr(layout.QUEUE_FIRST)
LIVE_ROWS = tl.constexpr(layout.LIVE_ROWS)
QUEUES = tl.constexpr(layout.QUEUES)
MEMORY_BLOCKS_IN_8 = tl.constexpr(layout.MEMORY_BLOCKS_IN_8)
Q_START = tl.constexpr(layout.Q_START)
Q_LENGTH = tl.constexpr(layout.Q_LENGTH)
K_START = tl.constexpr(layout.K_START)
K_LENGTH = tl.constexpr(layout.K_LENGTH)
SPLITS = tl.constexpr(layout.SPLITS)
FIRST_SPLIT = tl.constexpr(layout.FIRST_SPLIT)
Q_SCALE_TILE = tl.constexpr(layout.Q_SCALE_TILE)
K_SCALE_TILE = tl.constexpr(layout.K_SCALE_TILE)
_COMPUTE_QUEUE = tl.constexpr(layout.COMPUTE_QUEUE)
_MEMORY_QUEUE = tl.constexpr(layout.MEMORY_QUEUE)
_BUCKETS = tl.constexpr(layout.BUCKETS)
_BUCKETS_PER_QUEUE = tl.constexpr(layout.BUCKETS_PER_QUEUE)
_BUCKET_SCRATCH = tl.constexpr(layout.BUCKET_SCRATCH)
_SPANS = tl.constexpr(layout.SPANS)
_SPAN_WORDS = tl.constexpr(layout.SPAN_WORDS)
_MEMORY_BOUND_EXTENT = tl.constexpr(layout.MEMORY_BOUND_EXTENT)
_MOST_SPLITS = tl.constexpr(layout.MOST_SPLITS)
_SCALE_TILE = tl.constexpr(TILE)
_SEARCH_WIDTH = tl.constexpr(128)


@triton.jit
def span_of(workspace: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    return workspace + _SPANS + _SPAN_WORDS * sequence


@triton.jit
def _order_and_work_ends(workspace: tl.tensor, batch: tl.tensor) -> tl.tuple:
    order = span_of(workspace, batch)
    return order, order + batch


@triton.jit
def slot_counters(workspace: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """Points to split KV's counters. Each slot has two, after the layout that both paths share."""
    _, work_ends = _order_and_work_ends(workspace, batch)
    return work_ends + batch


@triton.jit
def locate(
    workspace: tl.tensor, batch: tl.tensor, claimed: tl.tensor, cursor: tl.tensor
) -> tl.tuple:
    """Searches the sorted sequences, from `cursor` on, for the one that has a claimed work tile.

    Returns the new cursor, the sequence, and how many of its work tiles follow the claimed one.
    Each KV split counts as a work tile here.
    """
    order, work_ends = _order_and_work_ends(workspace, batch)
    passed = tl.full([], _SEARCH_WIDTH, tl.int32)
    while passed == _SEARCH_WIDTH:
        candidates = tl.minimum(cursor + tl.arange(0, _SEARCH_WIDTH), batch - 1)
        passed = tl.sum((tl.load(work_ends + candidates) <= claimed).to(tl.int32))
        cursor += passed
    return cursor, tl.load(order + cursor), tl.load(work_ends + cursor) - 1 - claimed


@triton.jit
def _load_clamped(
    address: tl.tensor, live: tl.tensor, base: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    value = tl.load(address, live, other=0).to(tl.int64) - base
    return tl.where(live, tl.minimum(tl.maximum(value, 0), rows), 0).to(tl.int32)


@triton.jit
def clamp_spans(
    prefix: tl.tensor,
    prefix_stride: tl.tensor,
    lengths: tl.tensor,
    lengths_stride: tl.tensor,
    rows: tl.tensor,
    rebase: tl.tensor,
    sequence: tl.tensor,
    live: tl.tensor,
    carry: tl.tensor,
    DENSE: tl.constexpr,
) -> tl.tuple:
    """Returns each sequence's clamped start and length, and the end of the rows set aside for it.

    `carry` is the largest end so far. `prefix` is read as its running maximum, so that no two
    sequences overlap.
    """
    index = sequence.to(tl.int64)
    if lengths is None:
        length = tl.where(live, rows, 0)
    else:
        length = _load_clamped(lengths + index * lengths_stride, live, 0, rows)
    if DENSE:
        start = tl.where(live, sequence, 0) * rows
        end = start + rows
    elif prefix is None:
        running = carry + tl.cumsum(length.to(tl.int64))
        start = tl.minimum(running - length, rows).to(tl.int32)
        end = tl.minimum(running, rows).to(tl.int32)
    else:
        base = tl.load(prefix).to(tl.int64) * rebase
        start = _load_clamped(prefix + index * prefix_stride, live, base, rows)
        start = tl.maximum(running_maximum(start), carry)
        end = tl.maximum(
            start, _load_clamped(prefix + (index + 1) * prefix_stride, live, base, rows)
        )
    return start, tl.minimum(length, end - start), end


@triton.jit
def _bucket(
    q_length: tl.tensor, k_length: tl.tensor, group: tl.tensor, most_keys: tl.tensor
) -> tl.tensor:
    """Returns the sort key: compute-bound sequences first, and each queue longest first."""
    keys = tl.where(q_length > 0, tl.minimum(k_length, most_keys), 0)
    memory_bound = tl.minimum(q_length.to(tl.int64) * group, keys) <= _MEMORY_BOUND_EXTENT
    # The exponent and two mantissa bits of a float are a logarithm in quarter steps.
    size_class = ((keys + 1).to(tl.float32).to(tl.int32, bitcast=True) >> 21) - (127 << 2)
    return (memory_bound.to(tl.int32) + 1) * _BUCKETS_PER_QUEUE - 1 - size_class


@triton.jit
def _count_work_tiles(
    q_length: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, tile_rows: tl.tensor
) -> tl.tensor:
    """Counts a sequence's work tiles before any KV split."""
    return tl.cdiv(q_length.to(tl.int64) * group, tile_rows).to(tl.int32) * kv_heads


@triton.jit
def _store_first_scale_tiles(
    words: tl.tensor, length: tl.tensor, live: tl.tensor, carry: tl.tensor
) -> tl.tensor:
    """Stores where each sequence's MXFP8 scale tiles start, and returns the new `carry`."""
    tiles = tl.cdiv(length, _SCALE_TILE)
    tl.store(words, carry + tl.cumsum(tiles) - tiles, live)
    return carry + tl.sum(tiles)


@triton.jit(
    do_not_specialize=[
        *("cu_q_stride", "cu_k_stride", "lengths_q_stride", "lengths_k_stride"),
        *("batch", "rows_q", "rows_k", "rebase", "bottom_right", "left", "right"),
        *("group", "kv_heads", "tile_rows", "slots", "blocks", "shortest_split", "deterministic"),
    ],
    do_not_specialize_on_alignment=["cu_q", "cu_k", "lengths_q", "lengths_k"],
)
def attention_setup(
    workspace: tl.tensor,
    cu_q: tl.tensor,
    cu_k: tl.tensor,
    lengths_q: tl.tensor,
    lengths_k: tl.tensor,
    cu_q_stride: tl.int64,
    cu_k_stride: tl.int64,
    lengths_q_stride: tl.int64,
    lengths_k_stride: tl.int64,
    batch: tl.int32,
    rows_q: tl.int32,
    rows_k: tl.int32,
    rebase: tl.int32,
    bottom_right: tl.int32,
    left: tl.int32,
    right: tl.int32,
    group: tl.int32,
    kv_heads: tl.int32,
    tile_rows: tl.int32,
    slots: tl.int32,
    blocks: tl.int32,
    shortest_split: tl.int32,
    deterministic: tl.int32,
    DENSE: tl.constexpr,
    PAGED: tl.constexpr,
    MICROSCALED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Clamps the lengths, counting-sorts the sequences and counts their work tiles.

    It runs as one program. If `slots` is 0, it makes no KV splits.
    """
    window = mask.Window(bottom_right, left, right)
    most_keys = mask.most_keys_per_query(window)
    buckets = workspace + _BUCKET_SCRATCH
    all_buckets = tl.arange(0, _BUCKETS)
    order, work_ends = _order_and_work_ends(workspace, batch)
    zero = tl.zeros([], tl.int32)
    tl.store(buckets + all_buckets, 0)
    for first in range(0, 2 * slots, BLOCK):
        counter = first + tl.arange(0, BLOCK)
        tl.store(slot_counters(workspace, batch) + counter, 0, counter < 2 * slots)
    tl.debug_barrier()

    q_carry, k_carry, live_rows, q_tiles, k_tiles = zero, zero, zero, zero, zero
    work = zero.to(tl.int64)
    for first in range(0, batch, BLOCK):
        sequence = first + tl.arange(0, BLOCK)
        live = sequence < batch
        q_start, q_length, q_end = clamp_spans(
            cu_q,
            cu_q_stride,
            lengths_q,
            lengths_q_stride,
            rows_q,
            rebase,
            sequence,
            live,
            q_carry,
            DENSE,
        )
        k_start, k_length, k_end = clamp_spans(
            cu_k,
            cu_k_stride,
            lengths_k,
            lengths_k_stride,
            rows_k,
            rebase,
            sequence,
            live,
            k_carry,
            DENSE or PAGED,
        )
        span = span_of(workspace, sequence)
        tl.store(span + Q_START, q_start, live)
        tl.store(span + Q_LENGTH, q_length, live)
        tl.store(span + K_START, k_start, live)
        tl.store(span + K_LENGTH, k_length, live)
        tl.atomic_add(
            buckets + _bucket(q_length, k_length, group, most_keys), 1, live, sem="relaxed"
        )
        q_carry, k_carry = tl.max(q_end), tl.max(k_end)
        live_rows += tl.sum(q_length)
        work_tiles = _count_work_tiles(q_length, group, kv_heads, tile_rows)
        keys = mask.keys_of_sequence(window, q_length, k_length)
        work += tl.sum(work_tiles.to(tl.int64) * keys)
        if MICROSCALED:
            q_tiles = _store_first_scale_tiles(span + Q_SCALE_TILE, q_length, live, q_tiles)
            k_tiles = _store_first_scale_tiles(span + K_SCALE_TILE, k_length, live, k_tiles)
    tl.debug_barrier()

    counts = tl.load(buckets + all_buckets, volatile=True)
    memory_first = tl.sum(tl.where(all_buckets < _BUCKETS_PER_QUEUE, counts, 0))
    tl.debug_barrier()
    tl.store(buckets + all_buckets, tl.cumsum(counts) - counts)
    tl.debug_barrier()
    for first in range(0, batch, BLOCK):
        sequence = first + tl.arange(0, BLOCK)
        live = sequence < batch
        span = span_of(workspace, sequence)
        q_length, k_length = tl.load(span + Q_LENGTH, live, 0), tl.load(span + K_LENGTH, live, 0)
        bucket = _bucket(q_length, k_length, group, most_keys)
        tl.store(order + tl.atomic_add(buckets + bucket, 1, live, sem="relaxed"), sequence, live)
    tl.debug_barrier()

    all_tiles, compute_tiles, all_splits = zero, zero, zero
    for first in range(0, batch, BLOCK):
        position = first + tl.arange(0, BLOCK)
        live = position < batch
        span = span_of(workspace, tl.load(order + position, live, 0))
        q_length, k_length = tl.load(span + Q_LENGTH, live, 0), tl.load(span + K_LENGTH, live, 0)
        work_tiles = _count_work_tiles(q_length, group, kv_heads, tile_rows)
        keys = mask.keys_of_sequence(window, q_length, k_length)
        splits, first_split = tl.full([BLOCK], 1, tl.int32), tl.zeros([BLOCK], tl.int32)
        if slots > 0:
            share = tl.where(deterministic != 0, work_tiles.to(tl.int64) * keys, work) // blocks
            keys_per_split = tl.maximum(tl.minimum(share, keys).to(tl.int32), shortest_split)
            wanted = tl.minimum(tl.maximum(keys // keys_per_split, 1), _MOST_SPLITS)
            splits = tl.where((position >= memory_first) & (work_tiles == kv_heads), wanted, 1)
            work_tiles *= splits
            slots_used = tl.where(splits > 1, work_tiles, 0)
            first_split = all_splits + tl.cumsum(slots_used) - slots_used
            all_splits += tl.sum(slots_used)
        tl.store(span + SPLITS, splits, live)
        tl.store(span + FIRST_SPLIT, first_split, live)
        tl.store(work_ends + position, all_tiles + tl.cumsum(work_tiles), live)
        all_tiles += tl.sum(work_tiles)
        compute_tiles += tl.sum(tl.where(position < memory_first, work_tiles, 0))

    tl.store(workspace + NEXT_WORK_TILE + _COMPUTE_QUEUE, 0)
    tl.store(workspace + NEXT_WORK_TILE + _MEMORY_QUEUE, compute_tiles)
    tl.store(workspace + QUEUE_END + _COMPUTE_QUEUE, compute_tiles)
    tl.store(workspace + QUEUE_END + _MEMORY_QUEUE, all_tiles)
    tl.store(workspace + QUEUE_FIRST + _COMPUTE_QUEUE, 0)
    tl.store(workspace + QUEUE_FIRST + _MEMORY_QUEUE, memory_first)
    tl.store(workspace + LIVE_ROWS, live_rows)
