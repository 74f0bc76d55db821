"""The layout of the int32 workspace that a setup kernel fills and a persistent grid reads.

    header | bucket scratch | spans (B x 8) | order (B) | work ends (B)

A *work tile* is one tile of query rows of one sequence and one group of heads. `order` lists the
sequences longest first, and `work ends` is the running count of their work tiles. That list is cut
into two queues, compute-bound sequences and then memory-bound ones, so that part of the GPU can
stream decode steps while the rest multiplies.

A memory-bound sequence whose queries fit one tile may be split along its keys. Each of its work
tiles then becomes `SPLITS` adjacent *KV splits*, which share its key tiles evenly. Splits are
numbered in the order they are claimed, and split s leaves its partial result in slot `s % slots` of
a circular buffer. The last split of a work tile to arrive merges them all in key order, and frees
their slots. A split waits for its slot's previous holder, which was claimed earlier and so is
running. A fixed number of slots therefore serves any batch.
"""

import math

COMPUTE_QUEUE, MEMORY_QUEUE = 0, 1
QUEUES = 2

# These are the header's words. The first three have one entry per queue.
NEXT_WORK_TILE = 0  # Blocks claim work tiles from this counter.
QUEUE_END = 2  # This is one past the queue's last work tile.
QUEUE_FIRST = 4  # This is where the queue starts in `order`.
LIVE_ROWS = 6  # This counts the query rows that belong to a sequence.
LIVE_KEYS = 7  # This counts such key rows, on the CuTe path only.
HEADER_WORDS = 8

# Sequences are counting-sorted by the keys that a work tile reads, with four buckets to a doubling.
BUCKETS_PER_QUEUE = 128
BUCKETS = QUEUES * BUCKETS_PER_QUEUE
BUCKET_SCRATCH = HEADER_WORDS

# Each sequence has a span, in batch order and already clamped. Dense row s of entry b is b * S + s.
SPANS = BUCKET_SCRATCH + BUCKETS
Q_START, Q_LENGTH, K_START, K_LENGTH = range(4)
# Only a forward call that may split has the first two, and only an MXFP8 one the others.
SPLITS, FIRST_SPLIT, Q_SCALE_TILE, K_SCALE_TILE = range(4, 8)
DROPOUT_KEY, DROPOUT_SALT = Q_SCALE_TILE, K_SCALE_TILE  # No call has both MXFP8 and dropout.
SPAN_WORDS = 8

# With no more query rows per KV head than this, or no more keys per row, memory is the limit.
MEMORY_BOUND_EXTENT = 128
# Of every 8 blocks in the grid, this many start on the memory queue.
MEMORY_BLOCKS_IN_8 = 3
# A long sequence's heads run in sections whose K and V take at most this much of L2.
L2_BYTES_IN_USE = 24 << 20

# A sequence gets `keys // max(work // blocks, shortest split)` splits, where work is the sum of
# work tiles times keys over the batch. A deterministic call counts the sequence's own work alone.
# It may then split every sequence of a large batch, so its splits are longer.
SHORTEST_SPLIT = 512
SHORTEST_DETERMINISTIC_SPLIT = 2048
MOST_SPLITS = 32


def order_offset(batch: int) -> int:
    return SPANS + SPAN_WORDS * batch


def work_ends_offset(batch: int) -> int:
    return order_offset(batch) + batch


def workspace_words(batch: int) -> int:
    return work_ends_offset(batch) + batch


def head_packs(group: int) -> tuple[int, int]:
    """How many of a KV head's query heads may share a CuTe tile: in narrow packs, and in wide."""
    narrow = math.gcd(group, 16)
    return narrow, max(heads for heads in range(narrow, 65, narrow) if group % heads == 0)


def max_work_tiles(rows: int, batch: int, heads: int, packed_heads: int, tile_rows: int) -> int:
    """An upper bound that follows from the shapes alone, so that the host can size the grid."""
    return (rows * packed_heads // tile_rows + batch) * (heads // packed_heads)


def split_slots(blocks: int) -> int:
    """With less room than for two work tiles, a split could wait for one claimed after it."""
    return max(blocks, 2 * MOST_SPLITS)
