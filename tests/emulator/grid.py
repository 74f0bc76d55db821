"""Runs one launch: checks its budgets, keeps the GPU full of blocks, and finds deadlocks."""

import collections
import itertools
import math
from typing import NamedTuple

import numpy as np

from tests.emulator import ordering
from tests.emulator.block import Block, Cluster
from tests.emulator.faults import Deadlock, Illegal, OverBudget
from tests.emulator.kernel import Kernel
from tests.emulator.lanes import S64, U8, to_bits
from tests.emulator.memory import FIRST_SHARED_BYTE
from tests.emulator.tensor_memory import COLUMNS

_REGISTERS, _THREADS, _BLOCKS = 65536, 1536, 16  # What every multiprocessor has at least.
_MBARRIER_ENGINES, _ENGINES_PER_WARP = 160, 6
_IDLE_POLLS = 64  # Rounds of polling in which nothing changes, before it counts as a deadlock.
_MOST_INSTRUCTIONS = 30_000_000


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple
    block: tuple
    arguments: list  # The bytes of each parameter.
    shared_bytes: int = 0
    cluster: tuple = (1, 1, 1)
    overlaps: bool = False  # It may start before the launch ahead of it has ended.


class Grid:
    def __init__(self, device, launch, earlier_launches):
        """At its start it knows of `earlier_launches`, which is a clock's entry."""
        self.device, self.launch, self.kernel = device, launch, launch.kernel
        self.time, self.schedule, self.strict = device.time, device.schedule, device.strict
        self.ordered_sums = device.ordered_sums
        self.forms = device.forms
        self.shared_end = self.kernel.sizes["shared"] + launch.shared_bytes
        self.parameters = self._parameters()
        self.parameter_values = {}
        self.visits = [0] * len(self.kernel.statements)
        self.released = {}  # The clock that each address in memory has been given.
        self.changes = 0  # It grows whenever something happens that a poll could see.
        self.has_waited = not launch.overlaps
        self.started = self.time.tick()

        self._warps_per_block = -(-math.prod(launch.block) // 32)
        self._check_launch()
        size = math.prod(launch.cluster)
        resident = self._blocks_per_multiprocessor() * device.arch.multiprocessors
        if resident < size:
            raise OverBudget(f"{self} has clusters of {size} blocks; the GPU holds {resident}")
        self._blocks = [None] * min(resident // size * size, math.prod(launch.grid))
        self._free = list(range(0, len(self._blocks), size))
        self._tensor_columns = collections.defaultdict(lambda: np.zeros(COLUMNS, bool))
        self._warps = []

        proxies = self.kernel.uses_async_proxy
        engines = _MBARRIER_ENGINES + _ENGINES_PER_WARP * self._warps_per_block
        self.engines_per_block = engines * proxies
        self._agents_per_block = 32 * self._warps_per_block + self.engines_per_block
        agents = self.first_agent(len(self._blocks))
        if agents > ordering.AGENT:
            raise ValueError("too many threads are resident; emulate fewer multiprocessors")
        self.initial_clock = np.zeros((3 if proxies else 1, agents), S64)
        self.initial_clock[:, ordering.EARLIER_LAUNCH] = earlier_launches

    def __str__(self):
        return self.kernel.name.removeprefix("kernel_cutlass_")[:40]

    def first_agent(self, slot):
        return ordering.FIRST_AGENT + slot * self._agents_per_block

    def tensor_columns(self, slot):
        return self._tensor_columns[slot % self.device.arch.multiprocessors]

    def find_global(self, address):
        return self.device.memory.find(address, self.device.describe)

    def describe(self, stamp):
        agent, line = stamp & ordering.AGENT, stamp >> ordering.LINE_SHIFT & ordering.LINES
        if agent == ordering.EARLIER_LAUNCH:
            return "an earlier launch, which griddepcontrol.wait would wait for"
        where = next((x for x in self.kernel.statements if x.line == line), f"line {line}")
        if agent < ordering.FIRST_AGENT:
            what = {ordering.COPY_IN_FLIGHT: "a copy in flight"}.get(agent, "a live mbarrier")
            return f"{what} ({where})"
        slot, index = divmod(agent - ordering.FIRST_AGENT, self._agents_per_block)
        block = self._blocks[slot]
        name = next((name for name, x in block.engines.items() if x == agent), None)
        who = " ".join(map(str, name)) if name else f"warp {index // 32}, lane {index % 32}"
        return f"{block}, {who} ({where})"

    def run(self):
        launch = self.launch
        counts = [blocks // size for blocks, size in zip(launch.grid, launch.cluster, strict=True)]
        waiting = collections.deque(_coordinates(counts))
        executed = idle = changes = 0
        while waiting or self._warps:
            while waiting and self._free:
                self._start_cluster(waiting.popleft(), counts, self._free.pop(0))
            ran = sum(warp.run(budget) for warp, budget in self.schedule.turns(self._warps))
            executed += ran
            if executed > _MOST_INSTRUCTIONS:
                raise self._deadlock(f"it has not ended after {executed} instructions")
            if ran or self.schedule.finish_one():
                continue
            # A random schedule may have finished work after its waiter's turn.
            if sum(warp.run(1) for warp in self._warps.copy()):
                continue
            idle, changes = idle + 1 if changes == self.changes else 0, self.changes
            if idle > _IDLE_POLLS or not self._wake_pollers():
                raise self._deadlock("no warp can move")
        while self.schedule.finish_one():
            pass

    def retire(self, block):
        self._warps = [warp for warp in self._warps if warp.block is not block]
        if not any(x.running for x in block.cluster.blocks):
            self._free.append(block.cluster.blocks[0].slot)

    def _wake_pollers(self):
        strands = [x for warp in self._warps for x in warp.strands if x.wait and x.wait.polling]
        for strand in strands:
            strand.wait = None
        return bool(strands)

    def _deadlock(self, why):
        waiters = {}
        for warp in self._warps:
            for strand in warp.strands:
                reason = f"waits for {strand.wait.reason()}" if strand.wait else "runs"
                lanes = "" if strand.mask.all() else f" (lanes {to_bits(strand.mask):#x})"
                key = str(warp.block), reason, str(self.kernel.statements[strand.at])
                waiters.setdefault(key, []).append(f"{warp.index}{lanes}")
        lines = [
            f"  {block}, warp {', '.join(warps)} {reason}\n    at {statement}"
            for (block, reason, statement), warps in waiters.items()
        ]
        return Deadlock("\n".join([f"in {self}, {why}", *lines]))

    def _start_cluster(self, index, counts, slot):
        launch, cluster = self.launch, Cluster()
        for rank, inner in enumerate(_coordinates(launch.cluster)):
            position = zip(index, launch.cluster, inner, strict=True)
            vectors = {
                "ctaid": [outer * size + i for outer, size, i in position],
                "nctaid": launch.grid,
                "ntid": launch.block,
                "clusterid": index,
                "nclusterid": counts,
                "cluster_ctaid": inner,
                "cluster_nctaid": launch.cluster,
            }
            special = {
                f"%{name}.{axis}": value
                for name, vector in vectors.items()
                for axis, value in zip("xyz", vector, strict=True)
            }
            special["%cluster_ctarank"] = rank
            special["%cluster_nctarank"] = math.prod(launch.cluster)
            special["%dynamic_smem_size"] = launch.shared_bytes
            block = self._blocks[slot + rank] = Block(self, cluster, slot + rank, special)
            cluster.blocks.append(block)
            self._warps += block.warps

    def _parameters(self):
        data = np.zeros(self.kernel.sizes["param"], U8)
        parameters = self.kernel.function.parameters
        for parameter, argument in zip(parameters, self.launch.arguments, strict=True):
            start = self.kernel.addresses[parameter.name]
            data[start : start + parameter.size] = np.frombuffer(argument, U8)
        return data

    def _check_launch(self):
        launch, directives = self.launch, self.kernel.function.directives
        threads = math.prod(launch.block)
        most = math.prod(directives.get("maxntid", (1024,)))
        if threads != math.prod(directives.get("reqntid", (threads,))) or threads > most:
            raise Illegal(f"{self} was not compiled for blocks of {launch.block} threads")
        if any(x < 1 or x % size for x, size in zip(launch.grid, launch.cluster, strict=True)):
            raise Illegal(f"{self} has a grid of {launch.grid} in clusters of {launch.cluster}")

    def _blocks_per_multiprocessor(self):
        arch = self.device.arch
        shared, limit = self.shared_end - FIRST_SHARED_BYTE, arch.family.shared_bytes
        if shared > limit:
            raise OverBudget(f"{self} needs {shared} bytes of shared memory; the part has {limit}")
        threads = 32 * self._warps_per_block
        registers = threads * -(-self.kernel.registers // 8) * 8
        if registers > _REGISTERS:
            raise OverBudget(f"{self} needs {registers} registers; the part has {_REGISTERS}")
        by_shared = (limit + FIRST_SHARED_BYTE) // self.shared_end
        return min(_BLOCKS, _THREADS // threads, _REGISTERS // registers, by_shared)


def _coordinates(shape):
    """In the order of their linear index, in which x varies fastest."""
    return [index[::-1] for index in itertools.product(*map(range, shape[::-1]))]
