"""Expert parallelism on several processes, against one process and the FP64 oracle.

The functions that take a group run on each of its ranks. With a GPU, all ranks share it.
"""

import functools
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import dualpath
from dualpath import MXFP4, NVFP4, BlockFP8, distributed
from dualpath.distributed import routes
from dualpath.distributed.experts import MoeOptions
from tests.support import DEVICE, assert_same, ints
from tests.support.moe import DIFFERENTIABLE, GPT_OSS, Layer, assert_near

BY_TOKEN = ("x", "expert_ids", "expert_weights")
EXPERTS = 12
UNEVEN = [9, 0, 21, 1]


def own_part(group, name, whole, counts):
    parts = whole.split(counts) if name in BY_TOKEN else whole.chunk(group.size())
    return parts[group.rank()]


def own_arguments(group, layer, counts):
    plain = {name: x for name, x in layer.given.items() if torch.is_tensor(x)}
    return {name: own_part(group, name, x, counts) for name, x in plain.items()} | layer.options


def gathered(group, part):
    parts = [None] * group.size()
    dist.all_gather_object(parts, part.detach().cpu(), group)
    return torch.cat(parts).to(DEVICE)


def on_ranks(group, given, dout, names=DIFFERENTIABLE, function=distributed.moe, **options):
    """The results of all ranks, joined."""
    plain = [name for name in names if torch.is_tensor(given.get(name))]
    leaves = {name: given[name].detach().requires_grad_() for name in plain}
    out = function(**given | leaves, group=group, **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), dout)
    joined = {name: gathered(group, x) for name, x in zip(leaves, gradients, strict=True)}
    return gathered(group, out), joined


def check(group, padded, counts=UNEVEN, names=DIFFERENTIABLE, fmt=None, top_k=3, **options):
    counts = counts[: group.size()]
    layer = Layer.of(sum(counts), top_k, EXPERTS, **{"hidden": 48, "inner": 16} | options)
    given, dout = own_arguments(group, layer, counts), layer.upstream()
    for name in ("up", "down") if fmt else ():
        # Each rank quantizes its own experts, and one process gets the values of them all.
        given[name] = dualpath.quantize(given[name], fmt)
        exact = dualpath.dequantize(given[name], torch.float32)
        layer.given[name] = gathered(group, exact).to(dout.dtype)
    bound = {"max_tokens": max(counts) + 2} if padded else {}
    run = functools.partial(on_ranks, group, given, own_part(group, "x", dout, counts), names)
    out, gradients = results = run(**bound)
    assert_same(run(**bound), results)
    if group.rank() == 0:
        layer.verify(out)
        layer.verify_gradients(gradients, dout)
        assert_near(out, layer.run().double(), out.dtype, "out against one process")


CASES = {
    "invalid and repeated ids": dict(),
    "even": dict(counts=[8] * 4, ids="uniform", id_dtype=torch.int32, dtype=torch.float16),
    "all to one rank": dict(ids="one"),
    "no real id": dict(ids="none"),
    "no tokens anywhere": dict(counts=[0] * 4),
    "one choice": dict(top_k=1, ids="skewed", weights="columns"),
    "biases and options": dict(**GPT_OSS, weight_dtype=torch.bfloat16),
    "only the experts train": dict(names=("up", "down")),
    "only the router trains": dict(names=("expert_weights",)),
    "mxfp4": dict(fmt=MXFP4(), hidden=64, inner=32, **GPT_OSS),
    "nvfp4": dict(fmt=NVFP4(), hidden=64, inner=32),
    "blockfp8": dict(fmt=BlockFP8((128, 128)), hidden=128, inner=128),
}
forms = pytest.mark.parametrize("padded", [False, True], ids=["exact", "padded"])


@forms
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", CASES)
def test_the_reference_on_ranks_equals_one_process(ranks, name, size, padded):
    ranks.run(size, check, padded, **CASES[name], path="reference")


@pytest.mark.parametrize(
    ("name", "padded"),
    [
        ("invalid and repeated ids", False),
        pytest.param("biases and options", True, marks=pytest.mark.exhaustive),
        pytest.param("all to one rank", False, marks=pytest.mark.exhaustive),
        pytest.param("mxfp4", False, marks=pytest.mark.exhaustive),
    ],
)
def test_kernels_on_ranks_equal_one_process(ranks, kernel_path, name, padded):
    ranks.run(2, check, padded, **CASES[name], path=kernel_path)


@forms
@pytest.mark.parametrize("size", [1, 3])
def test_any_number_of_ranks(ranks, size, padded):
    ranks.run(size, check, padded)


def _with_recipe(group, padded):
    """An expert gets the same rows in the same order, so it quantizes them as one process does."""
    layer, counts = Layer.of(30, 3, 4, 64, 32, recipe="mxfp8"), [21, 9]
    layer.given |= {name: layer.given[name].float() for name in ("up", "down")}
    dout, given = layer.upstream(), own_arguments(group, layer, counts)
    bound = {"max_tokens": 21} if padded else {}
    out, gradients = on_ranks(group, given, own_part(group, "x", dout, counts), **bound)
    alone, expected = layer.gradients(dout)
    assert_near(out, alone.double(), dout.dtype, "out")
    for name, gradient in gradients.items():
        assert gradient.dtype == given[name].dtype
        assert_near(gradient, expected[name].double(), dout.dtype, name)


@forms
def test_a_recipe_with_fp32_weights(ranks, padded):
    ranks.run(2, _with_recipe, padded)


