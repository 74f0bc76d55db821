"""grouped_gemm in CUDA graphs, on streams, at large sizes and under the sanitizer."""

import math

import pytest
import torch
from torch.utils import _pytree as pytree

import dualpath
from dualpath import MXFP8, NVFP4
from dualpath.ops.grouped_gemm.api import grouped_gemm_weight_gradient
from tests.support import DEVICE, assert_same, capture, ints, no_synchronisation, sanitize
from tests.support.gemm import SQUARES, Problem, assert_rounded
from tests.support.guarded_memory import guarded

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("weights", ["rows", MXFP8(), NVFP4(), SQUARES], ids=str)
def test_replay_follows_new_offsets(kernel_path, weights):
    problem = Problem.of([200, 150, 50], weights=weights, tail=0)
    offsets = problem.offsets
    graph, out = capture(lambda: problem.run(offsets))
    for problem.sizes in ([200, 150, 50], [0, 33, 64], [0, 0, 0], [399, 0, 1]):
        offsets.copy_(problem.offsets)
        out.fill_(math.nan)
        graph.replay()
        problem.verify(out)


def test_replay_of_the_weight_gradient(kernel_path):
    left, right = torch.randn(2, 400, 136, device=DEVICE).bfloat16()
    offsets = ints([200, 400])
    graph, out = capture(lambda: grouped_gemm_weight_gradient(left, right, offsets))
    for ends in ([0, 33], [390, 390]):
        offsets.copy_(ints(ends))
        graph.replay()
        assert_same(out, grouped_gemm_weight_gradient(left, right, offsets))


@pytest.mark.parametrize("weights", ["rows", NVFP4()], ids=str)
def test_two_streams_at_once(kernel_path, weights):
    problems = [Problem.of(sizes, 1024, 2048, weights) for sizes in ([900, 70, 1500], [7, 12] * 20)]
    expected, offsets = [p.run() for p in problems], [p.offsets for p in problems]
    streams, results = [torch.cuda.Stream() for _ in problems], []
    torch.cuda.synchronize()
    for _ in range(20):
        for problem, ends, stream in zip(problems, offsets, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(problem.run(ends))
    torch.cuda.synchronize()
    assert_same(results, expected * 20)


def test_nothing_synchronises(kernel_path):
    problem = Problem.of([200, 150])
    offsets, leaves = problem.offsets, [x.requires_grad_() for x in (problem.a, problem.b)]
    with no_synchronisation():
        gradients = torch.autograd.grad(problem.run(offsets).sum(), leaves)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.huge
@pytest.mark.usefixtures("gigabytes")
def test_offsets_past_2_to_the_31(kernel_path):
    """In `a`, the result and the weights, and in the weight gradient's operands."""
    rows, size = 2**21 + 300, 1024
    a = torch.empty(rows, size, dtype=torch.bfloat16, device=DEVICE).normal_()
    b = a.as_strided((2, size, size), (2**31 - size * size, 1, size), 8 * size)
    offsets = ints([rows - 200, rows])
    out = dualpath.grouped_gemm(a, b, offsets)
    alone = dualpath.grouped_gemm(a[-200:].clone(), b[1:].clone(), ints([200]))
    assert_same(out[-200:], alone)
    gradient = grouped_gemm_weight_gradient(a[:, :64], out[:, :64], offsets)
    assert_same(
        gradient[1:], grouped_gemm_weight_gradient(a[-200:, :64], alone[:, :64], ints([200]))
    )


def test_80000_groups(kernel_path):
    a, b = torch.randn(80000, 16, device=DEVICE), torch.randn(80000, 16, 8, device=DEVICE)
    a, b = a.round().bfloat16(), b.round().bfloat16()
    out = dualpath.grouped_gemm(a, b, ints(range(1, 80001)))
    assert_same(out.float(), (a.float()[..., None] * b.float()).sum(1))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("weights", ["rows", "columns", MXFP8(), NVFP4(), SQUARES], ids=str)
def test_nothing_is_read_outside_the_tensors(kernel_path, weights, at_end):
    """These extents leave some TMA boxes wholly out of bounds."""
    for sizes in ([3, 0, 4], [130, 0, 20]):
        problem = Problem.of(sizes, 32, 24, weights, tail=0)
        if weights == "rows":
            problem.b = guarded(problem.b.mT, at_end).mT
        else:
            problem.b = pytree.tree_map(lambda x: beside_a_gap(x, at_end), problem.b)
        problem.a = pytree.tree_map(lambda x: beside_a_gap(x, at_end), problem.a)
        offsets = guarded(problem.offsets, at_end)
        problem.verify(problem.run(offsets))
        if weights == "rows":
            gradient = grouped_gemm_weight_gradient(problem.a, problem.a, offsets)
            assert_rounded(gradient[0], problem.exact_a[: sizes[0]].T @ problem.exact_a[: sizes[0]])


def beside_a_gap(tensor, at_end):
    return guarded(tensor, at_end) if tensor.is_contiguous() else guarded(tensor.T, at_end).T


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.exhaustive
def test_sanitizer(kernel_path, tool):
    sanitize(tool, "grouped_gemm", kernel_path)
