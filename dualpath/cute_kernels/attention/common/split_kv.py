"""Merges a work tile's KV splits, through the slots that `specs.attention_metadata` describes.

Each warp merges its own rows. A slot has room for each thread's registers, and two counters for
each warp: a generation, which says whose slot it now is, and a count of arrivals. The counters of
all slots come first in the buffer.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import Splitting
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs.attention_metadata import MOST_SPLITS

COUNTERS = 2
_GENERATION, _ARRIVALS = range(COUNTERS)
_VECTOR_STRIDE = 32 * 16


@dataclass(frozen=True)
class KVSplits:
    splitting: Splitting
    warps: int
    warp: Int32
    softmax: Softmax
    acc_o: cute.Tensor
    # Passes over the splits. ptxas starts all of a pass's loads at once, so one pass may spill.
    passes: int = 1

    @cute.jit
    def merge(self, work: WorkTile, live: Boolean) -> Boolean:
        """Stores this split. The last one to arrive gets True, and the whole work tile's state.

        Only threads with a `live` row move data.
        """
        lane = cute.arch.lane_idx()
        awaited = ptx.select(lane == 0, work.first_split, work.split)
        while ptx.load_acquire(self._counter(awaited, _GENERATION)) != self._generation(awaited):
            pass
        cute.arch.sync_warp()
        self._store(work.split, live)
        cute.arch.sync_warp()
        earlier = Int32(0)
        if lane == 0:
            earlier = ptx.atom_inc(self._counter(work.first_split, _ARRIVALS), work.splits - 1)
        last = cute.arch.shuffle_sync(earlier, 0) == work.splits - 1
        if last:
            cute.arch.sync_warp()
            self._begin_merge(work, live)
            for pass_index in cutlass.range_constexpr(self.passes):
                for offset in cutlass.range(ptx.select(live, work.splits, 0), unroll=1):
                    self._merge_split(work.first_split + offset, pass_index)
            cute.arch.sync_warp()
            if lane < work.splits:
                split = work.first_split + lane
                ptx.store_release(self._counter(split, _GENERATION), self._generation(split) + 1)
        return last

    def _generation(self, split: Int32) -> Int32:
        return divide(split, self.splitting.slots)

    def _warp_slot(self, split: Int32) -> Int32:
        return (split - self._generation(split) * self.splitting.slots) * self.warps + self.warp

    def _counter(self, split: Int32, which: int) -> Int64:
        return self.splitting.address + Int64(4 * (COUNTERS * self._warp_slot(split) + which))

    def _vectors(self, split: Int32) -> Int64:
        counter_bytes = 4 * COUNTERS * self.warps * self.splitting.slots
        offset = self._warp_slot(split) * ((cute.size(self.acc_o) // 4 + 1) * _VECTOR_STRIDE)
        return self.splitting.address + Int64(counter_bytes + offset + 16 * cute.arch.lane_idx())

    def _store(self, split: Int32, live: Boolean) -> None:
        address = self._vectors(split)
        # The first vector has room for two rows. A thread with one row stores it twice.
        softmax, rows = self.softmax, (0, self.softmax.rows[-1])
        values = [x[row] for x in (softmax.row_max, softmax.row_sum) for row in rows]
        values += [self.acc_o[i] for i in range(cute.size(self.acc_o))]
        words = [ptx.reinterpret(value, Int32) for value in values]
        for vector in range(len(words) // 4):
            target = address + vector * _VECTOR_STRIDE
            ptx.store_if(live, target, 16, words[4 * vector : 4 * vector + 4])

    def _load(self, address: Int64, wanted: Any = True) -> list[Float32]:
        return [ptx.reinterpret(x, Float32) for x in ptx.load_if(wanted, address, 16, fresh=True)]

    def _begin_merge(self, work: WorkTile, live: Boolean) -> None:
        """Finds the largest `row_max`. A row's lanes divide the splits among them."""
        rows, lanes = self.softmax.rows, self.softmax.layout.lanes
        row_maxes = [Float32(-Float32.inf) for _ in rows]
        for first in range(0, MOST_SPLITS, lanes):
            offset = cutlass.min(first + cute.arch.lane_idx() % lanes, work.splits - 1)
            state = self._load(self._vectors(work.first_split + offset), live)
            row_maxes = [cute.arch.fmax(row_maxes[row], state[row]) for row in rows]
        self.softmax.begin_merge(row_maxes)
        self.acc_o.fill(0.0)

    def _merge_split(self, split: Int32, pass_index: int) -> None:
        address = self._vectors(split)
        state = self._load(address)
        row_maxes, row_sums = state[:2], state[2:]
        if pass_index > 0:
            row_sums = [Float32(0)] * 2  # The first pass has added them.
        softmax = self.softmax
        factors = [softmax.merge(row, row_maxes[row], row_sums[row]) for row in softmax.rows]
        for vector in range(pass_index, cute.size(self.acc_o) // 4, self.passes):
            values = self._load(address + (1 + vector) * _VECTOR_STRIDE)
            for i, value in enumerate(values, 4 * vector):
                self.acc_o[i] = ptx.fma(value, factors[softmax.layout.row_of(i)], self.acc_o[i])
