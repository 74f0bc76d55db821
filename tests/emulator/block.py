"""A thread block, and the cluster that it belongs to."""

import functools
import math

import numpy as np

from tests.emulator.faults import Fault, Freed, Illegal, OutOfBounds, Race, Unsupported
from tests.emulator.lanes import ALL, U8
from tests.emulator.memory import FIRST_SHARED_BYTE, POISON, Memory
from tests.emulator.ordering import AGENT, GENERIC
from tests.emulator.tensor_memory import TensorMemory
from tests.emulator.warp import Warp


class Cluster:
    def __init__(self):
        self.blocks = []
        self.clocks = {}  # What each phase of the cluster's barrier has gathered.

    def block(self, rank):
        if rank >= len(self.blocks):
            raise OutOfBounds(f"the cluster has no block of rank {rank}")
        block = self.blocks[rank]
        if not block.running:
            raise Freed(f"{block} has exited, and its shared memory is gone")
        return block


class Block:
    def __init__(self, grid, cluster, slot, special):
        """`slot` is its place among the blocks that the GPU holds at once."""
        self.grid, self.cluster, self.slot, self.special = grid, cluster, slot, special
        self.rank = special["%cluster_ctarank"]
        self.first_agent = grid.first_agent(slot)
        data = np.full(grid.shared_end, POISON, U8)
        self.shared = Memory(f"shared memory in {self}", data, grid.describe, FIRST_SHARED_BYTE)
        self.mbarriers, self.barriers = {}, {}
        self.spare_registers = 0
        self.engines = {}
        self._visitors = {}
        self._known_at_exit = np.zeros_like(grid.initial_clock)
        threads = math.prod(grid.launch.block)
        self.warps = [Warp(self, i // 32, threads - i) for i in range(0, threads, 32)]
        self.running = len(self.warps)

    def __str__(self):
        index = [self.special[f"%ctaid.{axis}"] for axis in "xyz"]
        return f"block {tuple(index) if any(index[1:]) else index[0]}"

    @functools.cached_property
    def tensor(self):
        return TensorMemory(self.grid.tensor_columns(self.slot), self.grid.describe)

    def engine(self, name):
        """The agent of some asynchronous work. Knowing of its later work implies the earlier."""
        if name not in self.engines:
            if len(self.engines) == self.grid.engines_per_block:
                raise Unsupported(f"more than {len(self.engines)} asynchronous engines in a block")
            self.engines[name] = self.first_agent + 32 * len(self.warps) + len(self.engines)
        return self.engines[name]

    def visit(self, stamp):
        """Notes an access to this block's memory that one of its threads must see the end of."""
        self._visitors[stamp & AGENT] = stamp

    def retire(self, warp):
        self.running -= 1
        warp.order.release(ALL, self._known_at_exit)
        for barrier in self.barriers.values():
            barrier.release_if_complete()
        if not self.running:
            try:
                self._check_exit()
            except Fault as fault:
                fault.place = f"{self.grid}, {self}, at its exit"
                raise
            self.grid.retire(self)

    def _check_exit(self):
        if "tensor" in vars(self) and self.tensor.allocations:
            raise Illegal("the block exits with tensor memory still allocated")
        for agent, stamp in self._visitors.items():
            if stamp > self._known_at_exit[GENERIC, agent]:
                access = self.grid.describe(stamp)
                raise Race(f"the block exits without having waited for the access by {access}")
