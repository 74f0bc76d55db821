"""Merges attention results, and differentiates that. A program takes a run of rows.

A part is `(out, its four strides, lse, its three strides)`. The strides are disguised.
"""

from collections.abc import Iterable

import triton
import triton.language as tl

_SIZES = ["count", "rows", "tokens", "heads", "feature_units"]
_NO_KEYS = tl.constexpr(float("-inf"))


def disguised(strides: Iterable[int]) -> tuple[int, ...]:
    """Triton always specializes the integers in a tuple, so make each a 64-bit multiple of 16."""
    return tuple((stride + 2**32) << 4 for stride in strides)


@triton.jit
def _stride(disguise: tl.tensor) -> tl.tensor:
    return (disguise >> 4) - 2**32


@triton.jit
def _offset(strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    return (
        place[0] * _stride(strides[0])
        + place[1] * _stride(strides[1])
        + place[2] * _stride(strides[2])
    )


@triton.jit
def _out_pointers(
    part: tl.tuple, place: tl.tuple, features: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Outer strides count in `WIDTH` elements, so the compiler knows that rows are aligned."""
    if WIDTH == 1:
        features = features.to(tl.int64) * _stride(part[1][3])
    return part[0] + (_offset(part[1], place) * WIDTH)[:, None] + features[None, :]


@triton.jit
def _rows(
    count: tl.int32, rows: tl.int64, tokens: tl.int64, heads: tl.int64, ROWS: tl.constexpr
) -> tl.tuple:
    """This program's rows, their numbers of parts (0 past the end), and (entry, token, head)."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    position = row // heads
    entry = position // tokens
    place = entry, position - entry * tokens, row - position * heads
    return row, tl.where(row < rows, count, 0), place


@triton.jit
def _weights(parts: tl.tuple, counts: tl.tensor, place: tl.tuple) -> tl.tuple:
    """For each part, which rows saw a key and its share of the result. Then the merged LSE."""
    lses: tl.tuple = ()
    largest = tl.full(counts.shape, _NO_KEYS, tl.float32)
    for i in tl.static_range(len(parts)):
        lses += (tl.load(parts[i][2] + _offset(parts[i][3], place), counts > i, _NO_KEYS),)
        largest = tl.maximum(largest, lses[i])
    shift = tl.where(largest == _NO_KEYS, 0.0, largest)
    total = tl.zeros(counts.shape, tl.float32)
    for i in tl.static_range(len(parts)):
        total += tl.exp(lses[i] - shift)
    divisor = tl.where(total == 0, 1.0, total)
    live: tl.tuple = ()
    shares: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        live += (lses[i] != _NO_KEYS,)
        shares += (tl.div_rn(tl.exp(lses[i] - shift), divisor),)
    return live, shares, shift + tl.log(total)


@triton.jit(do_not_specialize=_SIZES)
def merge(
    parts: tl.tuple,
    merged: tl.tuple,
    count: tl.int32,
    rows: tl.int64,
    tokens: tl.int64,
    heads: tl.int64,
    feature_units: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    _, counts, place = _rows(count, rows, tokens, heads, ROWS)
    exists = counts > 0
    live, shares, lse = _weights(parts, counts, place)
    tl.store(merged[2] + _offset(merged[3], place), lse, exists)
    size = feature_units * WIDTH
    for step in range(tl.cdiv(size, FEATURES)):
        features = step * FEATURES + tl.arange(0, FEATURES)
        inside = (features < size)[None, :]
        total = tl.zeros((ROWS, FEATURES), tl.float32)
        for i in tl.static_range(len(parts)):
            of_part = _out_pointers(parts[i], place, features, WIDTH)
            values = tl.load(of_part, live[i][:, None] & inside, 0.0).to(tl.float32)
            total += shares[i][:, None] * values
        target = _out_pointers(merged, place, features, WIDTH)
        tl.store(target, total.to(merged[0].dtype.element_ty), exists[:, None] & inside)


@triton.jit(do_not_specialize=_SIZES)
def merge_backward(
    parts: tl.tuple,
    upstream: tl.tuple,
    gradients: tl.tuple,  # (douts, dlses, the strides of one part of dlses)
    count: tl.int32,
    rows: tl.int64,
    tokens: tl.int64,
    heads: tl.int64,
    feature_units: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    row, counts, place = _rows(count, rows, tokens, heads, ROWS)
    exists = counts > 0
    live, shares, _ = _weights(parts, counts, place)
    size, rows = feature_units * WIDTH, rows.to(tl.int64)
    # Column i holds dout . outs[i].
    slot = tl.arange(0, len(parts))[None, :]
    dots = tl.zeros((ROWS, len(parts)), tl.float32)
    for step in range(tl.cdiv(size, FEATURES)):
        features = step * FEATURES + tl.arange(0, FEATURES)
        inside = (features < size)[None, :]
        source = _out_pointers(upstream, place, features, WIDTH)
        dout = tl.load(source, exists[:, None] & inside, 0.0).to(tl.float32)
        for i in tl.static_range(len(parts)):
            of_part = _out_pointers(parts[i], place, features, WIDTH)
            values = tl.load(of_part, live[i][:, None] & inside, 0.0).to(tl.float32)
            dots += tl.where(slot == i, tl.sum(dout * values, 1)[:, None], 0.0)
            scaled = tl.where(live[i][:, None], shares[i][:, None] * dout, 0.0)
            target = gradients[0] + ((i * rows + row) * size)[:, None] + features[None, :]
            tl.store(
                target, scaled.to(gradients[0].dtype.element_ty), inside & (counts > i)[:, None]
            )

    mean = tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(len(parts)):
        mean += shares[i] * tl.sum(tl.where(slot == i, dots, 0.0), 1)
    dlse = tl.load(upstream[2] + _offset(upstream[3], place), exists)
    for i in tl.static_range(len(parts)):
        dot = tl.sum(tl.where(slot == i, dots, 0.0), 1)
        tl.store(
            gradients[1] + i * rows + _offset(gradients[2], place),
            tl.where(live[i], shares[i] * (dot - mean + dlse), 0.0),
            counts > i,
        )
