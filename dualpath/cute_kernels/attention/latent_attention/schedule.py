"""Walks a block's stretch of the line that `specs.latent_attention` describes.

The walk is cheap and needs no counter, so every warp does it for itself.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, Uint64, cute

from dualpath.cute_kernels.attention.latent_attention.arguments import (
    Arguments,
    end_address,
    load_record,
    merge_record_address,
    span_address,
    store_record,
)
from dualpath.cute_kernels.attention.latent_attention.config import TILE_ROWS
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.specs.latent_attention import STEP_KEYS

WHOLE = -1


class Work(NamedTuple):
    """One row tile over a range of its sequence's keys."""

    sequence: Int32
    first_row: Int32  # It counts through all of Q.
    rows: Int32
    k_start: Int32
    first_key: Int32
    end_key: Int32
    diagonal: Int32  # Under a causal mask, Q's token t sees the keys up to this plus t.
    slot: Int32  # Where a partial result goes, or `WHOLE`.
    splits: Int32  # How many the pass has, if this is the first of several. Else 0.


def passes_of(args: Arguments, queries: Int32) -> Int32:
    return divide_up(queries * args.heads, args.team_size * TILE_ROWS)


def steps_of(keys: Int32) -> Int32:
    """A sequence without keys takes a step too, in which its output is written."""
    return cutlass.max(divide_up(keys, STEP_KEYS), 1)


def pass_length(steps: Int32, quota: Int32, lead: Int32) -> Int32:
    return ptx.select(lead != 0, steps + lead, divide_up(steps, quota) * quota)


def _end_of(args: Arguments, sequence: Int32) -> Int64:
    low, high = ptx.load_cached(end_address(args, sequence), 8)
    return (Int64(high) << 32) | Int64(Uint32(low))


@cute.jit
def _sequence_at(args: Arguments, position: Int64) -> Int32:
    """Each round of the search takes 32 probes."""
    sequence, step = Int32(0), args.batch
    while step > 1:
        step = divide_up(step, 32)
        probe = cutlass.min(sequence + (cute.arch.lane_idx() + 1) * step, args.batch) - 1
        passed = cute.arch.vote_ballot_sync(_end_of(args, probe) <= position)
        sequence += Int32(cute.arch.popc(passed)) * step
    return sequence


def _work_at(args: Arguments, position: Int64, left: Int32) -> tuple[Work, Int32]:
    """Returns the work, which may have no rows, and how many steps are left after its pass."""
    block, sequence = cute.arch.block_idx()[0], _sequence_at(args, position)
    quota, lead, _, _ = load_record(args.workspace)
    q_start, queries, k_start, keys = load_record(span_address(args, sequence))
    steps, passes = steps_of(keys), passes_of(args, queries)
    length = pass_length(steps, quota, lead)
    along = position - _end_of(args, sequence) + Int64(passes) * Int64(length)
    index = Int32(Uint64(along) // Uint64(length))
    offset = Int32(along) - index * length
    first, end = cutlass.max(offset - lead, 0), cutlass.min(offset + left - lead, steps)

    row = (index * args.team_size + Int32(Uint32(block) % Uint32(args.team_size))) * TILE_ROWS
    rows = ptx.select(first < end, cutlass.min(queries * args.heads - row, TILE_ROWS), 0)
    last_seen = keys - queries + divide(cutlass.max(row + rows - 1, 0), args.heads)
    seen = ptx.select(args.causal != 0, last_seen + 1, keys)
    starts, ends = first == 0, end == steps
    work = Work(
        sequence,
        q_start * args.heads + row,
        rows,
        k_start,
        first * STEP_KEYS,
        cutlass.min(end * STEP_KEYS, seen),
        ptx.select(args.causal != 0, keys - queries - q_start, keys),
        ptx.select(starts & ends, Int32(WHOLE), 2 * block + Int32(starts)),
        ptx.select(starts & ~ends, 1 + divide_up(steps - end, quota), 0),
    )
    return Work(*map(cute.arch.make_warp_uniform, work)), left - (length - offset)


def clear_merge_record(args: Arguments) -> None:
    """The block's first thread must call this, before any `write_merge_record`."""
    record = merge_record_address(args, cute.arch.block_idx()[0])
    store_record(cute.arch.thread_idx()[0] == 0, record)


def write_merge_record(args: Arguments, work: Work) -> None:
    """Tells the merge kernel of a pass that this block starts but doesn't finish."""
    record = merge_record_address(args, cute.arch.block_idx()[0])
    needs_merge = (cute.arch.thread_idx()[0] == 0) & (work.splits > 0)
    store_record(needs_merge, record, work.first_row, work.rows, work.splits)


@cute.jit
def for_each_work(args: Arguments, action: cutlass.Constexpr, counts: Any) -> None:
    """`action(work, counts)` returns the new counts. The setup kernel must have ended."""
    # The walk is a chain of dependent loads, so the start of both tables is fetched at once.
    lane = cute.arch.lane_idx()
    ptx.prefetch_l1(end_address(args, cutlass.min(4 * lane, args.batch - 1)))
    for first in cutlass.range_constexpr(0, 128, 64):
        ptx.prefetch_l1(span_address(args, cutlass.min(first + 2 * lane, args.batch - 1)))
    quota = load_record(args.workspace)[0]
    start = Int64(divide(cute.arch.block_idx()[0], args.team_size)) * Int64(quota)
    end = cutlass.min(start + Int64(quota), _end_of(args, args.batch - 1))
    left = cute.arch.make_warp_uniform(Int32(cutlass.max(end - start, Int64(0))))
    while left > 0:
        work, left = _work_at(args, end - Int64(left), left)
        left = cute.arch.make_warp_uniform(left)
        if work.rows > 0:
            counts = action(work, counts)
