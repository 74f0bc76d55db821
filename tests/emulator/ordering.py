"""Vector clocks, which say what happens before what.

An *agent* is a thread or an asynchronous engine. A *stamp* packs an access's time, PTX line and
agent into one integer, with the time on top. A *clock* holds the highest stamp of each agent that
is known to be over, so an access is ordered before us if `stamp <= clock[agent]`.

A clock has a row for ordinary accesses, and rows for what a proxy fence has passed on to the
asynchronous proxy.
"""

from typing import Any, NamedTuple

import numpy as np

from tests.emulator.lanes import ALL, LANES, ONLY

AGENT = (1 << 17) - 1
LINE_SHIFT, LINES = 17, (1 << 20) - 1
STRONG = 1 << 37  # Atomic and volatile accesses don't race with each other.
TICK = 1 << 38

GENERIC, SHARED_PROXY, GLOBAL_PROXY = range(3)
# Agent 0 has written nothing. Nobody ever knows the last two, so touching their bytes is a fault.
EARLIER_LAUNCH, COPY_IN_FLIGHT, LIVE_MBARRIER = 1, 2, 3
FIRST_AGENT = 4
# A shadow keeps one read for each slot. Warps share the first ones, and engines the rest.
WARP_SLOTS, ENGINE_SLOTS = 48, 16


class Time:
    def __init__(self):
        self.now = 2 * TICK

    def tick(self):
        """Returns a clock's entry for all that has happened so far, and moves on."""
        self.now += TICK
        return self.now - 1


def join(clock, other):
    np.maximum(clock, other, out=clock)


class Access(NamedTuple):
    """Who touches memory, and which earlier writes and reads they are ordered after."""

    stamps: Any  # One for all of it, or a column with one for each unit.
    slot: int  # Where a read is remembered. Readers that share a slot hide each other.
    after_writes: np.ndarray
    after_reads: np.ndarray
    order: "WarpOrder"
    lanes: np.ndarray | None = None  # The lane of each unit, unless an engine makes the access.
    hint: str = ""


class WarpOrder:
    """What a warp's lanes know.

    All of them know `known`. What only some have acquired stays in `private` until they
    synchronise. Unless `by_lane`, the warp counts as one thread.
    """

    def __init__(self, time, known, first_agent, slot, by_lane):
        self.time, self.known, self.by_lane = time, known, by_lane
        self.slot = slot % WARP_SLOTS
        self.agents = first_agent + LANES
        self._own = slice(first_agent, first_agent + 32)
        self.private = {}
        self.fenced = None  # What a relaxed write publishes.
        self.observed = None  # What relaxed reads have seen, for the next fence to acquire.

    def blank(self):
        return np.zeros_like(self.known)

    def release(self, mask, clock=None):
        """Adds to `clock`, or to a new one, all that these lanes know and have done."""
        if clock is None:
            clock = self.known.copy()
        else:
            join(clock, self.known)
        for lanes, private in self.private.values():
            if mask is ALL or np.count_nonzero(lanes & mask):
                join(clock, private)
        own = self._own if mask is ALL or not self.by_lane else self.agents[mask]
        clock[GENERIC, own] = self.time.tick()
        return clock

    def acquire(self, mask, clock):
        if mask is ALL or not self.by_lane:
            join(self.known, clock)
        elif held := self.private.get(mask.tobytes()):
            join(held[1], clock)
        else:
            self.private[mask.tobytes()] = mask, clock.copy()

    def complete(self, mask, engine, time):
        """These lanes have waited for an engine's work up to `time`."""
        clock = self.known if mask is ALL else self.blank()
        clock[:, engine] = max(time, clock[GENERIC, engine])
        if mask is not ALL:
            self.acquire(mask, clock)

    def synchronise(self, mask):
        """Orders these lanes with each other."""
        if mask is not ALL:
            self.acquire(mask, self.release(mask))
            return
        for _, private in self.private.values():
            join(self.known, private)
        self.private.clear()
        self.known[GENERIC, self._own] = self.time.tick()

    def fence(self, mask):
        if self.observed is not None:
            self.acquire(mask, self.observed)
        self.fenced = self.release(mask, self.fenced)

    def observe(self, clock):
        if self.observed is None:
            self.observed = self.blank()
        join(self.observed, clock)

    def fence_proxy(self, mask, rows):
        passed = self.release(mask)[GENERIC]
        for row in rows:
            if row < len(self.known):
                join(self.known[row], passed)

    def access(self, lanes, line, strong=False):
        """An ordinary access, in which each unit has its lane."""
        stamps = self.agents[lanes] + (self.time.now | line << LINE_SHIFT | strong * STRONG)
        known = self.known[GENERIC]
        return Access(stamps[:, None], self.slot, known, known, self, lanes)

    def lanes_know(self, stamps, lanes):
        """The slow half of the test, for stamps that the warp as a whole doesn't know."""
        agents = stamps & AGENT
        if not self.by_lane:
            return (agents >= self._own.start) & (agents < self._own.stop)
        known = agents == self.agents[lanes]
        for holders, clock in self.private.values():
            known |= holders[lanes] & (stamps <= clock[GENERIC][agents])
        return known

    def knows(self, stamp, mask, by_any=False):
        if stamp <= self.known[GENERIC, stamp & AGENT]:
            return True
        known = self.lanes_know(np.int64(stamp), LANES[mask])
        return known.any() if by_any else known.all()


class Operation:
    """Asynchronous work, which starts from what its issuer knows."""

    def __init__(self, order, lane, engine, line):
        """`lane` is None if the whole warp issues it."""
        self.clock = order.release(ALL if lane is None else ONLY[lane])
        self.stamp = order.time.now | line << LINE_SHIFT | engine
        self.time = order.time.tick()
        self._order, self._engine = order, engine
        self.slot = WARP_SLOTS + engine % ENGINE_SLOTS

    def access(self, proxy, strong=False):
        ordered = self.clock[GENERIC]
        passed = np.minimum(ordered, self.clock[proxy])
        return Access(self.stamp | strong * STRONG, self.slot, passed, ordered, self._order)

    def finished(self):
        """The clock that its completion publishes. Take the accesses first."""
        self.clock[:, self._engine] = self.time
        return self.clock
