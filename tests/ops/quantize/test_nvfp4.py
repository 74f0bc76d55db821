"""NVFP4's bytes and values. Every path is held to the same oracle, bit for bit."""

import math

import numpy as np
import pytest
import torch

import dualpath
from dualpath import NVFP4, QuantizedTensor
from tests.support import DEVICE, on_gpu
from tests.support.philox import philox
from tests.support.quantize import (
    E2M1,
    E4M3,
    GRADIENT,
    HADAMARD,
    WEIGHT,
    assert_quantizes,
    assert_same_bits,
    coarse,
    every_pattern,
    expected_nvfp4,
    name_of,
    random_state,
    varied,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TRANSFORMED = NVFP4(rowwise=False, columnwise=True, block_2d=True, hadamard=True)
STOCHASTIC = NVFP4(stochastic=True)


def quantize(x, fmt, **options):
    return dualpath.quantize(x, fmt, **options, **random_state(fmt))


def scalar(value):
    return torch.tensor(value, dtype=FP32, device=DEVICE)


def test_block_from_the_specification(path):
    x = torch.tensor([[6, -3, 0.25, 0.75, 1.25, 1.75, 2.5, 5, *[0] * 8]], dtype=BF16, device=DEVICE)
    qt = dualpath.quantize(x, NVFP4(), amax=scalar(2688))
    assert bytes(qt.rowwise_data[0].tolist()) == bytes.fromhex("D7 20 42 64 00 00 00 00")
    assert qt.rowwise_scales.flatten().tolist() == [0x38] + [0] * 511


def test_oracles_generator_is_philox():
    """Known answers from the Random123 library."""
    assert philox([0] * 4, [0] * 2).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = 2**32 - 1
    assert philox([ones] * 4, [ones] * 2).tolist() == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]


@pytest.mark.parametrize(
    ("fmt", "dtype", "shape"),
    [
        (NVFP4(), BF16, (2, 5, 272)),
        (GRADIENT, BF16, (144, 80)),
        (WEIGHT, BF16, (37, 45)),
        (TRANSFORMED, BF16, (37, 48)),
        on_gpu(NVFP4(), BF16, (1000, 4112)),
        on_gpu(GRADIENT, BF16, (1040, 1168)),
        on_gpu(WEIGHT, BF16, (1, 1)),
        on_gpu(WEIGHT, FP32, (272, 400)),
        on_gpu(WEIGHT, FP16, (272, 400)),
    ],
    ids=name_of,
)
def test_bytes_and_values(path, fmt, dtype, shape):
    x = coarse(*shape, dtype=dtype)
    x[..., -1, -1], x[..., 0, 0] = -0.0, -math.nan
    qt = quantize(x, fmt)
    assert_quantizes(qt, x, fmt)
    for columnwise in [False] * fmt.rowwise + [True] * fmt.columnwise:
        expected = expected_nvfp4(x, fmt, columnwise)[3].reshape(shape).to(DEVICE, dtype)
        assert_same_bits(dualpath.dequantize(qt, dtype, columnwise=columnwise), expected)


@pytest.mark.parametrize(
    ("fmt", "dtype"), [(NVFP4(), BF16), on_gpu(STOCHASTIC, BF16), on_gpu(WEIGHT, FP16)], ids=name_of
)
@pytest.mark.parametrize("amax", [None, 1e-40, *map(on_gpu, [0, 1e-33, 0.37, 2688, 3e38])])
def test_every_bit_pattern(path, fmt, dtype, amax):
    """In order, blocks are tiny, huge or all NaN. Shuffled, they mix."""
    x = every_pattern(dtype)
    x = torch.cat([x[::2], x.flatten()[torch.randperm(1 << 16)].view_as(x)[::2], x[1::2]])
    given = {} if amax is None else {"amax": scalar(amax)}
    assert_quantizes(quantize(x, fmt, **given), x, fmt, amax=amax)


