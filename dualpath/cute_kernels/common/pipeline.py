"""A ring of shared-memory slots, handed between warps through mbarriers."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint32, cute


@dataclass(frozen=True)
class Ring:
    """Holds no position: each side counts the items it has handled and passes that count."""

    barriers: cute.Pointer  # `slots` "full" barriers, then `slots` "empty" ones
    slots: int

    @staticmethod
    def allocate(shared: Any, slots: int) -> "Ring":
        return Ring(shared.allocate_array(Int64, 2 * slots), slots)

    def initialize(self, reader_warps: int, writer_warps: int = 1) -> None:
        for slot in range(self.slots):
            cute.arch.mbarrier_init(self.barriers + slot, writer_warps)
            cute.arch.mbarrier_init(self.barriers + self.slots + slot, reader_warps)

    def slot(self, item: Int32) -> Int32:
        return Int32(Uint32(item) % self.slots)

    def full_barrier(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.slot(item)

    def wait_empty(self, item: Int32) -> None:
        # A fresh barrier counts as having completed the odd phase, so the first lap doesn't wait.
        cute.arch.mbarrier_wait(self.empty_barrier(item), self._parity(item) ^ 1)

    def expect_bytes(self, item: Int32, count: int) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full_barrier(item), count)

    def publish(self, item: Int32) -> None:
        """For a warp that has written its share of the slot itself."""
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full_barrier(item))

    def wait_full(self, item: Int32) -> None:
        cute.arch.mbarrier_wait(self.full_barrier(item), self._parity(item))

    def release(self, item: Int32) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.empty_barrier(item))

    @cute.jit
    def release_after(self, item: Int32, loaded: Sequence[Int32]) -> None:
        """TMA can overtake loads that are under way, so their values pick the arriving lane."""
        lane = cute.arch.shuffle_sync(functools.reduce(operator.xor, loaded), 0) & 31
        if cute.arch.lane_idx() == lane:
            cute.arch.mbarrier_arrive(self.empty_barrier(item))

    def empty_barrier(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.slots + self.slot(item)

    def _parity(self, item: Int32) -> Int32:
        return Int32(Uint32(item) // self.slots) & 1
