"""Floating-point arithmetic. The approximate instructions give nearly exact results here."""

import functools

import numpy as np

from tests.emulator import floats
from tests.emulator.decoding import instruction
from tests.emulator.floats import FORMATS
from tests.emulator.instructions.moves import comparison
from tests.emulator.lanes import DTYPES, F32, F64, U32, U64, UNSIGNED, parts

_EXACT = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "fma": (3, lambda x, y, z: x * y + z),
    "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda x: 1 / np.sqrt(x)),
    "ex2": (1, np.exp2),
    "lg2": (1, np.log2),
    "tanh": (1, np.tanh),
}
_NARROW = r"(?P<kind>b?f16(?:x2)?)"


def _single(name, rounding, ftz):
    count, exact = _EXACT[name]
    if name == "fma" or rounding in ("rz", "rm", "rp"):
        # A product of two floats is exact as a double.
        def rounded(x, *others):
            return floats.canonical(floats.to_single(exact(x.astype(F64), *others), rounding))

    else:

        def rounded(*values):
            return floats.canonical(exact(*values))

    if not ftz:
        return count, rounded
    if name == "ex2":  # A subnormal input gives 1 either way.
        return count, lambda x: floats.flushed(rounded(x))
    return count, lambda *values: floats.flushed(rounded(*map(floats.flushed, values)))


@instruction(r"(?P<name>add|sub|mul|fma)(?:.(?P<rounding>r[nzmp]))?(?P<ftz>.ftz)?.f32")
@instruction(r"(?P<name>div|rcp|sqrt).(?P<rounding>rn|full|approx)(?P<ftz>.ftz)?.f32")
@instruction(r"(?P<name>rsqrt|ex2|lg2|tanh).(?P<rounding>approx)(?P<ftz>.ftz)?.f32")
def single(operands, name, rounding, ftz):
    count, function = _single(name, rounding, ftz)
    return operands.lanewise(function, *[F32] * count)


@instruction(r"(?P<name>add|sub|mul|fma)(?:.(?P<rounding>r[nzmp]))?(?P<ftz>.ftz)?.f32x2")
def single_pairs(operands, name, rounding, ftz):
    count, function = _single(name, rounding, ftz)
    return operands.lanewise(
        lambda *pairs: function(*[parts(x, F32) for x in pairs]).view(U64), *[U64] * count
    )


@instruction(r"(?P<name>add|sub|mul|div|rcp|sqrt)(?:.rn)?.f64")
def double(operands, name):
    count, function = _EXACT[name]
    return operands.lanewise(function, *[F64] * count)


@instruction(r"fma.rn.f64")
def double_fma(operands):
    def fused(x, y, z):
        return (x.astype(np.longdouble) * y + z).astype(F64)

    return operands.lanewise(fused, F64, F64, F64)


@instruction(r"rcp.approx.ftz.f64")
def double_reciprocal(operands):
    """It looks only at the upper word, and gives only that."""
    upper = np.uint64(0xFFFFFFFF << 32)
    return operands.lanewise(lambda x: (1 / (x & upper).view(F64)).view(U64) & upper, U64)


def _on_narrow(operands, kind, count, function):
    name, dtype = kind.removesuffix("x2"), DTYPES[kind]

    def run(*words):
        values = [floats.unpack(x, name).astype(F64) for x in words]
        return FORMATS[name].encode(function(*values)).view(dtype)

    return operands.lanewise(run, *[dtype] * count)


@instruction(rf"(?P<name>add|sub|mul|fma)(?:.rn)?.{_NARROW}")
@instruction(rf"(?P<name>tanh).approx.{_NARROW}")
def narrow(operands, name, kind):
    return _on_narrow(operands, kind, *_EXACT[name])


@instruction(r"(?P<name>neg|abs).(?P<kind>f32|f64|b?f16(?:x2)?)")
def sign(operands, name, kind):
    bits = UNSIGNED[DTYPES[kind].itemsize]
    signs = bits.type(0x80008000 if kind.endswith("x2") else 1 << 8 * bits.itemsize - 1)
    return operands.lanewise(lambda x: x ^ signs if name == "neg" else x & ~signs, bits)


@instruction(r"copysign.(?P<kind>f32|f64)")
def copysign(operands, kind):
    return operands.lanewise(lambda sign, x: np.copysign(x, sign), DTYPES[kind], DTYPES[kind])


def extreme(name, nan):
    """The zeros are ordered by their signs, which numpy leaves to chance."""
    choose = getattr(np, f"{name}imum" if nan else f"f{name}")
    tie = np.bitwise_or if name == "min" else np.bitwise_and

    def function(x, y):
        result = choose(x, y)
        if np.count_nonzero(result) == len(result):
            return result
        bits = UNSIGNED[x.itemsize]
        return np.where(x == y, tie(x.view(bits), y.view(bits)).view(x.dtype), result)

    return function


@instruction(
    r"(?P<name>min|max)(?P<nan>.NaN)?(?P<xorsign>.xorsign.abs)?.(?P<kind>f32|f64|b?f16(?:x2)?)"
)
def min_max(operands, name, nan, xorsign, kind):
    function = plain = extreme(name, nan)
    if xorsign:

        def function(x, y):
            size = plain(np.abs(x), np.abs(y))
            return np.where(np.signbit(x) ^ np.signbit(y), -size, size)

    if kind == "f64":
        return operands.lanewise(function, F64, F64)
    if kind != "f32":
        return _on_narrow(operands, kind, 2, function)
    operands.expect(3, 4)
    return operands.lanewise(
        lambda *values: floats.canonical(functools.reduce(function, values)),
        *[F32] * (len(operands) - 1),
    )


@instruction(r"setp.(?P<order>(?:eq|ne|[lg][te])u?|nan|num).(?P<kind>b?f16)")
def narrow_setp(operands, order, kind):
    compare, decode = comparison(order, True), FORMATS[kind].decode
    return operands.lanewise(lambda x, y: compare(decode(x), decode(y)), *[DTYPES[kind]] * 2)


@instruction(r"set.(?P<order>(?:eq|ne|[lg][te])u?|nan|num).u32.(?P<name>b?f16)x2")
def narrow_set(operands, order, name):
    compare = comparison(order, True)

    def masks(x, y):
        return (compare(floats.unpack(x, name), floats.unpack(y, name)) * np.uint16(0xFFFF)).view(
            U32
        )

    return operands.lanewise(masks, U32, U32)
