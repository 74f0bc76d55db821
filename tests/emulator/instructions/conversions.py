"""The `cvt` instructions."""

import functools

import numpy as np

from tests.emulator import floats
from tests.emulator.decoding import instruction
from tests.emulator.floats import FORMATS
from tests.emulator.lanes import DTYPES, F32, F64, U8, U16, U32, parts

_INTEGER = r"[us](?:8|16|32|64)"
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction(rf"cvt.(?P<target>{_INTEGER}).(?P<source>{_INTEGER})")
@instruction(rf"cvt.rn.(?P<target>f32|f64).(?P<source>{_INTEGER})")
@instruction(r"cvt.(?P<target>f64).(?P<source>f32)")
def cast(operands, target, source):
    dtype = DTYPES[target]
    return operands.lanewise(lambda x: x.astype(dtype), DTYPES[source])


@instruction(r"cvt.(?P<rounding>r[nzmp]).f32.f64")
def to_single(operands, rounding):
    return operands.lanewise(lambda x: floats.canonical(floats.to_single(x, rounding)), F64)


@instruction(r"cvt.(?P<rounding>r[nzmp]i).(?P<kind>f32|f64).(?P=kind)")
def to_whole(operands, rounding, kind):
    return operands.lanewise(_TO_INTEGER[rounding], DTYPES[kind])


@instruction(rf"cvt.(?P<rounding>r[nzmp]i).(?P<target>{_INTEGER}).(?P<source>f32|f64)")
def to_integer(operands, rounding, target, source):
    dtype, whole = DTYPES[target], _TO_INTEGER[rounding]
    limits = np.iinfo(dtype)

    def saturated(x):
        x = whole(np.where(np.isnan(x), 0, x)).astype(np.longdouble)
        return x.clip(limits.min, limits.max).astype(dtype)

    return operands.lanewise(saturated, DTYPES[source])


@instruction(r"cvt.f32.f16")
def widen_half(operands):
    return operands.lanewise(lambda x: floats.canonical(FORMATS["f16"].decode(x)), U16)


@instruction(r"cvt.f32.bf16")
def widen_bfloat(operands):
    return operands.lanewise(lambda x: x.astype(U32) << 16, U16)


@instruction(r"cvt.(?P<rounding>rn|rz)(?P<saturate>.satfinite)?.(?P<name>b?f16).f32")
def narrow(operands, rounding, saturate, name):
    return operands.lanewise(lambda x: FORMATS[name].encode(x, rounding, bool(saturate)), F32)


@instruction(r"cvt.rn.bf16x2.f32")
def narrow_to_bfloats(operands):
    def pack(high, low):
        return floats.nearest_bfloat(_interleaved(low, high)).astype(U16).view(U32)

    return operands.lanewise(pack, F32, F32)


@instruction(r"cvt.(?P<rounding>rn|rz)(?P<saturate>.satfinite)?.(?P<name>b?f16)x2.f32")
@instruction(r"cvt.(?P<rounding>rn)(?P<saturate>.satfinite).(?P<name>e4m3|e5m2|e2m1)x2.f32")
@instruction(r"cvt.(?P<rounding>rz|rp)(?P<saturate>.satfinite)?.(?P<name>ue8m0)x2.f32")
def narrow_pair(operands, rounding, saturate, name):
    """The first source goes to the upper half."""

    def pack(high, low):
        return _packed(
            FORMATS[name].encode(_interleaved(low, high), rounding, bool(saturate)), name
        )

    return operands.lanewise(pack, F32, F32)


@instruction(r"cvt.rn.satfinite.(?P<target>e4m3|e5m2)x2.(?P<source>f16)x2")
def narrow_halves(operands, target, source):
    encode = FORMATS[target].encode
    return operands.lanewise(
        lambda x: parts(encode(floats.unpack(x, source), saturate=True), U16), U32
    )


@instruction(r"cvt.rn.(?P<target>f16)x2.(?P<source>e4m3|e5m2|e2m1)x2")
@instruction(r"cvt.rn.(?P<target>bf16)x2.(?P<source>ue8m0)x2")
def widen_pair(operands, target, source):
    return operands.lanewise(_widened(target, source).take, DTYPES[f"{source}x2"])


@functools.cache
def _widened(target, source):
    """The result for every pair of codes."""
    dtype = DTYPES[f"{source}x2"]
    pairs = np.arange(1 << 8 * dtype.itemsize).astype(dtype)
    with np.errstate(invalid="ignore"):
        return FORMATS[target].encode(floats.unpack(pairs, source)).view(U32)


def _interleaved(low, high):
    both = np.empty(64, F32)
    both[0::2], both[1::2] = low, high
    return both


def _packed(codes, name):
    if name == "e2m1":
        return (codes[0::2] | codes[1::2] << 4).astype(U8)
    return codes.view(DTYPES[f"{name}x2"])