def test_values_next_to_every_tie(path):
    ties = torch.from_numpy(np.append((E2M1[1:] + E2M1[:-1]) / 2, E2M1[1:])).view(torch.int32)
    near = (ties + torch.arange(-8, 8, dtype=torch.int32)[:, None]).view(FP32)
    x = torch.nn.functional.pad(torch.cat([near, -near], 0), (0, 2), value=6).to(DEVICE)
    assert_quantizes(quantize(x, WEIGHT, amax=scalar(2688)), x, WEIGHT, amax=2688)


@pytest.mark.gpu
def test_transform_of_extremes_is_the_same_everywhere(kernel_path):
    """Here sums round, overflow and cancel, so their order shows."""
    patterns = every_pattern(BF16)
    shuffled = patterns.flatten()[torch.randperm(1 << 16)].view_as(patterns)
    for x in (patterns, patterns.T.contiguous(), shuffled, varied(128, 512) ** 3):
        with dualpath.force("reference"):
            expected = quantize(x, GRADIENT)
        assert_same_bits(quantize(x, GRADIENT), expected)


def test_every_code_and_scale_decodes(path):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 32)
    qt = QuantizedTensor(
        NVFP4(), torch.Size((256, 512)), data.to(DEVICE), scales.to(DEVICE), rowwise_amax=scalar(3)
    )
    codes = torch.stack([data[0] % 16, data[0] // 16], 1).flatten()
    factors = scales[:, :1].view(E4M3).float() * 3 * (1 / 2688)
    expected = torch.from_numpy(np.append(E2M1, -E2M1)[codes]) * factors
    assert_same_bits(dualpath.dequantize(qt, FP32).cpu(), expected)


def test_layout_agrees_with_torchao():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    x = torch.randn(256, 128, dtype=BF16)
    ours = dualpath.quantize(x, NVFP4(swizzle=True))
    scale = ours.rowwise_amax / 2688
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=True)
    # It brackets its products differently, which flips a few ties.
    for a, b in ((ours.rowwise_data, theirs.qdata), (ours.rowwise_scales, theirs.scale)):
        assert (a.flatten() != b.view(torch.uint8).flatten()).float().mean() < 0.02


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.flatten()[1 : 1 + 37 * 45].view(37, 45),
        on_gpu(lambda x: x[:37, 16:61]),
        on_gpu(lambda x: x.T[:37, :45]),
        on_gpu(lambda x: x[:1, ::2].expand(37, -1)),
    ],
    ids=["two bytes in", "column slice", "transposed", "expanded"],
)
def test_views(path, view):
    x = view(varied(48, 90))
    assert_quantizes(dualpath.quantize(x, WEIGHT), x, WEIGHT)


def test_aligned_slice_does_not_see_its_neighbours(path):
    wide = torch.full((40, 96), math.inf, dtype=BF16, device=DEVICE)
    x = wide[3:36, 16:64].copy_(varied(33, 48))
    assert_quantizes(dualpath.quantize(x, NVFP4()), x, NVFP4())


@pytest.mark.parametrize("shape", [(0, 32), (32, 0)], ids=str)
def test_empty(path, shape):
    x = varied(*shape)
    qt = quantize(x, GRADIENT)
    assert_quantizes(qt, x, GRADIENT)
    assert dualpath.dequantize(qt, columnwise=True).shape == shape


def test_both_directions_of_squares_decode_alike():
    qt = dualpath.quantize(varied(37, 45), WEIGHT)
    assert torch.equal(dualpath.dequantize(qt), dualpath.dequantize(qt, columnwise=True))


@pytest.mark.parametrize("rows", [64, 75])
def test_transform_cancels_in_a_product(rows):
    a = torch.randn(rows, 48, dtype=BF16)
    fmt = NVFP4(columnwise=True, hadamard=True)
    decoded = dualpath.dequantize(dualpath.quantize(a, fmt), FP32, columnwise=True)
    exact = a.float().T @ a.float()
    assert (decoded - a).norm() > a.norm()
    assert (decoded.T @ decoded - exact).norm() < 0.12 * exact.norm()


