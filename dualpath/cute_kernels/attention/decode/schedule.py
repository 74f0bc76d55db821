"""Divides a batch among the blocks.

A sequence's work tiles each get splits in proportion to their share of the batch's keys, rounded
down, so that all the splits run at once. Splits are numbered by sequence, tile of queries, pack of
heads and then keys.

Every warp works a small batch out for itself, with a lane for each sequence. A larger batch has a
setup kernel, which writes a table of spans.
"""

import operator
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments
from dualpath.cute_kernels.attention.common.spans import (
    Scanner,
    keys_seen,
    locate_sequence,
    read_lengths,
)
from dualpath.cute_kernels.attention.decode.config import MOST_SPLITS, SPAN_BYTES, DecodeConfig
from dualpath.cute_kernels.attention.sm80.tiles import packing_of
from dualpath.cute_kernels.common import lanes, ptx
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.jit.placeholders import placeholder

SMALL_BATCH = 32
SETUP_THREADS = 256


class Grids(NamedTuple):
    blocks: Int32
    split_lane_bits: Int32  # In the merge, `1 << split_lane_bits` lanes share out a row's splits.
    spans: Int64  # The table's address.


class Span(NamedTuple):
    """It starts as a span of `specs.attention_metadata` does."""

    q_start: Int32
    q_length: Int32
    k_start: Int32
    k_length: Int32
    splits: Int32
    first_split: Int32
    end_split: Int32
    sequence: Int32


class Carry(NamedTuple):
    """Where one round of sequences leaves off."""

    q_row: Int32
    k_row: Int32


def span_of_split(
    config: DecodeConfig, args: Arguments, grids: Grids, split: Int32
) -> tuple[Span, Int32]:
    """Also returns the count of all splits. Past that, the span is empty."""
    spans, total = _candidates(config, args, grids, Span._fields.index("first_split"), split)
    return _pick(spans, (spans.first_split <= split) & (split < spans.end_split)), total


def span_of_row(config: DecodeConfig, args: Arguments, grids: Grids, row: Int32) -> Span:
    """The span is empty if no sequence has this row of Q."""
    spans, _ = _candidates(config, args, grids, Span._fields.index("q_start"), row)
    return _pick(spans, (row >= spans.q_start) & (row - spans.q_start < spans.q_length))


def _pick(spans: Span, is_wanted: cutlass.Boolean) -> Span:
    wanted = Int32(cute.arch.vote_ballot_sync(is_wanted))
    owner = Int32(cute.arch.popc((wanted & -wanted) - 1))
    return Span(*(ptx.select(wanted != 0, cute.arch.shuffle_sync(x, owner), 0) for x in spans))


@cute.jit
def _candidates(
    config: cutlass.Constexpr, args: Arguments, grids: Grids, field: cutlass.Constexpr, key: Int32
) -> tuple[Span, Int32]:
    """A span for each lane. Among them is the last one whose `field` is at most `key`."""
    spans, total, batch = placeholder(Span), Int32(0), args.problem.batch
    if batch <= SMALL_BATCH:
        spans, total = _schedule_in_warp(config, args)
    else:
        lane, first, count = cute.arch.lane_idx(), Int32(0), batch
        (total,) = _load(grids, batch - 1, Span._fields.index("end_split"), 1)
        while count > 32:
            count = divide_up(count, 32)
            probe = first + lane * count
            (start,) = _load(grids, cutlass.min(probe, batch - 1), field, 1)
            passed = cute.arch.vote_ballot_sync((probe < batch) & (start <= key))
            first += cutlass.max(Int32(cute.arch.popc(passed)) - 1, 0) * count
        sequence = cutlass.min(first + lane, batch - 1)
        spans = Span(*_load(grids, sequence, 0, 4), *_load(grids, sequence, 4, 4))
    return spans, total


