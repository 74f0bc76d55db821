"""A weight is quantized once for each optimizer step, and its copy never goes stale."""

import functools
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dualpath
from tests.support import DEVICE, assert_same, capture, ints
from tests.support.moe import Layer
from tests.support.recipes import RECIPES, fix_random_state, normal


def trained(make=torch.optim.SGD, recipe="mxfp8", **options):
    """A layer and its optimizer, after one step."""
    layer = dualpath.nn.Linear(32, 32, False, DEVICE, torch.bfloat16, recipe=recipe)
    optimizer = make(layer.parameters(), lr=0.1, **options)
    micro_batch(layer)
    optimizer.step()
    optimizer.zero_grad()
    return layer, optimizer


def micro_batch(layer):
    layer(normal(8, 32)).sum().backward()


def assert_fresh(layer):
    x = normal(8, 32)
    results = layer(x), dualpath.linear(x, layer.weight.detach().clone(), recipe=layer.recipe)
    assert_same(*results)
    assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_once_for_each_step(copies, monkeypatch, recipe, set_to_none):
    fix_random_state(monkeypatch)
    layer, optimizer = trained(recipe=recipe)
    for _ in range(2):
        copies.clear()
        for _ in range(3):
            micro_batch(layer)
        assert len(copies) == 1
        assert_fresh(layer)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        assert copies[0][1]() is None


@pytest.mark.parametrize("way", ["autocast", "checkpoint", "experts"])
def test_once_for_each_step_however_it_is_called(copies, way):
    weight, offsets = torch.nn.Parameter(normal(2, 32, 32, dtype=torch.float32)), ints([3, 8])
    if way != "experts":
        weight = torch.nn.Parameter(weight[0].detach().clone())

    def layer(x):
        if way == "experts":
            return dualpath.grouped_gemm(x, weight.mT, offsets, recipe="blockfp8")
        linear = functools.partial(dualpath.linear, recipe="blockfp8")
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=way == "autocast"):
            if way == "checkpoint":
                return checkpoint(linear, x, weight, use_reentrant=False)
            return linear(x.float(), weight)

    micro_batch(layer)
    torch.optim.SGD([weight]).step()
    copies.clear()
    for _ in range(3):
        micro_batch(layer)
    assert len(copies) == 1


def test_an_expert_layer_quantizes_each_weight_once(copies):
    layer = Layer.of(tokens=6, hidden=32, inner=16, ids="uniform", recipe="blockfp8")
    leaves = layer.leaves()
    optimizer = torch.optim.SGD(leaves.values())
    for _ in range(2):
        copies.clear()
        for _ in range(2):
            layer.run(**leaves).sum().backward()
        optimizer.step()
    assert len(copies) == 2


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_every_kind_of_step_drops_the_copy(copies, options):
    layer, optimizer = trained(torch.optim.AdamW, **options)
    micro_batch(layer)
    optimizer.step()  # The gradient is left, as if more were to be accumulated.
    assert_fresh(layer)


def test_a_step_may_move_the_weights_before_its_closure(copies):
    layer, optimizer = trained()
    micro_batch(layer)

    def closure():
        micro_batch(layer)
        _through_data(layer)
        assert_fresh(layer)

    optimizer.step(closure)


def test_a_fused_step_under_a_dispatch_mode_drops_the_copy(copies):
    layer, optimizer = trained(torch.optim.AdamW, fused=True)
    micro_batch(layer)
    with FlopCounterMode(display=False):
        optimizer.step()
    assert_fresh(layer)


def _load(layer):
    layer.load_state_dict({"weight": normal(32, 32)})


def _in_place(layer):
    with torch.no_grad():
        layer.weight[3].mul_(2)


def _replace(layer):
    layer.weight.data = normal(32, 32).detach()


def _switch(layer):
    layer.recipe = "blockfp8"


def _through_data(layer):
    layer.weight.data.mul_(3)


@pytest.mark.parametrize("change", [_load, _in_place, _replace, _switch])
def test_a_change_between_micro_batches_is_seen(copies, change):
    layer, _ = trained()
    micro_batch(layer)
    change(layer)
    assert_fresh(layer)


@pytest.mark.parametrize("moment", ["after a step", "after a forward", "after zero_grad"])
def test_a_write_through_data_is_seen_outside_accumulation(copies, moment):
    layer, optimizer = trained()
    if moment == "after a forward":
        pending = layer(normal(8, 32))  # noqa: F841
    if moment == "after zero_grad":
        micro_batch(layer)
        optimizer.zero_grad()
    _through_data(layer)
    assert_fresh(layer)


def test_a_hand_written_update_through_data_is_seen(copies):
    layer = dualpath.nn.Linear(32, 32, False, DEVICE, torch.bfloat16, recipe="mxfp8")
    for _ in range(3):
        micro_batch(layer)
        layer.weight.data -= 0.1 * layer.weight.grad.data
        layer.weight.grad.data.zero_()
        assert_fresh(layer)


def test_evaluating_swapped_in_weights_between_micro_batches(copies):
    layer, x = trained()[0], normal(8, 32)
    micro_batch(layer)
    _through_data(layer)
    with torch.no_grad():
        assert_same(layer(x), dualpath.linear(x, layer.weight.clone(), recipe="mxfp8"))


def test_debug_mode_finds_the_write_that_no_version_shows(copies):
    layer, _ = trained()
    micro_batch(layer)
    with dualpath.cross_check():
        layer(normal(8, 32))
        _through_data(layer)
        with pytest.raises(dualpath.CrossCheckError, match=r"\.data"):
            layer(normal(8, 32))


def test_the_copy_goes_with_its_weight(copies):
    layer = trained()[0]
    micro_batch(layer)
    assert copies[-1][1]() is not None
    del layer
    gc.collect()
    assert copies[-1][1]() is None


@pytest.mark.exhaustive
def test_a_compiled_step_is_seen_and_compiles_once(copies):
    from torch._dynamo.testing import CompileCounterWithBackend

    layer, optimizer = trained()
    backend = CompileCounterWithBackend("aot_eager")
    step = torch.compile(lambda: optimizer.step(), backend=backend)
    for _ in range(3):
        micro_batch(layer)
        step()
        assert_fresh(layer)
    assert backend.frame_count == 1


@pytest.mark.gpu
def test_a_captured_step_ends_all_reuse(copies):
    layer, optimizer = trained()
    micro_batch(layer)
    graph, _ = capture(optimizer.step)
    for _ in range(2):
        micro_batch(layer)
        graph.replay()
        assert_fresh(layer)
