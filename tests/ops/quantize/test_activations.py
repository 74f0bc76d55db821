"""Activations: their accuracy, and that fusing them with quantization changes no byte."""

import functools
import math

import pytest
import torch

import dualpath
from dualpath import MXFP8, BlockFP8
from tests.support import DEVICE, on_gpu
from tests.support.quantize import (
    BOTH,
    FORMATS,
    GATED_KINDS,
    INPUT_DTYPES,
    PLAIN_KINDS,
    assert_quantizes,
    assert_same_bits,
    assert_within_a_step,
    every_pattern,
    exact_function,
    name_of,
    varied,
)

KINDS = PLAIN_KINDS + GATED_KINDS


def ordinary(like):
    """Magnitudes from 1 to 2, so that a product overflows only where a factor nearly does."""
    signs = torch.randint(2, like.shape) * 2 - 1
    return ((1 + torch.rand(like.shape)) * signs).to(like)


def sweep(kind, dtype):
    """(operands, dy), with every bit pattern in each operand."""
    patterns = every_pattern(dtype)
    if kind in PLAIN_KINDS:
        return [patterns], ordinary(patterns)
    operands = [
        torch.cat([patterns, ordinary(patterns)]),
        torch.cat([ordinary(patterns), patterns]),
    ]
    return operands, ordinary(operands[0])


def both_passes(kind, x, dy, fmt=None, **params):
    if kind in PLAIN_KINDS:
        return dualpath.activation(x, kind, fmt), dualpath.activation_backward(dy, x, kind, fmt)
    return (
        dualpath.gated_activation(x, kind, fmt, **params),
        dualpath.gated_activation_backward(dy, x, kind, fmt, **params),
    )


def assert_accurate(kind, operands, dy, **params):
    operands = [operand.nan_to_num(0, 0, 0) for operand in operands]
    y, dx = both_passes(kind, torch.cat(operands, 1), dy, **params)
    wide = [operand.double().requires_grad_() for operand in operands]
    exact = exact_function(kind, *wide, **params)
    gradients = torch.autograd.grad(exact, wide, dy.double())
    assert_within_a_step(y, exact.detach())
    # The derivatives that cross zero do so at a moderate negative input.
    a, factor = wide[0].detach(), wide[-1].detach().abs() + 1
    near_zero = (a > -4) & (a < -0.25)
    absolute = near_zero * factor * (2**-30 if dy.dtype == torch.float32 else 2**-20)
    for ours, gradient, allowed in zip(
        dx.chunk(len(wide), 1), gradients, (absolute, 0), strict=False
    ):
        assert_within_a_step(ours, gradient, allowed)


@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_input_is_within_a_step_of_fp64(path, kind, dtype):
    assert_accurate(kind, *sweep(kind, dtype))


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("clamped_swiglu", {"limit": 2, "alpha": 1.0, "offset": 0}),
        ("situ_glu", {"beta1": 1.5, "beta2": 3}),
    ],
    ids=str,
)
def test_parameters(path, kind, params):
    assert_accurate(kind, *sweep(kind, torch.bfloat16), **params)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, on_gpu(torch.float16), on_gpu(torch.float32)], ids=str
)
@pytest.mark.parametrize("kind", KINDS)
def test_fused_equals_quantizing_the_plain_result(kernel_path, allocations, kind, dtype):
    operands, dy = sweep(kind, dtype)
    x = torch.cat(operands, 1)
    for fused, plain in zip(both_passes(kind, x, dy, BOTH), both_passes(kind, x, dy), strict=True):
        assert_quantizes(fused, plain, BOTH)


@pytest.mark.parametrize("kernel_path", ["cute"], indirect=True)
@pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_both_paths_write_the_same_bytes(kernel_path, allocations, kind, dtype):
    operands, dy = sweep(kind, dtype)
    x = torch.cat(operands, 1)
    # The second input pairs any pattern with any other.
    for given in ((x, dy), (x[:, torch.randperm(x.shape[1])], operands[0].roll(77, 0))):
        for fmt in (None, BOTH):
            cute = both_passes(kind, *given, fmt)
            with dualpath.force("triton"):
                assert_same_bits(both_passes(kind, *given, fmt), cute)


@pytest.mark.parametrize("fmt", FORMATS, ids=name_of)
@pytest.mark.parametrize("kind", [on_gpu("gelu"), "swiglu"])
def test_every_format(path, kind, fmt):
    x, dy = varied(2, 66, 768), varied(2, 66, 384 if kind == "swiglu" else 768)
    for fused, plain in zip(both_passes(kind, x, dy, fmt), both_passes(kind, x, dy), strict=True):
        assert_quantizes(fused, plain, fmt)


