"""Divides a batch among the blocks. Every warp works this out itself, so no setup kernel runs.

A sequence's work tiles each get splits in proportion to their share of the batch's keys, rounded
down, so that all the splits run at once. Splits are numbered by sequence, tile of queries, pack of
heads and then keys.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments
from dualpath.cute_kernels.attention.common.spans import keys_seen, locate_sequence, read_lengths
from dualpath.cute_kernels.attention.decode.config import MOST_SPLITS, DecodeConfig
from dualpath.cute_kernels.attention.sm80.tiles import packing_of
from dualpath.cute_kernels.common import lanes, ptx
from dualpath.cute_kernels.common.integers import divide_up


class Grids(NamedTuple):
    blocks: Int32
    split_lane_bits: Int32  # In the merge, `1 << split_lane_bits` lanes share out a row's splits.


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
    """Where one round of 32 sequences leaves off."""

    q_row: Int32
    k_row: Int32


@dataclass(frozen=True)
class Schedule:
    config: DecodeConfig
    args: Arguments
    first_spans: Span  # The first round is kept, since most batches have no other.
    first_carry: Carry
    splits_per_tile: Float32

    @staticmethod
    def of(config: DecodeConfig, args: Arguments) -> "Schedule":
        spans, carry = _read_round(config, args, Int32(0), Carry(Int32(0), Int32(0)))
        cost = _batch_cost(config, args, _cost(config, args, spans), carry)
        rate = Float32(args.blocks) * ptx.reciprocal(cute.arch.fmax(cost, 1.0))
        return Schedule(config, args, spans, carry, rate)

    @cute.jit
    def find(self, is_wanted: cutlass.Constexpr) -> tuple[Span, Int32]:
        """Returns the one span that `is_wanted`, or an empty one, and the count of all splits."""
        nothing = Span(*[Int32(0) for _ in Span._fields])
        found, total = self._search(self.first_spans, is_wanted, nothing, Int32(0))
        carry = self.first_carry
        for base in cutlass.range(32, self.args.problem.batch, 32, unroll=1):
            spans, carry = _read_round(self.config, self.args, base, carry)
            found, total = self._search(spans, is_wanted, found, total)
        return found, total

    def _search(
        self, spans: Span, is_wanted: Callable[[Span], Boolean], found: Span, total: Int32
    ) -> tuple[Span, Int32]:
        work_tiles, key_tiles = _tiles(self.config, self.args, spans)
        most = cutlass.min(divide_up(key_tiles, self.config.warps), MOST_SPLITS)
        splits = cutlass.max(cutlass.min(Int32(Float32(key_tiles) * self.splits_per_tile), most), 1)
        first, end, total = lanes.whole_warp_scan(work_tiles * splits, total, operator.add)
        spans = spans._replace(splits=splits, first_split=first, end_split=end)
        wanted = Int32(cute.arch.vote_ballot_sync(is_wanted(spans)))
        owner = Int32(cute.arch.popc(wanted - 1))
        fields = zip(spans, found, strict=True)
        found = Span(
            *(ptx.select(wanted != 0, cute.arch.shuffle_sync(a, owner), b) for a, b in fields)
        )
        return found, total


def _read_round(
    config: DecodeConfig, args: Arguments, base: Int32, carry: Carry
) -> tuple[Span, Carry]:
    problem, sequence, scan = args.problem, base + cute.arch.lane_idx(), lanes.whole_warp_scan
    q_given, k_given = (read_lengths(side, problem, sequence) for side in (args.queries, args.keys))
    *queries, q_row = locate_sequence(args.queries, problem, sequence, q_given, carry.q_row, scan)
    keys, k_row = [Int32(0), k_given.length], carry.k_row
    if not config.paged:
        *keys, k_row = locate_sequence(args.keys, problem, sequence, k_given, k_row, scan)
    return Span._make([*queries, *keys, *[Int32(0)] * 3, sequence]), Carry(q_row, k_row)


def _tiles(config: DecodeConfig, args: Arguments, span: Span) -> tuple[Int32, Int32]:
    """Returns a sequence's work tiles, and the most key tiles that one has."""
    work_tiles = packing_of(config).work_tiles(args.problem, span.q_length, config.wide_heads)
    keys = keys_seen(args.problem, span.q_length, span.k_length)
    return work_tiles, divide_up(keys, config.tile_keys)


def _cost(config: DecodeConfig, args: Arguments, span: Span) -> Float32:
    work_tiles, key_tiles = _tiles(config, args, span)
    return Float32(work_tiles) * Float32(key_tiles)


@cute.jit
def _batch_cost(config: cutlass.Constexpr, args: Arguments, cost: Float32, carry: Carry) -> Float32:
    for base in cutlass.range(32, args.problem.batch, 32, unroll=1):
        spans, carry = _read_round(config, args, base, carry)
        cost = ptx.add(cost, _cost(config, args, spans))
    # These additions are never fused, so that both kernels get the same bits.
    return lanes.reduce(cost, ptx.add, lanes.neighbours(32))
