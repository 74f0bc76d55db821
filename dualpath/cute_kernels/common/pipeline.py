"""A pipeline of shared-memory stages, which producers hand to consumers through mbarriers."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint32, cute


@dataclass(frozen=True)
class Pipeline:
    """Works as CUTLASS's pipelines do, but with a count in place of a `PipelineState`.

    Each side counts the items that it has handled, and the stage and phase follow from that count.
    """

    barriers: cute.Pointer  # The full barrier of each stage, then the empty barrier of each.
    stages: int

    @staticmethod
    def allocate(shared: Any, stages: int) -> "Pipeline":
        return Pipeline(shared.allocate_array(Int64, 2 * stages), stages)

    def initialize(self, consumer_warps: int, producer_warps: int = 1) -> None:
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + stage, producer_warps)
            cute.arch.mbarrier_init(self.barriers + self.stages + stage, consumer_warps)

    def stage(self, count: Int32) -> Int32:
        return Int32(Uint32(count) % self.stages)

    def full_barrier(self, count: Int32) -> cute.Pointer:
        return self.barriers + self.stage(count)

    def producer_acquire(self, count: Int32) -> None:
        # A fresh barrier counts as having completed the odd phase, so a stage's first use doesn't
        # wait.
        cute.arch.mbarrier_wait(self.empty_barrier(count), self._phase(count) ^ 1)

    def producer_expect_tx(self, count: Int32, size: int) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full_barrier(count), size)

    def producer_commit(self, count: Int32) -> None:
        """Commits a warp's own writes to the stage. TMA copies use `producer_expect_tx` instead."""
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full_barrier(count))

    def consumer_wait(self, count: Int32) -> None:
        cute.arch.mbarrier_wait(self.full_barrier(count), self._phase(count))

    def consumer_release(self, count: Int32) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.empty_barrier(count))

    @cute.jit
    def consumer_release_after(self, count: Int32, loaded: Sequence[Int32]) -> None:
        """Releases the stage once the values in `loaded` have arrived from it.

        TMA can overtake loads that are in flight, so their values pick the lane that arrives.
        """
        lane = cute.arch.shuffle_sync(functools.reduce(operator.xor, loaded), 0) & 31
        cute.arch.sync_warp()
        if cute.arch.lane_idx() == lane:
            cute.arch.mbarrier_arrive(self.empty_barrier(count))

    def empty_barrier(self, count: Int32) -> cute.Pointer:
        return self.barriers + self.stages + self.stage(count)

    def _phase(self, count: Int32) -> Int32:
        return Int32(Uint32(count) // self.stages) & 1
