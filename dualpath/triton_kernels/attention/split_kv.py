"""Pieces of split units meet in a ring of slots, as `specs.attention_metadata` describes.

A slot holds a tile's unnormalised output, then its peaks and its totals. A slot's *turn* counts
the pieces that have left it, so piece p may enter when the turn is `p // slots`. A unit's pieces
count their arrivals in its first piece's slot.

`ring` is (partial results, turns, slots); the arrival counters follow the turns. `piece` is (the
number of the unit's first piece, this one's place in the unit, the unit's pieces).
"""

import triton
import triton.language as tl

from dualpath.specs import attention_metadata as layout
from dualpath.triton_kernels.attention import softmax

_MOST_SPLITS = tl.constexpr(layout.MOST_SPLITS)
# A merge takes a tile's rows in steps, and loads several pieces at once. A decode has few rows, so
# it then waits for memory far less often.
MERGE_STEPS = tl.constexpr(16)
_MERGED_AT_ONCE = tl.constexpr(8)


@triton.jit
def own_bounds(bounds: tl.tuple, piece: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    """Cuts a unit's `bounds` to this piece's even share of its key tiles."""
    begin, clear_begin, clear_end, end = bounds
    _, place, splits = piece
    if splits > 1:
        tiles = tl.cdiv(end - begin, COLUMNS)
        end = tl.minimum(end, begin + (place + 1) * tiles // splits * COLUMNS)
        begin += place * tiles // splits * COLUMNS
    return begin, clear_begin, tl.minimum(clear_end, end), end


@triton.jit
def _slot(ring: tl.tuple, number: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Where the output, the peaks and the totals of piece `number` start."""
    output = ring[0] + number % ring[2] * (SHAPE.rows * (SHAPE.width_v + 2))
    peak = output + SHAPE.rows * SHAPE.width_v
    return output, peak, peak + SHAPE.rows


@triton.jit
def _await_turn(ring: tl.tuple, number: tl.tensor) -> None:
    _, turns, slots = ring
    turn = tl.full([], -1, tl.int32)
    while turn != number // slots:
        turn = tl.atomic_add(turns + number % slots, 0, sem="acquire")


@triton.jit
def hand_in(
    ring: tl.tuple, piece: tl.tuple, state: tl.tuple, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Leaves `state` in this piece's slot. Says whether it was the last of its unit to do so."""
    first, place, splits = piece
    # The first lap finds every slot free.
    if first + place >= ring[2]:
        _await_turn(ring, first + place)
        _await_turn(ring, first)
    output, peak, total = _slot(ring, first + place, SHAPE)
    row, feature = tl.arange(0, SHAPE.rows), tl.arange(0, SHAPE.width_v)
    tl.store(output + row[:, None] * SHAPE.width_v + feature[None, :], state[0], live[:, None])
    tl.store(peak + row, state[1], live)
    tl.store(total + row, state[2], live)
    tl.debug_barrier()  # one thread announces what all have written
    return tl.atomic_add(ring[1] + ring[2] + first % ring[2], 1, sem="acq_rel") == splits - 1


@triton.jit
def merge(
    ring: tl.tuple, piece: tl.tuple, row: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The state of the tile's rows `row` over all the unit's keys, whichever piece came last."""
    ROWS: tl.constexpr = row.shape[0]
    WIDTH: tl.constexpr = SHAPE.width_v
    first, _, splits = piece
    output = tl.zeros([ROWS, WIDTH], tl.float32)
    peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, splits, _MERGED_AT_ONCE):
        place = start + tl.arange(0, _MERGED_AT_ONCE)[:, None]
        present = (place < splits) & live[None, :]
        outputs, peaks, totals = _slot(ring, first + place, SHAPE)
        elements = (outputs + row[None, :] * WIDTH)[:, :, None] + tl.arange(0, WIDTH)
        outputs = tl.load(elements, present[:, :, None], 0.0, cache_modifier=".cg")
        peaks = tl.load(peaks + row[None, :], present, float("-inf"), cache_modifier=".cg")
        totals = tl.load(totals + row[None, :], present, 0.0, cache_modifier=".cg")
        weights, correction, peak = softmax.align(peaks, peak)
        output = output * correction[:, None] + tl.sum(outputs * weights[:, :, None], 0)
        total = total * correction + tl.sum(totals * weights, 0)
    return output, peak, total


@triton.jit
def free_slots(ring: tl.tuple, piece: tl.tuple) -> None:
    _, turns, slots = ring
    first, _, splits = piece
    tl.store(turns + slots + first % slots, 0)
    tl.debug_barrier()  # every thread has read the slots, and the counter is 0 again
    place = tl.arange(0, _MOST_SPLITS)
    tl.atomic_add(turns + (first + place) % slots, 1, place < splits, sem="release")
