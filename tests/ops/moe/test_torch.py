"""moe's errors and fast paths, and its life under autograd and torch's tracing."""

import dataclasses

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dualpath
from dualpath import MXFP4, NVFP4
from dualpath.ops.moe.api import moe_backward
from dualpath.specs.grouped_gemm import MAX_EXTENT
from examples import expert_layer
from tests.support import DEVICE, HAS_GPU, assert_same, ints, opcheck, slow_on_cpu
from tests.support.moe import GPT_OSS, Layer

BF16 = torch.bfloat16

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def small(tokens=6, **options):
    return Layer.of(tokens, 2, 3, 64, 32, **{"biases": BF16} | options)


def backward_arguments(layer):
    ids, up = layer.given["expert_ids"], layer.given["up"]
    saved = {"dout": layer.upstream(), "preactivation": up.new_ones(ids.numel(), up.shape[1])}
    return layer.given | layer.options | saved


def quantized(weights, fmt=None, **fields):
    with dualpath.force("reference"):
        return dataclasses.replace(dualpath.quantize(weights, fmt or MXFP4()), **fields)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x.float(), TypeError, "x has dtype torch.float32"),
        ("x", lambda x: x[None], ValueError, r"must be \(tokens, hidden size\)"),
        ("x", lambda x: x[:, :32], ValueError, "up has shape .* H = 32"),
        ("x", lambda x: x.tolist(), TypeError, "x is a list"),
        ("up", lambda x: x.half(), TypeError, "up has dtype torch.float16.*like x"),
        ("up", lambda x: x[0], ValueError, "a matrix for each expert"),
        ("up", lambda x: x[:, :63], ValueError, r"must be \(E, 2I, H\)"),
        ("up", lambda x: x[:, :0], ValueError, "neither I nor H is 0"),
        ("up", lambda x: x[:, :32].mT, ValueError, "pass up.mT"),
        ("up", lambda x: x.to("meta"), ValueError, "up is on meta"),
        ("up", lambda x: quantized(x, rowwise_data=None), ValueError, "up.*rowwise"),
        ("up", lambda x: quantized(x, NVFP4(), rowwise_amax=None), TypeError, "up.rowwise_amax"),
        ("down", lambda x: x.mT, ValueError, r"\(E, H, I\) = \(3, 64, 32\).*pass down.mT"),
        ("down", lambda x: x[:2], ValueError, r"down has shape \(2, 64, 32\)"),
        ("down", lambda x: quantized(x.mT), ValueError, r"down has shape \(3, 32, 64\)"),
        ("expert_ids", lambda x: x.float(), TypeError, "expert_ids has dtype torch.float32"),
        ("expert_ids", lambda x: x[:5], ValueError, "a row for each token"),
        ("expert_ids", lambda x: x[:, 0], ValueError, r"must be \(6, top k\)"),
        ("expert_weights", lambda x: x.double(), TypeError, "expert_weights has dtype"),
        ("expert_weights", lambda x: x[:, :1], ValueError, "that of expert_ids"),
        ("up_bias", lambda x: x[0], ValueError, r"up_bias has shape \(64,\)"),
        ("down_bias", lambda x: x.long(), TypeError, "down_bias has dtype torch.int64"),
        ("activation", lambda _: "gelu", ValueError, "activation is 'gelu'.*swiglu"),
        ("activation", lambda _: torch.nn.SiLU(), (TypeError, ValueError), "activation is"),
        ("interleave", lambda _: 5, ValueError, "interleave is 5"),
        ("limit", lambda _: 7.0, TypeError, "swiglu has no parameter limit"),
        ("gate_first", lambda _: True, TypeError, "gate_first"),
        ("out", lambda _: torch.ones(6, 64, device=DEVICE), TypeError, "out has dtype"),
        ("out", lambda _: small(5).given["x"], ValueError, "that of x"),
        ("out", lambda _: small(1).given["x"].expand(6, -1), ValueError, "out"),
    ],
)
def test_bad_arguments(name, change, error, message):
    layer = small()
    with pytest.raises(error, match=message):
        layer.run(**{name: change(layer.given.get(name))})


