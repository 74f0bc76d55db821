"""Writes output 0 and LSE -inf to the query rows that are in no sequence."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import (
    Arguments,
    all_query_rows,
    element_address,
)
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.common import ptx
from dualpath.specs import attention_metadata as layout


@dataclass(frozen=True)
class Side:
    """The workspace's words that describe the queries, or those that describe the keys."""

    start: int
    length: int
    live_rows: int


_QUERY_SIDE = Side(layout.Q_START, layout.Q_LENGTH, layout.LIVE_ROWS)
KEY_SIDE = Side(layout.K_START, layout.K_LENGTH, layout.LIVE_KEYS)


@cute.jit
def sequence_of(metadata: Metadata, side: cutlass.Constexpr, row: Int32) -> Int32:
    """Returns the sequence that has this row of the buffer, if any has."""
    low, high = Int32(0), metadata.batch
    # Spare capacity is the common case, and needs no search.
    if row >= metadata.span(high - 1)[side.start]:
        low = high - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if metadata.span(middle)[side.start] <= row:
            low = middle
        else:
            high = middle
    return low


def is_padding(metadata: Metadata, side: Side, row: Int32) -> Boolean:
    span = metadata.span(sequence_of(metadata, side, row))
    return (row < span[side.start]) | (row >= span[side.start] + span[side.length])


@cute.jit
def _clear_out_row(args: Arguments, entry: Int32, token: Int32, size: cutlass.Constexpr) -> None:
    """Zeroes one token's output. Eight lanes take a head, with 16 bytes each."""
    lane = cute.arch.lane_idx()
    for head in cutlass.range(lane // 8, args.problem.heads_q, 4, unroll=1):
        address = element_address(args.out, entry, token, head, size)
        for byte in cutlass.range(lane % 8 * 16, args.problem.head_dim_v * size, 128, unroll=1):
            ptx.store_if(True, address + byte, 16, [Int32(0)] * 4)


@cute.jit
def clear_padding(args: Arguments, metadata: Metadata, element_bytes: cutlass.Constexpr) -> None:
    """One warp of every block calls this. Each lane checks one row at a time."""
    problem, side = args.problem, _QUERY_SIDE
    rows = all_query_rows(args)
    wanted = (problem.clear_out != 0) | (args.lse.address != 0)
    if wanted & (metadata.words[side.live_rows] < rows):
        for base in cutlass.range(cute.arch.block_idx()[0] * 32, rows, args.blocks * 32, unroll=1):
            row = base + cute.arch.lane_idx()
            padding = row < rows
            if problem.batch > 0:
                padding &= is_padding(metadata, side, row)
            entry = row // args.queries.rows
            token = row - entry * args.queries.rows
            if padding & (args.lse.address != 0):
                for head in cutlass.range(problem.heads_q, unroll=1):
                    address = element_address(args.lse, entry, token, head, 4)
                    ptx.global_array(Float32, address)[0] = -Float32.inf
            pending = Int32(cute.arch.vote_ballot_sync(padding & (problem.clear_out != 0)))
            while pending != 0:
                owner = Int32(cute.arch.popc(~pending & (pending - 1)))
                place = cute.arch.shuffle_sync(entry, owner), cute.arch.shuffle_sync(token, owner)
                _clear_out_row(args, *place, element_bytes)
                pending &= pending - 1
