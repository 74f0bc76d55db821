"""Instructions against torch, and against values that follow from the ISA's text."""

import math
import struct

import numpy as np
import pytest
import torch

from tests.emulator.faults import Unsupported
from tests.emulator.floats import FORMATS
from tests.emulator.instructions import tensor_maps
from tests.emulator.snippets import run
from tests.support.quantize import every_pattern

pytestmark = pytest.mark.offline

_TORCH = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "ue8m0": torch.float8_e8m0fnu,
}


def _codes(tensor):
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.uint16).numpy()


@pytest.mark.parametrize("name", _TORCH)
def test_every_code_decodes_as_in_torch(name):
    dtype = _TORCH[name]
    every = torch.arange(1 << 8 * dtype.itemsize).to(
        torch.uint8 if "f16" not in name else torch.int16
    )
    values = every.view(dtype)
    np.testing.assert_array_equal(FORMATS[name].decode(_codes(values)), values.float().numpy())


@pytest.mark.parametrize("name", ["f16", "bf16", "e4m3", "e5m2"])
def test_rounding_to_nearest_is_torchs(name):
    """FP16's patterns hold every tie of FP8, and those with bit 12 set hold many of FP16."""
    dtype, halves = _TORCH[name], every_pattern(torch.float16).cpu().float()
    ties = (halves.view(torch.int32) | 1 << 12).view(torch.float32)
    values = torch.cat([halves, ties, every_pattern(torch.float32).cpu()]).flatten()
    values, saturate = values[~values.isnan()], dtype.itemsize == 1
    limit = torch.finfo(dtype).max if saturate else math.inf
    expected = _codes(values.clamp(-limit, limit).to(dtype))
    np.testing.assert_array_equal(FORMATS[name].encode(values.numpy(), "rn", saturate), expected)


def _float(value):
    return f"0f{struct.unpack('I', struct.pack('f', value))[0]:08X}"


def _pair(opcode, high, low):
    held = "u8" if "e2m1" in opcode else "u16"
    convert = f"cvt.{opcode}x2.f32 pair, {_float(high)}, {_float(low)};"
    return f"{{ .reg .b{held[1:]} pair; {convert} cvt.u32.{held} %r0, pair; }}"


_NAN, _ONE, _TINY = _float(math.nan), _float(1), _float(2**-30)
RESULTS = [
    (_pair("rn.satfinite.e2m1", 0.25, 0.75), 0x02),
    (_pair("rn.satfinite.e2m1", 2.5, -3.5), 0x4E),
    (_pair("rn.satfinite.e2m1", 5, -math.inf), 0x6F),
    (_pair("rn.satfinite.e2m1", math.nan, -0.0), 0x78),
    (_pair("rp.satfinite.ue8m0", 1, 1 + 2**-23), 0x7F80),
    (_pair("rp.satfinite.ue8m0", 0, 1.5 * 2**-127), 0x0001),
    (_pair("rp.satfinite.ue8m0", math.inf, math.nan), 0xFEFF),
    (_pair("rz.ue8m0", 1.9, math.inf), 0x7FFF),
    (_pair("rn.satfinite.e4m3", 1e6, math.nan), 0x7E7F),
    (f"cvt.rz.f16x2.f32 %r0, {_float(1e6)}, {_float(-1 - 3 * 2**-11)};", 0x7BFFBC01),
    (f"cvt.rn.bf16x2.f32 %r0, {_NAN}, {_float(1 + 3 * 2**-8)};", 0x7FFF3F82),
    (f"cvt.rzi.s32.f32 %r0, {_float(-1e20)};", 0x80000000),
    (f"add.rp.f32 %r0, {_ONE}, {_TINY};", 0x3F800001),
    (f"sub.rz.f32 %r0, {_ONE}, {_TINY};", 0x3F7FFFFF),
    (f"fma.rn.f32 %r0, {_float(1 + 2**-15)}, {_float(1 - 2**-15)}, {_float(-1)};", 0xB0800000),
    (f"mul.f32 %r0, {_float(math.inf)}, {_float(0)};", 0x7FFFFFFF),
    (f"ex2.approx.ftz.f32 %r0, {_float(-127)};", 0),
    (f"max.f32 %r0, {_NAN}, {_TINY}, {_ONE};", 0x3F800000),
    (f"min.NaN.f32 %r0, {_NAN}, {_ONE};", 0x7FFFFFFF),
    (f"min.f32 %r0, {_float(0)}, {_float(-0.0)};", 0x80000000),
    ("max.xorsign.abs.bf16x2 %r0, 0xC0003F80, 0xBF80C040;", 0x4000C040),
    ("div.s32 %r0, -7, 2;", 0xFFFFFFFD),
    ("rem.s32 %r0, -7, 2;", 0xFFFFFFFF),
    ("mul.hi.s32 %r0, -2, 0x7FFFFFFF;", 0xFFFFFFFF),
    ("shl.b32 %r0, 1, 32;", 0),
    ("shr.s32 %r0, -8, 0x80000000;", 0xFFFFFFFF),
    ("shf.l.wrap.b32 %r0, 0xF0000000, 1, 36;", 0x1F),
    ("bfe.s32 %r0, 0xA0, 4, 4;", 0xFFFFFFFA),
    ("bfi.b32 %r0, 0xFF, 0x1000, 4, 4;", 0x10F0),
    ("prmt.b32 %r0, 0x33228100, 0x77665544, 0x9714;", 0xFF778144),
    ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0xE4;", 0xE4),
    ("shfl.sync.idx.b32 %r0, thread, 37, 31, -1;", 5),
    ("redux.sync.add.u32 %r0, thread, -1;", 496),
    ("vote.sync.ballot.b32 %r0, !leader, -1;", 0xFFFFFFFE),
]


@pytest.mark.parametrize(("code", "expected"), RESULTS)
def test_result(code, expected):
    words = run(f"{code} st.global.b32 [own_global], %r0;", warps=1)
    assert [hex(x & 0xFFFFFFFF) for x in words[:32, 0].unique().tolist()] == [hex(expected)]


def test_lanes_that_leave_a_loop_at_different_times_come_together_again():
    words = run(
        """
        mov.u32 %r0, 0;
        LOOP: add.u32 %r0, %r0, 1;
        setp.le.u32 %p0, %r0, thread;
        @%p0 bra LOOP;
        shfl.sync.bfly.b32 %r0, %r0, 31, 31, -1;
        st.global.b32 [own_global], %r0;
        """,
        warps=1,
    )
    assert words[:32, 0].tolist() == list(range(32, 0, -1))


def test_a_tensor_map_with_an_unknown_bit_is_refused():
    words = [4096, 0, 0x46512, 16, 0, 0, 0, 0, 127, 99, 0, 0, 0, 63 << 24, 7, 0]
    found = tensor_maps.parse(struct.pack("16I", *words))
    assert found == (4096, "bf16", 16, 128, (128, 100), (256,), (64, 8))
    for index, bit in ((2, 11), (2, 15), (13, 0), (15, 0)):
        changed = [word ^ (i == index) << bit for i, word in enumerate(words)]
        with pytest.raises(Unsupported, match=f"in word {index} "):
            tensor_maps.parse(struct.pack("16I", *changed))
