"""Oracles for quantization that share no code with the package: formulas, index by index."""

import math

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dualpath import MXFP8, BlockFP8
from support import DEVICE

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


def name_of(fmt):
    if not isinstance(fmt, (MXFP8, BlockFP8)):
        return str(fmt)
    kind = f"block{fmt.block[0]}" if isinstance(fmt, BlockFP8) else "mx" + "-swizzled" * fmt.swizzle
    return (
        kind + "-e5m2" * (fmt.dtype == E5M2) + "-rows" * fmt.rowwise + "-columns" * fmt.columnwise
    )


def varied(*shape, dtype=torch.bfloat16):
    """Random values whose blocks get different scales."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-6, 3, shape)).to(DEVICE, dtype)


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
        if a.itemsize > 1:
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


@np.errstate(all="ignore")
def expected_direction(x, fmt, columnwise):
    """(data bytes, scales) as the format specifies them."""
    values = x.detach().reshape(-1, x.shape[-1]).float().cpu().numpy()
    values = values.T if columnwise else values
    (lines, depth), mx = values.shape, isinstance(fmt, MXFP8)
    height, length = (1, 32) if mx else fmt.block
    i, j = np.indices(values.shape)
    amax = np.zeros((_up(lines, height) // height, _up(depth, length) // length), np.float32)
    np.maximum.at(amax, (i // height, j // length), np.where(np.isnan(values), 0, np.abs(values)))
    ideal = amax * np.float32(1 / (448 if fmt.dtype == E4M3 else 57344))
    if mx:
        exponent = np.clip(np.ceil(np.log2(ideal.astype(np.float64))), -127, 127)
        scales, multiplier = (exponent + 127).astype(np.uint8), (2.0**-exponent).astype(np.float32)
    else:
        scales = np.clip(ideal, np.float32(2.0**-126), np.float32(2.0**125))
        multiplier = np.float32(1) / scales
    data = _nearest_codes(values * multiplier[i // height, j // length], fmt.dtype)

    i, j = np.indices(scales.shape)
    if not mx:
        stored = np.zeros((len(scales), _up(scales.shape[1], 4 if height > 1 else 1)), np.float32)
        stored[i, j] = scales
        return data, stored
    stored = np.zeros((_up(lines, 128), _up(scales.shape[1], 4)), np.uint8)
    shape = stored.T.shape if columnwise else stored.shape
    if fmt.swizzle:
        tiles = stored.shape[1] // 4
        stored.reshape(-1)[
            512 * (tiles * (i // 128) + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4
        ] = scales
        stored = stored.reshape(shape)
    else:
        stored[i, j] = scales
        stored = stored.T if columnwise else stored
    return data.T if columnwise else data, stored


def assert_quantizes(qt, x, fmt):
    assert (qt.format, qt.shape) == (fmt, x.shape)
    for direction in ("rowwise", "columnwise"):
        data, scales = getattr(qt, f"{direction}_data"), getattr(qt, f"{direction}_scales")
        if not getattr(fmt, direction):
            assert data is None and scales is None
            continue
        expected_data, expected_scales = expected_direction(x, fmt, direction == "columnwise")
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