@pytest.mark.parametrize(
    "shape",
    [on_gpu((264, 384)), (264, 192), (5, 32), (40, 160), (33, 40), (7, 13), (1, 1)],
    ids=str,
)
@pytest.mark.parametrize("fmt", [BOTH, BlockFP8((128, 128), columnwise=True)], ids=name_of)
def test_gated_for_every_width(path, fmt, shape):
    x, dy = varied(shape[0], 2 * shape[1]), varied(*shape)
    assert_accurate("swiglu", x.chunk(2, 1), dy)
    for fused, plain in zip(
        both_passes("swiglu", x, dy, fmt), both_passes("swiglu", x, dy), strict=True
    ):
        assert_quantizes(fused, plain, fmt)


@pytest.mark.parametrize(
    ("run", "dtype"),
    [*((run, torch.bfloat16) for run in (1, 3, 8, 32, 96, 288)), (1, torch.float32)],
    ids=str,
)
def test_interleaved_input(path, run, dtype):
    def interleaved(halves):
        return halves.view(40, 2, -1, run).transpose(1, 2).flatten(1)

    x, dy = varied(40, 576, dtype=dtype), varied(40, 288, dtype=dtype)
    y, dx = both_passes("swiglu", x, dy)
    passes = functools.partial(both_passes, "swiglu", interleaved(x), dy, interleave=run)
    assert_same_bits(passes(), (y, interleaved(dx)))
    for fused, plain in zip(passes(BOTH), (y, interleaved(dx)), strict=True):
        assert_quantizes(fused, plain, BOTH)


@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_views(path, kind):
    x, dy = varied(40, 129)[:, 1:], varied(128, 40).T[:, : 64 if kind == "swiglu" else 128]
    assert_same_bits(
        both_passes(kind, x, dy, BOTH), both_passes(kind, x.clone(), dy.contiguous(), BOTH)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_nan_shows_in_the_result(path, kind):
    x = torch.ones(2, 1024, dtype=torch.bfloat16, device=DEVICE)
    x[0, :512] = x[1, 512:] = math.nan
    y, _ = both_passes(kind, x, x[:, :512] if kind in GATED_KINDS else x)
    assert torch.equal(y.isnan(), x.isnan() if kind in PLAIN_KINDS else torch.ones_like(y).bool())


@pytest.mark.parametrize("fmt", [None, MXFP8(), BOTH, BlockFP8(columnwise=True)], ids=name_of)
@pytest.mark.parametrize(
    ("kind", "dtype", "shape"),
    [
        ("identity", torch.bfloat16, (3, 180, 48)),
        ("gelu", torch.float16, (77, 35)),
        ("silu", torch.float32, (132, 272)),
    ],
    ids=str,
)
def test_dbias(path, kind, dtype, shape, fmt):
    x, dy = varied(*shape, dtype=dtype), varied(*shape, dtype=dtype)
    dx, dbias = dualpath.activation_backward(dy, x, kind, fmt, dbias=True)
    assert_same_bits(dx, dualpath.activation_backward(dy, x, kind, fmt))
    assert_same_bits(dbias, dualpath.activation_backward(dy, x, kind, fmt, dbias=True)[1])
    wide = x.double().requires_grad_()
    terms = (
        dy.double()
        if kind == "identity"
        else torch.autograd.grad(exact_function(kind, wide), wide, dy.double())[0]
    )
    terms = terms.flatten(0, -2)
    assert dbias.dtype == dtype
    assert_within_a_step(dbias, terms.sum(0), 2**-20 * terms.abs().sum(0))


def test_dbias_sums_before_rounding_and_over_many_tiles(path):
    # Rows alternate between 1 + 7 / 512, which rounds to 1 + 8 / 512, and minus the latter.
    x, dy = (
        torch.tensor(pair, dtype=torch.bfloat16, device=DEVICE).repeat(8, 2048).T.contiguous()
        for pair in ([0.75, 0.5], [173 / 256, -520 / 512])
    )
    dx, dbias = dualpath.activation_backward(dy, x, "srelu", dbias=True)
    assert not dx.float().sum(0).any()
    assert dbias.tolist() == [-4.0] * 8


def test_dbias_of_nothing_is_zero(path):
    dy = varied(0, 40)
    assert dualpath.activation_backward(dy, None, "identity", dbias=True)[1].tolist() == [0] * 40


@pytest.mark.parametrize(
    ("kind", "params"),
    [("gelu", {}), ("swiglu", {"interleave": 1}), ("situ_glu", {"beta1": 2})],
    ids=str,
)
def test_autograd(path, kind, params):
    x = varied(2, 5, 64).requires_grad_()
    dy = varied(2, 5, 64 if kind == "gelu" else 32)
    y, dx = both_passes(kind, x, dy, **params)
    y.backward(dy)
    assert_same_bits(x.grad, dx.detach())


@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_second_derivative(path, kind):
    def curvature(function, x):
        (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.sum(), x)[0]

    x = varied(5, 64, dtype=torch.float32).requires_grad_()
    ours = dualpath.activation if kind == "gelu" else dualpath.gated_activation
    exact = curvature(
        lambda x: exact_function(kind, *x.double().chunk(1 if kind == "gelu" else 2, 1)), x
    )
    torch.testing.assert_close(curvature(lambda x: ours(x, kind), x), exact, atol=1e-4, rtol=1e-4)
