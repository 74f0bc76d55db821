"""With the first-use check on, `auto` can reach every CuTe kernel on every GPU that lists it."""

import pytest
import torch

from dualpath import dispatch
from dualpath.runtime import architectures, registry
from dualpath.verify import first_use, verdicts
from dualpath.verify.draw import Draw
from tests.support.kernel_families import CALLS, GPUS

ARCHITECTURES = [architectures.named(name) for name in (*GPUS, "sm_87", "sm_110")]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    """The check is on, and no kernel has a verdict."""
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_times", {})
    monkeypatch.setattr(verdicts, "read", lambda _: None)


def calls_of(op):
    """They reach each family of kernels, and each variant of the samples and each class of size."""
    given = [op.checks.typical(CPU), *(x for name, x in CALLS.values() if name == op.name)]
    given += [op.checks.sample(Draw(i, CPU, fixed=x)) for i, x in enumerate(op.checks.variants)]
    calls = [dispatch.prepare(op, **x) for x in given]
    return calls + [resized for call in calls for resized in op.other_sizes(call)]


def unproven_takers(op, call):
    for arch in ARCHITECTURES:
        for kernel in op.kernels:
            unproven = kernel.is_listed(arch) and kernel.needs_first_use_check(arch)
            if unproven and not kernel.objections(arch, call):
                yield arch, kernel


@pytest.mark.parametrize("name", registry.OPS)
def test_the_check_changes_no_choice_before_it_has_run(monkeypatch, name):
    op = registry.find(name)
    cases = [(arch, op, call) for call in calls_of(op) for arch in ARCHITECTURES]
    checked = [dispatch.explain_on(*case) for case in cases]
    monkeypatch.setattr(first_use, "objections", lambda *_: ())
    assert checked == [dispatch.explain_on(*case) for case in cases]


@pytest.mark.parametrize("name", registry.OPS)
def test_every_unproven_kernel_is_tried_as_the_call_would_compile_it(name):
    op, tried = registry.find(name), 0
    for call in calls_of(op):
        miniature = op.checks.miniature(call)
        for arch, kernel in unproven_takers(op, call):
            where, tried = (kernel.name, arch.name), tried + 1
            assert first_use.objections(op, kernel, arch, call, running=False) == (), where
            if not kernel.needs_isolation(arch):
                assert not kernel.objections(arch, miniature), where
                assert kernel.build(arch, miniature) == kernel.build(arch, call), where
    assert tried


@pytest.mark.parametrize("group", [1, 2, 3, 8])
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_a_decode_of_any_length_is_tried_on_its_own_kernel(group, fp8_cache):
    op, arch = registry.find("attention"), architectures.named("sm_89")
    (kernel,) = (k for k in op.kernels if k.name == "cute_attention_decode")
    kv = torch.ones(2, 64, 1, 64).to(torch.float8_e4m3fn if fp8_cache else torch.bfloat16)
    descales = dict.fromkeys(("k_descale", "v_descale") if fp8_cache else (), torch.ones(1))
    for queries in range(1, 21 if fp8_cache else 9):
        q = torch.ones(2, queries, group, 64, dtype=torch.bfloat16)
        call = dispatch.prepare(op, q, kv, kv, **descales)
        miniature = op.checks.miniature(call)
        assert not kernel.objections(arch, call) and not kernel.objections(arch, miniature), queries
        assert kernel.build(arch, miniature) == kernel.build(arch, call), queries
