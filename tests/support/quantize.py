"""Oracles for quantization that share no code with the package: formulas, index by index."""

import math

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from tests.support import DEVICE
from tests.support.philox import philox

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
INPUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
PLAIN_KINDS = ["gelu", "silu", "qgelu", "relu", "srelu"]
GATED_KINDS = ["swiglu", "geglu", "reglu", "qgeglu", "sreglu", "glu", "clamped_swiglu", "situ_glu"]
BOTH = MXFP8(columnwise=True, swizzle=True)
FORMATS = [
    MXFP8(),
    MXFP8(E5M2, rowwise=False, columnwise=True),
    MXFP8(E5M2, swizzle=True),
    MXFP8(columnwise=True),
    BOTH,
    BlockFP8(),
    BlockFP8(columnwise=True, dtype=E5M2),
    BlockFP8((128, 128)),
    BlockFP8((128, 128), columnwise=True),
    BlockFP8((128, 128), rowwise=False, columnwise=True),
]


GRADIENT = NVFP4(columnwise=True, swizzle=True, hadamard=True, stochastic=True)
WEIGHT = NVFP4(columnwise=True, block_2d=True)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
HADAMARD = np.array(
    [
        [int(sign + "1") * (-1) ** (i & j).bit_count() / 4 for j in range(16)]
        for i, sign in enumerate("+++-+------+-+--")
    ]
)
STATE = (-0x123456789ABCDEF, 2**32 - 2)  # a group's number can carry into the offset's high word


def name_of(fmt):
    if isinstance(fmt, (NVFP4, MXFP4)):
        options = (name for name, wanted in vars(fmt).items() if wanted)
        return "-".join([type(fmt).__name__.lower(), *options])
    if not isinstance(fmt, (MXFP8, BlockFP8)):
        return str(fmt)
    kind = f"block{fmt.block[0]}" if isinstance(fmt, BlockFP8) else "mx" + "-swizzled" * fmt.swizzle
    return (
        kind + "-e5m2" * (fmt.dtype == E5M2) + "-rows" * fmt.rowwise + "-columns" * fmt.columnwise
    )


def varied(*shape, dtype=torch.bfloat16):
    """Random values whose blocks get different scales."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-6, 3, shape)).to(DEVICE, dtype)


def coarse(*shape, dtype=torch.bfloat16):
    """Like `varied`, but any sum of 16 is exact in FP32."""
    return ((varied(*shape, dtype=torch.float32) * 4096).round() / 4096).to(dtype)


def every_pattern(dtype):
    """All 65,536 patterns of a 16-bit type. For FP32, BF16's with random low bits."""
    bits = torch.arange(1 << 16, dtype=torch.int32).view(128, 512)
    if dtype == torch.float32:
        return (
            (bits << 16 | torch.randint(1 << 16, bits.shape, dtype=torch.int32))
            .view(dtype)
            .to(DEVICE)
        )
    return bits.to(torch.int16).view(dtype).to(DEVICE)


def assert_same_bits(first, second):
    """Of tensors or `QuantizedTensor`s. NaN equals NaN, and 0 differs from -0."""
    (firsts, structure), (seconds, other) = pytree.tree_flatten(first), pytree.tree_flatten(second)
    assert structure == other
    for a, b in zip(firsts, seconds, strict=True):
        if a is None and b is None:
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.itemsize > 1 and a.is_floating_point():
            a, b = (x.masked_fill(x.isnan(), math.nan) for x in (a, b))
        integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[a.itemsize]
        torch.testing.assert_close(a.view(integer), b.view(integer), atol=0, rtol=0)


