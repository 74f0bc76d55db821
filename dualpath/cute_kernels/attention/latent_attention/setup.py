"""The setup kernel: one block, which clamps the lengths and lays the passes on their line."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint64, cute

from dualpath.cute_kernels.attention.common.arguments import Lengths, load_integer
from dualpath.cute_kernels.attention.common.pages import prefetch_table
from dualpath.cute_kernels.attention.latent_attention import schedule
from dualpath.cute_kernels.attention.latent_attention.arguments import (
    Arguments,
    end_address,
    span_address,
    store_record,
)
from dualpath.cute_kernels.common import lanes, ptx
from dualpath.cute_kernels.common.integers import clamp, divide_up
from dualpath.cute_kernels.jit.target import traced
from dualpath.specs import latent_attention as spec

THREADS = 256
_WARPS = THREADS // 32
_MOST_SUMS = 3
_MOST_QUOTA = 1 << 30
_HALF_BITS = 26  # A warp's sum of such halves fits 31 bits.


class Extent(NamedTuple):
    passes: Int32
    steps: Int32


@cute.jit
def launch(args: Arguments, stream: Any) -> None:
    latent_setup(args).launch(
        grid=[1, 1, 1], block=[THREADS, 1, 1], stream=stream, use_pdl=traced().overlaps_launches
    )


@cute.kernel
def latent_setup(args: Arguments) -> None:
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    shared = cutlass.memory.SmemAllocator()
    narrow = shared.allocate_tensor(Int32, cute.make_layout(_WARPS))
    wide, first_sums, second_sums = (
        shared.allocate_tensor(Int64, cute.make_layout(_WARPS * count))
        for count in (1, _MOST_SUMS, _MOST_SUMS)
    )
    prefetch_table(args.table, args.batch, cute.arch.thread_idx()[0])
    *counts, first = _write_spans(args, narrow)
    steps, passes, tokens = _block_sums(counts, first_sums)
    streamed = cutlass.max(_share(args, steps + passes * spec.LEAD), spec.LEAST_QUOTA + spec.LEAD)
    least, loose = cutlass.max(_share(args, steps), spec.LEAST_QUOTA), streamed + spec.SLACK
    for_least, for_loose = _block_sums(_teams_needed(args, first, least, loose), second_sums)
    fits = for_loose <= Int64(args.teams)
    quota = ptx.select(for_least <= Int64(args.teams), least, ptx.select(fits, loose, streamed))
    lead = ptx.select(fits, Int32(0), spec.LEAD)
    has_padding = tokens < Int64(args.queries.rows)
    store_record(cute.arch.thread_idx()[0] == 0, args.workspace, quota, lead, has_padding)
    _write_ends(args, first, quota, lead, wide)


def _share(args: Arguments, steps: Int64) -> Int32:
    return clamp(Int64(Uint64(steps + Int64(args.teams - 1)) // Uint64(args.teams)), _MOST_QUOTA)


def _block_sums(values: Sequence[Int64], by_warp: cute.Tensor) -> list[Int64]:
    warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
    for i, value in enumerate(values):
        halves = value & (1 << _HALF_BITS) - 1, value >> _HALF_BITS
        low, high = (Int64(cute.arch.warp_redux_sync(Int32(x), "add")) for x in halves)
        total = (high << _HALF_BITS) + low
        _store_first_lane(by_warp, i * _WARPS + warp, total, lane)
    cute.arch.sync_threads()
    return [
        sum((by_warp[i * _WARPS + other] for other in range(1, _WARPS)), by_warp[i * _WARPS])
        for i in range(len(values))
    ]


@cute.jit
def _store_first_lane(tensor: cute.Tensor, index: Int32, value: Int64, lane: Int32) -> None:
    if lane == 0:
        tensor[index] = value


@cute.jit
def _read(args: Arguments, side: Lengths, sequence: Int32) -> tuple[Int32, Int32, Int32]:
    """The first sequence's start, this one's end by the prefix, and its length."""
    first, end, length = Int64(0), Int64(0), Int64(side.default)
    at = cutlass.min(sequence, args.batch - 1)
    if side.cu_seqlens.address != 0:
        first, end = load_integer(side.cu_seqlens, Int32(0)), load_integer(side.cu_seqlens, at + 1)
        length = Int64(side.rows)
    if side.seqlens.address != 0:
        length = load_integer(side.seqlens, at)
    base = ptx.select(args.rebase != 0, first, 0)
    length = ptx.select(sequence < args.batch, length, 0)
    return clamp(first - base, side.rows), clamp(end - base, side.rows), clamp(length, side.rows)


def _locate(
    side: Lengths, given: tuple[Int32, Int32, Int32], carry: Int32, warp_totals: cute.Tensor
) -> tuple[Int32, Int32, Int32]:
    """Returns the start, length and new carry. A prefix is read as its running maximum."""
    (first, end, length), has_prefix = given, side.cu_seqlens.address != 0

    def combine(a: Int32, b: Int32) -> Int32:
        return ptx.select(has_prefix, cutlass.max(a, b), cutlass.min(a + b, side.rows))

    value = ptx.select(has_prefix, end, length)
    scan = lanes.block_scan(value, cutlass.max(carry, first), combine, warp_totals)
    return scan.exclusive, cutlass.min(length, scan.inclusive - scan.exclusive), scan.total


@cute.jit
def _write_spans(args: Arguments, warp_totals: cute.Tensor) -> tuple[Int64, Int64, Int64, Extent]:
    """Returns the steps, passes and query tokens of this thread's sequences, and its first one."""
    first = Extent(Int32(0), Int32(0))
    steps, passes, tokens = Int64(0), Int64(0), Int64(0)
    q_carry, k_carry = Int32(0), Int32(0)
    for base in cutlass.range(0, args.batch, THREADS, unroll=1):
        sequence = base + cute.arch.thread_idx()[0]
        q_given = _read(args, args.queries, sequence)
        k_given = _read(args, args.keys, sequence)
        q_start, queries = sequence * args.queries.default, q_given[2]
        if (args.queries.cu_seqlens.address | args.queries.seqlens.address) != 0:
            q_start, queries, q_carry = _locate(args.queries, q_given, q_carry, warp_totals)
        k_start, keys = Int32(0), k_given[2]
        if args.table.size == 0:
            k_start, keys, k_carry = _locate(args.keys, k_given, k_carry, warp_totals)
        live = sequence < args.batch
        store_record(live, span_address(args, sequence), q_start, queries, k_start, keys)
        own = Extent(schedule.passes_of(args, queries), schedule.steps_of(keys))
        if base == 0:
            first = own
        steps += Int64(own.passes) * Int64(own.steps)
        passes += Int64(own.passes)
        tokens += Int64(queries)
    return steps, passes, tokens, first


