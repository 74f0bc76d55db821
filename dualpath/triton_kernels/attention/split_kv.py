"""The KV splits of a work tile meet in a buffer of slots, as `specs.attention_metadata` describes.

A slot holds one split's accumulator, then its `row_max` and its `row_sum`. A slot's *generation*
counts the splits that have left it, so split s may enter in generation `s // slots`. A work tile's
splits count their arrivals at the slot of the first one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs import attention_metadata as layout
from dualpath.triton_kernels.attention import mask, softmax

_MOST_SPLITS = tl.constexpr(layout.MOST_SPLITS)
# A merge takes a tile's rows in steps, and loads several splits at once. A decode has few rows, so
# it then waits for memory far less often.
MERGE_STEPS = tl.constexpr(16)
_MERGED_AT_ONCE = tl.constexpr(8)


class SlotBuffer(NamedTuple):
    partials: tl.tensor
    counters: tl.tensor  # Every slot's generation, followed by every slot's count of arrivals.
    slots: tl.tensor


class Split(NamedTuple):
    """One KV split. A work tile that isn't split is its own single split."""

    first: tl.tensor  # The number, within the launch, of the work tile's first split.
    rank: tl.tensor  # This split's index within the work tile, in key order.
    splits: tl.tensor  # How many splits the work tile has.


@triton.jit
def own_keys(key_range: mask.KeyRange, split: Split, COLUMNS: tl.constexpr) -> mask.KeyRange:
    """Cuts a work tile's key range to this split's even share of its key tiles."""
    begin, end = key_range.begin, key_range.end
    if split.splits > 1:
        tiles = tl.cdiv(end - begin, COLUMNS)
        end = tl.minimum(end, begin + (split.rank + 1) * tiles // split.splits * COLUMNS)
        begin += split.rank * tiles // split.splits * COLUMNS
    return mask.narrow(key_range, begin, end)


@triton.jit
def _slot(buffer: SlotBuffer, number: tl.tensor, SHAPE: tl.constexpr) -> softmax.State:
    """Returns pointers to the three parts of the state of split `number`."""
    acc = buffer.partials + number % buffer.slots * (SHAPE.rows * (SHAPE.width_v + 2))
    row_max = acc + SHAPE.rows * SHAPE.width_v
    return softmax.State(acc, row_max, row_max + SHAPE.rows)


@triton.jit
def _await_generation(buffer: SlotBuffer, number: tl.tensor) -> None:
    generation = tl.full([], -1, tl.int32)
    while generation != number // buffer.slots:
        generation = tl.atomic_add(buffer.counters + number % buffer.slots, 0, sem="acquire")


@triton.jit
def store_partial(
    buffer: SlotBuffer, split: Split, state: softmax.State, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Stores `state` in this split's slot. Returns whether it was its work tile's last to do so."""
    # The first pass through the buffer finds every slot free.
    if split.first + split.rank >= buffer.slots:
        _await_generation(buffer, split.first + split.rank)
        _await_generation(buffer, split.first)
    slot = _slot(buffer, split.first + split.rank, SHAPE)
    row, feature = tl.arange(0, SHAPE.rows), tl.arange(0, SHAPE.width_v)
    tl.store(slot.acc + row[:, None] * SHAPE.width_v + feature[None, :], state.acc, live[:, None])
    tl.store(slot.row_max + row, state.row_max, live)
    tl.store(slot.row_sum + row, state.row_sum, live)
    tl.debug_barrier()  # One thread announces what all have written.
    arrivals = buffer.counters + buffer.slots + split.first % buffer.slots
    return tl.atomic_add(arrivals, 1, sem="acq_rel") == split.splits - 1


@triton.jit
def merge(
    buffer: SlotBuffer, split: Split, row: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> softmax.State:
    """Merges the tile's rows `row` over all splits, in key order whichever split arrived last."""
    ROWS: tl.constexpr = row.shape[0]
    WIDTH: tl.constexpr = SHAPE.width_v
    state = softmax.empty_state(ROWS, WIDTH)
    for start in range(0, split.splits, _MERGED_AT_ONCE):
        rank = start + tl.arange(0, _MERGED_AT_ONCE)[:, None]
        present = (rank < split.splits) & live[None, :]
        slot = _slot(buffer, split.first + rank, SHAPE)
        elements = (slot.acc + row[None, :] * WIDTH)[:, :, None] + tl.arange(0, WIDTH)
        acc = tl.load(elements, present[:, :, None], 0.0, cache_modifier=".cg")
        row_max = tl.load(slot.row_max + row[None, :], present, float("-inf"), cache_modifier=".cg")
        row_sum = tl.load(slot.row_sum + row[None, :], present, 0.0, cache_modifier=".cg")
        state = softmax.merge(state, softmax.State(acc, row_max, row_sum))
    return state


@triton.jit
def free_slots(buffer: SlotBuffer, split: Split) -> None:
    tl.store(buffer.counters + buffer.slots + split.first % buffer.slots, 0)
    tl.debug_barrier()  # Every thread has read the slots, and the count of arrivals is 0 again.
    rank = tl.arange(0, _MOST_SPLITS)
    generations = buffer.counters + (split.first + rank) % buffer.slots
    tl.atomic_add(generations, 1, rank < split.splits, sem="release")
