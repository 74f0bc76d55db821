"""Finds a program's group and tile. Each program reads the offsets itself, `CHUNK` at a time."""

import triton
import triton.language as tl

from dualpath.specs.buffers import GROUP_PADDING
from dualpath.triton_kernels.common.scans import running_maximum

# A raster stripe has at most this many row tiles, which stay in L2 while the weights stream past.
_STRIPE_TILES = tl.constexpr(8)
_GROUP_PADDING = tl.constexpr(GROUP_PADDING)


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
    """Returns the group of the `index`th row tile, and its first row, end and first row tile.

    The rows after the last group count as group `groups`. Beyond them, first row and end are equal.
    """
    zero = groups * 0
    group, start, end, first_tile = zero, zero, zero, zero
    chunk, row, tiles_before = zero, zero, zero
    while (chunk <= groups) & (tiles_before <= index):
        lane = chunk + tl.arange(0, CHUNK)
        pointers = offsets + lane.to(tl.int64) * stride
        given = tl.load(pointers, lane < groups, rows)
        previous = tl.load(pointers - stride, (lane > 0) & (lane <= groups), rows)
        previous = tl.where(lane == chunk, row, previous)
        starts = tl.minimum(running_maximum(previous), rows)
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
    """Returns a group's first row and its end."""
    start = group * 0
    for chunk in range(0, group, CHUNK):
        lane = chunk + tl.arange(0, CHUNK)
        earlier = tl.load(offsets + lane.to(tl.int64) * stride, lane < group, 0)
        start = tl.maximum(start, tl.max(earlier))
    end = tl.maximum(tl.load(offsets + group.to(tl.int64) * stride), start)
    return tl.minimum(start, rows), tl.minimum(end, rows)


@triton.jit
def place_group(
    counts: tl.tensor,
    stride: tl.int64,
    group: tl.int32,
    groups: tl.int32,
    rows: tl.int32,
    ARE_ENDS: tl.constexpr,
    PACKING: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """Returns a group's `groups.Entry`, from the groups' ends or from their sizes."""
    zero = rows * 0
    end, own, padded, packed = zero, zero, zero, zero
    for chunk in range(0, group + 1, CHUNK):
        lane = chunk + tl.arange(0, CHUNK)
        pointers, wanted = counts + lane.to(tl.int64) * stride, (lane <= group) & (lane < groups)
        given = tl.minimum(tl.maximum(tl.load(pointers, wanted, 0), 0), rows)
        if ARE_ENDS:
            previous = tl.maximum(tl.load(pointers - stride, wanted & (lane > 0), 0), end)
            starts = tl.minimum(running_maximum(previous), rows)
            sizes = tl.maximum(given - starts, 0)
        else:
            starts = tl.minimum(end + tl.cumsum(given.to(tl.int64), 0) - given, rows).to(tl.int32)
            sizes = tl.minimum(given, rows - starts)
        end += tl.sum(sizes)
        own += tl.sum(tl.where(lane == group, sizes, 0))
        padded += tl.sum(_round_up(sizes, _GROUP_PADDING))
        packed += tl.sum(_round_up(sizes, PACKING))
    tall, long = _round_up(own, _GROUP_PADDING), _round_up(own, PACKING)
    return end - own, own, padded - tall, tall, packed - long, long, own, group


@triton.jit
def _round_up(value: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    return (value + (MULTIPLE - 1)) & -MULTIPLE


@triton.jit
def rasterize(index: tl.int32, tiles_m: tl.int32, tiles_n: tl.int32) -> tl.tuple:
    """Returns the row and column of a grid's `index`th tile.

    The order runs down a stripe of rows, then across that stripe, and then on to the next.
    """
    stripe = tl.cdiv(tiles_m, tl.cdiv(tiles_m, _STRIPE_TILES))
    first = index // (stripe * tiles_n) * stripe
    in_stripe, height = index - first * tiles_n, tl.minimum(stripe, tiles_m - first)
    return first + in_stripe % height, in_stripe // height
