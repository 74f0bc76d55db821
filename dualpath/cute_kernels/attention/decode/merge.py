"""Merges each row's splits, and writes the output and the LSE, in rows of no sequence too.

A warp takes one row, or with many splits a slice of its features. A lane has four features.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import (
    Arguments,
    all_query_rows,
    element_address,
    load_float,
)
from dualpath.cute_kernels.attention.common.row_layout import WHOLE_ROWS
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.attention.decode.config import DecodeConfig
from dualpath.cute_kernels.attention.decode.schedule import Grids, Span, span_of_row
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide

WARPS = 4
_SPLITS_AT_ONCE = 8

Floats = Sequence[Float32]


def partial_row(config: DecodeConfig, args: Arguments, split: Int32, row: Int32) -> Int64:
    return args.workspace + (Int64(split) * config.tile_rows + Int64(row)) * (4 * config.row_words)


def merge_partials(states: Sequence[Floats], vectors: Sequence[Floats]) -> tuple[Floats, Floats]:
    """A state is a `row_max` and a `row_sum`."""
    row_max = functools.reduce(cute.arch.fmax, [state[0] for state in states])
    shift = ptx.select(row_max == -Float32.inf, Float32(0), row_max)
    totals = [Float32(0)] * (1 + len(vectors[0]))
    for (own_max, own_sum), vector in zip(states, vectors, strict=True):
        factor, terms = ptx.exp2(own_max - shift, volatile=False), (own_sum, *vector)
        totals = [ptx.fma(x, factor, total) for x, total in zip(terms, totals, strict=True)]
    return (row_max, totals[0]), totals[1:]


@dataclass(frozen=True)
class Merge:
    config: DecodeConfig

    def blocks(self, args: Arguments, grids: Grids) -> Int32:
        rows = Int64(all_query_rows(args))
        return Int32((rows * Int64(self._warps_per_token(args, grids)) + (WARPS - 1)) // WARPS)

    def _slices(self, grids: Grids) -> Int32:
        return ((self.config.head_dim_v << grids.split_lane_bits) + 127) >> 7

    def _warps_per_token(self, args: Arguments, grids: Grids) -> Int32:
        return args.problem.heads_q * self._slices(grids)

    @cute.kernel
    def attention_decode_merge(self, args: Arguments, grids: Grids) -> None:
        ptx.griddepcontrol_launch_dependents()
        slices, lane = self._slices(grids), cute.arch.lane_idx()
        warp = Int64(cute.arch.block_idx()[0]) * WARPS + Int64(cute.arch.warp_idx())
        row = Int32(warp // Int64(self._warps_per_token(args, grids)))
        rest = Int32(warp - Int64(row) * Int64(self._warps_per_token(args, grids)))
        head = divide(rest, slices)
        column = 4 * (((rest - head * slices) * 32 + lane) >> grids.split_lane_bits)
        # The main kernel let this one start only once the lengths and the table were final.
        span = span_of_row(self.config, args, grids, row)
        sink = Float32(-Float32.inf)
        if (args.sinks.address != 0) & (span.q_length > 0):
            sink = load_float(args.sinks, head)
        first = self._first_partial(args, span, row - span.q_start, head)
        ptx.griddepcontrol_wait()

        merged = cute.make_rmem_tensor(6, Float32)
        merged.fill(0.0)
        merged[0] = -Float32.inf
        split_lanes = Int32(1) << grids.split_lane_bits
        step = split_lanes * _SPLITS_AT_ONCE
        for split in cutlass.range(lane & (split_lanes - 1), span.splits, step, unroll=1):
            self._add_splits(merged, first, column, split, split_lanes, span.splits)
        for bit in cutlass.range(grids.split_lane_bits, unroll=1):
            _add_lane(merged, Int32(1) << bit)
        rows = all_query_rows(args)
        if (row < rows) & ((lane & (split_lanes - 1)) == 0):
            self._store(args, merged, sink, span.q_length > 0, row, head, column)

    def _first_partial(self, args: Arguments, span: Span, token: Int32, head: Int32) -> Int64:
        heads = self.config.wide_heads
        tokens, packs = self.config.tile_rows // heads, divide(args.problem.heads_q, heads)
        tile, pack = divide(token, tokens), divide(head, heads)
        split = span.first_split + (tile * packs + pack) * span.splits
        row = (token - tile * tokens) * heads + head - pack * heads
        return partial_row(self.config, args, split, row)

    def _add_splits(
        self,
        merged: cute.Tensor,
        first: Int64,
        column: Int32,
        split: Int32,
        step: Int32,
        end: Int32,
    ) -> None:
        config, loads = self.config, []
        for i in range(_SPLITS_AT_ONCE):
            exists = split + i * step < end
            address = first + Int64(split + i * step) * (4 * config.tile_rows * config.row_words)
            state = ptx.load_if(exists, address + 4 * config.head_dim_v, 8, fresh=True)
            wanted = exists & (column < config.head_dim_v)
            vector = ptx.load_if(wanted, address + Int64(4 * column), 16, fresh=True)
            loads.append((exists, [ptx.reinterpret(word, Float32) for word in state + vector]))
        _add(merged, [[ptx.select(exists, x[0], -Float32.inf), *x[1:]] for exists, x in loads])

    def _store(
        self, args: Arguments, merged: cute.Tensor, sink: Float32, live: Boolean, row: Int32,
        head: Int32, column: Int32,
    ) -> None:  # fmt: skip
        softmax = Softmax.create(fp8=False, layout=WHOLE_ROWS)
        softmax.row_max[0], softmax.row_sum[0] = merged[0], merged[1]
        factor, lse = softmax.finalize(0, sink)
        dtype, entry = element_type(self.config.out_dtype), divide(row, args.queries.rows)
        place = entry, row - entry * args.queries.rows, head
        words = [ptx.pack_pair(merged[i] * factor, merged[i + 1] * factor, dtype) for i in (2, 4)]
        wanted = (live | (args.problem.clear_out != 0)) & (column < args.problem.head_dim_v)
        ptx.store_if(wanted, element_address(args.out, *place, 2) + Int64(2 * column), 8, words)
        wanted = (args.lse.address != 0) & (column == 0)
        ptx.store_if(wanted, element_address(args.lse, *place, 4), 4, [ptx.reinterpret(lse, Int32)])


def _add(merged: cute.Tensor, partials: Sequence[Floats]) -> None:
    """Each has its state first."""
    every = [[merged[i] for i in range(cute.size(merged))], *partials]
    state, vector = merge_partials([x[:2] for x in every], [x[2:] for x in every])
    for i, value in enumerate((*state, *vector)):
        merged[i] = value


def _add_lane(merged: cute.Tensor, distance: Int32) -> None:
    own = [merged[i] for i in range(cute.size(merged))]
    _add(merged, [[cute.arch.shuffle_sync_bfly(value, distance) for value in own]])
