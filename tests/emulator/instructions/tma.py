"""Bulk copies, with and without a tensor map, and asynchronous stores to another block."""

import functools
from typing import Any, NamedTuple

import numpy as np

from tests.emulator import ptx
from tests.emulator.decoding import instruction, integer
from tests.emulator.faults import Illegal, OutOfBounds
from tests.emulator.instructions import mbarriers, tensor_maps
from tests.emulator.instructions.loads import shared_block
from tests.emulator.lanes import DTYPES, F32, ONLY, S32, U8, U16, U32, active, is_uniform
from tests.emulator.memory import OFFSET, RANK_SHIFT, swizzled
from tests.emulator.ordering import GENERIC, GLOBAL_PROXY, SHARED_PROXY, Operation

_TENSOR = r"(?:.tensor.(?P<rank>[1-5])d)?"
_HINT = r"(?:.L2::cache_hint)?"


class _Box(NamedTuple):
    """The pieces of a copy in global memory. Those that are out of bounds have no unit."""

    size: int
    memory: Any
    units: np.ndarray
    inside: np.ndarray
    swizzle: int = 16

    @property
    def bytes(self):
        return self.size * len(self.inside)

    def shared_units(self, shared, address, alignment):
        start = address & OFFSET
        if start % alignment:
            raise Illegal(f"a bulk copy's shared address {start} is not aligned to {alignment}")
        shared.check_bounds(start, start + self.bytes)
        return _shared_units(start, self.bytes, self.size, self.swizzle)


@functools.lru_cache(1024)
def _shared_units(start, length, size, swizzle):
    return swizzled(np.arange(start, start + length, size), swizzle) // size


def _in_global(grid, size, addresses, inside, swizzle=16):
    addresses = addresses[inside]
    if not len(addresses):
        return _Box(size, None, addresses, inside, swizzle)
    memory, start = grid.find_global(addresses.item(0))
    return _Box(size, memory, memory.units(addresses - start, size), inside, swizzle)


def _tensor_box(operands, text, loads):
    """Returns a function that finds a lane's box from `[map, {coordinates}]`."""
    place, coordinates = ptx.split(text[1:-1])
    place, coordinates = operands.address(place), operands.readers(coordinates, S32)

    def find(warp, lane):
        grid, tensor = warp.grid, tensor_maps.at(warp, lane, place(warp).item(lane), operands.line)
        grid.forms.add(f"tensor map of {tensor.bits}-bit elements, swizzle {tensor.swizzle}")
        pieces = tensor.locate([read(warp).item(lane) for read in coordinates])
        box = _in_global(grid, *pieces, tensor.swizzle)
        if loads and box.memory is None and not grid.device.memory.holds(tensor.base):
            raise OutOfBounds("a box that is wholly out of bounds reads its map's unmapped base")
        return box

    return find


