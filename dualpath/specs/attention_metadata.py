"""Layout of the int32 workspace that a setup kernel fills and a persistent grid reads.

    header | bucket scratch | spans (B x 4) | order (B) | unit ends (B)

A *unit* is one tile of query rows of one sequence and one group of heads. `order` lists the
sequences longest first, and `unit ends` is the running count of their units. That list is cut in
two queues, compute-bound sequences and then memory-bound ones, so that part of the GPU can stream
decode steps while the rest multiplies.
"""

COMPUTE_QUEUE, MEMORY_QUEUE = 0, 1
QUEUES = 2

# Header words. The first three have one entry per queue.
NEXT_UNIT = 0  # the claim counter
QUEUE_END = 2  # one past the queue's last unit
QUEUE_FIRST = 4  # where the queue starts in `order`
LIVE_ROWS = 6  # query rows that belong to a sequence
LIVE_KEYS = 7  # likewise, on the CuTe path
HEADER_WORDS = 8

# Sequences are counting-sorted by the keys a unit reads, four buckets to a doubling.
BUCKETS_PER_QUEUE = 128
BUCKETS = QUEUES * BUCKETS_PER_QUEUE
BUCKET_SCRATCH = HEADER_WORDS

# One span per sequence, in batch order and already clamped. Dense row s of entry b is b * S + s.
SPANS = BUCKET_SCRATCH + BUCKETS
Q_START, Q_LENGTH, K_START, K_LENGTH = range(4)
SPAN_WORDS = 4

# With no more query rows per KV head than this, or no more keys per row, memory is the limit.
MEMORY_BOUND_EXTENT = 128
# Of every 8 blocks in the grid, this many start on the memory queue.
MEMORY_BLOCKS_IN_8 = 3
# A long sequence's heads run in sections whose K and V take at most this much of L2.
L2_BYTES_IN_USE = 24 << 20


def order_offset(batch: int) -> int:
    return SPANS + SPAN_WORDS * batch


def unit_ends_offset(batch: int) -> int:
    return order_offset(batch) + batch


def workspace_words(batch: int) -> int:
    return unit_ends_offset(batch) + batch


def max_units(rows: int, batch: int, heads: int, packed_heads: int, tile_rows: int) -> int:
    """An upper bound from shapes alone, for sizing the grid."""
    return (rows * packed_heads // tile_rows + batch) * (heads // packed_heads)
