"""Tensor memory's allocation, loads and stores, and what orders tcgen05's asynchronous work.

The ISA orders such work between threads only through `tcgen05.fence`. So a warp keeps a second
clock for tensor memory, which learns of others' work only at a fence after a synchronisation. Its
own loads and stores reach others only through a wait, and then a fence before a synchronisation.
"""

import numpy as np

from tests.emulator.decoding import instruction
from tests.emulator.faults import Illegal, Race, Unsupported
from tests.emulator.instructions import mbarriers
from tests.emulator.instructions.mma import accumulator_rows
from tests.emulator.instructions.tma import in_rank, ranks
from tests.emulator.lanes import ALL, LANES, ONLY, U8, U16, U32, Pending, active, uniform
from tests.emulator.memory import OFFSET
from tests.emulator.ordering import GENERIC, Access, Operation, join

GROUP = r"cta_group::(?P<group>[12])"
_STRICT_HINT = (
    "; tensor memory needs the wait or commit, and a tcgen05.fence on each side of a sync"
)


class TensorOrder:
    def __init__(self, warp):
        self.warp, self.fenced = warp, warp.order.blank()[GENERIC]
        self.issued, self.completed = {}, {}  # The latest time of each of its engines.
        self.loads, self._issuer = [], None

    def check_issuer(self, lane):
        """A commit covers only its own thread's work, so a warp's must all come from one lane."""
        if self._issuer not in (None, lane):
            raise Unsupported(f"lanes {self._issuer} and {lane} of a warp both issue tcgen05 work")
        self._issuer = lane

    def engine(self, name):
        return self.warp.block.engine((f"a tcgen05.{name} of warp", self.warp.index))

    def start(self, name, line, lane=None):
        """Returns an operation, and its access to tensor memory."""
        warp, engine = self.warp, self.engine(name)
        operation, strict = Operation(warp.order, lane, engine, line), warp.grid.strict
        known = self.fenced.copy() if strict else operation.clock[GENERIC]
        if name == "mma":  # One thread's products and copies run in order.
            self.check_issuer(lane)
            known[engine] = operation.time
        elif not strict:
            for own in (self.engine("ld"), self.engine("st")):
                known[own] = operation.time
        self.issued[engine] = operation.time
        hint = _STRICT_HINT * strict
        return operation, Access(
            operation.stamp, operation.slot, known, known, warp.order, None, hint
        )

    def complete(self, engine, time):
        self.fenced[engine] = self.completed[engine] = max(time, self.fenced[engine])
        if not self.warp.grid.strict:
            self.publish()

    def publish(self):
        for engine, time in self.completed.items():
            self.warp.order.complete(ALL, engine, time)


class _Load:
    def __init__(self, order, operation, rows, line):
        self.order, self.time, self.rows, self.line = order, operation.time, rows, line
        self.ready = False

    def read_early(self):
        """Working kernels leave out the wait, since using a register waits for it."""
        if self.order.warp.grid.strict:
            raise Race(f"no tcgen05.wait::ld has covered the tcgen05.ld at line {self.line}")
        self.ready = True
        self.order.complete(self.order.engine("ld"), self.time)


def blocks_of(warp, group):
    block = warp.block
    return [block] if group == "1" else [block.cluster.block(block.rank & ~1 | i) for i in (0, 1)]


@instruction(rf"tcgen05.alloc.{GROUP}.sync.aligned(?:.shared::cta)?.b32", converges="warp")
def alloc(operands, group):
    address, amount = operands.address(operands[0]), operands.reader(operands[1], U32)

    def run(warp, mask):
        block, columns = warp.block, uniform(amount(warp))
        tensor, blocks, taken = block.tensor, blocks_of(warp, group), []
        if columns not in (32, 64, 128, 256, 512):
            raise Illegal(f"{columns} columns are no power of two from 32 to 512")
        if not tensor.may_allocate:
            raise Illegal("the block has given up its right to allocate tensor memory")
        tensor.check_budget(columns)
        units = block.shared.units(np.array([uniform(address(warp)) & OFFSET]), 4)

        def is_over():
            if not taken and (first := tensor.room(columns)) is not None:
                taken.append(first)
                tensor.allocate(first, columns)
                block.shared.shadow.write(units, 4, warp.order.access(LANES[:1], operands.line))
                block.shared.rows(4)[units] = np.array([first], U32).view(U8)
                warp.order.synchronise(ALL)
            return bool(taken) and all(taken[0] in x.tensor.allocations for x in blocks)

        warp.wait(is_over, lambda: f"{columns} free columns of tensor memory")

    return run


