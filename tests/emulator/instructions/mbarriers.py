"""The mbarrier objects in shared memory."""

import numpy as np

from tests.emulator.decoding import instruction
from tests.emulator.faults import Illegal, Race, Unwritten
from tests.emulator.instructions.loads import shared_block
from tests.emulator.lanes import ALL, LANES, ONLY, U32, U64, active, grouped
from tests.emulator.memory import OFFSET
from tests.emulator.ordering import AGENT, LINE_SHIFT, LIVE_MBARRIER, TICK, join

_SPACE = r"(?:.shared(?:::cta|::cluster)?)?"
_SCOPE = r"(?:.cta|.cluster)?"
_MOST = (1 << 20) - 1


class Mbarrier:
    def __init__(self, block, offset, count, created, clock):
        self.block, self.offset, self.count, self.created = block, offset, count, created
        self.missing, self.bytes, self.phase = count, 0, 0
        self.gathered, self.published = clock, None
        self.fenced = False  # Whether a fence has passed its initialisation on to the engines.
        # Knowing this agent's time means that a wait has seen the last phase end.
        self.phases, self.ended = block.engine(("the phases at byte", offset)), 0

    def __str__(self):
        return f"the mbarrier at byte {self.offset} of {self.block}"

    @property
    def seen(self):
        return self.ended & ~AGENT | self.phases

    def status(self):
        return (
            f"{self}, whose phase {self.phase} lacks {self.missing} of {self.count} arrivals "
            f"and {self.bytes} bytes"
        )

    def signal(self, arrivals=0, expected_bytes=0, clock=None):
        """Bytes that have come count as negative."""
        if clock is not None:
            join(self.gathered, clock)
        self.missing -= arrivals
        self.bytes += expected_bytes
        if self.missing < 0 or abs(self.bytes) > _MOST:
            raise Illegal(f"too much arrives at {self.status()}")
        if not self.missing and not self.bytes:
            self.missing, self.phase = self.count, self.phase + 1
            self.gathered[:, self.phases] = self.ended = self.block.grid.time.tick()
            self.published = self.gathered.copy()
            self.block.grid.changes += 1


def find(warp, mask, address, arrives=False, for_engine=False):
    """The mbarrier at a shared address, whose initialisation these lanes must know of.

    The ISA wants a wait to have seen each phase end before anything arrives in the next. Blocks
    that multicast to each other work without that, so only a block's own arrivals are held to it.
    """
    block = shared_block(warp, address)
    barrier = block.mbarriers.get(address & OFFSET)
    if barrier is None:
        raise Unwritten(f"byte {address & OFFSET} of {block} holds no initialised mbarrier")
    if not warp.order.knows(barrier.created, mask):
        creator = warp.grid.describe(barrier.created)
        raise Race(f"the use of {barrier} is not ordered after its initialisation by {creator}")
    if not warp.grid.strict:
        return barrier
    if for_engine and not barrier.fenced:
        raise Race(f"no fence has passed the initialisation of {barrier} on to asynchronous work")
    is_checked = arrives and barrier.ended and block is warp.block
    if is_checked and not warp.order.knows(barrier.seen, mask):
        raise Race(f"no wait for the end of the last phase comes before this arrival at {barrier}")
    return barrier


def fence_initialisations(warp, mask):
    for barrier in warp.block.mbarriers.values():
        barrier.fenced = barrier.fenced or warp.order.knows(barrier.created, mask, by_any=True)


@instruction(rf"mbarrier.init{_SPACE}.b64", control=True)
def init(operands):
    address, count = operands.address(operands[0]), operands.reader(operands[1], U32)
    live = TICK | operands.line << LINE_SHIFT | LIVE_MBARRIER

    def run(warp, mask):
        block, order = warp.block, warp.order
        for place, lanes in grouped(address(warp) & OFFSET, mask):
            lane = LANES[lanes][:1]
            arrivals, access = count(warp).item(lane[0]), order.access(lane, operands.line)
            if not 0 < arrivals <= _MOST:
                raise Illegal(f"an mbarrier can't expect {arrivals} arrivals")
            units = block.shared.units(np.array([place]), 8)
            if earlier := block.mbarriers.get(place):
                block.shared.shadow.mark(units, 8, earlier.created)
            block.shared.shadow.write(units, 8, access, live)
            created = access.stamps.item()
            block.mbarriers[place] = Mbarrier(block, place, arrivals, created, order.blank())

    return run


@instruction(rf"mbarrier.inval{_SPACE}.b64", control=True)
def inval(operands):
    address = operands.address(operands[0])

    def run(warp, mask):
        for place, lanes in grouped(address(warp), mask):
            barrier = find(warp, lanes, place)
            stamps = warp.order.access(LANES[lanes][:1], operands.line).stamps
            warp.block.shared.shadow.mark([barrier.offset // 8], 8, stamps)
            del warp.block.mbarriers[barrier.offset]

    return run


@instruction(rf"mbarrier.expect_tx(?:.relaxed)?{_SCOPE}{_SPACE}.b64", control=True)
def expect_tx(operands):
    address, size = operands.address(operands[0]), operands.reader(operands[1], U32)

    def run(warp, mask):
        for lane in active(mask):
            barrier = find(warp, ONLY[lane], address(warp).item(lane))
            barrier.signal(expected_bytes=size(warp).item(lane))

    return run


@instruction(
    rf"mbarrier.arrive(?P<expects>.expect_tx)?(?:.release|(?P<relaxed>.relaxed))?{_SCOPE}{_SPACE}.b64",
    control=True,
)
def arrive(operands, expects, relaxed):
    operands.expect(2, 3)
    write, address = operands.writer(operands[0]), operands.address(operands[1])
    amount = operands.reader([*operands, "1"][2], U32)

    def run(warp, mask):
        order = warp.order
        for place, lanes in grouped(address(warp), mask):
            barrier = find(warp, lanes, place, arrives=True)
            amounts = amount(warp)[lanes].tolist()
            write(warp, lanes, np.full(32, barrier.phase, U64))
            if barrier.block is not warp.block:
                barrier.block.visit(order.access(LANES[lanes][:1], operands.line).stamps.item())
            if not relaxed:
                order.release(lanes, barrier.gathered)
            for each in amounts:
                arrivals, size = (1, each) if expects else (each, 0)
                barrier.signal(arrivals, size, order.fenced if relaxed else None)

    return run


@instruction(
    rf"mbarrier.(?:try|test)_wait(?:.parity)?(?:.acquire)?{_SCOPE}{_SPACE}.b64", control=True
)
def try_wait(operands):
    """The state that an arrival returns is its phase, so both forms test a parity."""
    operands.expect(3, 4)
    write, address = operands.writer(operands[0]), operands.address(operands[1])
    parity = operands.reader(operands[2], U32)

    def run(warp, mask):
        for key, lanes in grouped(2 * address(warp) + (parity(warp) & 1), mask):
            barrier = find(warp, lanes, key >> 1)
            if barrier.block is not warp.block:
                raise Illegal(f"a thread of another block can't wait for {barrier}")
            write(warp, lanes, ALL if _test(warp, lanes, barrier, key & 1, operands.line) else ~ALL)

    return run


def _test(warp, mask, barrier, parity, line):
    phase = barrier.phase
    if phase & 1 == parity:
        warp.poll((line, barrier, phase), lambda: barrier.phase != phase, barrier.status)
        return False
    warp.strand.polls.clear()
    if barrier.published is not None:
        warp.order.acquire(mask, barrier.published)
    return True
