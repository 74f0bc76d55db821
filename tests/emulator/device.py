"""The emulated GPU, which runs launches in stream order and keeps a record of them."""

import collections

import numpy as np

from tests.emulator.grid import Grid
from tests.emulator.memory import GlobalMemory
from tests.emulator.ordering import Time
from tests.emulator.schedules import Schedule


class Device:
    """An emulated GPU, which runs launches one after another and records what they execute.

    Attributes:
        launches: Every `Launch` so far.
        counts: How often a warp has executed each opcode, with all its modifiers.
        forms: Those opcodes, and the descriptor modes and tile widths that they ran with.
        executed: For each kernel, how often a warp has executed each statement, by its index.
    """

    def __init__(self, arch, schedule="late", seed=0, strict=True, edit=None, ordered_sums=False):
        """Unless `strict`, it allows what working kernels do against the letter of the ISA.

        If given, `edit(kernel)` returns the kernel to run in place of each one. With
        `ordered_sums`, two `red`s of floats to one word race unless they are ordered.
        """
        self.arch, self.strict, self._edit = arch, strict, edit
        self.ordered_sums = ordered_sums
        self.schedule = Schedule(schedule, seed)
        self.memory = GlobalMemory()
        self.launches, self.counts, self.forms = [], collections.Counter(), set()
        self.executed = collections.defaultdict(collections.Counter)
        self.unreleased_maps = set()  # The addresses of tensor maps that await a proxy fence.
        self.time = self._grid = None

    def describe(self, stamp):
        return self._grid.describe(stamp)

    def run(self, *launches):
        """Runs the launches of one call of host code."""
        self.time, finished = Time(), 0
        try:
            for launch in launches:
                self.launches.append(launch)
                kernel = self._edit(launch.kernel) if self._edit else launch.kernel
                finished = finished if launch.overlaps else self.time.tick()
                grid = self._grid = Grid(self, launch._replace(kernel=kernel), finished)
                with np.errstate(all="ignore"):
                    grid.run()
                self._count(launch.kernel, grid)
                self.memory.end_launch(self.time.now)
                self.time.tick()
                finished = grid.started if grid.has_waited else finished
        finally:
            self.memory.end_call()
            self._grid = None

    def _count(self, kernel, grid):
        for first, visits in enumerate(grid.visits):
            if visits:
                segment = grid.kernel.segments[first]
                for index in range(first, first + (len(segment) if type(segment) is list else 1)):
                    self.executed[kernel][index] += visits
                    self.counts[kernel.statements[index].opcode] += visits
        self.forms.update(self.counts)
