"""A capture of a CUDA graph reuses the copies that it made itself, and no others."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

import dualpath
from dualpath.runtime import captures, torch_private
from tests.support import assert_same
from tests.support.recipes import normal
from tests.support.reuse import Model, alive, micro_batches, without_reuse

_numbers = itertools.count()


@contextlib.contextmanager
def pretended_capture(is_identified=True):
    """The work still runs at once. Its stream is that of eager work, so only the number differs."""
    queue = captures.Queue(0, next(_numbers)) if is_identified else None
    with (
        mock.patch.object(captures, "queue_of", lambda _: queue),
        mock.patch.object(torch_private, "is_captured", lambda _: True),
    ):
        yield


def warmed_up(kind="linear", tokens=8):
    """A model after two steps, its optimizer, and three micro-batches."""
    model, inputs = Model(kind), [normal(tokens, 32).detach() for _ in range(3)]
    optimizer = torch.optim.SGD(model.parameters(), 2**-12)
    for _ in range(2):
        micro_batches(model, inputs[:1])
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return model, optimizer, inputs


def assert_fresh(results, model, inputs):
    with without_reuse():
        assert_same(results, micro_batches(model, inputs))


@pytest.mark.parametrize("kind", ["linear", "grouped", "moe"])
def test_a_copy_serves_only_the_capture_that_made_it(copies, kind):
    model, _, inputs = warmed_up(kind)
    eager = contextlib.nullcontext
    for place in (eager, pretended_capture, pretended_capture, eager):
        for weight in model.weights:
            weight.data.mul_(0.75)
        copies.clear()
        with place():
            results = micro_batches(model, inputs)
        assert len(copies) == len(model.weights)
        assert_fresh(results, model, inputs)


def test_a_captured_step_drops_the_copy_and_ends_eager_reuse(copies):
    model, optimizer, inputs = warmed_up()
    with pretended_capture():
        for _ in range(2):
            copies.clear()
            results = micro_batches(model, inputs)
            assert len(copies) == 1
            assert_fresh(results, model, inputs)
            optimizer.step()
            assert not alive(copies)
    copies.clear()
    micro_batches(model, inputs)
    assert len(copies) == 6 and not alive(copies)


def test_a_backward_pass_that_is_captured_apart_quantizes_again(copies):
    model, _, inputs = warmed_up()
    copies.clear()
    with pretended_capture():
        out = model(inputs[0].requires_grad_())
    with pretended_capture():
        out.sum().backward()
    assert [fmt.rowwise for fmt, _ in copies] == [True, False]


def test_a_capture_without_a_number_keeps_nothing(copies):
    model, _, inputs = warmed_up()
    micro_batches(model, inputs)
    copies.clear()
    with pretended_capture(is_identified=False):
        micro_batches(model, inputs)
    assert len(copies) == 6 and not alive(copies)


def test_debug_mode_reads_no_copy_during_a_capture(copies):
    model, _, inputs = warmed_up()
    copies.clear()
    with pretended_capture(), dualpath.cross_check():
        micro_batches(model, inputs)
    assert len(copies) == 1


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@pytest.mark.gpu
def test_each_capture_has_a_number_of_its_own():
    x = normal(8).detach()

    def queues():
        return captures.queue_of(x), captures.queue_of(x + 1)

    (first, again), (second, _) = (captured(queues)[1] for _ in range(2))
    assert first == again and first.stream == second.stream
    assert len({first.capture, second.capture, None}) == 3
    with torch.cuda.stream(torch.cuda.Stream()):
        assert captures.queue_of(x) == captures.Queue(torch.cuda.current_stream().cuda_stream)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["linear", "moe"])
def test_each_graph_quantizes_once_and_follows_new_weights(copies, kind):
    model, _, inputs = warmed_up(kind, 64)
    micro_batches(model, inputs)  # This leaves a copy that no graph may take.
    copies.clear()
    graphs = [captured(lambda: micro_batches(model, inputs)) for _ in range(2)]
    assert len(copies) == 2 * len(model.weights)
    for graph, results in reversed(graphs):
        for weight in model.weights:
            weight.data.mul_(0.75)
        graph.replay()
        assert_fresh(results, model, inputs)
    assert_fresh(micro_batches(model, inputs), model, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_graph_of_two_whole_steps(copies, fresh_compiler, is_compiled):
    model, optimizer, inputs = warmed_up(tokens=64)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    (weight,) = model.weights

    def steps():
        results = []
        for _ in range(2):
            results += micro_batches(run, inputs)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return [*results, weight.detach().clone()]

    steps()
    start = weight.detach().clone()
    with without_reuse():
        expected = [steps(), steps()]
    weight.data.copy_(start)
    copies.clear()
    graph, results = captured(steps)
    assert len(copies) == 2
    for each in expected:
        graph.replay()
        assert_same(results, each)