def _up(value, multiple):
    return -(-value // multiple) * multiple


def _nearest_codes(values, dtype):
    """By search in the table of finite magnitudes; a tie goes to the even code."""
    table = (
        torch.arange(0x7F if dtype == E4M3 else 0x7C, dtype=torch.uint8)
        .view(dtype)
        .double()
        .numpy()
    )
    middles, magnitude = (table[1:] + table[:-1]) / 2, np.abs(values.astype(np.float64))
    low, high = (np.searchsorted(middles, magnitude, side) for side in ("left", "right"))
    codes = np.where(low % 2 == 0, low, high) | np.signbit(values) << 7
    return np.where(np.isnan(values), 0x7F, codes).astype(np.uint8)


def _nearest_e2m1(magnitudes):
    u = magnitudes
    return np.sum((u > 0.25, u >= 0.75, u > 1.25, u >= 1.75, u > 2.5, u >= 3.5, u > 5), 0, int)


def _signed_e2m1(codes, values):
    return np.where(np.isnan(values), 7, codes | np.signbit(values) << 3).astype(np.uint8)


def _two_to_a_byte(codes):
    (lines, depth), (i, j) = codes.shape, np.indices(codes.shape)
    data = np.zeros((lines, _up(depth, 2) // 2), np.uint8)
    np.bitwise_or.at(data, (i, j // 2), codes << (j % 2 * 4).astype(np.uint8))
    return data


@np.errstate(all="ignore")
def expected_direction(x, fmt, columnwise):
    """(data bytes, scales) as the format specifies them."""
    values = x.detach()[None].flatten(0, -2).float().cpu().numpy()
    values = values.T if columnwise else values
    (lines, depth), mx = values.shape, isinstance(fmt, (MXFP8, MXFP4))
    fp4 = isinstance(fmt, MXFP4)
    height, length = (1, 32) if mx else fmt.block
    i, j = np.indices(values.shape)
    amax = np.zeros((_up(lines, height) // height, _up(depth, length) // length), np.float32)
    np.maximum.at(amax, (i // height, j // length), np.where(np.isnan(values), 0, np.abs(values)))
    ideal = amax * np.float32(1 / (6 if fp4 else 448 if fmt.dtype == E4M3 else 57344))
    if mx:
        exponent = np.clip(np.ceil(np.log2(ideal.astype(np.float64))), -127, 127)
        scales, multiplier = (exponent + 127).astype(np.uint8), (2.0**-exponent).astype(np.float32)
    else:
        scales = np.clip(ideal, np.float32(2.0**-126), np.float32(2.0**125))
        multiplier = np.float32(1) / scales
    scaled, in_place = values * multiplier[i // height, j // length], columnwise and not fp4
    if fp4:
        data = _two_to_a_byte(_signed_e2m1(_nearest_e2m1(np.abs(scaled)), scaled))
    else:
        data = _nearest_codes(scaled, fmt.dtype)

    i, j = np.indices(scales.shape)
    if not mx:
        stored = np.zeros((len(scales), _up(scales.shape[1], 4 if height > 1 else 1)), np.float32)
        stored[i, j] = scales
        return data, stored
    stored = np.zeros((_up(lines, 128), _up(scales.shape[1], 4)), np.uint8)
    shape = stored.T.shape if in_place else stored.shape
    if fmt.swizzle:
        tiles = stored.shape[1] // 4
        stored.reshape(-1)[
            512 * (tiles * (i // 128) + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4
        ] = scales
        stored = stored.reshape(shape)
    else:
        stored[i, j] = scales
        stored = stored.T if in_place else stored
    return data.T if in_place else data, stored


def random_state(fmt):
    stochastic = isinstance(fmt, NVFP4) and fmt.stochastic
    return {"rng_state": torch.tensor(STATE, device=DEVICE)} if stochastic else {}


def _e4m3_values(codes):
    return torch.from_numpy(codes).view(E4M3).float().numpy()


@np.errstate(all="ignore")
def expected_nvfp4(x, fmt, columnwise, amax=None, group=0):
    """(data bytes, scales, amax, decoded values), with `STATE` for stochastic rounding."""
    values = x.detach().flatten(0, -2).float().cpu().numpy()
    values = values.T.copy() if columnwise else values
    (lines, depth), one, most = values.shape, np.float32(1), np.finfo(np.float32).max
    if columnwise and fmt.hadamard:
        # Exact, as FP32 sums are for the few bits that the tests' values span.
        runs = values[:, : depth // 16 * 16].reshape(lines, depth // 16, 16, 1)
        exact = torch.from_numpy((runs * HADAMARD).sum(2)).flatten(1)
        values[:, : exact.shape[1]] = exact.float().bfloat16().float().numpy()
    i, j = np.indices(values.shape)
    magnitudes, height = np.where(np.isnan(values), 0, np.abs(values)), 16 if fmt.block_2d else 1
    amax = np.float32(magnitudes.max(initial=0) if amax is None else amax)
    maxima = np.zeros((_up(lines, height) // height, _up(depth, 16) // 16), np.float32)
    np.maximum.at(maxima, (i // height, j // 16), magnitudes)
    gain = np.minimum(np.float32(2688) / amax, most) if 0 < amax < np.inf else one
    scales = _nearest_codes(maxima * (gain * np.float32(1 / 6)), E4M3)[i // height, j // 16]
    z = values * np.minimum(one / (_e4m3_values(scales) * (one / gain)), most)
    u = np.abs(z).astype(np.float64)
    if fmt.stochastic:
        seed, offset = (divmod(word % 2**64, 2**32)[::-1] for word in (STATE[0], STATE[1] + group))
        words = philox((*offset, i, j // 16 * 2 + columnwise), seed)[j % 16 // 4, i, j]
        k = words.astype(np.int64) >> j % 4 * 8 & 255
        t = u + k / 256 * np.select([u < 2, u < 4], [0.5, 1], 2)
        codes = np.searchsorted(E2M1, t, "right") - 1
    else:
        codes = _nearest_e2m1(u)
    codes = _signed_e2m1(codes, z)

    data = _two_to_a_byte(codes)
    stored, j = np.zeros((_up(lines, 128), _up(depth, 64) // 16), np.uint8), j // 16
    places = i * stored.shape[1] + j
    if fmt.swizzle:
        tile = stored.shape[1] // 4 * (i // 128) + j // 4
        places = 512 * tile + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4
    stored.reshape(-1)[places] = scales
    decoded = np.append(E2M1, -E2M1)[codes] * (_e4m3_values(scales) * amax * np.float32(1 / 2688))
    return data, stored, amax, torch.from_numpy(decoded.T if columnwise else decoded)


def assert_quantizes(qt, x, fmt, **nvfp4_options):
    assert (qt.format, qt.shape) == (fmt, x.shape)
    for direction in ("rowwise", "columnwise"):
        data, scales = getattr(qt, f"{direction}_data"), getattr(qt, f"{direction}_scales")
        if not getattr(fmt, direction):
            assert data is None and scales is None
            continue
        columnwise = direction == "columnwise"
        if isinstance(fmt, NVFP4):
            expected_data, expected_scales, amax, _ = expected_nvfp4(
                x, fmt, columnwise, **nvfp4_options
            )
            assert getattr(qt, f"{direction}_amax").item() == amax
        else:
            expected_data, expected_scales = expected_direction(x, fmt, columnwise)
        np.testing.assert_array_equal(scales.cpu().numpy(), expected_scales, strict=True)
        np.testing.assert_array_equal(
            data.view(torch.uint8).cpu().numpy(), expected_data, strict=True
        )


def _sigmoid(z):
    # Unlike torch.sigmoid, its gradient keeps its relative precision in both tails.
    return torch.nn.functional.logsigmoid(z).exp()


def _tanh(z):
    for_gradient = 2 * _sigmoid(2 * z)
    return z.detach().tanh() + (for_gradient - for_gradient.detach())


def exact_function(kind, a, b=None, limit=7.0, alpha=1.702, offset=1.0, beta1=4.0, beta2=25.0):
    """Differentiable, for FP64 operands."""
    if kind == "clamped_swiglu":
        clamped = a.where(a <= limit, limit)
        return (
            clamped
            * _sigmoid(alpha * clamped)
            * (b.where(b.abs() <= limit, limit * b.sign().detach()) + offset)
        )
    if kind == "situ_glu":
        return beta1 * _tanh(a / beta1) * _sigmoid(a) * beta2 * _tanh(b / beta2)
    f = {
        "gelu": lambda: a * _sigmoid(2 * math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)),
        "silu": lambda: a * _sigmoid(a),
        "qgelu": lambda: a * _sigmoid(1.702 * a),
        "relu": lambda: a.relu(),
        "srelu": lambda: a.relu() ** 2,
        "glu": lambda: _sigmoid(a),
    }[
        dict(zip(GATED_KINDS, ["silu", "gelu", "relu", "qgelu", "srelu"], strict=False)).get(
            kind, kind
        )
    ]()
    return f if b is None else f * b


def assert_within_a_step(ours, exact, absolute=0):
    info = torch.finfo(ours.dtype)
    step = info.eps * 2 ** exact.abs().clamp(min=info.tiny).log2().floor()
    close = ((ours - exact).abs() <= step.maximum(torch.as_tensor(absolute))) | (
        ours == exact.to(ours.dtype)
    )
    assert close.all(), f"{(~close).sum()} differ: {ours[~close][:5]} against {exact[~close][:5]}"