def _plain_box(operands, text):
    address, length = operands.address(text), operands.reader(operands.pop(2), U32)

    def find(warp, lane):
        start, size = address(warp).item(lane), length(warp).item(lane)
        if size % 16:
            raise Illegal(f"a bulk copy of {size} bytes, which is no multiple of 16")
        return _in_global(
            warp.grid, 16, np.arange(start, start + size, 16), np.ones(size // 16, bool)
        )

    return find


def _signalled(warp, lane, barrier, name, line):
    engine = barrier.block.engine((name, "that signals the mbarrier at byte", barrier.offset))
    return Operation(warp.order, lane, engine, line)


@instruction(
    rf"cp.async.bulk{_TENSOR}(?P<early>.cta_group::[12])?.shared::(?:cta|cluster).global(?:.tile)?"
    r".mbarrier::complete_tx::bytes(?P<multicast>.multicast::cluster)?"
    rf"{_HINT}(?P<late>.cta_group::[12])?{_HINT}",
    control=True,
)
def load(operands, rank, early, multicast, late):
    find = _tensor_box(operands, operands[1], True) if rank else _plain_box(operands, operands[1])
    target, signal = operands.address(operands[0]), operands.address(operands[2])
    receivers = multicast and operands.reader(operands[3], U16)
    paired = ".cta_group::2" in (early, late)

    def start(warp, lane, box, address, signalled):
        block, barrier = (
            shared_block(warp, address),
            mbarriers.find(warp, ONLY[lane], signalled, for_engine=True),
        )
        if barrier.block.rank >> paired != block.rank >> paired:
            raise Illegal(f"a copy into {block} can't signal {barrier}")
        units = box.shared_units(block.shared, address, 128 if rank else 16)
        operation = _signalled(warp, lane, barrier, "the copy", operands.line)
        block.shared.shadow.write(units, box.size, operation.access(SHARED_PROXY))
        if box.memory:
            access = operation.access(GLOBAL_PROXY)
            box.memory.shadow.read(box.units, box.size, access, warp.grid.strict)
        barrier.block.visit(operation.stamp)

        def finish():
            data = np.zeros((len(units), box.size), U8)
            if box.memory:
                data[box.inside] = box.memory.rows(box.size).take(box.units, 0)
            block.shared.rows(box.size)[units] = data
            barrier.signal(0, -box.bytes, operation.finished())

        warp.grid.schedule.post(operation, finish)

    def run(warp, mask):
        for lane in active(mask):
            box, address, signalled = (
                find(warp, lane),
                target(warp).item(lane),
                signal(warp).item(lane),
            )
            if not multicast:
                start(warp, lane, box, address, signalled)
                continue
            for rank in ranks(receivers(warp).item(lane)):
                # In a pair, the barrier's address says which of the two blocks gets the signal.
                owner = rank & ~1 | signalled >> RANK_SHIFT & 1 if paired else rank
                start(warp, lane, box, in_rank(address, rank), in_rank(signalled, owner))

    return run


def ranks(bits):
    return [rank for rank in range(16) if bits >> rank & 1]


def in_rank(address, rank):
    return address & OFFSET | rank << RANK_SHIFT


class _Issuer:
    """A lane that starts bulk stores, with the time of its last one at each commit."""

    def __init__(self, warp, lane):
        self.latest, self.groups = 0, []
        name = f"of warp {warp.index}, lane {lane}"
        self.engines = [warp.block.engine((f"a bulk store's {x}", name)) for x in ("read", "write")]


class _Stores(dict):
    def __init__(self, warp):
        self.warp = warp

    def __missing__(self, lane):
        return self.setdefault(lane, _Issuer(self.warp, lane))


@instruction(
    rf"cp.async.bulk{_TENSOR}.global.shared::cta(?:.tile)?.bulk_group{_HINT}", control=True
)
@instruction(r"cp.reduce.async.bulk.global.shared::cta.bulk_group(?P<adds>.add.f32)", control=True)
def store(operands, rank=None, adds=None):
    """The bytes move at once. Their stamps make any access before the wait a race.

    The DSL has a whole warp issue the same tensor store. That counts as one, by its first lane.
    """
    inputs = operands.readers(ptx.split(operands[0][1:-1])[1], S32) if rank else []
    find = _tensor_box(operands, operands[0], False) if rank else _plain_box(operands, operands[0])
    source = operands.address(operands[1])

    def start(warp, lane):
        block, issuer = warp.block, warp.state(_Stores)[lane]
        box, strict = find(warp, lane), warp.grid.strict
        units = box.shared_units(block.shared, source(warp).item(lane), 128 if rank else 16)
        units = units[box.inside]
        reading, writing = (Operation(warp.order, lane, x, operands.line) for x in issuer.engines)
        issuer.latest = writing.time
        if not box.memory:
            return
        block.shared.shadow.read(units, box.size, reading.access(SHARED_PROXY), strict)
        block.visit(reading.stamp)
        data, target = block.shared.rows(box.size).take(units, 0), box.memory.rows(box.size)
        access = writing.access(GLOBAL_PROXY, strong=bool(adds))
        if adds:
            box.memory.shadow.read(box.units, box.size, access, strict)
            data = (data.view(F32) + target[box.units].view(F32)).view(U8)
        box.memory.shadow.write(box.units, box.size, access)
        target[box.units] = data

    def run(warp, mask):
        same = rank and all(is_uniform(read(warp)[mask]) for read in (source, *inputs))
        for lane in active(mask)[: 1 if same else None]:
            start(warp, lane)

    return run


@instruction(r"cp.async.bulk.commit_group", control=True)
def commit_group(operands):
    def run(warp, mask):
        for lane, issuer in warp.state(_Stores).items():
            if mask[lane]:
                issuer.groups.append(issuer.latest)

    return run


@instruction(r"cp.async.bulk.wait_group(?P<only_reads>.read)?", control=True)
def wait_group(operands, only_reads):
    left_pending = integer(operands[0])

    def run(warp, mask):
        for lane, issuer in warp.state(_Stores).items():
            if mask[lane] and len(issuer.groups) > left_pending:
                for engine in issuer.engines[: 1 if only_reads else 2]:
                    warp.order.complete(ONLY[lane], engine, issuer.groups[-1 - left_pending])

    return run


@instruction(
    r"st.async(?:.weak)?.shared::cluster.mbarrier::complete_tx::bytes(?:.v[24])?"
    r".(?P<kind>[busf](?:32|64))",
    control=True,
)
def st_async(operands, kind):
    target, signal = operands.address(operands[0]), operands.address(operands[2])
    reads = operands.readers(operands[1], DTYPES[kind])

    def start(warp, lane):
        address = target(warp).item(lane)
        shared = shared_block(warp, address).shared
        barrier = mbarriers.find(warp, ONLY[lane], signal(warp).item(lane))
        data = np.array([read(warp)[lane] for read in reads]).view(U8)
        units = shared.units(np.array([address & OFFSET]), len(data))
        operation = _signalled(warp, lane, barrier, "the st.async", operands.line)
        shared.shadow.write(units, len(data), operation.access(GENERIC))
        barrier.block.visit(operation.stamp)

        def finish():
            shared.rows(len(data))[units] = data
            barrier.signal(0, -len(data), operation.finished())

        warp.grid.schedule.post(operation, finish)

    def run(warp, mask):
        for lane in active(mask):
            start(warp, lane)

    return run
