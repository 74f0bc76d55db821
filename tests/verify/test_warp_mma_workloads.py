"""The first-use checks of the warp-MMA kernels for the backward pass and latent attention."""

import dataclasses

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.ops.attention import workloads as attention_workloads
from dualpath.ops.latent_attention import workloads as latent_workloads
from dualpath.runtime import architectures, child, registry
from dualpath.verify import first_use, timing, verdicts
from dualpath.verify.draw import Draw
from tests.emulator import emulated
from tests.emulator.cases import WITHOUT_GPU
from tests.support import replace_kernels
from tests.support.kernel_families import CALLS

pytestmark = WITHOUT_GPU

OPS = "varlen_attention_backward", "attention_backward", "latent_attention"


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    """The check is on, with small workloads. The reference poses as Triton, and nothing is kept."""
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_times", {})
    monkeypatch.setattr(verdicts, "read", lambda _: None)
    monkeypatch.setattr(verdicts, "write", lambda *_: None)
    monkeypatch.setattr(attention_workloads, "_RAGGED", ((70, 70), (1, 100), (0, 40), (3, 0)))
    monkeypatch.setattr(attention_workloads, "_PREFILL_KEYS", 130)
    monkeypatch.setattr(attention_workloads, "_PREFILL_ROWS_PER_SM", 64)
    monkeypatch.setattr(latent_workloads, "_DECODE_KEYS", (70,))
    for op in map(registry.find, (*OPS, "varlen_attention")):
        posing = dataclasses.replace(op.kernels[-2], run=op.reference.run)
        replace_kernels(monkeypatch, op, [*op.kernels[:-2], posing, op.reference])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", OPS)
def test_each_workload_is_a_valid_call_of_the_same_kernel(name, seed):
    op, arch = registry.find(name), architectures.named("sm_100")
    kernel = next(x for x in op.kernels if x.name.endswith("_sm80"))
    draw = Draw(seed, torch.device("cpu"), fixed=op.checks.variants[seed])
    call = dispatch.prepare(op, **op.checks.sample(draw))
    packed = registry.find(OPS[0] if name == OPS[1] else name)
    for make in kernel.workloads.makers.values():
        made = kernel.workloads.conform(make(call, arch), call)
        packed.checks.values(packed.validate(made))
        assert not kernel.objections(arch, made)
        assert kernel.build(arch, made) == kernel.build(arch, call)


def _long(given):
    rows = {name: given[name].repeat(40, 1, 1) for name in ("q", "k", "v", "out", "dout")}
    return given | rows | {"lse": given["lse"].repeat(1, 40)}


def _many_heads(given):
    return given | {name: given[name].repeat(1, 8, 1) for name in ("q_latent", "q_rope")}


@pytest.mark.emulator
@pytest.mark.parametrize(("family", "other"), [("backward 192", _long), ("latent", _many_heads)])
def test_on_blackwell_a_call_follows_the_times_of_its_closest_workload(monkeypatch, family, other):
    """The child's side runs in this process, on the emulator. CuTe wins only the first race."""
    name, given = CALLS[family]

    def in_this_process(function, task, variables):
        return [x for x in function(task) if not isinstance(x, child.Step)], None

    raced = []

    def microseconds(op, kernel, arch, call):
        raced[:] = raced or [call]
        return 20.0 if kernel.path == "triton" else 10.0 if call is raced[0] else 30.0

    monkeypatch.setattr(child, "run", in_this_process)
    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    with emulated("sm_100", multiprocessors=1), dualpath.force("auto"):
        registry.find(name).function(**given)
        paths = [dualpath.explain(name, **each).path for each in (given, other(given))]
    assert list(first_use._verdicts.values()) == [()]
    assert paths == (["cute", "triton"] if family == "latent" else ["triton", "cute"])
