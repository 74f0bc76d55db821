"""Merges partial attention results, and differentiates that. A program takes a run of rows.

A part arrives as a tuple of its output, that tensor's four strides, its LSE and that tensor's three
strides. All strides have been through `disguised`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.triton_kernels.common.integers import revealed

_SIZES = ["count", "rows", "tokens", "heads", "feature_units"]
_NO_KEYS = tl.constexpr(float("-inf"))


class Strides(NamedTuple):
    """These are still disguised. An LSE has no feature axis."""

    entry: tl.tensor
    token: tl.tensor
    head: tl.tensor
    feature: tl.tensor = 0


class Part(NamedTuple):
    """An attention result, or the gradient of one."""

    out: tl.tensor
    out_strides: Strides
    lse: tl.tensor
    lse_strides: Strides


class Coordinates(NamedTuple):
    entry: tl.tensor
    token: tl.tensor
    head: tl.tensor


@triton.jit
def _part(argument: tl.tuple) -> Part:
    out, out_strides, lse, lse_strides = argument
    return Part(out, Strides(*out_strides), lse, Strides(*lse_strides))


@triton.jit
def _offset(strides: Strides, coords: Coordinates) -> tl.tensor:
    return (
        coords.entry * revealed(strides.entry)
        + coords.token * revealed(strides.token)
        + coords.head * revealed(strides.head)
    )


@triton.jit
def _out_pointers(
    part: Part, coords: Coordinates, features: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Outer strides count in `WIDTH` elements, so the compiler knows that rows are aligned."""
    if WIDTH == 1:
        features = features.to(tl.int64) * revealed(part.out_strides.feature)
    return part.out + (_offset(part.out_strides, coords) * WIDTH)[:, None] + features[None, :]


@triton.jit
def _rows(
    count: tl.int32, rows: tl.int64, tokens: tl.int64, heads: tl.int64, ROWS: tl.constexpr
) -> tl.tuple:
    """Returns this program's rows, their numbers of parts (0 past the end) and coordinates."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    position = row // heads
    entry = position // tokens
    coords = Coordinates(entry, position - entry * tokens, row - position * heads)
    return row, tl.where(row < rows, count, 0), coords


@triton.jit
def _softmax_over_parts(parts: tl.tuple, counts: tl.tensor, coords: Coordinates) -> tl.tuple:
    """Returns which rows of each part saw a key, each part's share of the result, and the LSE."""
    lses: tl.tuple = ()
    row_max = tl.full(counts.shape, _NO_KEYS, tl.float32)
    for i in tl.static_range(len(parts)):
        part = _part(parts[i])
        lses += (tl.load(part.lse + _offset(part.lse_strides, coords), counts > i, _NO_KEYS),)
        row_max = tl.maximum(row_max, lses[i])
    shift = tl.where(row_max == _NO_KEYS, 0.0, row_max)
    row_sum = tl.zeros(counts.shape, tl.float32)
    for i in tl.static_range(len(parts)):
        row_sum += tl.exp(lses[i] - shift)
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    live: tl.tuple = ()
    shares: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        live += (lses[i] != _NO_KEYS,)
        shares += (tl.div_rn(tl.exp(lses[i] - shift), divisor),)
    return live, shares, shift + tl.log(row_sum)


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
    result = _part(merged)
    _, counts, coords = _rows(count, rows, tokens, heads, ROWS)
    exists = counts > 0
    live, shares, lse = _softmax_over_parts(parts, counts, coords)
    tl.store(result.lse + _offset(result.lse_strides, coords), lse, exists)
    size = feature_units * WIDTH
    for step in range(tl.cdiv(size, FEATURES)):
        features = step * FEATURES + tl.arange(0, FEATURES)
        inside = (features < size)[None, :]
        acc = tl.zeros((ROWS, FEATURES), tl.float32)
        for i in tl.static_range(len(parts)):
            pointers = _out_pointers(_part(parts[i]), coords, features, WIDTH)
            values = tl.load(pointers, live[i][:, None] & inside, 0.0).to(tl.float32)
            acc += shares[i][:, None] * values
        target = _out_pointers(result, coords, features, WIDTH)
        tl.store(target, acc.to(result.out.dtype.element_ty), exists[:, None] & inside)


@triton.jit(do_not_specialize=_SIZES)
def merge_backward(
    parts: tl.tuple,
    upstream: tl.tuple,
    gradients: tl.tuple,
    count: tl.int32,
    rows: tl.int64,
    tokens: tl.int64,
    heads: tl.int64,
    feature_units: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """`gradients` holds `douts`, `dlses`, and the strides of one part of `dlses`."""
    dresult = _part(upstream)
    douts, dlses, dlse_strides = gradients
    row, counts, coords = _rows(count, rows, tokens, heads, ROWS)
    exists = counts > 0
    live, shares, _ = _softmax_over_parts(parts, counts, coords)
    size, rows = feature_units * WIDTH, rows.to(tl.int64)
    # Column i holds dout . outs[i].
    part_index = tl.arange(0, len(parts))[None, :]
    dots = tl.zeros((ROWS, len(parts)), tl.float32)
    for step in range(tl.cdiv(size, FEATURES)):
        features = step * FEATURES + tl.arange(0, FEATURES)
        inside = (features < size)[None, :]
        source = _out_pointers(dresult, coords, features, WIDTH)
        dout = tl.load(source, exists[:, None] & inside, 0.0).to(tl.float32)
        for i in tl.static_range(len(parts)):
            pointers = _out_pointers(_part(parts[i]), coords, features, WIDTH)
            values = tl.load(pointers, live[i][:, None] & inside, 0.0).to(tl.float32)
            dots += tl.where(part_index == i, tl.sum(dout * values, 1)[:, None], 0.0)
            scaled = tl.where(live[i][:, None], shares[i][:, None] * dout, 0.0)
            target = douts + ((i * rows + row) * size)[:, None] + features[None, :]
            tl.store(target, scaled.to(douts.dtype.element_ty), inside & (counts > i)[:, None])

    mean = tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(len(parts)):
        mean += shares[i] * tl.sum(tl.where(part_index == i, dots, 0.0), 1)
    dlse = tl.load(dresult.lse + _offset(dresult.lse_strides, coords), exists)
    for i in tl.static_range(len(parts)):
        dot = tl.sum(tl.where(part_index == i, dots, 0.0), 1)
        tl.store(
            dlses + i * rows + _offset(Strides(*dlse_strides), coords),
            tl.where(live[i], shares[i] * (dot - mean + dlse), 0.0),
            counts > i,
        )