@cute.jit
def _own_sequence(args: Arguments, first: Extent, sequence: Int32) -> tuple[Int64, Int32]:
    """The passes and steps of a sequence whose span this thread wrote."""
    own = first
    if sequence >= THREADS:
        exists = Boolean(sequence < args.batch)
        span = ptx.load_if(exists, span_address(args, sequence), 16, fresh=True)
        passes = schedule.passes_of(args, span[spec.Q_LENGTH])
        own = Extent(passes, schedule.steps_of(span[spec.K_LENGTH]))
    return Int64(own.passes), own.steps


@cute.jit
def _teams_needed(
    args: Arguments, first: Extent, least: Int32, loose: Int32
) -> tuple[Int64, Int64]:
    """With each of two quotas, if no team has more than one split."""
    for_least, for_loose = Int64(0), Int64(0)
    for sequence in cutlass.range(cute.arch.thread_idx()[0], args.batch, THREADS, unroll=1):
        passes, steps = _own_sequence(args, first, sequence)
        for_least += passes * Int64(divide_up(steps, least))
        for_loose += passes * Int64(divide_up(steps, loose))
    return for_least, for_loose


@cute.jit
def _write_ends(
    args: Arguments, first: Extent, quota: Int32, lead: Int32, warp_totals: cute.Tensor
) -> None:
    total = Int64(0)
    for base in cutlass.range(0, args.batch, THREADS, unroll=1):
        sequence = base + cute.arch.thread_idx()[0]
        passes, steps = _own_sequence(args, first, sequence)
        length = passes * Int64(schedule.pass_length(steps, quota, lead))
        _, end, total = lanes.block_scan(length, total, operator.add, warp_totals)
        halves = [Int32(end), Int32(end >> 32)]
        ptx.store_if(sequence < args.batch, end_address(args, sequence), 8, halves)
