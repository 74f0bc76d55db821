"""Activates and quantizes a warp's sums, to the bytes that `quantize.routed` would make of them.

The weights were dealt out, so a thread has runs of 16 adjacent features and stores them itself.
A strip spans both blocks of a cluster, so each warp trades its rows' maxima with its twin there.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import activations, elements, lanes, ptx, scales
from dualpath.cute_kernels.common.control import repeat, when
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, GateArguments, Strips
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook, Values
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block
from dualpath.cute_kernels.grouped_gemm.sm90.config import WARPGROUPS, GateConfig
from dualpath.specs.activations import first_operand_column
from dualpath.specs.routed import SAVED_BLOCK

Vector = list[Int32]  # These are 16 adjacent values of a row, as 16-bit pairs.

_VECTOR, _ROWS = 16, 4  # A thread has up to four rows, and each lane of its quad owns one of them.
_WARPS = 4 * WARPGROUPS
_SAVED, _HIDDEN = range(2)


@dataclass(frozen=True)
class Exchange:
    """A slot and a barrier for each warp and result, twice, since a twin may be a tile ahead."""

    SLOTS: ClassVar[int] = 4 * _WARPS
    barriers: cute.Pointer
    words: Int32

    def initialize(self) -> None:
        for slot in range(self.SLOTS):
            cute.arch.mbarrier_init(self.barriers + slot, 1)

    def send(self, twin: Int32, slot: Int32, lane: Int32, words: Sequence[Int32]) -> None:
        """All lanes of a quad have the same `words`, one for each row."""
        barrier, address = self.barriers + slot, self.words + 4 * (32 * slot + lane)
        when(lane == 0, lambda: cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * 32))
        ptx.st_async_vector_if((lane & 3) == 0, twin, address, Int32(barrier.toint()), words)

    def receive(self, slot: Int32, lane: Int32, tile_count: Int32) -> Int32:
        """Returns the twin's word for the row that this lane owns."""
        cute.arch.mbarrier_wait(self.barriers + slot, tile_count >> 1 & 1)
        return ptx.load_shared(self.words + 4 * (32 * slot + lane), 4)[0]


