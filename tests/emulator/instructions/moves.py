"""Moves, selection and comparison, and the conversion of addresses."""

import numpy as np

from tests.emulator.decoding import instruction
from tests.emulator.lanes import ALL, BOOL, DTYPES, U32, U64, UNSIGNED, parts
from tests.emulator.memory import OFFSET, RANK_SHIFT, WINDOW_SHIFT, WINDOWS

_SCALAR = r"(?P<kind>[bus](?:16|32|64)|f32|f64)"
_ORDERS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_ORDERS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_FLOAT_ORDERS = {
    "ne": lambda x, y: (x < y) | (x > y),
    "equ": lambda x, y: ~((x < y) | (x > y)),
    "neu": np.not_equal,
    "ltu": lambda x, y: ~(x >= y),
    "leu": lambda x, y: ~(x > y),
    "gtu": lambda x, y: ~(x <= y),
    "geu": lambda x, y: ~(x < y),
    "nan": lambda x, y: np.isnan(x) | np.isnan(y),
    "num": lambda x, y: ~(np.isnan(x) | np.isnan(y)),
}


@instruction(r"mov.(?P<kind>[bus](?:16|32|64)|f32|f64|pred)")
def mov(operands, kind):
    operands.expect(2)
    dtype = DTYPES[kind]
    if operands[0][0] == "{":
        return _unpack(operands, dtype)
    if operands[1][0] == "{":
        return _pack(operands, dtype)
    general = operands.lanewise(lambda x: x, dtype)
    (target, held), (source, given) = (operands.slot(x, dtype) for x in operands)
    if held.itemsize != given.itemsize:
        return general

    def run(warp, mask):
        if mask is ALL:
            warp.registers[target] = warp.registers[source]
        else:
            general(warp, mask)

    return run


def _unpack(operands, dtype):
    read, writes = operands.reader(operands[1], dtype), operands.writers(operands[0])
    count = len(writes)
    part = UNSIGNED[dtype.itemsize // count]

    def run(warp, mask):
        values = parts(read(warp), part)
        for i, write in enumerate(writes):
            write(warp, mask, values[i::count])

    return run


def _pack(operands, dtype):
    count = len(operands.vector(operands[1]))
    part = UNSIGNED[dtype.itemsize // count]
    write, reads = operands.writer(operands[0]), operands.readers(operands[1], part)

    def run(warp, mask):
        values = np.empty(32 * count, part)
        for i, read in enumerate(reads):
            values[i::count] = read(warp)
        write(warp, mask, values.view(dtype))

    return run


@instruction(rf"selp.{_SCALAR}")
def selp(operands, kind):
    return operands.lanewise(lambda x, y, p: np.where(p, x, y), DTYPES[kind], DTYPES[kind], BOOL)


def comparison(order, is_float):
    orders = _ORDERS | _FLOAT_ORDERS if is_float else _ORDERS
    return orders[_UNSIGNED_ORDERS.get(order, order)]


@instruction(rf"setp.(?P<order>(?:eq|ne|[lg][te])u?|l[os]|h[is]|nan|num).{_SCALAR}")
def setp(operands, order, kind):
    return operands.lanewise(comparison(order, kind[0] == "f"), DTYPES[kind], DTYPES[kind])


@instruction(r"cvta(?P<to>.to)?.(?P<space>global|shared|param|local)(?:::cta|::cluster)?.u64")
def cvta(operands, to, space):
    window = np.uint64(WINDOWS[space] << WINDOW_SHIFT)
    return operands.lanewise(lambda x: x - window if to else x + window, U64)


@instruction(r"mapa(?:.shared::cluster)?.(?P<kind>u32|u64)")
def mapa(operands, kind):
    dtype = DTYPES[kind]
    kept = ~dtype.type(0xFFFFFFFF ^ OFFSET)
    return operands.lanewise(lambda x, rank: x & kept | rank << RANK_SHIFT, dtype, U32)
