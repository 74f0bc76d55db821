"""Compiled code quantizes a weight once for each optimizer step, as eager code does."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import dualpath
from dualpath.ops.recipes import opaque
from dualpath.runtime import torch_private
from dualpath.runtime.schema import Schema
from tests.support import HAS_GPU, assert_same, ints
from tests.support.recipes import normal
from tests.support.reuse import (
    Model,
    alive,
    count_copies,
    micro_batches,
    recording_copies,
    without_reuse,
)

pytestmark = pytest.mark.usefixtures("copies", "fresh_compiler")
case = pytest.param
slow = pytest.mark.exhaustive
slow_without_a_gpu = [slow] * (not HAS_GPU)


@pytest.fixture(autouse=True)
def _trace_afresh():
    """This cache's key leaves out what a composite op is made of."""
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def compiled(model, backend="aot_eager"):
    return torch.compile(model, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize(
    ("backend", "kind", "recipe", "checkpointed"),
    [
        case("inductor", "grouped", "blockfp8", False, marks=slow_without_a_gpu),
        case("aot_eager", "linear", "nvfp4", False),
        case("aot_eager", "grouped", "mxfp8", False),
        case("aot_eager", "linear", "blockfp8", True),
        case("aot_eager", "moe", "blockfp8", False),
        case("aot_eager", "moe", "nvfp4", True, marks=slow),
        case("eager", "linear", "blockfp8", False, marks=slow),
        case("inductor", "moe", "blockfp8", False, marks=slow),
        case("inductor", "linear", "mxfp8", True, marks=slow_without_a_gpu),
    ],
)
def test_once_for_each_step(backend, kind, recipe, checkpointed):
    model, counter = Model(kind, recipe, checkpointed), CompileCounterWithBackend(backend)
    counts = count_copies(model, compiled(model, counter))
    assert counts[1:] == [len(model.weights)] * 2 and counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", case("inductor", marks=slow)])
def test_every_change_of_the_weight_is_seen(backend):
    model = Model("grouped")
    run = compiled(model, backend)
    for options in ({"fused": True}, {"foreach": True}):
        assert count_copies(model, run, functools.partial(torch.optim.AdamW, **options))[-1] == 1

    def load():
        model.load_state_dict({name: x * 0.75 for name, x in model.state_dict().items()})

    assert count_copies(model, run, between=load)[-1] == 2


@pytest.mark.parametrize("backend", ["aot_eager", case("inductor", marks=slow)])
def test_a_weight_that_the_graph_itself_changes(backend):
    model = Model()

    def run(x):
        with torch.no_grad():
            model.weights[0].mul_(0.75)
        return model(x)

    count_copies(model, compiled(run, backend))


@pytest.mark.parametrize("backend", ["aot_eager", case("inductor", marks=slow)])
def test_eager_and_compiled_calls_share_a_copy(copies, backend):
    """The op gets a transposed view of this parameter, which Inductor makes by itself."""
    model, x = Model("grouped"), normal(8, 32)
    micro_batches(model, [x])
    torch.optim.SGD(model.parameters()).step()
    copies.clear()
    results = [micro_batches(run, [x]) for run in (compiled(model, backend), model)]
    assert len(copies) == 1
    assert_same(*results)


@pytest.mark.parametrize("backend", ["eager", case("aot_eager", marks=slow)])
def test_a_compiled_fused_step_drops_the_copy(backend):
    model, x = Model(), normal(8, 32)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    step = torch.compile(lambda: optimizer.step(), backend=backend)
    micro_batches(model, [x])
    for take_step in (optimizer.step, step, step, step):
        take_step()
        ours = micro_batches(model, [x])
        with without_reuse():
            assert_same(ours, micro_batches(model, [x]))


def test_nothing_is_kept_or_reused_in_inductors_pool(copies, monkeypatch):
    model, x = Model(), normal(8, 32)
    micro_batches(model, [x])
    torch.optim.SGD(model.parameters()).step()
    expected = micro_batches(model, [x, x])
    copies.clear()
    monkeypatch.setattr(torch_private, "is_in_inductor_pool", lambda _: True)
    assert_same(micro_batches(compiled(model), [x, x]), expected)
    assert len(copies) == 4 and not alive(copies)


@pytest.mark.parametrize("is_input_gradient", [False, True])
def test_the_op_has_the_shape_and_flops_of_its_gemm(is_input_gradient):
    a = dualpath.quantize(normal(8, 48 if is_input_gradient else 32).detach(), dualpath.BlockFP8())
    weight, function = normal(2, 48, 32).detach(), torch.ops.dualpath.recipe_weight_gemm.default
    gemm = a, weight, ints([3, 8]), None, torch.float16, "blockfp8", is_input_gradient
    values = tuple(Schema(opaque.WeightGemm).flatten(opaque.WeightGemm(*gemm)))
    torch.library.opcheck(function, values, test_utils=["test_faketensor"])
    with FlopCounterMode(display=False) as counter:
        function(*values)
    assert counter.get_total_flops() == 2 * 8 * 48 * 32


def test_an_exported_program_holds_no_copy(copies):
    model, x = Model(), normal(8, 32)
    micro_batches(model, [x])
    torch.optim.SGD(model.parameters()).step()
    micro_batches(model, [x])
    program = torch.export.export(model, (x,)).run_decompositions()
    assert "recipe_weight_gemm" not in program.graph_module.code
    exported = program.module()
    for parameter in {*model.parameters(), *exported.parameters()}:
        parameter.data.fill_(0.5)
    with torch.no_grad():
        assert_same(exported(x), model(x))


@pytest.mark.gpu
def test_reduce_overhead_keeps_no_copy():
    model, x = Model(), normal(64, 32)
    run = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    optimizer = torch.optim.SGD(model.parameters(), 2**-9)
    micro_batches(model, [x])  # `.grad` then lies outside the graphs' pool.
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        expected = micro_batches(model, [x])  # This leaves a copy that a graph must not take.
        for _ in range(2):
            torch.compiler.cudagraph_mark_step_begin()
            with recording_copies() as made:
                assert_same(micro_batches(run, [x]), expected)
            assert not alive(made)
    assert not made, "the last micro-batch was not a replay"
