"""The one-block setup kernel, which clamps lengths, sorts sequences and counts work tiles."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.arguments import (
    Arguments,
    Problem,
    Splitting,
    all_query_rows,
)
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.attention.common.spans import keys_seen, locate_sequence, read_lengths
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import clamp
from dualpath.cute_kernels.common.lanes import block_scan
from dualpath.cute_kernels.common.philox import Philox
from dualpath.specs import attention_metadata as layout
from dualpath.specs import sequence_scales

THREADS = 512
_WARPS = THREADS // 32
# A sequence's cost is its work tiles times its keys. Keys count in steps of `_COST_KEYS`, and sums
# saturate, so that costs fit 32 bits.
_COST_KEYS, _MAX_COST = 64, 1 << 29


@dataclass(frozen=True)
class Metadata:
    """A view of the workspace that `specs.attention_metadata` lays out."""

    words: cute.Tensor
    batch: Int32

    @staticmethod
    def of(args: Arguments) -> "Metadata":
        return Metadata(ptx.global_array(Int32, args.workspace, 16), args.problem.batch)

    def span(self, sequence: Int32) -> cute.Tensor:
        offset = cute.assume(layout.SPANS + layout.SPAN_WORDS * sequence, layout.SPAN_WORDS)
        return cute.make_tensor(self.words.iterator + offset, cute.make_layout(layout.SPAN_WORDS))

    def order(self) -> cute.Tensor:
        return cute.domain_offset(layout.order_offset(self.batch), self.words)

    def work_ends(self) -> cute.Tensor:
        return cute.domain_offset(layout.work_ends_offset(self.batch), self.words)

    def hulls(self) -> cute.Tensor:
        return cute.domain_offset(layout.workspace_words(self.batch), self.words)


def _add_costs(a: Int32, b: Int32) -> Int32:
    return cutlass.min(a + b, _MAX_COST)


def _bucket(problem: Problem, q_length: Int32, k_length: Int32) -> Int32:
    keys = mask.max_keys(problem, 1, k_length)
    keys = ptx.select(q_length > 0, keys, 0)
    rows = Int64(q_length) * (problem.heads_q // problem.heads_kv)
    memory_bound = cutlass.min(rows, Int64(keys)) <= layout.MEMORY_BOUND_EXTENT
    return _bucket_of(Int32(memory_bound), keys)


def _bucket_of(queue: Int32, keys: Int32) -> Int32:
    # The exponent and two mantissa bits of a float are a logarithm in quarter steps.
    size_class = (ptx.reinterpret(Float32(keys + 1), Int32) >> 21) - (127 << 2)
    return (queue + 1) * layout.BUCKETS_PER_QUEUE - 1 - size_class


@cute.jit
def _write_scale_tiles(
    metadata: Metadata, length: cutlass.Constexpr, tile: cutlass.Constexpr, warp_totals: cute.Tensor
) -> None:
    """Writes each sequence's first tile of MXFP8 scales, which pad it to whole tiles."""
    total = Int32(0)
    for base in cutlass.range(0, metadata.batch, THREADS, unroll=1):
        sequence, tiles = base + cute.arch.thread_idx()[0], Int32(0)
        if sequence < metadata.batch:
            tiles = cute.ceil_div(metadata.span(sequence)[length], sequence_scales.TILE)
        first, _, total = block_scan(tiles, total, operator.add, warp_totals)
        if sequence < metadata.batch:
            metadata.span(sequence)[tile] = first


@cute.jit
def _write_dropout_keys(args: Arguments, metadata: Metadata) -> None:
    philox = Philox.load(args.dropout.rng_state)
    for sequence in cutlass.range(cute.arch.thread_idx()[0], metadata.batch, THREADS, unroll=1):
        words, span = philox.words(sequence, Int32(0)), metadata.span(sequence)
        span[layout.DROPOUT_KEY], span[layout.DROPOUT_SALT] = words[0], words[1]