@dataclass(frozen=True)
class Gate:
    config: GateConfig
    args: GateArguments
    exchange: Exchange

    def first_features(self, tile: WorkTile) -> list[Int32]:
        """Returns where each part of a block's tile starts among the weights' rows."""
        if self.config.parts == 1:
            return [tile.feature]
        gate = Int32(first_operand_column(Uint32(tile.feature >> 1), Uint32(self.args.run)))
        return [gate, gate + self.args.run]

    def clear_tail(self, args: Arguments, first_row: Int32, thread: Int32, threads: int) -> None:
        """Zeroes the rows that are in no group, and their scales. A warp takes a row."""
        (_, rows, features, _), lane = args.problem, thread & 31
        results = [(self.args.hidden, features >> 1), (self.args.saved, features)]

        def clear(row: Int32) -> None:
            for result, columns in results[: 1 + self.config.companion]:
                _clear_row(result, row, rows, columns, lane)

        warp = (cute.arch.block_idx()[0] * threads + thread) >> 5
        repeat(first_row + warp, rows, args.blocks * (threads // 32), clear)


def _clear_row(result: Strips, row: Int32, rows: Int32, columns: Int32, lane: Int32) -> None:
    data, zeros = result.data + elements.matrix_offset(row, 0, columns), [Int32(0)] * 4

    def clear_scale(strip: Int32) -> None:
        ptx.store_if(True, _scale_address(result, row, strip, rows), 4, zeros[:1])

    repeat(16 * lane, columns, 512, lambda at: ptx.store_if(True, data + Int64(at), 16, zeros))
    repeat(lane, divide_up(columns, SAVED_BLOCK), 32, clear_scale)


def _scale_address(result: Strips, row: Int32, strip: Int32, rows: Int32) -> Int64:
    return result.scales + 4 * elements.matrix_offset(strip, row, rows)


class GateEpilogue:
    """One warp's epilogue of one tile. Every consumer warp has one, even if it has no rows."""

    def __init__(
        self,
        block: Block,
        gate: Gate,
        hook: AccumulatorHook,
        tile_count: Int32,
        warp: Int32,
        first_token: Int32,
    ) -> None:
        self.block, self.gate, self.hook, self.tile_count = block, gate, hook, tile_count
        # Addresses kept from one tile to the next would be spilled.
        self.lane, self.dtype = ptx.lane_idx_volatile(), block.config.dtype
        self.first_token = first_token + (self.lane >> 2)
        self.first_slot = (tile_count & 1) * (2 * _WARPS) + warp
        firsts, share = gate.first_features(hook.tile), _VECTOR * (self.lane & 3)
        if len(firsts) == 1:
            self.columns = [firsts[0] + 2 * share + at for at in (0, _VECTOR)]
        else:
            self.columns = [first + share for first in firsts]

    def write(self, m_tiles: Sequence[Values]) -> None:
        config, tile, problem = self.gate.config, self.hook.tile, self.block.args.problem
        sums, is_split = self._rounded(m_tiles), config.parts == 2
        if config.companion:
            largest = self._maxima(sums, _SAVED if is_split else None)
        hidden = [[self._activated(row)] for row in sums]
        largest_hidden = self._maxima(hidden, _HIDDEN)
        if config.companion:
            largest = self._with_twins(largest, _SAVED) if is_split else self._of_both(largest)
            found = [self._scale(largest, half) for half in range(config.parts)]
            for half, scale in enumerate(found):
                strip = self.columns[half], problem.features
                writes = self.block.rank == half if is_split else Boolean(True)
                self._store_scale(self.gate.args.saved, scale, *strip, writes)
            self._store(self.gate.args.saved, sums, found * (2 // config.parts), self.columns, 2)
        scale = self._scale(self._of_both(self._with_twins(largest_hidden, _HIDDEN)), 0)
        column, columns = (tile.feature >> 1) + _VECTOR * (self.lane & 3), problem.features >> 1
        self._store_scale(self.gate.args.hidden, scale, column, columns, self.block.rank == 0)
        self._store(self.gate.args.hidden, hidden, [scale], [column], 1)

    def _rounded(self, m_tiles: Sequence[Values]) -> list[list[Vector]]:
        """Returns each of this thread's rows as its two vectors of the preactivation."""
        hook, rows = self.hook, []
        biases = [
            hook.of_feature(hook.args, column + i - hook.tile.feature)[1] if hook.args else None
            for column in self.columns
            for i in range(_VECTOR)
        ]
        for acc in m_tiles:
            for row in range(2):
                values = [acc[i // 2 * 4 + 2 * row + i % 2] for i in range(2 * _VECTOR)]
                if hook.args:
                    values = [ptx.add(*pair) for pair in zip(values, biases, strict=True)]
                words = elements.narrow(values, self.dtype)
                rows.append([words[: _VECTOR // 2], words[_VECTOR // 2 :]])
        return rows

    def _activated(self, row: list[Vector]) -> Vector:
        config, (first, second) = self.gate.config, (elements.widen(x, self.dtype) for x in row)
        if config.parts == 1:
            first, second = (first + second)[::2], (first + second)[1::2]
        pairs = zip(first, second, strict=True)
        values = [activations.gated(config.activation, Float32, *pair) for pair in pairs]
        return elements.narrow(values, self.dtype)

    def _largest(self, pairs: Iterable[Int32]) -> Int32:
        larger = functools.partial(ptx.larger_magnitudes, dtype=element_type(self.dtype))
        return functools.reduce(larger, pairs)

    def _of_both(self, pair: Int32) -> Int32:
        return self._largest((pair, pair >> 16))

    def _maxima(self, rows: list[list[Vector]], sent_as: int | None) -> Int32:
        """Returns a pair for this lane's own row, which has a maximum for each of two vectors."""
        words, exists = [], self.columns[0] < self.block.args.problem.features
        for row in rows:
            pairs = [self._largest(vector) for vector in row]
            if len(pairs) == 2:
                pairs = [self._largest(ptx.prmt(pairs[0], pairs[1], x) for x in (0x5410, 0x7632))]
            own = ptx.select(exists, pairs[0], 0)
            words.append(lanes.reduce(own, lambda *both: self._largest(both), (1, 2)))
        words += [Int32(0)] * (_ROWS - len(words))
        if sent_as is not None:
            slot = self.first_slot + sent_as * _WARPS
            self.gate.exchange.send(self.block.rank ^ 1, slot, self.lane, words)
        own = words[0]
        for i in range(1, _ROWS):
            own = ptx.select((self.lane & 3) == i, words[i], own)
        return own

    def _with_twins(self, own: Int32, kind: int) -> Int32:
        slot = self.first_slot + kind * _WARPS
        return self._largest((own, self.gate.exchange.receive(slot, self.lane, self.tile_count)))

    def _scale(self, pair: Int32, half: int) -> Int32:
        amax = cute.arch.fmax(ptx.magnitude(elements.widen([pair], self.dtype)[half]), Float32(0))
        return scales.from_amax(self.block.config.storage.activations, amax)

    def _token(self, i: int | Int32) -> Int32:
        """Returns the place of this thread's ith row within the work tile."""
        return self.first_token + (i >> 1) * (64 * WARPGROUPS) + 8 * (i & 1)

    def _store_scale(
        self, result: Strips, scale: Int32, column: Int32, columns: Int32, writes: Boolean
    ) -> None:
        tile, token, strip = self.hook.tile, self._token(self.lane & 3), divide(column, SAVED_BLOCK)
        address = _scale_address(result, tile.row + token, strip, self.block.args.problem.rows)
        exists = (token < tile.rows) & (strip * SAVED_BLOCK < columns)
        ptx.store_if(writes & exists, address, 4, [scale])

    def _store(
        self,
        result: Strips,
        rows: list[list[Vector]],
        own_scales: list[Int32],
        columns: list[Int32],
        operands: int,
    ) -> None:
        """Stores a result that has `operands` columns for each hidden one."""
        tile, encoding = self.hook.tile, self.block.config.storage.activations
        width = (self.block.args.problem.features >> 1) * operands
        factors = [scales.encoding_factor(encoding, scale) for scale in own_scales]
        for i, row in enumerate(rows):
            token = self._token(i)
            for vector, own, column in zip(row, factors, columns, strict=True):
                factor = cute.arch.shuffle_sync(own, self.lane & 28 | i)
                values = [value * factor for value in elements.widen(vector, self.dtype)]
                address = result.data + elements.matrix_offset(tile.row + token, column, width)
                exists = (token < tile.rows) & (column < width)
                ptx.store_if(exists, address, 16, elements.to_fp8(values, False))
