"""`moe` with a recipe."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import dualpath
from dualpath import BlockFP8
from tests.support import DEVICE, assert_same, capture, slow_on_cpu
from tests.support.moe import DIFFERENTIABLE, GPT_OSS, Layer
from tests.support.recipes import (
    RECIPES,
    fix_random_state,
    relative_error,
    rounded,
    saved_by,
    three_gemms,
)
from tests.support.routed import check_route, check_sample


@torch.no_grad()
def oracle(layer, dout):
    """The result and the gradients, one expert at a time, rounded where the docs say."""
    given, gate = layer.given, dict(layer.options)
    recipe, kind, dtype = gate.pop("recipe"), gate.pop("activation", "swiglu"), dout.dtype
    found = {name: torch.zeros_like(x) for name, x in layer.exact().items()}
    found["out"] = torch.zeros_like(found["x"])
    for e in range(layer.experts):
        token, rank = (given["expert_ids"] == e).nonzero(as_tuple=True)
        x, dy, w = (
            given["x"][token],
            dout[token],
            given["expert_weights"][token, rank, None].float(),
        )
        up, down = given["up"][e], given["down"][e]
        up_bias, down_bias = (
            given[f"{x}_bias"][e] if "up_bias" in given else 0 for x in ("up", "down")
        )
        sums = (rounded(x, recipe, "x") @ rounded(up, recipe, "w").T + up_bias).to(dtype)
        terms, dhidden, _ = three_gemms(
            dualpath.gated_activation(sums, kind, **gate), down, dy, recipe, e
        )
        found["out"].index_add_(0, token, w.double() * (terms + down_bias).to(dtype))

        saved, dhidden = dualpath.fake_quantize(sums.float(), BlockFP8()), dhidden.to(dtype).float()
        hidden = dualpath.gated_activation(saved, kind, **gate)
        found["down"][e] = three_gemms((w * hidden).to(dtype), down, dy, recipe, e)[2]
        dots = (hidden * dhidden).sum(1) + (dy.double() * down_bias).sum(1)
        found["expert_weights"][token, rank] = dots
        dsums = dualpath.gated_activation_backward(w * dhidden, saved, kind, **gate).to(dtype)
        _, dx, found["up"][e] = three_gemms(x, up, dsums, recipe, e)
        found["x"].index_add_(0, token, dx.to(dtype).double())
        if "up_bias" in given:
            found["up_bias"][e], found["down_bias"][e] = dsums.double().sum(0), (w * dy).sum(0)
    return found


def check(layer):
    """A sum that rounds the other way can change a code, so this allows for a few such.

    Quantizing itself costs 4% in FP8 and 15% in NVFP4, so an operand in the wrong format shows.
    """
    dout = layer.upstream()
    out, gradients = layer.gradients(dout)
    with dualpath.force("reference"):
        expected = oracle(layer, dout)
    for name, ours in (gradients | {"out": out}).items():
        assert ours.isfinite().all() and not ours[~expected[name].flatten(1).any(1)].any(), name
        if expected[name].any():
            bound = 0.03 if layer.options["recipe"] == "nvfp4" else 0.01
            assert relative_error(ours, expected[name]) < bound, name
    return gradients


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "case",
    [
        {"tokens": 150, "inner": 72},
        {"tokens": 40, "inner": 128},
        GPT_OSS | {"tokens": 20, "weights": "columns", "id_dtype": torch.int32},
        {"tokens": 1, "hidden": 21, "inner": 5, "dtype": torch.float16, "activation": "geglu"},
    ],
    ids=["plain", "whole tiles", "gpt-oss", "odd"],
)
def test_all_six_gemms_take_the_recipes_operands(allocations, monkeypatch, recipe, case):
    fix_random_state(monkeypatch)
    layer = Layer.of(**case, recipe=recipe)
    gradients = check(layer)
    assert all(gradients[x].stride() == layer.given[x].stride() for x in ("up", "down"))


@pytest.mark.parametrize("recipe", ["blockfp8", *map(slow_on_cpu, RECIPES[1:])])
def test_on_each_path(kernel_path, monkeypatch, recipe):
    fix_random_state(monkeypatch)
    check(Layer.of(tokens=12, experts=3, hidden=32, inner=32, recipe=recipe))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "case", [{"tokens": 0}, {"ids": "none"}, {"ids": "uniform", "top_k": 0}], ids=str
)
def test_nothing_routed_gives_zeros(allocations, recipe, case):
    layer = Layer.of(**case, biases=torch.float32, recipe=recipe)
    out, gradients = layer.gradients(layer.upstream())
    assert not any(x.any() for x in (out, *gradients.values()))


@pytest.mark.parametrize(("recipe", "bound"), [("blockfp8", 0.1), ("mxfp8", 0.1), ("nvfp4", 0.35)])
def test_it_is_near_the_unquantized_layer(recipe, bound):
    layer = Layer.of(biases=torch.float32)
    layer.given["expert_weights"][::3] = 0  # Such a weight has a gradient like any other.
    dout = layer.upstream()
    out, gradients = layer.gradients(dout)
    layer.options["recipe"] = recipe
    ours, our_gradients = layer.gradients(dout)
    assert relative_error(ours, out) < bound
    assert all(relative_error(our_gradients[x], gradients[x]) < bound for x in gradients)


def test_each_gradient_is_the_same_alone():
    layer = Layer.of(tokens=9, biases=torch.float32, recipe="blockfp8")
    dout = layer.upstream()
    out, together = layer.gradients(dout)
    assert_same(layer.run(), out)
    for name in DIFFERENTIABLE:
        assert_same(layer.gradients(dout, [name])[1][name], together[name])


def test_it_keeps_under_two_thirds_of_what_the_plain_layer_does():
    """These are Qwen3's proportions."""
    layer, kept = Layer.of(tokens=32, top_k=8, experts=2, hidden=512, inner=192), []
    for recipe in (None, "blockfp8"):
        leaves = layer.leaves()
        _, saved = saved_by(lambda: layer.run(**leaves, recipe=recipe))  # noqa: B023
        kept.append(sum(x.nbytes for x in saved if x.ndim < 3))
    assert kept[1] <= 0.65 * kept[0]


