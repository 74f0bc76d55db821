"""Copies from global to shared memory that each thread starts and waits for.

The bytes move at once, but they are marked as in flight, and touching those is a race.
"""

from typing import NamedTuple

import numpy as np

from tests.emulator.decoding import instruction, integer
from tests.emulator.faults import Illegal, Race
from tests.emulator.instructions import mbarriers
from tests.emulator.instructions.loads import live, resolve
from tests.emulator.lanes import BOOL, S64, U8, U32, grouped
from tests.emulator.memory import OFFSET
from tests.emulator.ordering import COPY_IN_FLIGHT, LINE_SHIFT, TICK

_EVERYTHING = -1  # As a count of groups left pending, it takes the uncommitted copies too.


class _Copy(NamedTuple):
    lanes: np.ndarray
    groups: np.ndarray
    units: np.ndarray
    size: int
    line: int

    def of(self, chosen):
        return _Copy(*(x[chosen] for x in self[:3]), *self[3:])


class _Copies:
    def __init__(self, warp):
        self.warp, self.pending, self.committed = warp, [], np.zeros(32, S64)

    def take(self, mask, left_pending):
        """Removes and returns the copies that these lanes would wait for."""
        limits = np.where(mask, self.committed - left_pending, 0)
        taken, pending, self.pending = [], self.pending, []
        for copy in pending:
            over = copy.groups < limits[copy.lanes]
            count = np.count_nonzero(over)
            if count:
                taken.append(copy if count == len(over) else copy.of(over))
            if count < len(over):
                self.pending.append(copy.of(~over) if count else copy)
        return taken

    def land(self, copies):
        """From now on they count as the threads' own writes."""
        for copy in copies:
            stamps = self.warp.order.access(copy.lanes, copy.line).stamps
            self.warp.block.shared.shadow.mark(copy.units, copy.size, stamps)

    def check_exit(self):
        if self.pending and self.warp.grid.strict:
            raise Race(f"the warp exits with the copy of line {self.pending[0].line} in flight")


@instruction(r"cp.async.c[ag].shared(?:::cta)?.global(?:.L2::\d+B)?")
def cp_async(operands):
    """The last operand may be the bytes to read, or a predicate that says to read none."""
    operands.expect(3, 4)
    target, source = operands.address(operands[0]), operands.address(operands[1])
    size, line = integer(operands[2]), operands.line
    skips = operands.register_type(operands[-1]) == "pred"
    last = operands.reader(operands[-1], BOOL if skips else U32)
    in_flight = TICK | line << LINE_SHIFT | COPY_IN_FLIGHT

    def run(warp, mask):
        data, sources = np.zeros((32, size), U8), source(warp)
        for length, some in grouped(~last(warp) * size if skips else last(warp), mask):
            if length > size:
                raise Illegal(f"a copy of {size} bytes reads {length}")
            piece = length & -length
            for start in range(0, length, piece or 1):
                for memory, units, lanes in resolve(
                    warp, "global", *live(sources + start, some), piece
                ):
                    memory.shadow.read(
                        units, piece, warp.order.access(lanes, line), warp.grid.strict
                    )
                    data[lanes, start : start + piece] = memory.rows(piece).take(units, 0)
        shared, copies = warp.block.shared, warp.state(_Copies)
        offsets, lanes = live(target(warp) & OFFSET, mask)
        units = shared.units(offsets, size)
        shared.shadow.write(units, size, warp.order.access(lanes, line), in_flight)
        shared.rows(size)[units] = data[lanes]
        copies.pending.append(_Copy(lanes, copies.committed[lanes], units, size, line))

    return run


@instruction(r"cp.async.commit_group", control=True)
def commit_group(operands):
    def run(warp, mask):
        warp.state(_Copies).committed += mask

    return run


@instruction(r"cp.async.wait_(?:group|all)", control=True)
def wait_group(operands):
    left_pending = integer(operands[0]) if operands else _EVERYTHING

    def run(warp, mask):
        copies = warp.state(_Copies)
        copies.land(copies.take(mask, left_pending))

    return run


@instruction(r"cp.async.mbarrier.arrive(?P<noinc>.noinc)?(?:.shared(?:::cta)?)?.b64", control=True)
def arrive_when_landed(operands, noinc):
    address = operands.address(operands[0])

    def run(warp, mask):
        copies, shadow = warp.state(_Copies), warp.block.shared.shadow
        for place, lanes in grouped(address(warp), mask):
            barrier, threads = (
                mbarriers.find(warp, lanes, place, arrives=True),
                np.count_nonzero(lanes),
            )
            landing = [
                (copy.units, copy.size, warp.order.access(copy.lanes, copy.line).stamps)
                for copy in copies.take(lanes, _EVERYTHING)
            ]
            barrier.missing += 0 if noinc else threads
            clock = warp.order.release(lanes)

            def finish(barrier=barrier, landing=landing, threads=threads, clock=clock):
                for marks in landing:
                    shadow.mark(*marks)
                barrier.signal(threads, clock=clock)

            warp.grid.schedule.post(copies, finish)

    return run
