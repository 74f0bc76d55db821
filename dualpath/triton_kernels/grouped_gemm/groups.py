"""Where a program's group lies. Each one reads the offsets itself, `CHUNK` at a time."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)  # tiles of rows that stay in L2 while the weights go by


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def locate_tile(
    offsets: tl.tensor,
    stride: tl.int64,
    groups: tl.int32,
    rows: tl.int32,
    index: tl.int32,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """(group, its first row, its end, its first tile), for the `index`th tile of rows.

    The rows after the last group count as group `groups`. Beyond them, first row and end are equal.
    """
    zero = groups * 0
    group, start, end, first_tile = zero, zero, zero, zero
    chunk, row, tiles_before = zero, zero, zero
    while (chunk <= groups) & (tiles_before <= index):
        lane = chunk + tl.arange(0, CHUNK)
        place = offsets + lane.to(tl.int64) * stride
        given = tl.load(place, lane < groups, rows)
        previous = tl.load(place - stride, (lane > 0) & (lane <= groups), rows)
        previous = tl.where(lane == chunk, row, previous)
        starts = tl.minimum(tl.associative_scan(previous, 0, _larger), rows)
        ends = tl.minimum(tl.maximum(given, starts), rows)
        tiles = tl.cdiv(ends - starts, ROWS)
        firsts = tiles_before + tl.cumsum(tiles, 0) - tiles
        holds = (firsts <= index) & (firsts + tiles > index)
        group, first_tile = tl.sum(tl.where(holds, lane, 0)), tl.sum(tl.where(holds, firsts, 0))
        start, end = tl.sum(tl.where(holds, starts, 0)), tl.sum(tl.where(holds, ends, 0))
        row = tl.max(ends)
        tiles_before += tl.sum(tiles)
        chunk += CHUNK
    return group, start, end, first_tile


@triton.jit
def rows_of(
    offsets: tl.tensor, stride: tl.int64, group: tl.int32, rows: tl.int32, CHUNK: tl.constexpr
) -> tl.tuple:
    """(first row, end)."""
    start = group * 0
    for chunk in range(0, group, CHUNK):
        lane = chunk + tl.arange(0, CHUNK)
        earlier = tl.load(offsets + lane.to(tl.int64) * stride, lane < group, 0)
        start = tl.maximum(start, tl.max(earlier))
    end = tl.maximum(tl.load(offsets + group.to(tl.int64) * stride), start)
    return tl.minimum(start, rows), tl.minimum(end, rows)


@triton.jit
def in_bands(index: tl.int32, down: tl.int32, across: tl.int32) -> tl.tuple:
    """(row, column) of a grid's `index`th tile: down a band, across it, then on to the next."""
    band = tl.cdiv(down, tl.cdiv(down, _BAND))
    first = index // (band * across) * band
    in_band, height = index - first * across, tl.minimum(band, down - first)
    return first + in_band % height, in_band // height