@pytest.mark.parametrize(
    ("fmt", "dtype", "shape"),
    [
        (NVFP4(), BF16, (37, 48)),
        (TRANSFORMED, BF16, (37, 48)),
        on_gpu(GRADIENT, BF16, (150, 272)),
        on_gpu(WEIGHT, FP32, (37, 45)),
    ],
    ids=name_of,
)
def test_fake_quantize(path, fmt, dtype, shape):
    x = coarse(*shape, dtype=dtype).requires_grad_()
    y, upstream = dualpath.fake_quantize(x, fmt, **random_state(fmt)), coarse(*shape, dtype=dtype)
    assert_same_bits(y.detach(), expected_nvfp4(x, fmt, not fmt.rowwise)[3].to(DEVICE, dtype))
    y.backward(upstream)
    if not fmt.rowwise:
        transform = torch.block_diag(*[torch.from_numpy(HADAMARD)] * 2, torch.eye(5))
        upstream = (transform.to(DEVICE) @ upstream.double()).float().to(dtype)
    assert torch.equal(x.grad, upstream)


def test_shards_with_a_reduced_amax_equal_the_whole(path):
    fmt, x = TRANSFORMED, coarse(69, 48)
    amax = torch.maximum(*(dualpath.amax(shard, fmt) for shard in (x[:32], x[32:])))
    assert amax.tolist() == [x.abs().max().item(), expected_nvfp4(x, fmt, True)[2]]
    shard = dualpath.quantize(x[32:], fmt, amax=amax)
    amax.zero_()
    assert_quantizes(shard, x[32:], fmt, amax=expected_nvfp4(x, fmt, True)[2])


def test_stochastic_rounding_is_unbiased(path):
    """Each value is drawn often enough to show a bias of a hundredth of a step, or less."""
    draws = 1 << 18 if DEVICE.type == "cuda" else 1 << 15 if path == "reference" else 1 << 7
    values = [
        6,
        -4,
        0.5,
        0.0625,
        -0.25,
        0.875,
        1.125,
        -1.75,
        1.9375,
        2.25,
        -3.5,
        3.875,
        4.5,
        -5,
        5.75,
        0,
    ]
    row = torch.tensor(values, dtype=BF16, device=DEVICE)
    qt = dualpath.quantize(row.repeat(draws // 16, 16), STOCHASTIC, amax=scalar(2688))
    results = dualpath.dequantize(qt, FP32).view(draws, 16).double().cpu().numpy()
    magnitudes = np.abs(values)
    below = E2M1[np.searchsorted(E2M1, magnitudes, "right") - 1]
    above = E2M1[np.searchsorted(E2M1, magnitudes, "left")]
    assert ((np.abs(results) == below) | (np.abs(results) == above)).all()
    deviation = np.sqrt((magnitudes - below) * (above - magnitudes) / draws)
    assert (np.abs(results.mean(0) - values) <= 4.5 * deviation).all()
    # Neighbours within a block, and across blocks, round independently.
    errors = (results - values)[:, deviation > 0]
    correlations = np.corrcoef(np.hstack([errors[:-1], errors[1:]]).T)
    assert np.abs(correlations - np.eye(len(correlations))).max() < 5 / math.sqrt(draws)


def test_manual_seed_reproduces_and_calls_and_directions_differ():
    x, fmt = varied(64, 64), NVFP4(columnwise=True, stochastic=True)
    results = []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        results.append([dualpath.quantize(x + x.T, fmt) for _ in range(2)])
    assert_same_bits(results[0], results[1])
    (first, second), _, (other, _) = results
    for data in (second.rowwise_data, other.rowwise_data, first.columnwise_data):
        assert (first.rowwise_data != data).float().mean() > 0.2


def test_activations_quantize_their_plain_result():
    x, fmt = varied(2, 5, 64).requires_grad_(), NVFP4()
    for function in (
        lambda fmt: dualpath.activation(x, "gelu", fmt),
        lambda fmt: dualpath.gated_activation(x, "swiglu", fmt),
        lambda fmt: dualpath.gated_activation_backward(x[..., :32], x, "swiglu", fmt),
        lambda fmt: dualpath.activation_backward(x, x, "gelu", fmt, dbias=True)[0],
    ):
        assert_quantizes(function(fmt), function(None), fmt)
