"""A backward pass through quantized operands gives a gradient or an error, and never nothing."""

import copy
import dataclasses
import gc
import math
import weakref

import pytest
import torch

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from tests.support import DEVICE, assert_same, ints

OFFSETS = ints([5, 16])
REFUSED = {"expected_exception": dualpath.UnsupportedError, "match": "recipe="}


def leaves():
    return [
        torch.randn(x, device=DEVICE).bfloat16().requires_grad_()
        for x in ((16, 128), (2, 128, 128))
    ]


def residual(x, w):
    return x + dualpath.grouped_gemm(*(dualpath.quantize(t, BlockFP8()) for t in (x, w)), OFFSETS)


def weights_only(x, w):
    return dualpath.grouped_gemm(x, dualpath.quantize(w, NVFP4()), OFFSETS)


def fused(x, w):
    hidden = dualpath.activation(x * 2, "gelu", BlockFP8())
    return x + dualpath.grouped_gemm(hidden, dualpath.quantize(w.detach(), BlockFP8()), OFFSETS)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layer", [residual, weights_only, fused])
def test_a_lost_gradient_is_an_error_in_backward(layer, compiled):
    x, w = leaves()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    for _ in range(2):
        out = run(x, w)
        assert_same(out, layer(x.detach(), w.detach()))
        with pytest.raises(**REFUSED):
            out.sum().backward()


@pytest.mark.parametrize("leaf", [True, False])
def test_parts_and_shallow_copies_report_a_lost_gradient(leaf):
    x, w = leaves()
    w = w[0].detach().requires_grad_()

    def derived(source):
        grouped = dualpath.quantize(source, MXFP8(), group_sizes=ints([64, 64]))
        return [*grouped.split(), copy.copy(dualpath.quantize(source, MXFP8()))]

    for weights, frozen in zip(derived(w if leaf else w + 0), derived(w.detach()), strict=True):
        out, expected = dualpath.linear(x, weights), dualpath.linear(x, frozen)
        assert_same(out, expected)
        assert weights.__getstate__().keys() == frozen.__getstate__().keys()
        expected.sum().backward()
        with pytest.raises(**REFUSED):
            out.sum().backward()


def test_a_compiled_function_may_return_a_quantized_tensor_that_goes_unused():
    def both(x, w):
        return 2 * x, dualpath.quantize(w, MXFP8()), weights_only(x, w)

    x, w = leaves()
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    compiled(x, w)[0].sum().backward()
    assert (x.grad == 2).all()
    for used in (dualpath.grouped_gemm(x, compiled(x, w)[1], OFFSETS), compiled(x, w)[2]):
        with pytest.raises(**REFUSED):
            (used[0] - used[1]).sum().backward()


def test_it_is_an_error_under_func_grad():
    x, w = (t.detach() for t in leaves())
    with pytest.raises(**REFUSED):
        torch.func.grad(lambda x: residual(x, w).sum())(x)


def test_frozen_weights_pass_the_gradient_of_the_input():
    x, w = leaves()
    (expected,) = torch.autograd.grad(weights_only(x, w.detach()).sum(), x)
    assert_same(torch.autograd.grad(weights_only(x, w).sum(), x)[0], expected)
    with torch.no_grad():
        quietly = dualpath.quantize(w, NVFP4())
    then_frozen = dualpath.quantize(w, NVFP4())
    w.requires_grad_(False)
    for weights in (quietly, then_frozen):
        x.grad = None
        dualpath.grouped_gemm(x, weights, OFFSETS).sum().backward()
        assert_same(x.grad, expected)


def test_a_quantized_parameter_can_be_freed_and_saved(tmp_path):
    x, w = leaves()
    weights, original = dualpath.quantize(w, MXFP8()), weakref.ref(w)
    torch.save([copy.deepcopy(weights), dualpath.quantize(w * 2, MXFP8())], tmp_path / "saved.pt")
    assert_same(torch.load(tmp_path / "saved.pt")[0].rowwise_data, weights.rowwise_data)
    del w
    gc.collect()
    assert original() is None
    dualpath.grouped_gemm(x, weights, OFFSETS).sum().backward()


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("features", [40, 128])
def test_nvfp4_weights_with_an_amax_for_each_expert(path, swizzle, features):
    w = torch.randn(2, features, 128, device=DEVICE).bfloat16()
    whole, amax = (
        dualpath.quantize(w, NVFP4(swizzle=swizzle)),
        torch.tensor([3.3, 70.1], device=DEVICE),
    )
    weights = dataclasses.replace(whole, rowwise_amax=amax)
    each = (dataclasses.replace(whole, rowwise_amax=value) for value in amax)
    expected = torch.stack([dualpath.dequantize(qt)[i] for i, qt in enumerate(each)])
    for _ in range(2):
        assert_same(dualpath.dequantize(weights), expected)
    x, dout = leaves()[0], torch.randn(16, features, device=DEVICE).bfloat16()
    dualpath.grouped_gemm(x, weights, OFFSETS).backward(dout)
    assert_same(x.grad, dualpath.grouped_gemm(dout, expected, OFFSETS))


def test_a_buffer_stays_out_of_the_graph_and_can_be_used_again():
    x, w = leaves()
    x, weights, down = x.detach(), dualpath.quantize(w, NVFP4()), w.detach()[..., :64]
    routing = ints([[0, 1]] * 16), torch.rand(16, 2, device=DEVICE)
    for function, others in (
        (dualpath.grouped_gemm, (weights, OFFSETS)),
        (dualpath.moe, (weights, down, *routing)),
    ):
        out = torch.empty_like(x)
        for _ in range(2):
            assert not function(x, *others, out=out).requires_grad
        assert_same(out, function(x, *others).detach())


@pytest.mark.parametrize(
    ("groups", "amax_shape"), [(None, (1,)), (None, (1, 2)), (2, (2, 4))], ids=str
)
def test_folded_nvfp4_weights_with_any_amaxes_pass_the_gradient(groups, amax_shape):
    count, fmt = groups or 1, NVFP4(swizzle=True)
    w, offsets = torch.randn(count, 40, 128, device=DEVICE).bfloat16(), OFFSETS[-count:]
    given = {"amax": torch.full((count,) if groups else (), 4.0, device=DEVICE)}
    folded = dualpath.quantize(
        w.flatten(0, 1), fmt, group_sizes=groups and ints([40] * groups), **given
    )
    ratios = 2.0 ** torch.arange(math.prod(amax_shape), device=DEVICE).view(count, -1)
    weights = dataclasses.replace(folded, rowwise_amax=4 * ratios.view(amax_shape))
    by_row = ratios.repeat_interleave(40 // ratios.shape[1], 1).bfloat16()
    expected = dualpath.dequantize(folded).view(w.shape) * by_row[..., None]
    x, dout = leaves()[0], torch.randn(16, 40, device=DEVICE).bfloat16()
    dualpath.grouped_gemm(x, weights, offsets).backward(dout)
    assert_same(x.grad, dualpath.grouped_gemm(dout, expected, offsets))
