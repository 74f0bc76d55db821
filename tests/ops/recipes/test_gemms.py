"""`linear` and `grouped_gemm` with a recipe, and `linear` with quantized weights."""

import itertools
import math

import pytest
import torch

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from tests.support import DEVICE, HAS_GPU, assert_same, ints
from tests.support.recipes import (
    RECIPES,
    assert_near,
    fix_random_state,
    normal,
    relative_error,
    saved_by,
    three_gemms,
)


def check_linear(recipe, leading, features=48, depth=160, dtype=torch.bfloat16, by_column=False):
    x, bias = normal(*leading, depth, dtype=dtype), normal(features, dtype=dtype)
    weight = normal(depth, features, dtype=dtype).T if by_column else normal(features, depth)
    out = dualpath.linear(x, weight, bias, recipe=recipe)
    dy = torch.randn_like(out)
    dx, dw, db = torch.autograd.grad(out, (x, weight, bias), dy)
    assert (out.dtype, out.shape) == (dtype, (*leading, features))
    assert dw.stride() == weight.stride()
    rows = math.prod(leading)
    dy = dy.view(rows, features)
    y, expected_dx, expected_dw = three_gemms(x.view(rows, depth), weight, dy, recipe)
    assert_near(out.view(rows, features), y + bias.detach())
    assert_near(dx.view(rows, depth), expected_dx)
    assert_near(dw, expected_dw)
    assert_near(db, dy.double().sum(0))


@pytest.mark.parametrize("recipe", RECIPES)
def test_all_three_gemms_take_the_recipes_operands(path, monkeypatch, recipe):
    fix_random_state(monkeypatch)
    check_linear(recipe, (2, 16), features=32, depth=64)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "case",
    [
        {"leading": (0,)},
        {"leading": ()},
        {"leading": (3, 47)},
        {"leading": (5,), "features": 7, "depth": 13},
        {"leading": (64,), "dtype": torch.float16},
        {"leading": (33,), "by_column": True},
    ],
    ids=str,
)
def test_any_shape_dtype_and_memory_order(allocations, monkeypatch, recipe, case):
    fix_random_state(monkeypatch)
    check_linear(recipe, **case)


def check_groups(recipe, sizes, features, by_column):
    """Groups differ in size by far more than a format's range, so a shared block would show."""
    ends, depth = list(itertools.accumulate(sizes)), 64
    gains = [2.0 ** (20 * (group % 2)) for group in range(len(sizes))]
    by_row = torch.tensor(gains).repeat_interleave(torch.tensor(sizes))
    by_row = torch.cat([by_row, torch.full((3,), math.nan)]).to(DEVICE)[:, None].bfloat16()
    a, dy = (normal(len(by_row), width).detach() * by_row for width in (depth, features))
    weights = normal(len(sizes), features, depth).detach()
    weights *= torch.tensor(gains, device=DEVICE)[:, None, None]
    weights = (weights.mT.contiguous().mT if by_column else weights).requires_grad_()
    a, bias = a.requires_grad_(), normal(len(sizes), features)
    out = dualpath.grouped_gemm(a, weights.mT, ints(ends), bias=bias, recipe=recipe)
    da, dw, db = torch.autograd.grad(out, (a, weights, bias), dy)
    assert not out[ends[-1] :].any() and not da[ends[-1] :].any()
    assert dw.stride() == weights.stride()
    for group, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        rows = slice(end - size, end)
        y, *expected = three_gemms(a[rows], weights[group], dy[rows], recipe, group)
        assert_near(out[rows], y + bias[group].detach())
        assert_near(da[rows], expected[0])
        assert_near(dw[group], expected[1])
        assert_near(db[group], dy[rows].double().sum(0))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("features", "by_column"), [(128, False), (40, False), (48, True)])
def test_each_group_is_quantized_alone(allocations, monkeypatch, recipe, features, by_column):
    fix_random_state(monkeypatch)
    check_groups(recipe, [131, 1, 0, 20], features, by_column)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "features", [pytest.param(x, marks=[pytest.mark.exhaustive] * (not HAS_GPU)) for x in (128, 96)]
)
def test_groups_on_each_path(kernel_path, monkeypatch, recipe, features):
    fix_random_state(monkeypatch)
    check_groups(recipe, [35, 0, 2], features, False)


@pytest.mark.parametrize("recipe", RECIPES)
def test_bad_offsets_mean_what_they_do_without_a_recipe(recipe):
    a, b = normal(40, 32), normal(3, 32, 16)
    bad, clamped = (
        dualpath.grouped_gemm(a, b, ints(ends), recipe=recipe)
        for ends in ([20, 9, 77], [20, 20, 40])
    )
    assert_same(bad, clamped)


@pytest.mark.parametrize(("recipe", "share"), [("blockfp8", 0.53), ("mxfp8", 0.53), ("nvfp4", 0.3)])
def test_only_the_quantized_input_is_saved(recipe, share):
    x, weight = normal(256, 128), normal(64, 128)
    _, saved = saved_by(lambda: dualpath.linear(x, weight, recipe=recipe))
    assert sum(t.nbytes for t in saved if t is not weight) <= share * x.nbytes
    _, saved = saved_by(lambda: dualpath.linear(x, weight.detach(), recipe=recipe))
    assert sum(t.nbytes for t in saved) <= weight.nbytes + 4


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_gradient_is_the_same_alone(monkeypatch, recipe):
    fix_random_state(monkeypatch)
    given, dy = [normal(21, 64), normal(32, 64), normal(32)], normal(21, 32).detach()
    together = torch.autograd.grad(dualpath.linear(*given, recipe=recipe), given, dy)
    for tensor, expected in zip(given, together, strict=True):
        out = dualpath.linear(*(t if t is tensor else t.detach() for t in given), recipe=recipe)
        assert_same(torch.autograd.grad(out.mul_(1), tensor, dy)[0], expected)


