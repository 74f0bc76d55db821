"""`quantize`, `dequantize` and `fake_quantize`, byte by byte, on every path."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dualpath
from dualpath import MXFP8, BlockFP8, QuantizedTensor
from tests.support import DEVICE, HAS_GPU
from tests.support.quantize import (
    BOTH,
    E4M3,
    E5M2,
    FORMATS,
    INPUT_DTYPES,
    assert_quantizes,
    assert_same_bits,
    every_pattern,
    name_of,
    varied,
)

ONE_OF_EACH = [BOTH, BlockFP8(columnwise=True, dtype=E5M2), BlockFP8((128, 128), columnwise=True)]


def check(x, fmt):
    qt = dualpath.quantize(x, fmt)
    assert_quantizes(qt, x, fmt)
    return qt


@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
@pytest.mark.parametrize("fmt", FORMATS, ids=name_of)
def test_every_format(path, fmt, dtype):
    check(varied(164, 400, dtype=dtype), fmt)


@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 33), (32, 32), (31, 160), (129, 8), (70,), (2, 3, 7, 48)], ids=str
)
@pytest.mark.parametrize("fmt", [MXFP8(columnwise=True), *ONE_OF_EACH], ids=name_of)
def test_tails_padding_and_leading_dimensions(path, fmt, shape):
    check(varied(*shape), fmt)


@given(
    rows=st.integers(1, 300),
    columns=st.integers(1, 300),
    step=st.sampled_from([1, 16]),
    fmt=st.sampled_from(ONE_OF_EACH),
)
def test_any_shape(path, rows, columns, step, fmt):
    torch.manual_seed(0)
    check(varied(-(-rows // step) * step, -(-columns // step) * step), fmt)


@pytest.mark.parametrize(
    ("values", "e4m3", "e5m2"),
    [
        ((-0.0, 0), (0, 0x80, 0x00), (0, 0x80, 0x00)),
        ((1, -0.5), (119, 0x78, 0xF0), (112, 0x78, 0xF4)),
        ((448, 1), (127, 0x7E, 0x38), (120, 0x7B, 0x58)),
        ((450, 1), (128, 0x76, 0x30), (121, 0x77, 0x54)),
        ((2.0**-120, 2.0**-127), (0, 0x70, 0x38), (0, 0x58, 0x3C)),
        ((math.inf, 1), (254, 0x7E, 0x00), (254, 0x7B, 0x00)),
        ((math.nan, 1), (119, 0x7F, 0x78), (112, 0x7F, 0x78)),
        ((math.nan,) * 32, (0, 0x7F, 0x7F), (0, 0x7F, 0x7F)),
    ],
)
def test_known_blocks(path, values, e4m3, e5m2):
    block = torch.zeros(32, 32, dtype=torch.bfloat16, device=DEVICE)
    block[0, : len(values)] = block[: len(values), 0] = torch.tensor(values)
    for dtype, expected in ((E4M3, e4m3), (E5M2, e5m2)):
        qt = dualpath.quantize(block, MXFP8(dtype, columnwise=True))
        assert (qt.rowwise_scales[0, 0], *qt.rowwise_data[0, :2]) == expected
        assert (qt.columnwise_scales[0, 0], *qt.columnwise_data[:2, 0]) == expected


@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
@pytest.mark.parametrize("fmt", [*ONE_OF_EACH, MXFP8(E5M2, swizzle=True)], ids=name_of)
def test_every_bit_pattern(path, fmt, dtype):
    x = every_pattern(dtype)
    check(x, fmt)
    check(x.flatten()[torch.randperm(1 << 16)].view(x.shape), fmt)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_fp32_values_beside_every_rounding_boundary(path, dtype):
    largest = torch.finfo(dtype).max
    grid = torch.arange(0x7C, dtype=torch.uint8).view(dtype).float()
    boundaries = torch.cat([(grid[1:] + grid[:-1]) / 2, largest * 2.0 ** torch.arange(-130, 112)])
    beside = (boundaries.view(torch.int32) + torch.arange(-2, 3, dtype=torch.int32)[:, None]).view(
        torch.float32
    )
    x = torch.zeros(beside.numel(), 32)
    x[:, 0] = beside.flatten()
    check(x.to(DEVICE), MXFP8(dtype))
    x[:, 1] = largest
    check(x.to(DEVICE), MXFP8(dtype))


@pytest.mark.parametrize("element", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_agrees_with_torchao(path, dtype, element):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    x = varied(160, 352, dtype=dtype)
    compact = dualpath.quantize(x, MXFP8(element, columnwise=True))
    swizzled = dualpath.quantize(x, MXFP8(element, columnwise=True, swizzle=True))
    for matrix, data, scales, blocked in (
        (x, compact.rowwise_data, compact.rowwise_scales, swizzled.rowwise_scales),
        (x.T, compact.columnwise_data.T, compact.columnwise_scales.T, swizzled.columnwise_scales),
    ):
        theirs = to_mx(matrix.cpu().contiguous(), element, 32, ScaleCalculationMode.RCEIL)
        their_scales, their_data = (tensor.view(torch.uint8) for tensor in theirs)
        assert torch.equal(data.cpu(), their_data)
        assert torch.equal(scales[: len(matrix), : matrix.shape[1] // 32].cpu(), their_scales)
        assert torch.equal(blocked.flatten().cpu(), to_blocked(their_scales))


VIEWS = {
    "2 bytes into its storage": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape),
    "column slice": lambda x: torch.cat([x * math.nan, x, x * math.nan], 1)[
        :, x.shape[1] : 2 * x.shape[1]
    ],
    "odd row stride": lambda x: torch.cat([x, x[:, :3] * math.nan], 1)[:, :-3],
    "column-major": lambda x: x.T.contiguous().T,
    "leading dimensions that don't fold": lambda x: (
        x.view(4, 10, -1).transpose(0, 1).contiguous().transpose(0, 1)
    ),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(path, view):
    check(VIEWS[view](varied(40, 96)), BOTH)


@pytest.mark.parametrize("fmt", [MXFP8(), *ONE_OF_EACH], ids=name_of)
def test_amax_skips_nan(path, fmt):
    x = varied(164, 400)
    x[3, 5], x[163, 399] = math.nan, -300
    qt = dualpath.quantize(x, fmt, with_amax=True)
    assert (qt.amax.dtype, qt.amax.shape, qt.amax.item()) == (torch.float32, (), 300)
    assert_same_bits(dataclasses.replace(qt, amax=None), dualpath.quantize(x, fmt))


@pytest.mark.parametrize("shape", [(0, 64), (64, 0), (3, 0, 32)], ids=str)
@pytest.mark.parametrize("fmt", ONE_OF_EACH, ids=name_of)
def test_empty(path, fmt, shape):
    x = varied(*shape)
    qt = dualpath.quantize(x, fmt, with_amax=True)
    assert (qt.amax.item(), qt.rowwise_scales.numel(), qt.columnwise_scales.numel()) == (0, 0, 0)
    assert (
        dualpath.dequantize(qt, columnwise=True).shape
        == dualpath.fake_quantize(x, fmt).shape
        == shape
    )


@pytest.mark.parametrize("shape", [(160, 400), (2, 67, 133)], ids=str)
@pytest.mark.parametrize("fmt", FORMATS, ids=name_of)
def test_round_trip_and_fake_quantize(path, fmt, shape):
    x = varied(*shape)
    qt = dualpath.quantize(x, fmt)
    half_step = torch.finfo(fmt.dtype).eps / 2
    for columnwise in [False] * fmt.rowwise + [True] * fmt.columnwise:
        decoded = dualpath.dequantize(qt, torch.float32, columnwise=columnwise)
        # FP8's subnormal step is at most 2^-17 of the largest value.
        torch.testing.assert_close(
            decoded, x.float(), rtol=half_step, atol=2**-17 * x.abs().max().item()
        )
    assert_same_bits(
        dualpath.fake_quantize(x, fmt), dualpath.dequantize(qt, columnwise=not fmt.rowwise)
    )


@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
@pytest.mark.parametrize("element", [E4M3, E5M2], ids=str)
def test_every_byte_under_every_scale_decodes(path, element, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    qt = QuantizedTensor(
        MXFP8(element),
        torch.Size((256, 256)),
        codes.expand(256, 256),
        codes[:, None].expand(256, 8),
    )
    factors = torch.tensor([2.0 ** (e - 127) for e in range(255)] + [math.nan], dtype=torch.float64)
    expected = factors[:, None] * codes.cpu().view(element).double()
    decoded = dualpath.dequantize(qt, dtype).cpu()
    assert_same_bits(decoded, expected.to(dtype))
    if element == E4M3 and dtype != torch.float16:
        assert decoded[0, 56] == 2.0**-127


@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
def test_fake_quantize_of_special_values(path, dtype):
    x = every_pattern(dtype)
    for fmt in (MXFP8(), BlockFP8()):
        assert_same_bits(
            dualpath.fake_quantize(x, fmt), dualpath.dequantize(dualpath.quantize(x, fmt), dtype)
        )


def test_fake_quantize_passes_the_gradient_through(path):
    x, dy = varied(2, 5, 64).requires_grad_(), varied(2, 5, 64)
    dualpath.fake_quantize(x, MXFP8()).backward(dy)
    assert_same_bits(x.grad, dy)


@pytest.mark.huge
@pytest.mark.usefixtures("gigabytes")
def test_rows_past_2_to_the_31(kernel_path):
    x = varied(34, 64)
    wide = torch.empty(33 * (2**26 + 64) + 64, dtype=x.dtype, device=DEVICE)
    check(wide.as_strided(x.shape, (2**26 + 64, 1)).copy_(x), BOTH)


@pytest.mark.skipif(
    not HAS_GPU or torch.cuda.get_device_capability() != (9, 0),
    reason="torch's block-scaled matmul needs Hopper",
)
def test_block_fp8_goes_straight_into_torchs_matmul(kernel_path):
    from torch.nn.functional import ScalingType, scaled_mm

    strips, squares = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
    x, dy = (dualpath.quantize(varied(256, n), BlockFP8(columnwise=True)) for n in (384, 640))
    w = dualpath.quantize(varied(640, 384), BlockFP8((128, 128), columnwise=True))
    # Forward, the input's gradient and the weight's gradient: (A, B, B's recipe, columnwise flags).
    for a, b, recipe, flags in (
        (x, w, squares, (0, 0)),
        (dy, w, squares, (0, 1)),
        (dy, x, strips, (1, 1)),
    ):
        operands, exact = [], []
        for qt, columnwise in zip((a, b), flags, strict=True):
            operands.append(
                (qt.columnwise_data, qt.columnwise_scales)
                if columnwise
                else (qt.rowwise_data, qt.rowwise_scales)
            )
            decoded = dualpath.dequantize(qt, torch.float32, columnwise=columnwise).double()
            exact.append(decoded.T if columnwise else decoded)
        (a_data, a_scales), (b_data, b_scales) = operands
        product = scaled_mm(
            a_data,
            b_data.T,
            a_scales,
            strips,
            b_scales.T if recipe == squares else b_scales,
            recipe,
        )
        expected = exact[0] @ exact[1].T
        assert (product - expected).norm() <= 2**-8 * expected.norm()