def _schedule_in_warp(config: DecodeConfig, args: Arguments) -> tuple[Span, Int32]:
    scan = lanes.whole_warp_scan
    spans, _ = _read(config, args, cute.arch.lane_idx(), Carry(Int32(0), Int32(0)), scan)
    # These additions are never fused, so that both kernels get the same bits.
    cost = lanes.reduce(_cost(config, args, spans), ptx.add, lanes.neighbours(32))
    return _with_splits(config, args, spans, cost, Int32(0), scan)


@cute.kernel
def attention_decode_setup(config: cutlass.Constexpr, args: Arguments, grids: Grids) -> None:
    shared, warps = cutlass.memory.SmemAllocator(), cute.make_layout(SETUP_THREADS // 32)
    scan = partial(lanes.block_scan, warp_totals=shared.allocate_tensor(Int32, warps))
    warp_costs = shared.allocate_tensor(Float32, warps)
    thread, batch = cute.arch.thread_idx()[0], args.problem.batch
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    cost, carry, total = Float32(0), Carry(Int32(0), Int32(0)), Int32(0)
    for base in cutlass.range(0, batch, SETUP_THREADS, unroll=1):
        span, carry = _read(config, args, base + thread, carry, scan)
        ptx.store_if(base + thread < batch, _address(grids, base + thread, 0), 16, span[:4])
        cost += _cost(config, args, span)
    cost = lanes.block_scan(cost, Float32(0), ptx.add, warp_costs).total
    for base in cutlass.range(0, batch, SETUP_THREADS, unroll=1):
        exists, address = base + thread < batch, _address(grids, base + thread, 0)
        span = Span._make([*ptx.load_if(exists, address, 16, fresh=True), 0, 0, 0, base + thread])
        span, total = _with_splits(config, args, span, cost, total, scan)
        ptx.store_if(exists, address + 16, 16, span[4:])


def _address(grids: Grids, sequence: Int32, field: int) -> Int64:
    return grids.spans + Int64(sequence) * SPAN_BYTES + 4 * field


def _load(grids: Grids, sequence: Int32, field: int, count: int) -> list[Int32]:
    return ptx.load_cached(_address(grids, sequence, field), 4 * count)


def _read(
    config: DecodeConfig, args: Arguments, sequence: Int32, carry: Carry, scan: Scanner
) -> tuple[Span, Carry]:
    problem = args.problem
    q_given, k_given = (read_lengths(side, problem, sequence) for side in (args.queries, args.keys))
    *queries, q_row = locate_sequence(args.queries, problem, sequence, q_given, carry.q_row, scan)
    keys, k_row = [Int32(0), k_given.length], carry.k_row
    if not config.paged:
        *keys, k_row = locate_sequence(args.keys, problem, sequence, k_given, k_row, scan)
    return Span._make([*queries, *keys, *[Int32(0)] * 3, sequence]), Carry(q_row, k_row)


def _with_splits(
    config: DecodeConfig,
    args: Arguments,
    span: Span,
    batch_cost: Float32,
    earlier_splits: Int32,
    scan: Scanner,
) -> tuple[Span, Int32]:
    work_tiles, key_tiles = _tiles(config, args, span)
    splits_per_tile = Float32(args.blocks) * ptx.reciprocal(cute.arch.fmax(batch_cost, 1.0))
    most = cutlass.min(divide_up(key_tiles, config.warps), MOST_SPLITS)
    splits = cutlass.max(cutlass.min(Int32(Float32(key_tiles) * splits_per_tile), most), 1)
    first, end, total = scan(work_tiles * splits, earlier_splits, operator.add)
    return span._replace(splits=splits, first_split=first, end_split=end), total


def _tiles(config: DecodeConfig, args: Arguments, span: Span) -> tuple[Int32, Int32]:
    """Returns a sequence's work tiles, and the most key tiles that one has."""
    work_tiles = packing_of(config).work_tiles(args.problem, span.q_length, config.wide_heads)
    keys = keys_seen(args.problem, span.q_length, span.k_length)
    return work_tiles, divide_up(keys, config.tile_keys)


def _cost(config: DecodeConfig, args: Arguments, span: Span) -> Float32:
    work_tiles, key_tiles = _tiles(config, args, span)
    return Float32(work_tiles) * Float32(key_tiles)