def test_autocast_with_fp32_weights_and_checkpointing():
    layer = Layer.of(tokens=9, dtype=torch.float32, recipe="nvfp4")
    leaves, results = layer.leaves(), []

    def run(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return layer.run(**leaves | {"x": x})

    for function in (run, lambda x: checkpoint(run, x, use_reentrant=False)):
        torch.manual_seed(1)
        out = function(leaves["x"])
        results.append([out, *torch.autograd.grad(out.sum(), list(leaves.values()))])
    assert_same(*results)
    assert [x.dtype for x in results[0]] == [torch.bfloat16] + [torch.float32] * 4


@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        ("blockfp8", "aot_eager"),
        slow_on_cpu("nvfp4", "aot_eager"),
        slow_on_cpu("mxfp8", "inductor"),
    ],
)
def test_one_compiled_graph_serves_every_token_count(recipe, backend):
    counter = CompileCounterWithBackend(backend)
    torch.compiler.reset()
    compiled = torch.compile(dualpath.moe, fullgraph=True, backend=counter)
    for tokens in (140, 7):
        layer, results = Layer.of(tokens, **GPT_OSS, recipe=recipe), []
        leaves, dout = layer.leaves(), layer.upstream()
        given = layer.given | leaves
        for name in ("x", "expert_ids", "expert_weights"):
            torch._dynamo.mark_dynamic(given[name], 0)
        for function in (compiled, dualpath.moe):
            torch.manual_seed(1)
            out = function(**given, **layer.options)
            results.append([out, *torch.autograd.grad(out, list(leaves.values()), dout)])
        if recipe == "nvfp4":  # A compiled pass may draw its random states in another order.
            assert_same(results[0][0], results[1][0])
            assert all(relative_error(*pair) < 0.4 for pair in zip(*results, strict=True))
        else:
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


def test_out_and_bad_input():
    layer = Layer.of(tokens=5, recipe="mxfp8")
    out = torch.empty_like(layer.given["x"])
    assert layer.run(out=out) is out
    assert_same(out, layer.run())
    with pytest.raises(ValueError, match="'blockfp8', 'mxfp8', 'nvfp4'"):
        layer.run(recipe="fp8")
    with pytest.raises(ValueError, match="down has shape"):
        layer.run(down=layer.given["down"].mT)
    with pytest.raises(TypeError, match="swiglu has no parameter limit"):
        layer.run(limit=1.0)


@pytest.mark.parametrize("variant", range(2))
def test_routing(path, variant):
    check_sample("moe_route", variant)


@pytest.mark.parametrize("experts", [1, 4096])
def test_routing_takes_any_id_and_strides(path, experts):
    ids = torch.randint(experts, (3, 90), device=DEVICE).T
    ids[::5, 1], ids[1::7, 0], ids[3, 2] = -1, 1 << 32, experts
    weights = torch.rand(90, 6, device=DEVICE).half()[:, ::2]
    weights[::5, 1] = torch.nan
    check_route(ids, weights, experts)


@pytest.mark.parametrize("variant", range(2))
def test_combining(path, variant):
    check_sample("moe_combine", variant)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_replay_follows_the_routing_and_the_weights(kernel_path, recipe):
    layer = Layer.of(tokens=300, hidden=256, inner=128, recipe=recipe)
    dout = layer.upstream()
    graph, results = capture(lambda: layer.gradients(dout))
    for ids in ("skewed", "one", "none"):
        layer.reroute(ids).given["up"].data.neg_()
        torch.manual_seed(1)
        graph.replay()
        torch.manual_seed(1)
        assert_same(results, layer.gradients(dout))