def test_too_many_choices_are_refused_at_once():
    given = {name: x.to("meta") for name, x in small(1).given.items()}
    for name in ("x", "expert_ids", "expert_weights"):
        given[name] = given[name].expand(MAX_EXTENT // 2 + 1, -1)
    with pytest.raises(ValueError, match=f"the most is {MAX_EXTENT}"):
        dualpath.moe(**given)


def test_debug_mode_names_unequal_groups_of_weights():
    layer = small()
    with dualpath.force("reference"):
        up = dualpath.quantize(layer.given["up"].flatten(0, 1), NVFP4(), group_sizes=ints([64] * 3))
    up.group_sizes.copy_(ints([60, 68, 64]))
    with dualpath.cross_check(), pytest.raises(ValueError, match=r"up.group_sizes.*must be 64"):
        layer.run(up=up)


def test_gradients_that_it_cannot_give_are_refused():
    layer = small()
    leaves = layer.leaves()
    with pytest.raises((ValueError, dualpath.UnsupportedError), match="out= records no gradient"):
        layer.run(**leaves, out=torch.empty_like(layer.given["x"]))
    with pytest.raises(dualpath.UnsupportedError, match="quantize"):
        layer.run(x=leaves["x"], up=dualpath.quantize(leaves["up"], MXFP4())).sum().backward()
    (dx,) = torch.autograd.grad(layer.run(**leaves).sum(), leaves["x"], create_graph=True)
    with pytest.raises(NotImplementedError, match="moe"):
        dx.sum().backward()


@pytest.mark.parametrize("tokens", [1, 500])
@pytest.mark.parametrize(
    ("hidden", "inner", "weights", "options"),
    [
        (2880, 2880, "columns", GPT_OSS),
        (2880, 2880, MXFP4(), GPT_OSS),
        (176, 88, "rows", {}),
        (88, 176, "rows", {"interleave": 1}),
    ],
    ids=str,
)
def test_these_widths_take_the_fast_path(pretend, tokens, hidden, inner, weights, options):
    plain, options = isinstance(weights, str), dict(options)
    given = Layer.of(tokens, 2, 1, 32, 32, biases=options.pop("biases", None)).given
    for name, shape in (("up", (1, 2 * inner, hidden)), ("down", (1, hidden, inner))):
        matrices = torch.empty(shape, dtype=BF16, device="meta")
        matrices = matrices.mT.contiguous().mT if weights == "columns" else matrices
        given[name] = matrices if plain else dualpath.quantize(matrices, weights)
        given |= {f"{name}_bias": matrices.new_empty(shape[:2])} if f"{name}_bias" in given else {}
    given |= {name: given[name].to("meta") for name in ("expert_ids", "expert_weights")}
    x = given["x"] = torch.empty(tokens, hidden, dtype=BF16, device="meta")
    pretend("sm_90")
    assert dualpath.explain(dualpath.moe, **given, **options).path == "cute"
    if plain:
        saved = {"dout": x, "preactivation": x.new_empty(2 * tokens, 2 * inner)}
        assert dualpath.explain(moe_backward, **given, **options, **saved).path == "cute"


def test_the_backward_pass_keeps_only_the_preactivation():
    layer, saved = small(20), []
    leaves = layer.leaves()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        layer.run(**leaves)
    given = {x.data_ptr() for x in layer.given.values()}
    assert [(x.shape, x.dtype) for x in saved if x.data_ptr() not in given] == [((40, 64), BF16)]


@pytest.mark.parametrize("trains", [False, True])
def test_only_what_autograd_needs_is_computed(trains):
    layer, calls = small(), []
    with dualpath.dispatch.watching(lambda op, args: calls.append(args)):
        out = layer.run(**layer.leaves(["down"] * trains))
        if trains:
            out.sum().backward()
    assert calls[0].keeps_preactivation == trains
    assert [(x.dx, x.dup, x.ddown, x.dbiases) for x in calls[1:]] == [(0, 0, 1, 0)] * trains


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    layer = small()
    dout, leaves = layer.upstream(), layer.leaves()

    def run(*values):
        return layer.run(**dict(zip(leaves, values, strict=True)))

    checkpoint(run, *leaves.values(), use_reentrant=reentrant).backward(dout)
    assert_same({name: x.grad for name, x in leaves.items()}, layer.gradients(dout)[1])


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_autocast_takes_fp32_parameters_and_gives_them_fp32_gradients(compiled):
    layer = small(biases=torch.float32)
    dout = layer.upstream()
    masters = {name: x.detach().float().requires_grad_() for name, x in layer.leaves().items()}
    run = torch.compile(layer.run, fullgraph=True, backend="aot_eager") if compiled else layer.run
    with torch.autocast(DEVICE.type, BF16):
        out = run(**masters)
    out.backward(dout)
    expected, gradients = layer.gradients(dout)
    assert_same(out, expected)
    assert_same(
        {k: x.grad for k, x in masters.items()}, {k: x.float() for k, x in gradients.items()}
    )


def test_flops_are_those_of_its_matmuls():
    layer = small(ids="uniform")
    with FlopCounterMode(display=False) as counter:
        out = layer.run(**layer.leaves())
        assert counter.get_total_flops() == 6 * 12 * 64 * 32
        out.sum().backward()
    assert counter.get_total_flops() == 18 * 12 * 64 * 32


@pytest.mark.parametrize("path", ["cute", slow_on_cpu("triton"), "reference"], indirect=True)
def test_opcheck(path):
    layer = small(3, ids="uniform", **GPT_OSS)
    given = layer.given | layer.options
    opcheck("moe", path, **given | layer.leaves())
    opcheck("moe", path, **given, out=torch.empty_like(given["x"]))
    opcheck("moe_backward", path, **backward_arguments(layer))


@pytest.mark.parametrize("weights", ["rows", slow_on_cpu(MXFP4())], ids=str)
def test_one_dynamic_graph_serves_every_size_and_routing(weights):
    def block(given):
        return dualpath.moe(**given, activation="clamped_swiglu", interleave=1) * 2

    # Inductor would need a C++ compiler for CPU tensors.
    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled, counts = torch.compile(block, fullgraph=True, dynamic=True, backend=counter), set()
    for tokens, ids in ((5, "mixed"), (150, "skewed"), (41, "one")):
        layer = small(tokens, weights=weights, ids=ids)
        leaves = layer.leaves()
        results = [function(layer.given | leaves) for function in (compiled, block)]
        assert_same(*((y, torch.autograd.grad(y, list(leaves.values()), y)) for y in results))
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_a_compiled_call_writes_to_out():
    layer = small()
    out = torch.zeros_like(layer.given["x"])
    torch.compile(layer.run, fullgraph=True, backend="aot_eager")(out=out)
    assert_same(out, layer.run())


def test_meta_tensors():
    out = dualpath.moe(**{name: x.to("meta") for name, x in small().given.items()})
    assert (out.shape, out.is_meta) == ((6, 64), True)


def test_the_example():
    """Only a few roundings to BF16 part the layer from FP32 on the same weights."""
    assert all(error < 0.006 for error in expert_layer.main())
