"""Hopper's fusion for an expert layer's hidden rows in BlockFP8."""

import dataclasses
import math
import random

import pytest
import torch

import dualpath
from dualpath.cute_kernels.grouped_gemm.sm90 import launch_gate
from dualpath.errors import BuildError
from dualpath.ops.recipes import gated_gemm
from dualpath.runtime import architectures, plans
from dualpath.specs.activations import GATED_KINDS
from tests.emulator.cases import against_reference
from tests.emulator.emulation import emulated
from tests.support import DEVICE, HAS_GPU, assert_same, offline
from tests.support.gated_gemm import CASES, apart, arguments, as_bytes, check, check_case
from tests.support.moe import Layer


@pytest.fixture
def hopper():
    """Without a GPU, it is emulated."""
    if not HAS_GPU:
        with emulated("sm_90"):
            yield
    elif architectures.of(DEVICE).family is architectures.HOPPER:
        yield
    else:
        pytest.skip("the fusion is for Hopper")


def replace_run(monkeypatch, wrap):
    kernel = gated_gemm._GATE
    monkeypatch.setattr(gated_gemm, "_GATE", dataclasses.replace(kernel, run=wrap(kernel.run)))
    plans.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_bytes_are_those_of_the_ops(hopper, allocations, name):
    check_case(name)


@pytest.mark.gpu
@pytest.mark.parametrize("inner", [128, 768])
def test_many_tiles_on_every_multiprocessor(hopper, inner):
    rng = random.Random(inner)
    for hidden in (16, 128, 1040):
        sizes = [rng.choice((0, 1, rng.randrange(2500))) for _ in range(70)]
        check(arguments(sizes, hidden, inner, top_k=8))


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", GATED_KINDS)
def test_every_activation(hopper, kind):
    check(arguments([140, 5], kind=kind))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["halves", "pairs"])
def test_values_that_are_not_finite(hopper, name):
    args = arguments(**CASES[name])
    args.x[1, 5], args.x[2, 200], args.x[3], args.x[4] = math.inf, math.nan, math.nan, 3e38
    check(args)


@pytest.mark.offline
def test_a_planned_layer_takes_the_fusion_and_keeps_its_bits(hopper, monkeypatch):
    layer, ran = Layer.of(tokens=9, experts=3, hidden=32, inner=128, recipe="blockfp8"), []
    with dualpath.dispatch.watching(lambda *_: None):
        expected = layer.run()
    replace_run(monkeypatch, lambda run: lambda *given: ran.append(run(*given)))
    for _ in range(2):
        assert_same(layer.run(), expected)
    assert ran


@pytest.mark.offline
def test_debug_mode_catches_one_wrong_bit(hopper, monkeypatch):
    def faulty(run):
        def flip(arch, call, outputs):
            run(arch, call, outputs)
            outputs.data.view(torch.uint8)[3, 7] ^= 1

        return flip

    replace_run(monkeypatch, faulty)
    message = r"cute_gated_gemm_sm90 on sm_90 disagrees(.|\n)*data\[3, 7\]"
    with pytest.raises(AssertionError, match=message), against_reference():
        gated_gemm.hidden_rows(arguments([5, 9], hidden=32))


@pytest.mark.offline
def test_the_ops_serve_if_a_fusion_does_not_build(hopper, monkeypatch):
    def fail(*_):
        raise BuildError("planted")

    replace_run(monkeypatch, lambda _: fail)
    args = arguments([5, 9], hidden=32)
    assert_same(as_bytes(gated_gemm.hidden_rows(args)), as_bytes(apart(args)))


@pytest.mark.parametrize("forced", ["triton", "reference"])
def test_a_forced_path_takes_no_fusion(monkeypatch, forced):
    kernel = dataclasses.replace(
        gated_gemm._GATE, objections=lambda *_: pytest.fail("it was considered")
    )
    monkeypatch.setattr(gated_gemm, "_GATE", kernel)
    plans.clear()
    with dualpath.force(forced):
        assert gated_gemm.hidden_rows(arguments([2, 1], hidden=16, inner=16)).data.float().any()


@pytest.mark.offline
@pytest.mark.parametrize("name", ["halves", pytest.param("pairs", marks=pytest.mark.matrix)])
def test_the_gemm_does_not_spill(name):
    calls = []
    with dualpath.dispatch.watching(lambda *_: None, lambda _, call: calls.append(call)):
        gated_gemm.hidden_rows(arguments(**CASES[name]))
    build = launch_gate.build(architectures.named("sm_90"), calls[-1])
    assert offline.cute_kernel(build, sass=False).spilled == 0
