"""Integer arithmetic and operations on bits."""

import functools

import numpy as np

from tests.emulator.decoding import instruction, integer
from tests.emulator.lanes import DTYPES, LANES, S32, U8, U32, U64, UNSIGNED

_INTEGER = r"(?P<kind>[us](?:16|32|64))"


def _quotient(x, y):
    return (x - np.fmod(x, y)) // y


_SIGNLESS = {"add": np.add, "sub": np.subtract, "mul.lo": np.multiply}
_SIGNED = {"min": np.minimum, "max": np.maximum, "div": _quotient, "rem": np.fmod}
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _bits(kind):
    return UNSIGNED[DTYPES[kind].itemsize]


@instruction(rf"(?P<name>add|sub|mul.lo).{_INTEGER}")
def signless(operands, name, kind):
    return operands.lanewise(_SIGNLESS[name], _bits(kind), _bits(kind))


@instruction(rf"(?P<name>min|max|div|rem).{_INTEGER}")
def signed(operands, name, kind):
    return operands.lanewise(_SIGNED[name], DTYPES[kind], DTYPES[kind])


@instruction(r"(?P<name>neg|abs).(?P<kind>s(?:16|32|64))")
def sign(operands, name, kind):
    return operands.lanewise(np.negative if name == "neg" else np.abs, DTYPES[kind])


@instruction(rf"mad.lo.{_INTEGER}")
def mad(operands, kind):
    return operands.lanewise(lambda x, y, z: x * y + z, *[_bits(kind)] * 3)


@instruction(r"(?P<name>mul|mad).wide.(?P<kind>[us](?:16|32))")
def wide(operands, name, kind):
    narrow, double = DTYPES[kind], DTYPES[f"{kind[0]}{2 * int(kind[1:])}"]
    if name == "mul":
        return operands.lanewise(lambda x, y: x.astype(double) * y, narrow, narrow)
    return operands.lanewise(lambda x, y, z: x.astype(double) * y + z, narrow, narrow, double)


@instruction(rf"mul.hi.{_INTEGER}")
def high(operands, kind):
    dtype, width = DTYPES[kind], int(kind[1:])
    double = DTYPES.get(f"{kind[0]}{2 * width}", object)

    def product(x, y):
        return (x.astype(double) * y.astype(double) >> width).astype(dtype)

    return operands.lanewise(product, dtype, dtype)


@instruction(r"(?P<name>and|or|xor).(?P<kind>b(?:16|32|64)|pred)")
def logic(operands, name, kind):
    return operands.lanewise(LOGIC[name], DTYPES[kind], DTYPES[kind])


@instruction(r"not.(?P<kind>b(?:16|32|64)|pred)")
def invert(operands, kind):
    return operands.lanewise(np.invert, DTYPES[kind])


@instruction(r"lop3.b32")
def lop3(operands):
    table = integer(operands.pop())
    terms = [term for term in range(8) if table >> term & 1]

    def combine(*inputs):
        (x, y, z), result = [(~value, value) for value in inputs], np.zeros(32, U32)
        for term in terms:
            result |= x[term >> 2] & y[term >> 1 & 1] & z[term & 1]
        return result

    return operands.lanewise(combine, U32, U32, U32)


@instruction(r"(?P<name>shl|shr).(?P<kind>[bus](?:16|32|64))")
def shift(operands, name, kind):
    """Like PTX, numpy shifts everything out when the amount is too large."""
    dtype, move = DTYPES[kind], np.left_shift if name == "shl" else np.right_shift
    if dtype.itemsize == 4:
        return operands.lanewise(move, dtype, dtype)
    return operands.lanewise(lambda x, n: move(x, np.minimum(n, 64).astype(dtype)), dtype, U32)


@instruction(r"shf.(?P<side>l|r).(?P<mode>wrap|clamp).b32")
def funnel_shift(operands, side, mode):
    def move(low, high, amount):
        both = high.astype(U64) << 32 | low
        amount = amount & 31 if mode == "wrap" else np.minimum(amount, 32)
        return (both << amount >> 32 if side == "l" else both >> amount).astype(U32)

    return operands.lanewise(move, U32, U32, U32)


@instruction(r"bfe.(?P<kind>[us](?:32|64))")
def bfe(operands, kind):
    dtype, width = DTYPES[kind], int(kind[1:])

    def extract(x, position, length):
        spare = (width - np.minimum(length & 255, width)).astype(dtype)
        field = x >> (position & 255).astype(dtype) << spare >> spare
        return np.where(spare == width, dtype.type(0), field)

    return operands.lanewise(extract, dtype, U32, U32)


@instruction(r"bfi.(?P<kind>b32|b64)")
def bfi(operands, kind):
    dtype = DTYPES[kind]

    def insert(field, x, position, length):
        position, length = (position & 255).astype(dtype), (length & 255).astype(dtype)
        chosen = ~(~dtype.type(0) << length) << position
        return x & ~chosen | field << position & chosen

    return operands.lanewise(insert, dtype, dtype, U32, U32)


@instruction(r"(?P<name>popc|clz|brev|bfind|bfind.shiftamt).(?P<kind>[bu](?:32|64))")
def bit_scan(operands, name, kind):
    width = int(kind[1:])
    scan = {
        "popc": int.bit_count,
        "clz": lambda x: width - x.bit_length(),
        "brev": lambda x: int(f"{x:0{width}b}"[::-1], 2),
        "bfind": lambda x: x.bit_length() - 1,
        "bfind.shiftamt": lambda x: width - x.bit_length() if x else -1,
    }[name]
    result = DTYPES[kind] if name == "brev" else S32
    return operands.lanewise(lambda x: np.array(list(map(scan, x.tolist())), result), DTYPES[kind])


@instruction(r"prmt.b32")
def prmt(operands):
    def permute(low, high, selectors):
        both = np.empty(64, U32)
        both[0::2], both[1::2] = low, high
        places, signs = _byte_choices(selectors.tobytes())
        chosen = both.view(U8).take(places)
        return (chosen if signs is None else np.where(signs, (chosen >> 7) * 255, chosen)).view(U32)

    return operands.lanewise(permute, U32, U32, U32)


@functools.lru_cache(1024)
def _byte_choices(selectors):
    nibbles = np.frombuffer(selectors, U32)[:, None] >> np.arange(0, 16, 4)
    signs = (nibbles & 8 != 0).ravel()
    return (8 * LANES[:, None] + (nibbles & 7)).ravel(), signs if signs.any() else None


@instruction(r"(?P<name>min|max).relu.s32")
def clamped_at_zero(operands, name):
    kind = DTYPES["s32"]
    return operands.lanewise(lambda a, b: np.maximum(_SIGNED[name](a, b), 0), kind, kind)