def test_stochastic_rounding_follows_the_seed_and_has_no_bias():
    x, weight, dy = normal(16, 32), normal(32, 32), normal(16, 32).detach()
    out = dualpath.linear(x, weight, recipe="nvfp4")

    def gradient(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(out, x, dy, retain_graph=True)[0].float()

    assert_same(gradient(0), gradient(0))
    exact = dy.float() @ dualpath.fake_quantize(weight.detach(), NVFP4(block_2d=True)).float()
    mean = torch.stack([gradient(seed) for seed in range(32)]).mean(0)
    assert relative_error(mean, exact) < relative_error(gradient(0), exact) / 3


@pytest.mark.parametrize("fmt", [MXFP8(), NVFP4(), dualpath.MXFP4(), BlockFP8((128, 128))], ids=str)
@pytest.mark.parametrize("leading", [(0,), (), (2, 3), (300,)], ids=str)
def test_quantized_weights(allocations, fmt, leading):
    x, bias = normal(*leading, 64), normal(40)
    weight = dualpath.quantize(normal(40, 64).detach(), fmt)
    plain = dualpath.dequantize(weight, torch.float32).double()
    with torch.inference_mode():
        served = dualpath.linear(x, weight, bias)
    out = dualpath.linear(x, weight, bias)
    assert_same(out, served)
    assert_near(out, (x.double() @ plain.T + bias).detach())
    dy = torch.randn_like(out)
    assert_near(torch.autograd.grad(out, x, dy)[0], dy.double() @ plain.bfloat16().double())


def test_weights_quantized_beforehand_serve_a_recipe():
    x, weight = normal(8, 128), normal(32, 128)
    frozen = dualpath.quantize(weight.detach(), BlockFP8((128, 128), columnwise=True))
    ours, expected = (dualpath.linear(x, w, recipe="blockfp8") for w in (frozen, weight))
    assert_same(ours, expected)
    assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, expected)))
    with pytest.raises(ValueError, match="columnwise=True"):
        dualpath.linear(x, dualpath.quantize(weight.detach(), MXFP8()), recipe="mxfp8")
    with pytest.raises(TypeError, match="it must be MXFP8"):
        dualpath.linear(x, frozen, recipe="mxfp8")
    cut = dualpath.quantize(weight, MXFP8(columnwise=True))
    with pytest.raises(dualpath.UnsupportedError, match="recipe="):
        dualpath.linear(x, cut, recipe="mxfp8").sum().backward()


def test_without_a_recipe_it_is_torchs():
    x, weight = normal(3, 8, dtype=torch.float32), normal(5, 8, dtype=torch.float32)
    assert_same(dualpath.linear(x, weight), x @ weight.T)


def test_out_and_out_dtype_are_honoured():
    a, b, offsets = normal(9, 32), normal(2, 32, 16), ints([4, 9])
    options = {"recipe": "mxfp8", "out_dtype": torch.float16}
    expected = dualpath.grouped_gemm(a, b, offsets, **options)
    out = torch.empty(9, 16, dtype=torch.float16, device=DEVICE)
    with pytest.raises(ValueError, match="out"):
        dualpath.grouped_gemm(a, b, offsets, out=out, **options)
    with torch.no_grad():
        assert dualpath.grouped_gemm(a, b, offsets, out=out, **options) is out
    assert_same(out, expected)


def test_a_name_may_have_any_letter_case():
    x, weight = normal(4, 32), normal(8, 32)
    assert_same(*(dualpath.linear(x, weight, recipe=name) for name in ("BlockFP8 ", "blockfp8")))


@pytest.mark.parametrize("recipe", ["fp8", "", 8, MXFP8()], ids=repr)
def test_an_unknown_recipe_gets_the_known_ones(recipe):
    x, weight = normal(4, 32), normal(1, 32, 8)
    for call in (
        lambda: dualpath.linear(x, weight[0].T, recipe=recipe),
        lambda: dualpath.grouped_gemm(x, weight, ints([4]), recipe=recipe),
        lambda: dualpath.nn.Linear(4, 4, recipe=recipe),
        lambda: dualpath.nn.convert(torch.nn.ReLU(), recipe),
    ):
        with pytest.raises(ValueError, match="'blockfp8', 'mxfp8', 'nvfp4'"):
            call()


def test_bad_input_is_named():
    x, weight, options = normal(4, 32), normal(8, 32), {"recipe": "mxfp8"}
    stacked = weight.T[None]
    for error, message, call in [
        (TypeError, "autocast", lambda: dualpath.linear(x.float(), weight, **options)),
        (TypeError, "weight has dtype", lambda: dualpath.linear(x, weight.double(), **options)),
        (ValueError, r"\(N, K\)", lambda: dualpath.linear(x, weight.T, **options)),
        (ValueError, "bias has shape", lambda: dualpath.linear(x, weight, x[0], **options)),
        (TypeError, "int32", lambda: dualpath.grouped_gemm(x, stacked, x[0].long(), **options)),
        (ValueError, "b.mT", lambda: dualpath.grouped_gemm(x, stacked.mT, ints([4]), **options)),
        (ValueError, "offsets", lambda: dualpath.grouped_gemm(x, stacked, ints([0, 4]), **options)),
    ]:  # fmt: skip
        with pytest.raises(error, match=message):
            call()


def test_what_would_be_silently_wrong_is_refused():
    x, weight = normal(4, 32), normal(8, 32)
    with pytest.raises(NotImplementedError, match="second derivative"):
        out = dualpath.linear(x, weight, recipe="mxfp8")
        torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: dualpath.linear(x, weight, recipe="mxfp8").sum())(x)