@cute.jit
def _clear_hulls(transposed: Arguments, metadata: Metadata, tile_keys: cutlass.Constexpr) -> None:
    keys = all_query_rows(transposed)
    words, hulls = 2 * (keys // tile_keys + metadata.batch), metadata.hulls()
    for word in cutlass.range(cute.arch.thread_idx()[0], words, THREADS, unroll=1):
        hulls[word] = 0


@dataclass(frozen=True)
class SetupKernel:
    packing: Packing
    split_rows: int = 0  # A sequence with more rows than this per pack is never split.
    counter_words: int = 0  # Counter words per split-KV slot.
    paged: bool = False
    microscaled: bool = False
    dropout: bool = False
    clears_hulls: bool = False  # The backward pass has `hull_words` more after the workspace.

    @cute.jit
    def launch(self, args: Arguments, stream: Any, serving: Any = None) -> None:
        """Launches the setup. Only a forward kernel passes its `Serving`."""
        self.attention_setup(args, serving).launch(
            grid=[1, 1, 1], block=[THREADS, 1, 1], stream=stream
        )

    @cute.kernel
    def attention_setup(self, args: Arguments, serving: Any) -> None:
        # The main kernel may start now. It waits for this one to end before it reads anything.
        ptx.griddepcontrol_launch_dependents()
        shared = cutlass.memory.SmemAllocator()
        buckets = shared.allocate_tensor(Int32, cute.make_layout(layout.BUCKETS))
        warp_totals = shared.allocate_tensor(Int32, cute.make_layout(_WARPS))
        metadata = Metadata.of(args)
        thread = cute.arch.thread_idx()[0]
        if thread < layout.BUCKETS:
            buckets[thread] = 0
        cost = self._write_spans(args, metadata, buckets, warp_totals)
        if cutlass.const_expr(self.microscaled):
            _write_scale_tiles(metadata, layout.Q_LENGTH, layout.Q_SCALE_TILE, warp_totals)
            _write_scale_tiles(metadata, layout.K_LENGTH, layout.K_SCALE_TILE, warp_totals)
        if cutlass.const_expr(self.dropout):
            _write_dropout_keys(args, metadata)
        if cutlass.const_expr(self.clears_hulls):
            _clear_hulls(args, metadata, self.packing.tile_rows)
        memory_first = self._write_order(args.problem, metadata, buckets, warp_totals)
        if cutlass.const_expr(serving is not None):
            if (thread == 0) & (serving.scaling.amax != 0):
                ptx.global_array(Float32, serving.scaling.amax)[0] = 0.0
            # The sort has left each bucket's end in `buckets`. Sequences past this end are too
            # short to split.
            shortest = Int32(2 * layout.SHORTEST_SPLIT - self.split_rows)
            long_end = buckets[_bucket_of(Int32(layout.MEMORY_QUEUE), shortest)]
            if (serving.splitting.slots > 0) & (memory_first < long_end):
                self._write_splits(
                    args, serving.splitting, cost, memory_first, long_end, warp_totals
                )
        self._write_work_ends(args.problem, metadata, memory_first, warp_totals)

    @cute.jit
    def _write_spans(
        self, args: Arguments, metadata: Metadata, buckets: cute.Tensor, warp_totals: cute.Tensor
    ) -> Int32:
        """Writes every sequence's span, and returns the cost of this thread's sequences."""
        problem, thread, cost = args.problem, cute.arch.thread_idx()[0], Int32(0)
        scan = functools.partial(block_scan, warp_totals=warp_totals)
        q_carry, k_carry, live_rows, live_keys = Int32(0), Int32(0), Int32(0), Int32(0)
        for base in cutlass.range(0, problem.batch, THREADS, unroll=1):
            sequence = base + thread
            # Both sides are read before either scan, so that their latencies overlap.
            q_given = read_lengths(args.queries, problem, sequence)
            k_given = read_lengths(args.keys, problem, sequence)
            q_start, q_length, q_carry = locate_sequence(
                args.queries, problem, sequence, q_given, q_carry, scan
            )
            k_start, k_length = Int32(0), k_given.length
            if cutlass.const_expr(not self.paged):
                k_start, k_length, k_carry = locate_sequence(
                    args.keys, problem, sequence, k_given, k_carry, scan
                )
            if sequence < problem.batch:
                span = metadata.span(sequence)
                span[layout.Q_START], span[layout.Q_LENGTH] = q_start, q_length
                span[layout.K_START], span[layout.K_LENGTH] = k_start, k_length
                span[layout.SPLITS] = 1
                cute.arch.atomic_add(
                    buckets.iterator + _bucket(problem, q_length, k_length), Int32(1), scope="cta"
                )
                live_rows += q_length
                live_keys += k_length
                cost = _add_costs(cost, self._cost(problem, q_length, k_length))
        live_rows = block_scan(live_rows, Int32(0), operator.add, warp_totals).total
        live_keys = block_scan(live_keys, Int32(0), operator.add, warp_totals).total
        if thread == 0:
            metadata.words[layout.LIVE_ROWS] = live_rows
            metadata.words[layout.LIVE_KEYS] = live_keys
        return cost

    def _work_tiles(self, problem: Problem, q_length: Int32, k_length: Int32) -> Int32:
        heads = self.packing.choose(problem, q_length, k_length)
        return self.packing.work_tiles(problem, q_length, heads)

    def _cost(self, problem: Problem, q_length: Int32, k_length: Int32) -> Int32:
        steps = cute.ceil_div(keys_seen(problem, q_length, k_length), _COST_KEYS)
        return clamp(Int64(self._work_tiles(problem, q_length, k_length)) * Int64(steps), _MAX_COST)

    @cute.jit
    def _write_order(
        self, problem: Problem, metadata: Metadata, buckets: cute.Tensor, warp_totals: cute.Tensor
    ) -> Int32:
        """Counting-sorts the sequences, and returns where the memory queue starts."""
        thread = cute.arch.thread_idx()[0]
        count = Int32(0)
        if thread < layout.BUCKETS:
            count = buckets[thread]
        first = block_scan(count, Int32(0), operator.add, warp_totals).exclusive
        if thread < layout.BUCKETS:
            buckets[thread] = first
        cute.arch.sync_threads()
        memory_first = buckets[layout.BUCKETS_PER_QUEUE]
        cute.arch.sync_threads()
        order = metadata.order()
        for sequence in cutlass.range(thread, problem.batch, THREADS, unroll=1):
            span = metadata.span(sequence)
            bucket = _bucket(problem, span[layout.Q_LENGTH], span[layout.K_LENGTH])
            order[cute.arch.atomic_add(buckets.iterator + bucket, Int32(1), scope="cta")] = sequence
        cute.arch.sync_threads()
        return memory_first

    @cute.jit
    def _write_splits(
        self,
        args: Arguments,
        splitting: Splitting,
        cost: Int32,
        first_position: Int32,
        end_position: Int32,
        warp_totals: cute.Tensor,
    ) -> None:
        """Clears the slots' counters, and splits the sequences in a range of the order."""
        problem, metadata, thread = args.problem, Metadata.of(args), cute.arch.thread_idx()[0]
        for word in cutlass.range(thread, splitting.slots * self.counter_words, THREADS, unroll=1):
            ptx.global_array(Int32, splitting.address)[word] = 0
        batch_cost, total = block_scan(cost, Int32(0), _add_costs, warp_totals).total, Int32(0)
        deterministic = splitting.deterministic != 0
        shortest = ptx.select(
            deterministic, Int32(layout.SHORTEST_DETERMINISTIC_SPLIT), layout.SHORTEST_SPLIT
        )
        for base in cutlass.range(first_position, end_position, THREADS, unroll=1):
            position, all_splits = base + thread, Int32(0)
            span = metadata.span(metadata.order()[cutlass.min(position, problem.batch - 1)])
            q_length, k_length = span[layout.Q_LENGTH], span[layout.K_LENGTH]
            counted = ptx.select(deterministic, self._cost(problem, q_length, k_length), batch_cost)
            cost_per_block = clamp(Int64(counted) * _COST_KEYS // Int64(args.blocks), _MAX_COST)
            splits = keys_seen(problem, q_length, k_length) // cutlass.max(cost_per_block, shortest)
            splits = cutlass.min(splits, layout.MOST_SPLITS)
            heads = self.packing.choose(problem, q_length, k_length)
            few_rows = q_length <= self.split_rows // heads
            if (position < end_position) & few_rows & (splits > 1):
                all_splits = splits * self.packing.work_tiles(problem, q_length, heads)
            first, _, total = block_scan(all_splits, total, operator.add, warp_totals)
            if all_splits > 0:
                span[layout.SPLITS], span[layout.FIRST_SPLIT] = splits, first
        cute.arch.sync_threads()

    @cute.jit
    def _write_work_ends(
        self, problem: Problem, metadata: Metadata, memory_first: Int32, warp_totals: cute.Tensor
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        words, order, work_ends = metadata.words, metadata.order(), metadata.work_ends()
        total = Int32(0)
        # The loop goes one position past the end, which is where an empty memory queue starts.
        for base in cutlass.range(0, problem.batch + 1, THREADS, unroll=1):
            position = base + thread
            work_tiles = Int32(0)
            if position < problem.batch:
                span = metadata.span(order[position])
                work_tiles = self._work_tiles(problem, span[layout.Q_LENGTH], span[layout.K_LENGTH])
                work_tiles *= span[layout.SPLITS]
            first, end, total = block_scan(work_tiles, total, operator.add, warp_totals)
            if position < problem.batch:
                work_ends[position] = end
            if position == memory_first:
                words[layout.QUEUE_END + layout.COMPUTE_QUEUE] = first
                words[layout.NEXT_WORK_TILE + layout.MEMORY_QUEUE] = first
        if thread == 0:
            words[layout.NEXT_WORK_TILE + layout.COMPUTE_QUEUE] = 0
            words[layout.QUEUE_FIRST + layout.COMPUTE_QUEUE] = 0
            words[layout.QUEUE_FIRST + layout.MEMORY_QUEUE] = memory_first
            words[layout.QUEUE_END + layout.MEMORY_QUEUE] = total
