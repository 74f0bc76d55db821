"""One kernel, whose programs take rows of Q, then of K, then of V, and last the new lengths.

A row is one head of one token. Tensors arrive in tuples with their strides, and every integer in a
tuple has been through `disguised`. An absent one is `()`, since Triton 3.6 takes no None in a
tuple. `specs.rotary` describes the operands and indices.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs import attention, rotary
from dualpath.triton_kernels.common import encoding
from dualpath.triton_kernels.common.integers import revealed

_MAX_ROWS, _NOWHERE = tl.constexpr(attention.MAX_ROWS), tl.constexpr(rotary.NOWHERE)
_SIZES = ["q_end", "k_end", "v_end", "table_rows", "batch", "pages", "page_size", "room"]


class Rows(NamedTuple):
    """Where a program's rows start, in the source and in the target."""

    source: tl.tensor
    source_stride: tl.tensor
    target: tl.tensor
    target_stride: tl.tensor
    live: tl.tensor


@triton.jit
def _edge(cu_seqlens: tl.tuple, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointer, stride = cu_seqlens
    edge = tl.load(pointer + index * revealed(stride), mask, 0).to(tl.int64)
    return tl.minimum(tl.maximum(edge, 0), _MAX_ROWS)


@triton.jit
def _find_sequence(cu_seqlens: tl.tuple, token: tl.tensor, batch: tl.tensor) -> tl.tuple:
    """A binary search. It returns each token's sequence, its index there, and if it has one."""
    sequence = tl.zeros_like(token)
    span = batch + 1
    while span > 1:
        span = (span + 1) >> 1
        probe = sequence + span
        inside = probe <= batch
        sequence = tl.where(inside & (_edge(cu_seqlens, probe, inside) <= token), probe, sequence)
    index = token - _edge(cu_seqlens, sequence, sequence < batch)
    return sequence, index, (sequence < batch) & (index >= 0)


@triton.jit
def _index(indices: tl.tuple, entry: tl.tensor, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """It is negative for a token that is masked, or whose sequence's first index is."""
    pointer, entry_stride, token_stride, step = indices
    offset = entry * revealed(entry_stride) + token * revealed(token_stride)
    first = tl.load(pointer + offset, mask, -1).to(tl.int64)
    return tl.where(first < 0, _NOWHERE, tl.minimum(first, 1 << 31) + token * revealed(step))


@triton.jit
def _starts(
    tensor: tl.tuple, entry: tl.tensor, token: tl.tensor, head: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    pointer, entry_stride, token_stride, head_stride, _ = tensor
    offset = entry * revealed(entry_stride) + token * revealed(token_stride)
    return pointer + (offset + head * revealed(head_stride)) * UNIT


@triton.jit
def _at(starts: tl.tensor, stride: tl.tensor, columns: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    if UNIT == 1:
        columns = columns.to(tl.int64) * revealed(stride)
    return starts[:, None] + columns[None, :]


@triton.jit
def _load(rows: Rows, features: tl.tensor, inside: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    pointers = _at(rows.source, rows.source_stride, features, SHAPE.unit)
    return tl.load(pointers, rows.live[:, None] & inside[None, :], 0.0)


@triton.jit
def _store(
    rows: Rows,
    features: tl.tensor,
    inside: tl.tensor,
    tile: tl.tensor,
    descale: tl.tensor,
    SHAPE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    if rows.target.dtype.element_ty == tl.uint8:
        scaled = tl.div_rn(tile.to(tl.float32), descale[:, None])
        tile = encoding.to_fp8(scaled, CONFIG.e5m2, CONFIG.fp8_conversion)
    pointers = _at(rows.target, rows.target_stride, features, SHAPE.unit)
    tl.store(pointers, tile, rows.live[:, None] & inside[None, :])


@triton.jit
def _angles(
    table: tl.tuple, position: tl.tensor, pairs: tl.tensor, mask: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    pointer, row_stride, pair_stride = table
    starts = pointer + position * revealed(row_stride) * UNIT
    return tl.load(_at(starts, pair_stride, pairs, UNIT), mask, 0.0).to(tl.float32)


@triton.jit
def _rotate(
    rows: Rows,
    rotation: tl.tuple,
    position: tl.tensor,
    descale: tl.tensor,
    SHAPE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    tables, table_rows, sign = rotation
    COLUMNS: tl.constexpr = SHAPE.pair_columns
    turns = ((position >= 0) & (position < table_rows))[:, None]
    for first in range(0, SHAPE.pairs, COLUMNS):
        pairs = first + tl.arange(0, COLUMNS)
        inside = pairs < SHAPE.pairs
        if CONFIG.interleaved:
            features = 2 * first + tl.arange(0, 2 * COLUMNS)
            both = _load(rows, features, features < 2 * SHAPE.pairs, SHAPE)
            a, b = both.reshape(SHAPE.rows, COLUMNS, 2).split()
        else:
            a = _load(rows, pairs, inside, SHAPE)
            b = _load(rows, pairs + SHAPE.pairs, inside, SHAPE)
        mask = turns & inside[None, :]
        cos = _angles(tables[0], position, pairs, mask, CONFIG.table_unit)
        sin = _angles(tables[1], position, pairs, mask, CONFIG.table_unit) * sign
        wide_a, wide_b = a.to(tl.float32), b.to(tl.float32)
        a = tl.where(turns, (wide_a * cos - wide_b * sin).to(a.dtype), a)
        b = tl.where(turns, (wide_b * cos + wide_a * sin).to(b.dtype), b)
        if CONFIG.interleaved:
            both = tl.join(a, b).reshape(SHAPE.rows, 2 * COLUMNS)
            _store(rows, features, features < 2 * SHAPE.pairs, both, descale, SHAPE, CONFIG)
        else:
            _store(rows, pairs, inside, a, descale, SHAPE, CONFIG)
            _store(rows, pairs + SHAPE.pairs, inside, b, descale, SHAPE, CONFIG)


@triton.jit
def _move(
    operand: tl.tuple,
    program: tl.tensor,
    rotation: tl.tuple,
    batch: tl.tensor,
    places: tl.tuple,
    page_table: tl.tuple,
    cache_shape: tl.tuple,
    BY_SLOTS: tl.constexpr,
    SHAPE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Without `places`, the target has the source's order."""
    source, target, extents, cu_seqlens, positions, descales = operand
    row = program.to(tl.int64) * SHAPE.rows + tl.arange(0, SHAPE.rows)
    live = row < revealed(extents[0])
    tokens, heads = revealed(extents[1]), revealed(extents[2])
    flat_token = row // heads
    entry = flat_token // tokens
    token, head = flat_token - entry * tokens, row - flat_token * heads
    sequence, index, owned = entry, token, live
    if len(cu_seqlens) > 0:
        sequence, index, owned = _find_sequence(cu_seqlens, token, batch)
        owned &= live

    outer, inner = entry, token
    if len(places) > 0:
        pages, page_size, room = cache_shape
        place = _index(places, sequence, index, owned)
        live = (place >= 0) & (place < room)
        column = (place.to(tl.int32) // page_size).to(tl.int64)
        outer, inner = column if BY_SLOTS else sequence, place - column * page_size
        if len(page_table) > 0:
            offset = sequence * revealed(page_table[1]) + column * revealed(page_table[2])
            outer = tl.load(page_table[0] + offset, live, -1).to(tl.int64)
            live = (outer >= 0) & (outer < pages)
    rows = Rows(
        _starts(source, entry, token, head, SHAPE.unit),
        source[4],
        _starts(target, outer, inner, head, SHAPE.unit),
        target[4],
        live,
    )
    descale = tl.full([SHAPE.rows], 1.0, tl.float32)
    if len(descales) > 0:
        offset = sequence * revealed(descales[1]) + head * revealed(descales[2])
        descale = tl.load(descales[0] + offset, owned, 1.0)

    if len(positions) > 0:
        _rotate(rows, rotation, _index(positions, sequence, index, owned), descale, SHAPE, CONFIG)
    for first in range(2 * SHAPE.pairs, SHAPE.size, SHAPE.rest_columns):
        features = first + tl.arange(0, SHAPE.rest_columns)
        inside = features < SHAPE.size
        _store(rows, features, inside, _load(rows, features, inside, SHAPE), descale, SHAPE, CONFIG)


@triton.jit
def _write_totals(
    totals: tl.tensor, sequence: tl.tensor, batch: tl.tensor, places: tl.tuple, k: tl.tuple
) -> None:
    _, _, extents, cu_seqlens, _, _ = k
    live = sequence < batch
    if len(cu_seqlens) == 0:
        added = revealed(extents[1])
    else:
        added = _edge(cu_seqlens, sequence + 1, live) - _edge(cu_seqlens, sequence, live)
    before = tl.minimum(_index(places, sequence, tl.zeros_like(sequence), live), _MAX_ROWS)
    tl.store(totals + sequence, tl.maximum(before + added, 0).to(tl.int32), live)


@triton.jit(do_not_specialize=_SIZES)
def rotate_and_append(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    tables: tl.tuple,
    places: tl.tuple,
    page_table: tl.tuple,
    totals: tl.tensor,
    q_end: tl.int32,
    k_end: tl.int32,
    v_end: tl.int32,
    table_rows: tl.int32,
    sign: tl.float32,
    batch: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    room: tl.int32,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    rotation, shape = (tables, table_rows, sign), (pages, page_size, room)
    SLOTS: tl.constexpr = totals is None
    if len(q) > 0:  # noqa: SIM102
        if program < q_end:
            _move(q, program, rotation, batch, (), (), shape, SLOTS, Q, CONFIG)
    if len(k) > 0:
        if (program >= q_end) & (program < k_end):
            _move(k, program - q_end, rotation, batch, places, page_table, shape, SLOTS, K, CONFIG)
        if (program >= k_end) & (program < v_end):
            _move(v, program - k_end, rotation, batch, places, page_table, shape, SLOTS, V, CONFIG)
    if totals is not None:  # noqa: SIM102
        if program >= v_end:
            first = (program - v_end).to(tl.int64) * CONFIG.lengths
            _write_totals(totals, first + tl.arange(0, CONFIG.lengths), batch, places, k)
