"""Layout of the int32 workspace that a setup kernel fills and a persistent grid reads.

    header | bucket scratch | spans (B x 8) | order (B) | unit ends (B)

A *unit* is one tile of query rows of one sequence and one group of heads. `order` lists the
sequences longest first, and `unit ends` is the running count of their units. That list is cut in
two queues, compute-bound sequences and then memory-bound ones, so that part of the GPU can stream
decode steps while the rest multiplies.

A memory-bound sequence whose queries fit one tile may be *split*: each of its units becomes
`SPLITS` adjacent *pieces* that share its key tiles evenly. Pieces are numbered in the order they
are claimed, and piece p leaves its partial result in slot `p % slots` of a ring. The last piece of
a unit to arrive merges them all in key order, and frees their slots. A piece waits for its slot's
previous holder, which was claimed earlier and so is running. So the ring serves any batch.
"""

import math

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
# Only a forward call that may split has the first two, and only an MXFP8 one the others.
SPLITS, FIRST_PIECE, Q_SCALE_TILE, K_SCALE_TILE = range(4, 8)
SPAN_WORDS = 8

# With no more query rows per KV head than this, or no more keys per row, memory is the limit.
MEMORY_BOUND_EXTENT = 128
# Of every 8 blocks in the grid, this many start on the memory queue.
MEMORY_BLOCKS_IN_8 = 3
# A long sequence's heads run in sections whose K and V take at most this much of L2.
L2_BYTES_IN_USE = 24 << 20

# splits = keys // max(work // blocks, shortest piece), where work is the sum of units x keys over
# the batch. A deterministic call counts the sequence's own work alone, and so may split every
# sequence of a large batch: hence its longer pieces.
SHORTEST_PIECE = 512
SHORTEST_DETERMINISTIC_PIECE = 2048
MOST_SPLITS = 32


def order_offset(batch: int) -> int:
    return SPANS + SPAN_WORDS * batch


def unit_ends_offset(batch: int) -> int:
    return order_offset(batch) + batch


def workspace_words(batch: int) -> int:
    return unit_ends_offset(batch) + batch


def head_packs(group: int) -> tuple[int, int]:
    """How many of a KV head's query heads may share a CuTe tile: in narrow packs, and in wide."""
    narrow = math.gcd(group, 16)
    return narrow, max(heads for heads in range(narrow, 65, narrow) if group % heads == 0)


def max_units(rows: int, batch: int, heads: int, packed_heads: int, tile_rows: int) -> int:
    """An upper bound from shapes alone, for sizing the grid."""
    return (rows * packed_heads // tile_rows + batch) * (heads // packed_heads)


def piece_slots(blocks: int) -> int:
    """With fewer than two units' worth, a piece could wait for one that is claimed after it."""
    return max(blocks, 2 * MOST_SPLITS)
