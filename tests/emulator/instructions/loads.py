"""Loads, stores and atomics."""

import numpy as np

from tests.emulator.decoding import instruction
from tests.emulator.faults import Illegal, OutOfBounds, Unsupported, Unwritten
from tests.emulator.instructions.integers import LOGIC
from tests.emulator.lanes import ALL, DTYPES, LANES, ONLY, U8, U16, U32, Undefined, is_uniform
from tests.emulator.memory import OFFSET, POISON, RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from tests.emulator.ordering import join

_SPACES = {window: space for space, window in WINDOWS.items()}
_SEMANTICS = r"(?:.(?P<semantics>weak|volatile|relaxed|acquire|release|acq_rel))?"
_SCOPE = r"(?:.(?:cta|cluster|gpu|sys))?"
_SPACE = r"(?:.(?P<space>global|shared|local|param)(?:::cta|::cluster)?)?"
# Caches change no value that a kernel without races can see.
_CACHING = r"(?:.(?:ca|cg|cs|lu|cv|wb|wt|nc|L1::\w+|L2::\w+))*"
_DATA = r"(?:.v[248])?.(?P<kind>[bus](?:8|16|32|64)|f32|f64)"
_ATOMICS = LOGIC | {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "inc": lambda old, last: np.where(old >= last, 0, old + 1),
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def shared_block(warp, address):
    rank, block = address >> RANK_SHIFT & 0xFF, warp.block
    return block if rank == block.rank else block.cluster.block(rank)


def resolve(warp, space, addresses, lanes, size):
    """Yields each memory that these lanes address, with its units and the lanes that go there."""
    while True:
        first = addresses.item(0)
        if space == "shared" or (space is None and first >> WINDOW_SHIFT == WINDOWS["shared"]):
            memory, start, span = shared_block(warp, first).shared, first & ~OFFSET, OFFSET
        else:
            memory, start = warp.grid.find_global(first)
            span = len(memory.data)
        offsets = addresses - start
        inside = offsets.view("u8") < span
        if np.count_nonzero(inside) == len(inside):
            yield memory, memory.units(offsets, size), lanes
            return
        yield memory, memory.units(offsets[inside], size), lanes[inside]
        addresses, lanes = addresses[~inside], lanes[~inside]


def live(values, mask):
    """The active lanes' values, and their numbers."""
    return (values, LANES) if mask is ALL else (values[mask], LANES[mask])


class _Local:
    def __init__(self, warp):
        self.data = np.full((32, warp.grid.kernel.sizes["local"]), POISON, U8)


def _private(warp, space, addresses, lanes, size):
    """Returns the bytes of parameters or local memory, and an index. Neither can race."""
    data = warp.grid.parameters[None] if space == "param" else warp.state(_Local).data
    offsets = addresses & (1 << WINDOW_SHIFT) - 1
    if offsets.max() + size > data.shape[1]:
        raise OutOfBounds(f"byte {offsets.max()} of the {data.shape[1]} in the {space} space")
    return data, (lanes[:, None] % len(data), offsets[:, None] + np.arange(size))


def _space_of(space, addresses):
    return space or _SPACES.get(addresses.item(0) >> WINDOW_SHIFT)


def _acquire(warp, semantics, memory, units, lanes, size):
    for unit, lane in zip(units.tolist(), lanes.tolist(), strict=True):
        clock = warp.grid.released.get((memory, unit * size))
        if clock is None:
            continue
        together = len(lanes) == 32 and is_uniform(units)
        if semantics in ("acquire", "acq_rel"):
            warp.order.acquire(ALL if together else ONLY[lane], clock)
        else:
            warp.order.observe(clock)
        if together:
            return


def _release(warp, semantics, memory, units, lanes, size):
    order, released = warp.order, warp.grid.released
    releases = semantics in ("release", "acq_rel")
    if not releases and order.fenced is None:
        return
    for unit, lane in zip(units.tolist(), lanes.tolist(), strict=True):
        clock = released.setdefault((memory, unit * size), order.blank())
        if releases:
            order.release(ONLY[lane], clock)
        else:
            join(clock, order.fenced)


@instruction(rf"ld.(?P<semantics>volatile|relaxed|acquire){_SCOPE}{_SPACE}{_CACHING}{_DATA}", True)
@instruction(rf"ld(?:.(?P<semantics>weak))?{_SPACE}{_CACHING}{_DATA}")
def ld(operands, semantics, space, kind):
    dtype, line, strong = DTYPES[kind], operands.line, semantics not in (None, "weak")
    writes, address = operands.writers(operands[0]), operands.address(operands[1])
    size, used = dtype.itemsize * len(writes), operands.statement.used_bytes
    slots = [operands.slot(x)[0] for x in operands.vector(operands[0])]
    pieces = [(0, size)] if used is None else _used_pieces(used, size)

    def fetch(warp, addresses, lanes):
        """Returns each lane's bytes, and the parts that nothing had written."""
        data, actual, holes = np.zeros((32, size), U8), _space_of(space, addresses), []
        if actual in ("param", "local"):
            source, index = _private(warp, actual, addresses, lanes, size)
            data[lanes] = source[index]
            return data, holes
        for start, length in pieces:
            for memory, units, some in resolve(warp, space, addresses + start, lanes, length):
                access = warp.order.access(some, line, strong)
                if not memory.shadow.read(units, length, access, False) and warp.grid.strict:
                    holes.append((memory, units, some, start, length))
                data[some, start : start + length] = memory.rows(length).take(units, 0)
                if strong:
                    _acquire(warp, semantics, memory, units, some, length)
        return data, holes

    def taint(warp, memory, units, lanes, start, length):
        flags = np.zeros((32, size), bool)
        flags[lanes, start : start + length] = memory.shadow.unwritten(units, length)
        for i, undefined in enumerate(flags.reshape(32, len(slots), -1).any(2).T):
            if undefined.any() and type(values := warp.registers[slots[i]]) is not Undefined:
                byte = units[lanes == undefined.argmax()][0] * length - start + i * dtype.itemsize
                what = f"byte {byte} of {memory.name}, which line {line} loaded"
                fault = Unwritten(f"nothing had written {what}")
                warp.registers[slots[i]] = Undefined(values, warp, undefined, fault)

    def run(warp, mask):
        addresses, lanes = live(address(warp), mask)
        data, holes = fetch(warp, addresses, lanes)
        for write, values in zip(writes, data.view(dtype).T.copy(), strict=True):
            write(warp, mask, values)
        for hole in holes:
            taint(warp, *hole)
        if strong:
            _poll(warp, (line, addresses.tobytes(), data.tobytes()), addresses.item(0))

    def run_parameter(warp, mask):
        known = warp.grid.parameter_values
        if run not in known:
            known[run] = fetch(warp, address(warp), LANES)[0].view(dtype).T.copy()
        for write, values in zip(writes, known[run], strict=True):
            write(warp, mask, values)

    is_named = not operands.register_type(operands[1].strip("[]").partition("+")[0].strip())
    return run_parameter if space == "param" and is_named else run


def _used_pieces(used, size):
    """Covers the used bytes of a load with aligned pieces, as (start, length)."""
    whole = (1 << size) - 1
    if used & whole in (0, whole):
        return [(0, size)] if used & whole else []
    half = size // 2
    upper = _used_pieces(used >> half, half)
    return _used_pieces(used, half) + [(half + start, length) for start, length in upper]


def _poll(warp, key, address):
    grid, changes = warp.grid, warp.grid.changes
    warp.poll(key, lambda: grid.changes != changes, lambda: f"a new value at {address:#x}")


@instruction(rf"st{_SEMANTICS}{_SCOPE}{_SPACE}{_CACHING}{_DATA}")
def st(operands, semantics, space, kind):
    dtype, line, strong = DTYPES[kind], operands.line, semantics not in (None, "weak")
    address, reads = operands.address(operands[0]), operands.readers(operands[1], dtype)
    size = dtype.itemsize * len(reads)
    slots = [operands.slot(x, dtype)[0] for x in operands.vector(operands[1])]

    def run(warp, mask):
        """An undefined value may pass through shared memory, where it stays undefined."""
        held = [warp.registers[slot] for slot in slots]
        if space != "shared" or Undefined not in map(type, held):
            store(warp, mask)
            return
        undefined = [(i, x) for i, x in enumerate(held) if type(x) is Undefined]
        for i, register in undefined:
            warp.registers[slots[i]] = register.values
        store(warp, mask)
        for i, register in undefined:
            warp.registers[slots[i]] = register
            offsets = address(warp)[mask & register.lanes] & OFFSET
            warp.block.shared.shadow.mark(offsets // dtype.itemsize + i, dtype.itemsize, 0)

    def store(warp, mask):
        addresses, lanes = live(address(warp), mask)
        data = np.array([read(warp) for read in reads]).T.copy().view(U8)
        actual = _space_of(space, addresses)
        if actual == "param":
            raise Illegal("a kernel's parameters are read-only")
        if actual == "local":
            target, index = _private(warp, actual, addresses, lanes, size)
            target[index] = data[lanes]
            return
        for memory, units, some in resolve(warp, space, addresses, lanes, size):
            memory.shadow.write(units, size, warp.order.access(some, line, strong))
            memory.rows(size)[units] = data[some]
            if strong:
                _release(warp, semantics, memory, units, some, size)
                warp.grid.changes += 1

    return run


@instruction(r"red.relaxed.gpu.global.add(?:.v[24])?.f32", True)
def add_floats(operands):
    """A vector is atomic only element by element, which no result can tell."""
    address, line = operands.address(operands[0]), operands.line
    reads = operands.readers(operands[1], DTYPES["f32"])
    size = 4 * len(reads)

    def run(warp, mask):
        addresses, lanes = live(address(warp), mask)
        terms = np.array([read(warp) for read in reads]).T
        for memory, units, some in resolve(warp, "global", addresses, lanes, size):
            access = warp.order.access(some, line, strong=not warp.grid.ordered_sums)
            memory.shadow.read(units, size, access, warp.grid.strict)
            memory.shadow.write(units, size, access)
            np.add.at(memory.rows(size).view(terms.dtype), units, terms[some])
        warp.grid.changes += 1

    return run


@instruction(r"(?P<name>atom|red)(?P<modifiers>(?:.[\w:]+)+).(?P<kind>[bus](?:32|64)|f32)", True)
def atom(operands, name, modifiers, kind):
    """Compilers write these modifiers in any order."""
    given = set(modifiers.replace("::cta", "").replace("::cluster", "").split(".")[1:])
    semantics = given & {"relaxed", "acquire", "release", "acq_rel"}
    space = given & {"global", "shared"}
    operation = given - semantics - space - {"cta", "cluster", "gpu", "sys"}
    if len(operation) != 1 or not operation <= _ATOMICS.keys():
        raise Unsupported(f"the instruction {operands.statement.opcode}")
    semantics, space = next(iter(semantics), "relaxed"), next(iter(space), None)
    dtype, combine, line = DTYPES[kind], _ATOMICS[operation.pop()], operands.line
    write = operands.writer(operands.pop(0) if name == "atom" else "_")
    address, reads = (
        operands.address(operands[0]),
        [operands.reader(x, dtype) for x in operands[1:]],
    )
    size = dtype.itemsize

    def run(warp, mask):
        addresses, lanes = live(address(warp), mask)
        inputs, old, changed = [read(warp) for read in reads], np.zeros(32, dtype), False
        for memory, units, some in resolve(warp, space, addresses, lanes, size):
            _acquire(warp, semantics, memory, units, some, size)
            access = warp.order.access(some, line, strong=True)
            memory.shadow.read(units, size, access, warp.grid.strict)
            memory.shadow.write(units, size, access)
            words = memory.rows(size).view(dtype)
            for unit, lane in zip(units.tolist(), some.tolist(), strict=True):
                old[lane] = words[unit, 0]
                words[unit] = combine(words[unit], *[x[lane : lane + 1] for x in inputs])
                changed |= words[unit, 0] != old[lane]
            _release(warp, semantics, memory, units, some, size)
        write(warp, mask, old)
        if changed:
            warp.grid.changes += 1
        elif name == "atom":
            _poll(warp, (line, addresses.tobytes(), old.tobytes()), addresses.item(0))

    return run


_MATRICES = r"sync.aligned.m8n8.x[124](?P<transposed>.trans)?(?:.shared(?:::cta)?)?.b16"


def _matrix_rows(warp, address, count, line):
    """Lane i gives the address of row i, and counts as the one that touches it."""
    rows, shared = 8 * count, warp.block.shared
    units = shared.units(address(warp)[:rows] & OFFSET, 16)
    return shared, units, warp.order.access(LANES[:rows], line)


def _oriented(halves, transposed):
    matrices = halves.reshape(-1, 8, 8)
    return np.ascontiguousarray(matrices.transpose(0, 2, 1)) if transposed else matrices


@instruction(rf"ldmatrix.{_MATRICES}", converges="warp")
def ldmatrix(operands, transposed):
    writes, address = operands.writers(operands[0]), operands.address(operands[1])

    def run(warp, mask):
        shared, units, access = _matrix_rows(warp, address, len(writes), operands.line)
        shared.shadow.read(units, 16, access, warp.grid.strict)
        matrices = _oriented(shared.rows(16).take(units, 0).view(U16), transposed)
        for write, words in zip(writes, matrices.reshape(-1, 64).view(U32), strict=True):
            write(warp, mask, words)

    return run


@instruction(r"ldmatrix.sync.aligned.m16n16.x[12].trans.shared(?:::cta)?.b8", converges="warp")
def ldmatrix_bytes(operands):
    """A matrix takes two registers, which hold the first and last eight rows of its transpose."""
    writes, address = operands.writers(operands[0]), operands.address(operands[1])

    def run(warp, mask):
        shared, units, access = _matrix_rows(warp, address, len(writes), operands.line)
        shared.shadow.read(units, 16, access, warp.grid.strict)
        matrices = shared.rows(16).take(units, 0).reshape(-1, 16, 16).transpose(0, 2, 1).copy()
        for write, words in zip(writes, matrices.reshape(-1, 128).view(U32), strict=True):
            write(warp, mask, words)

    return run


@instruction(rf"stmatrix.{_MATRICES}", converges="warp")
def stmatrix(operands, transposed):
    address, reads = operands.address(operands[0]), operands.readers(operands[1], U32)

    def run(warp, mask):
        shared, units, access = _matrix_rows(warp, address, len(reads), operands.line)
        shared.shadow.write(units, 16, access)
        matrices = _oriented(np.array([read(warp) for read in reads]).view(U16), transposed)
        shared.rows(16)[units] = matrices.reshape(-1, 8).view(U8)

    return run
