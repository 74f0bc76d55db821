"""Barriers of a warp, a block and a cluster, and fences."""

import types

import numpy as np

from tests.emulator.decoding import instruction
from tests.emulator.faults import Illegal
from tests.emulator.instructions.mbarriers import fence_initialisations
from tests.emulator.lanes import ALL, BOOL, U32, uniform
from tests.emulator.ordering import GLOBAL_PROXY, SHARED_PROXY, join


class NamedBarrier:
    def __init__(self, block, number):
        self.block, self.number = block, number
        self.phase = None

    def arrive(self, warp, threads):
        """Returns the phase that the warp has joined. `threads` is None for the whole block."""
        phase = self.phase = self.phase or types.SimpleNamespace(
            threads=threads, warps=[], clock=warp.order.blank(), votes=[], over=False
        )
        everyone = 32 * len(self.block.warps)
        if (threads or everyone) != (phase.threads or everyone):
            raise Illegal(f"warps expect {threads} and {phase.threads} threads at one barrier")
        if warp.index in phase.warps:
            raise Illegal(f"the warp arrives twice in one phase of barrier {self.number}")
        phase.warps.append(warp.index)
        warp.order.release(ALL, phase.clock)
        self.release_if_complete()
        return phase

    def release_if_complete(self):
        phase = self.phase
        if phase and 32 * len(phase.warps) >= (phase.threads or 32 * self.block.running):
            phase.over, self.phase = True, None
            self.block.grid.changes += 1


def _arrive(warp, mask, number, threads=None):
    number, threads = uniform(number(warp), mask), threads and uniform(threads(warp), mask)
    if number > 15 or (threads is not None and (threads % 32 or not threads)):
        raise Illegal(f"there is no barrier {number} of {threads} threads")
    barriers = warp.block.barriers
    if number not in barriers:
        barriers[number] = NamedBarrier(warp.block, number)
    return barriers[number].arrive(warp, threads), number


def _wait(warp, phase, number, then=lambda: None):
    def is_over():
        if phase.over:
            warp.order.acquire(ALL, phase.clock)
            warp.order.private.clear()
            then()
        return phase.over

    def reason():
        threads = phase.threads or "all"
        return f"barrier {number} of {threads} threads, at which warps {sorted(phase.warps)} are"

    warp.wait(is_over, reason)


@instruction(r"bar(?:rier)?(?:.cta)?.(?P<action>sync|arrive)(?:.aligned)?", converges="warp")
def bar(operands, action):
    operands.expect(1, 2)
    reads = [operands.reader(x, U32) for x in operands]

    def run(warp, mask):
        phase, number = _arrive(warp, mask, *reads)
        if action == "sync":
            _wait(warp, phase, number)

    return run


@instruction(
    r"bar(?:rier)?(?:.cta)?.red.(?P<name>popc|and|or)(?:.aligned)?.(?:u32|pred)", converges="warp"
)
def bar_red(operands, name):
    write, vote = operands.writer(operands[0]), operands.reader(operands[-1], BOOL)
    reads = [operands.reader(x, U32) for x in operands[1:-1]]
    combine, dtype = {"popc": (sum, U32), "and": (all, BOOL), "or": (any, BOOL)}[name]

    def run(warp, mask):
        phase, number = _arrive(warp, mask, *reads)
        phase.votes += vote(warp)[mask].tolist()
        _wait(
            warp, phase, number, lambda: write(warp, mask, np.full(32, combine(phase.votes), dtype))
        )

    return run


@instruction(r"bar.warp.sync", converges="members")
def bar_warp(operands):
    return lambda warp, mask: warp.order.synchronise(mask)


@instruction(
    r"barrier.cluster.arrive(?:.release|(?P<relaxed>.relaxed))?(?:.aligned)?", converges="warp"
)
def cluster_arrive(operands, relaxed):
    def run(warp, mask):
        phases, order = warp.cluster_phases, warp.order
        if phases["arrived"] != phases["waited"]:
            raise Illegal("the warp arrives at the cluster's barrier twice without waiting")
        phases["arrived"] += 1
        clock = warp.block.cluster.clocks.setdefault(phases["arrived"], order.blank())
        if not relaxed:
            order.release(mask, clock)
        elif order.fenced is not None:
            join(clock, order.fenced)

    return run


@instruction(r"barrier.cluster.wait(?:.acquire)?(?:.aligned)?", converges="warp")
def cluster_wait(operands):
    def run(warp, mask):
        cluster = warp.block.cluster
        warp.cluster_phases["waited"] += 1
        phase = warp.cluster_phases["waited"]
        others = [x for block in cluster.blocks for x in block.warps]

        def is_over():
            if any(x.strands and x.cluster_phases["arrived"] < phase for x in others):
                return False
            warp.order.acquire(mask, cluster.clocks[phase])
            return True

        warp.wait(is_over, lambda: "the cluster's barrier")

    return run


@instruction(r"fence(?:.sc|.acq_rel)?.(?:cta|cluster|gpu|sys)|membar.(?:cta|gl|sys)", control=True)
def fence(operands):
    return lambda warp, mask: warp.order.fence(mask)


@instruction(r"fence.mbarrier_init.release.cluster", control=True)
def fence_mbarrier_init(operands):
    def run(warp, mask):
        fence_initialisations(warp, mask)
        warp.order.fence(mask)

    return run


@instruction(r"fence.proxy.async(?:.(?P<space>global|shared)(?:::cta|::cluster)?)?", control=True)
def fence_proxy(operands, space):
    rows = {"shared": [SHARED_PROXY], "global": [GLOBAL_PROXY]}.get(space)

    def run(warp, mask):
        if space != "global":
            fence_initialisations(warp, mask)
        warp.order.fence_proxy(mask, rows or [SHARED_PROXY, GLOBAL_PROXY])

    return run