def _rows_that_arrive(group):
    """Each rank has three experts. The ids far out of range would wrap around in 32 bits."""
    ids = ints([[0, 1, 2], [5, 3, 11], [-1, 12, 2**32], [9, 9, -(2**32)]], torch.int64)
    layer = Layer.of(4, 3, EXPERTS, 48, 16, ids=ids)
    given = own_arguments(group, layer, [4, 0, 0, 0])
    with mock.patch("dualpath.ops.moe.api.moe", wraps=dualpath.moe) as local:
        out = distributed.moe(**given)
    assert_same(local.call_args.args[0], layer.given["x"][[[0], [1], [], [1, 3]][group.rank()]])
    layer.verify(gathered(group, out))


def test_a_token_goes_once_to_each_rank_that_needs_it(ranks):
    ranks.run(4, _rows_that_arrive)


def _sums(group):
    """BF16 can't hold 256 + 1, so adding in BF16 would lose every small term."""
    term = torch.full((1, 8), 1 if group.rank() else 256, dtype=torch.bfloat16, device=DEVICE)
    for route in (routes.Exact(ints([[0, 1, 2]]), {}, group), routes.Padded(1, 1, group)):
        x = term.clone().requires_grad_()
        assert (route.combine(term.expand(3, 8)) == 258).all()
        copies, _ = route.dispatch(x, term.float())
        assert (torch.autograd.grad(copies, x, term.expand(3, 8))[0] == 258).all()


def test_the_ranks_terms_are_added_in_fp32(ranks):
    ranks.run(3, _sums)


def _out_and_autocast(group, padded):
    given = own_arguments(group, Layer.of(14, 3, EXPERTS, 48, 16), [9, 5])
    run = functools.partial(distributed.moe, group=group, max_tokens=9 if padded else None)
    expected, buffer = run(**given), torch.empty_like(given["x"])
    assert run(**given, out=buffer) is buffer
    assert_same(buffer, expected)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same(run(**given | {x: given[x].float() for x in ("x", "up")}), expected)


@forms
def test_out_and_autocast(ranks, padded):
    ranks.run(2, _out_and_autocast, padded)


def _wrapped(group, how, padded):
    def checkpointed(x, **given):
        return checkpoint(distributed.moe, x, use_reentrant=False, **given)

    torch.compiler.reset()
    function = checkpointed
    if how != "checkpoint":
        function = torch.compile(distributed.moe, fullgraph=padded, dynamic=True, backend=how)
    for counts in ([9, 5], [7, 10]):
        counts = counts[: group.size()]
        layer = Layer.of(sum(counts), 3, EXPERTS, 48, 16)
        dout = own_part(group, "x", layer.upstream(), counts)
        run = functools.partial(on_ranks, group, own_arguments(group, layer, counts), dout)
        bound = {"max_tokens": 11} if padded else {}
        assert_same(run(function=function, **bound), run(**bound))


@pytest.mark.parametrize(
    ("how", "size", "padded"),
    [
        ("checkpoint", 2, False),
        ("aot_eager", 1, True),
        pytest.param("aot_eager", 2, False, marks=pytest.mark.exhaustive),
        pytest.param("inductor", 2, True, marks=pytest.mark.exhaustive),
    ],
)
def test_under_checkpointing_and_compiled(ranks, how, size, padded):
    ranks.run(size, _wrapped, how, padded)


def _keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}


def test_every_keyword_of_the_local_layer_is_taken():
    assert _keywords(dualpath.moe) <= _keywords(distributed.moe) | MoeOptions.__annotations__.keys()


def _without_values(group):
    """On the meta device, a host read would raise."""
    given = own_arguments(group, Layer.of(9, 3, EXPERTS, 48, 16), [9])
    given = {name: x.to("meta").requires_grad_(x.is_floating_point()) for name, x in given.items()}
    distributed.moe(**given, group=group, max_tokens=10).sum().backward()
    assert given["expert_weights"].grad.shape == (9, 3)


def test_with_max_tokens_nothing_is_read_on_the_host(ranks):
    ranks.run(1, _without_values)


def _disagreements(group):
    given, second = own_arguments(group, Layer.of(8, 3, EXPERTS, 48, 16), [4, 4]), group.rank()
    for changed, message in [
        ({x: given[x][: 6 - second] for x in ("up", "down")}, "experts is 6 on .* 5 on its rank 1"),
        ({x: given[x][:, second:] for x in BY_TOKEN[1:]}, "expert_ids' width is 3 on"),
        ({"x": given["x"].clone().requires_grad_(second == 0)}, "needs a gradient is True on"),
        ({"up": given["up"].clone().requires_grad_(second == 1)}, "any argument needs a gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            distributed.moe(**given | changed, group=group)
    with dualpath.cross_check(), pytest.raises(ValueError, match="max_tokens is 4 on the group's"):
        distributed.moe(**given, group=group, max_tokens=4 + second)


def test_every_rank_names_what_they_disagree_on(ranks):
    ranks.run(2, _disagreements)


def _refusals(group):
    """None of these may send anything, so one rank makes them alone."""
    if group.rank() > 0:
        return
    given = own_arguments(group, Layer.of(8, 3, EXPERTS, 48, 16), [4, 4])
    for changed, error, message in [
        ({"max_tokens": 3}, ValueError, "max_tokens is 3, but x has 4"),
        ({"max_tokens": 4.0}, TypeError, "max_tokens is a float"),
        ({"expert_ids": given["expert_weights"]}, TypeError, "expert_ids has dtype torch.float32"),
        ({"up": given["up"].mT}, ValueError, r"up has shape \(6, 48, 32\)"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"limits": 3.0}, TypeError, "unexpected keyword argument 'limits'"),
    ]:
        with pytest.raises(error, match=message):
            distributed.moe(**given | changed, group=group)


def test_bad_arguments_are_named_before_anything_is_sent(ranks):
    ranks.run(2, _refusals)
