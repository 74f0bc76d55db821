"""`nn.Linear` and `nn.convert`, with the rest of torch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import dualpath
from dualpath import dispatch
from dualpath.ops.recipes import reuse
from dualpath.runtime import architectures
from tests.support import DEVICE, HAS_GPU, assert_same, capture, ints, run_ranks
from tests.support.recipes import RECIPES, normal, relative_error


def mlp(recipe, dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32, bias=False))
    return dualpath.nn.convert(model.to(DEVICE, dtype), recipe)


def step(model, x, run=None):
    """The result and every gradient."""
    torch.manual_seed(1)
    out = model(x) if run is None else run(x)
    out.float().square().sum().backward()
    gradients = [t.grad for t in (x, *model.parameters())]
    x.grad = None
    model.zero_grad()
    return [out.detach(), *gradients]


def test_convert_keeps_names_identities_ties_and_hooks():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(32, 32), "mlp": mlp(None), "head": nn.Linear(32, 32)}
    )
    model.head.weight, calls = model.embed.weight, []
    model.head.register_forward_hook(lambda *_: calls.append(1))
    model.to(DEVICE, torch.bfloat16)
    modules, state = list(model.modules()), model.state_dict(keep_vars=True)
    assert dualpath.nn.convert(model, "MXFP8", lambda _, name: name != "mlp.0") is model
    assert list(model.modules()) == modules
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[name] is state[name] for name in state)
    assert [x.recipe for x in (model.mlp[0], model.mlp[2], model.head)] == [None, "mxfp8", "mxfp8"]
    x, head = normal(4, 32), model.head
    assert_same(head(x), dualpath.linear(x, model.embed.weight, head.bias, recipe="mxfp8"))
    assert calls == [1] and "recipe='mxfp8'" in repr(model)
    for twin in (copy.deepcopy(model.mlp), pickle.loads(pickle.dumps(model.mlp))):
        assert_same(twin(x), model.mlp(x))
    dualpath.nn.convert(model, None)
    assert_same(head(x), nn.functional.linear(x, head.weight, head.bias))


def test_a_new_layer_starts_as_torchs_does():
    ours = dualpath.nn.Linear(8, 4, recipe="nvfp4")
    torch.manual_seed(0)
    assert_same(ours.state_dict(), nn.Linear(8, 4).state_dict())


def test_convert_names_what_it_leaves():
    model = nn.Sequential(nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    with pytest.warns(UserWarning, match=r"left 1 layers .* 1 \(ParametrizedLinear\)"):
        dualpath.nn.convert(model, "mxfp8")
    assert [isinstance(layer, dualpath.nn.Linear) for layer in model] == [True, False]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(recipe, dtype):
    model, x = mlp(recipe, torch.float32), normal(24, 32, dtype=torch.float32)

    def run(x):
        with torch.autocast(DEVICE.type, dtype):
            return model(x)

    out, *gradients = step(model, x, run)
    assert out.dtype == dtype and all(g.dtype == torch.float32 for g in gradients)
    assert_same([out, *gradients], step(model, x, lambda x: model(x.to(dtype))))
    dualpath.nn.convert(model, None)
    for ours, exact in zip((out, *gradients), step(model, x), strict=True):
        assert relative_error(ours, exact) < (0.5 if recipe == "nvfp4" else 0.15)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(recipe, reentrant):
    model, x = mlp(recipe).insert(1, nn.Dropout(0.2)).extend(mlp(recipe)), normal(24, 32)

    def run(x):
        for part in (model[:4], model[4:]):
            x = checkpoint(part, x, use_reentrant=reentrant)
        return x

    assert_same(step(model, x, run), step(model, x))


@pytest.mark.parametrize(
    "recipe", ["blockfp8", pytest.param("mxfp8", marks=pytest.mark.exhaustive), "nvfp4"]
)
def test_one_compiled_graph_serves_every_token_count(recipe):
    layer, backend = mlp(recipe)[0], CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (96, 7):
        x = normal(3, tokens, 32)
        ours, eager = step(layer, x, compiled), step(layer, x)
        assert_same(ours[:3], eager[:3])
        torch.testing.assert_close(ours[3], eager[3])  # The bias's sums differ in their order.
        layer.weight.data.mul_(2)
    assert backend.frame_count == 1


@pytest.mark.parametrize(
    "backend",
    ["aot_eager", pytest.param("inductor", marks=[pytest.mark.exhaustive] * (not HAS_GPU))],
)
def test_compiled_experts_and_quantized_weights(backend):
    x, experts = normal(24, 32, dtype=torch.float32), normal(2, 32, 32, dtype=torch.float32)
    frozen, offsets = dualpath.quantize(normal(16, 32).detach(), dualpath.NVFP4()), ints([5, 24])

    def layers(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            hidden = dualpath.grouped_gemm(x, experts.mT, offsets, recipe="blockfp8")
            return dualpath.linear(hidden, frozen)

    results = layers(x), torch.compile(layers, fullgraph=True, backend=backend)(x)
    assert_same(*results)
    assert_same(*(torch.autograd.grad(y.sum(), (x, experts)) for y in results))


def test_an_exported_layer_still_trains():
    model, x = mlp("mxfp8"), normal(32, 32)
    exported = torch.export.export(model, (x,)).module()
    assert_same(step(exported, x), step(model, x))


@pytest.mark.offline
@pytest.mark.parametrize("backend", ["", pytest.param("aot_eager", marks=pytest.mark.exhaustive)])
def test_fsdp_and_tensor_parallelism(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("BACKEND", backend)
    run_ranks("tests.nn.parallel_cases", 2, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("tokens", [256, 37])
def test_a_replay_follows_new_weights_and_inputs(kernel_path, monkeypatch, recipe, tokens):
    monkeypatch.setattr(reuse, "_step_was_captured", False)
    model, x = mlp(recipe), normal(tokens, 32)
    inputs = x, *model.parameters()

    def run():
        out = model(x)
        return out.detach(), *torch.autograd.grad(out.float().square().sum(), inputs)

    run()
    torch.optim.SGD(model.parameters()).step()  # Eager calls now keep their copies.
    graph, results = capture(run)
    for _ in range(2):
        for tensor in inputs:
            tensor.data.normal_()
        torch.manual_seed(1)
        graph.replay()
        torch.manual_seed(1)
        assert_same(results, run())
    earlier = results[1].clone()
    graph.replay()
    assert torch.equal(results[1], earlier) == (recipe != "nvfp4")


@pytest.mark.gpu
def test_few_rows_are_captured_without_a_fill(kernel_path):
    x, weight = (
        normal(3, 256).detach(),
        dualpath.quantize(normal(64, 256).detach(), dualpath.NVFP4()),
    )
    graph, out = capture(lambda: dualpath.linear(x, weight))
    x.normal_()
    graph.replay()
    assert_same(out, dualpath.grouped_gemm(x, weight, ints([3])))


@pytest.mark.parametrize("shape", [(128,), (3, 128), (2, 150, 128)])
@pytest.mark.parametrize("op", ["linear", dualpath.linear])
def test_explain_describes_the_gemm_of_a_quantized_weight(monkeypatch, op, shape):
    x, weight, bias = (torch.ones(size).bfloat16() for size in (shape, (64, 128), (64,)))
    weight, calls = dualpath.quantize(weight, dualpath.MXFP8()), []
    with dispatch.watching(lambda op, args: calls.append((op, op.lower(args)))):
        dualpath.linear(x, weight, bias)
    monkeypatch.setenv("DUALPATH_ARCH", "sm_90")
    explanation = dualpath.explain(op, x, weight, bias=bias)
    assert (explanation.op, explanation.path) == ("grouped_gemm", "cute")
    assert [explanation] == [dispatch.explain_on(architectures.named("sm_90"), *x) for x in calls]


def test_explain_says_why_another_linear_has_no_single_kernel():
    x = torch.ones(32, 32).bfloat16()
    with pytest.raises(ValueError, match="linear is torch's own"):
        dualpath.explain(dualpath.linear, x, x)
    with pytest.raises(ValueError, match="with a recipe, linear is several ops"):
        dualpath.explain(dualpath.linear, x, x, recipe="mxfp8")
    with pytest.raises(ValueError, match=r"x has shape \(32, 8\) and weight has"):
        dualpath.explain(dualpath.linear, x[:, :8], dualpath.quantize(x, dualpath.MXFP8()))
