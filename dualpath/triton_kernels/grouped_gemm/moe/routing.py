"""Sorts the choices by expert, stably and without atomics.

The choices are cut into spans. Within its span, a choice's rank is the number of choices that sort
before it, which a program counts directly. With one span, as in a decode, that rank is its row.
With more, a scan of the spans' counts says how far to shift each expert's ranks.
"""

import triton
import triton.language as tl

_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def load_choices(table: tl.tuple, choice: tl.tensor, top_k: tl.int32, mask: tl.tensor) -> tl.tensor:
    """`table` is a (T, K) tensor with its two strides."""
    token, k = (choice // top_k).to(tl.int64), (choice % top_k).to(tl.int64)
    return tl.load(table[0] + token * table[1] + k * table[2], mask, 0)


@triton.jit
def _keys(
    ids: tl.tuple, choice: tl.tensor, end: tl.int32, top_k: tl.int32, experts: tl.int32
) -> tl.tensor:
    """Ids of no expert sort after the experts, and choices from `end` on after those."""
    given = load_choices(ids, choice, top_k, choice < end)
    key = tl.where((given >= 0) & (given < experts), given.to(tl.int32), experts)
    return tl.where(choice < end, key, _LAST)


@triton.jit
def _count_before(
    key: tl.tensor,
    choice: tl.tensor,
    ids: tl.tuple,
    start: tl.int32,
    end: tl.int32,
    top_k: tl.int32,
    experts: tl.int32,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Counts the span's choices that have a lower key, or the same key and a lower index."""
    count = tl.zeros(key.shape, tl.int32)
    for first in range(start, end, STEP):
        place = tl.arange(0, STEP)
        others = _keys(ids, first + place, end, top_k, experts)
        bound = key[None, :] + (place[:, None] < (choice - first)[None, :]).to(tl.int32)
        count += tl.sum((others[:, None] < bound).to(tl.int32), 0)
    return count


@triton.jit(do_not_specialize=["choices", "top_k", "experts", "span", "placing"])
def rank(
    ids: tl.tuple,
    weights: tl.tuple,
    ends: tl.tensor,
    shifts: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    row_weights: tl.tensor,
    choices: tl.int32,
    top_k: tl.int32,
    experts: tl.int32,
    span: tl.int32,
    placing: tl.int32,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The first `placing` programs give choices their rows, and the others fill `ends`.

    That is (expert, span), and has the rank at which an expert's choices end in a span.
    """
    lane, spans = tl.arange(0, LANES), tl.cdiv(choices, span)
    if tl.program_id(0) < placing:
        choice, index = tl.program_id(0) * LANES + lane, tl.program_id(0) * LANES // span
        start, end = index * span, tl.minimum(index * span + span, choices)
        key, live = _keys(ids, choice, end, top_k, experts), choice < end
        weight = load_choices(weights, choice, top_k, live).to(tl.float32)
        row = _count_before(key, choice, ids, start, end, top_k, experts, STEP)
        if shifts is not None:
            row += tl.load(shifts + key.to(tl.int64) * spans + index, live, 0)
        tl.store(rows + choice, row, live)
        tl.store(tokens + row, choice // top_k, live)
        tl.store(row_weights + row, tl.where(key < experts, weight, 0.0), live)
    else:
        counting = tl.program_id(0) - placing
        expert, index = counting // spans * LANES + lane, counting % spans
        start, end = index * span, tl.minimum(index * span + span, choices)
        count = _count_before(expert + 1, lane * 0, ids, start, end, top_k, experts, STEP)
        tl.store(ends + expert.to(tl.int64) * spans + index, count, expert < experts)


@triton.jit(do_not_specialize=["experts", "spans", "span"])
def scan_spans(
    ends: tl.tensor,
    shifts: tl.tensor,
    offsets: tl.tensor,
    experts: tl.int32,
    spans: tl.int32,
    span: tl.int32,
    STEP: tl.constexpr,
) -> None:
    """A program takes one expert, or last of all the choices of none.

    Before an expert's choices in one span come all lower experts' choices in the other spans, and
    its own in the earlier spans.
    """
    expert = tl.program_id(0)
    line, lane = expert.to(tl.int64) * spans, tl.arange(0, STEP)
    lower_spans, own_spans = tl.where(expert > 0, spans, 0), tl.where(expert < experts, spans, 0)
    row = spans * 0
    for first in range(0, spans, STEP):
        index = first + lane
        row += tl.sum(tl.load(ends + line - spans + index, index < lower_spans, 0))
    for first in range(0, spans, STEP):
        index = first + lane
        starts = tl.load(ends + line - spans + index, index < lower_spans, 0)
        own_ends = tl.load(ends + line + index, index < own_spans, span)
        counts = tl.where(index < spans, own_ends - starts, 0)
        tl.store(shifts + line + index, row + tl.cumsum(counts, 0) - counts - starts, index < spans)
        row += tl.sum(counts)
    tl.store(offsets + expert, row, expert < experts)