@instruction(rf"tcgen05.dealloc.{GROUP}.sync.aligned.b32", converges="warp")
def dealloc(operands, group):
    address, amount = (operands.reader(x, U32) for x in operands)

    def run(warp, mask):
        _, access = warp.state(TensorOrder).start("dealloc", operands.line)
        warp.block.tensor.free(uniform(address(warp)), uniform(amount(warp)), access)

    return run


@instruction(rf"tcgen05.relinquish_alloc_permit.{GROUP}.sync.aligned", converges="warp")
def relinquish(operands, group):
    def run(warp, mask):
        warp.block.tensor.may_allocate = False

    return run


def _own_lanes(warp, address, count, lanes=32):
    """Half of a warp's lanes count as all of them in the shadow."""
    place, tensor = uniform(address(warp)), warp.block.tensor
    first = warp.index % 4 * 32
    if place >> 16 not in range(first, first + 32, lanes):
        raise Illegal(f"warp {warp.index} can't reach lane {place >> 16} of tensor memory")
    cells = tensor.cells(first << 16 | place & 0xFFFF, 32, count)
    return tensor.shadow, cells, tensor.view(place, lanes, count)


_SHAPE = r"sync.aligned.32x32b.x(?P<count>1|2|4|8|16|32|64|128).b32"


@instruction(rf"tcgen05.ld.{_SHAPE}", converges="warp")
@instruction(
    r"tcgen05.ld.sync.aligned.(?P<as_fragment>16x256b).x(?P<count>1|2|4|8|16|32).b32",
    converges="warp",
)
def ld(operands, count, as_fragment=None):
    """The shape 16x256b gives 16 lanes in the layout of an MMA's accumulators."""
    slots = [operands.slot(x)[0] for x in operands.vector(operands[0])]
    address = operands.address(operands[1])
    extents = (8 * int(count), 16) if as_fragment else (int(count), 32)

    def run(warp, mask):
        order, (shadow, cells, words) = warp.state(TensorOrder), _own_lanes(warp, address, *extents)
        if as_fragment:
            words = accumulator_rows(words.T)
        operation, access = order.start("ld", operands.line)
        shadow.read(cells, 1, access, warp.grid.strict)
        load = _Load(order, operation, words.copy(), operands.line)
        order.loads.append(load)
        for row, slot in enumerate(slots):
            warp.registers[slot] = Pending(load, row)

    return run


@instruction(rf"tcgen05.st.{_SHAPE}", converges="warp")
def st(operands, count):
    address, reads = operands.address(operands[0]), operands.readers(operands[1], U32)

    def run(warp, mask):
        values = [read(warp) for read in reads]
        shadow, cells, words = _own_lanes(warp, address, int(count))
        shadow.write(cells, 1, warp.state(TensorOrder).start("st", operands.line)[1])
        words[...] = values

    return run


@instruction(r"tcgen05.wait::(?P<name>ld|st).sync.aligned", converges="warp")
def wait(operands, name):
    def run(warp, mask):
        order = warp.state(TensorOrder)
        engine = order.engine(name)
        order.complete(engine, order.issued.get(engine, 0))
        while name == "ld" and order.loads:
            order.loads.pop().ready = True

    return run


@instruction(r"tcgen05.fence::before_thread_sync", control=True)
def fence_before(operands):
    return lambda warp, mask: warp.state(TensorOrder).publish()


@instruction(r"tcgen05.fence::after_thread_sync", control=True)
def fence_after(operands):
    def run(warp, mask):
        join(warp.state(TensorOrder).fenced, warp.order.release(mask)[GENERIC])

    return run


@instruction(
    rf"tcgen05.commit.{GROUP}.mbarrier::arrive::one(?:.shared::cluster)?"
    r"(?P<multicast>.multicast::cluster)?.b64",
    control=True,
)
def commit(operands, group, multicast):
    """It arrives once the thread's earlier products and copies are over, and is a fence too."""
    address = operands.address(operands[0])
    receivers = multicast and operands.reader(operands[1], U16)

    def start(warp, lane):
        order, places = warp.state(TensorOrder), [address(warp).item(lane)]
        if multicast:
            places = [in_rank(places[0], rank) for rank in ranks(receivers(warp).item(lane))]
        barriers = [mbarriers.find(warp, ONLY[lane], x, True, for_engine=True) for x in places]
        order.check_issuer(lane)
        order.publish()
        clock, engine = warp.order.release(ONLY[lane]), order.engine("mma")
        clock[:, engine] = order.issued.get(engine, 0)

        def finish():
            for barrier in barriers:
                barrier.signal(1, clock=clock)

        warp.grid.schedule.post(order, finish)

    def run(warp, mask):
        for lane in active(mask):
            start(warp, lane)

    return run
