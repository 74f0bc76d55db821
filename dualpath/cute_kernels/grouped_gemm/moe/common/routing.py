"""Sorts the choices by expert: a stable counting sort in two kernels."""

import operator
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.common.lanes import block_scan
from dualpath.cute_kernels.grouped_gemm.moe.common import tables
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Routing
from dualpath.cute_kernels.grouped_gemm.moe.common.config import MOST_EXPERTS
from dualpath.cute_kernels.jit.target import traced

_THREADS = 256
_LOADS_AHEAD, _COUNTS_AHEAD, _PLACED_AT_ONCE = 8, 32, 4


@cute.jit
def route(routing: Routing, stream: Any) -> None:
    moe_count(routing).launch(grid=[routing.chunks, 1, 1], block=[32, 1, 1], stream=stream)
    moe_place(routing).launch(
        grid=[routing.chunks, 1, 1],
        block=[_THREADS, 1, 1],
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=traced().overlaps_launches,
    )


def word(array: Int64, index: Int32) -> Int64:
    return array + 4 * Int64(index)


def token_and_rank(routing: Routing, choice: Int32) -> tuple[Int32, Int32]:
    token = divide(choice, routing.top_k)
    return token, choice - token * routing.top_k


def expert_of(routing: Routing, choice: Int32, end: Int32) -> Int32:
    """Returns the number of experts for a choice from `end` on."""
    token, rank = token_and_rank(routing, choice)
    expert = tables.load_index(choice < end, routing.ids, token, rank, routing.no_expert)
    return ptx.select(choice < end, expert, routing.experts)


def _own_chunk(routing: Routing) -> tuple[Int32, Int32]:
    size = divide_up(routing.choices, routing.chunks)
    start = cute.arch.block_idx()[0] * size
    return start, cutlass.min(start + size, routing.choices)


@cute.kernel
def moe_count(routing: Routing) -> None:
    """One warp ranks each choice among its chunk's choices of the same expert."""
    ptx.griddepcontrol_launch_dependents()
    # The counter after the last expert's takes the choices of none.
    counters = cutlass.memory.SmemAllocator().allocate_tensor(Int32, MOST_EXPERTS + 2)
    lane, (start, end) = cute.arch.lane_idx(), _own_chunk(routing)
    for expert in cutlass.range(lane, routing.experts + 1, 32):
        counters[expert] = 0
    cute.arch.sync_warp()
    for first in cutlass.range(start, end, 32 * _LOADS_AHEAD, unroll=1):
        choices = [first + 32 * i + lane for i in range(_LOADS_AHEAD)]
        experts = [expert_of(routing, choice, end) for choice in choices]
        for i in cutlass.range_constexpr(_LOADS_AHEAD):
            rank = _next_rank(counters, experts[i])
            ptx.store_if(choices[i] < end, word(routing.row_of_choice, choices[i]), 4, [rank])
    counts = word(routing.counts, cute.arch.block_idx()[0] * routing.experts)
    for expert in cutlass.range(lane, routing.experts, 32):
        ptx.store_if(True, word(counts, expert), 4, [counters[expert]])


@cute.jit
def _next_rank(counters: cute.Tensor, expert: Int32) -> Int32:
    peers = ptx.asm(Int32, "match.any.sync.b32 $0, $1, 0xffffffff;", expert, volatile=True)
    earlier = Int32(cute.arch.popc(peers & ~ptx.bits_from(cute.arch.lane_idx())))
    before = counters[expert]
    cute.arch.sync_warp()
    if earlier == 0:
        counters[expert] = before + Int32(cute.arch.popc(peers))
    cute.arch.sync_warp()
    return before + earlier


@cute.kernel
def moe_place(routing: Routing) -> None:
    """Finds the first row of each expert's choices in this chunk, and adds it to their ranks."""
    shared = cutlass.memory.SmemAllocator()
    firsts = shared.allocate_tensor(Int32, MOST_EXPERTS + _THREADS)
    warp_totals = shared.allocate_tensor(Int32, _THREADS // 32)
    thread, chunk, rows = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], Int32(0)
    ptx.griddepcontrol_wait()
    for first in cutlass.range(0, routing.experts + 1, _THREADS, unroll=1):
        expert, before, total = first + thread, Int32(0), Int32(0)
        exists = expert < routing.experts
        for start in cutlass.range(0, routing.chunks, _COUNTS_AHEAD, unroll=1):
            earlier, every = _add_counts(routing, exists, expert, start)
            before, total = before + earlier, total + every
        scan = block_scan(total, rows, operator.add, warp_totals)
        firsts[expert], rows = scan.exclusive + before, scan.total
        reports = (expert < routing.no_expert) & (chunk == 0)
        ptx.store_if(reports, word(routing.offsets, expert), 4, [scan.inclusive])
    cute.arch.sync_threads()
    start, end = _own_chunk(routing)
    for first in cutlass.range(start + thread, end, _PLACED_AT_ONCE * _THREADS, unroll=1):
        _place(routing, firsts, [first + i * _THREADS for i in range(_PLACED_AT_ONCE)], end)


def _add_counts(routing: Routing, exists: Boolean, expert: Int32, start: Int32) -> tuple[Any, Any]:
    """Of some chunks, returns the expert's choices in those before this block's, and in all."""
    counts = []
    for chunk in (start + i for i in range(_COUNTS_AHEAD)):
        address = word(routing.counts, chunk * routing.experts + expert)
        counts += ptx.load_cached_if(exists & (chunk < routing.chunks), address, 4)
    earlier = cute.arch.block_idx()[0] - start
    return sum(ptx.select(i < earlier, x, 0) for i, x in enumerate(counts)), sum(counts)


def _place(routing: Routing, firsts: cute.Tensor, choices: list[Int32], end: Int32) -> None:
    """All the loads start before any is used."""
    loaded = []
    for choice in choices:
        exists, (token, rank) = choice < end, token_and_rank(routing, choice)
        weight = ptx.reinterpret(tables.load_float(exists, routing.weights, token, rank), Int32)
        (in_chunk,) = ptx.load_cached_if(exists, word(routing.row_of_choice, choice), 4)
        loaded.append((choice, expert_of(routing, choice, end), token, weight, in_chunk))
    for choice, expert, token, weight, in_chunk in loaded:
        row, is_real = firsts[expert] + in_chunk, expert < routing.experts
        own = word(routing.row_of_choice, choice)
        ptx.store_if(choice < end, own, 4, [ptx.select(is_real, row, -1)])
        ptx.store_if(is_real, word(routing.token_of_row, row), 4, [token])
        weight = ptx.select(expert < routing.no_expert, weight, 0)
        ptx.store_if(is_real, word(routing.weight_of_row, row), 4, [weight])
