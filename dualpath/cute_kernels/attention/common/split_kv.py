"""Joins the pieces of a split unit, through the ring of slots in `specs.attention_metadata`.

Each warp does so by itself. A slot has a turn and an arrival count for each warp, and room for each
thread's registers. All the counters come first.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import Splitting
from dualpath.cute_kernels.attention.common.scheduler import Unit
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs.attention_metadata import MOST_SPLITS

COUNTERS = 2
_TURN, _ARRIVALS = range(COUNTERS)
_VECTOR_STRIDE = 32 * 16


@dataclass(frozen=True)
class Pieces:
    splitting: Splitting
    warps: int
    warp: Int32
    softmax: Softmax
    output: cute.Tensor
    passes: int = 1  # over the pieces. ptxas starts all of a pass's loads at once, and may spill.

    @cute.jit
    def join(self, unit: Unit, live: Boolean) -> Boolean:
        """Hands in this piece. The last to do so gets True, and the whole unit's state.

        Only threads with a `live` row move data.
        """
        lane = cute.arch.lane_idx()
        awaited = ptx.select(lane == 0, unit.first_piece, unit.piece)
        while ptx.load_acquire(self._counter(awaited, _TURN)) != self._lap(awaited):
            pass
        cute.arch.sync_warp()
        self._store(unit.piece, live)
        cute.arch.sync_warp()
        earlier = Int32(0)
        if lane == 0:
            earlier = ptx.atom_inc(self._counter(unit.first_piece, _ARRIVALS), unit.splits - 1)
        last = cute.arch.shuffle_sync(earlier, 0) == unit.splits - 1
        if last:
            cute.arch.sync_warp()
            self._start_from_peaks(unit, live)
            for index in cutlass.range_constexpr(self.passes):
                for part in cutlass.range(ptx.select(live, unit.splits, 0), unroll=1):
                    self._absorb(unit.first_piece + part, index)
            cute.arch.sync_warp()
            if lane < unit.splits:
                piece = unit.first_piece + lane
                ptx.store_release(self._counter(piece, _TURN), self._lap(piece) + 1)
        return last

    def _lap(self, piece: Int32) -> Int32:
        return divide(piece, self.splitting.slots)

    def _share(self, piece: Int32) -> Int32:
        return (piece - self._lap(piece) * self.splitting.slots) * self.warps + self.warp

    def _counter(self, piece: Int32, which: int) -> Int64:
        return self.splitting.address + Int64(4 * (COUNTERS * self._share(piece) + which))

    def _vectors(self, piece: Int32) -> Int64:
        counter_bytes = 4 * COUNTERS * self.warps * self.splitting.slots
        offset = self._share(piece) * ((cute.size(self.output) // 4 + 1) * _VECTOR_STRIDE)
        return self.splitting.address + Int64(counter_bytes + offset + 16 * cute.arch.lane_idx())

    def _store(self, piece: Int32, live: Boolean) -> None:
        address, state = self._vectors(piece), (self.softmax.peak, self.softmax.total, self.output)
        words = [ptx.reinterpret(x[i], Int32) for x in state for i in range(cute.size(x))]
        for vector in range(len(words) // 4):
            place = address + vector * _VECTOR_STRIDE
            ptx.store_if(live, place, 16, words[4 * vector : 4 * vector + 4])

    def _load(self, address: Int64, wanted: Any = True) -> list[Float32]:
        return [ptx.reinterpret(x, Float32) for x in ptx.load_if(wanted, address, 16, fresh=True)]

    def _start_from_peaks(self, unit: Unit, live: Boolean) -> None:
        """The four lanes of a row each look at a quarter of the pieces."""
        peaks = [Float32(-Float32.inf)] * 2
        for first in range(0, MOST_SPLITS, 4):
            part = cutlass.min(first + cute.arch.lane_idx() % 4, unit.splits - 1)
            state = self._load(self._vectors(unit.first_piece + part), live)
            peaks = [cute.arch.fmax(peaks[row], state[row]) for row in range(2)]
        self.softmax.restart(peaks)
        self.output.fill(0.0)

    def _absorb(self, piece: Int32, index: int) -> None:
        address = self._vectors(piece)
        state = self._load(address)
        if index > 0:
            state[2:] = [Float32(0)] * 2  # the first pass added the totals
        factors = [self.softmax.absorb(row, *state[row::2]) for row in range(2)]
        for vector in range(index, cute.size(self.output) // 4, self.passes):
            values = self._load(address + (1 + vector) * _VECTOR_STRIDE)
            for i, value in enumerate(values, 4 * vector):
                self.output[i] = ptx.fma(value, factors[i // 2 % 2], self.output[i])
