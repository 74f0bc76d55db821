"""The check that a CuTe kernel gets before its first use on a GPU other than Hopper."""

import dataclasses
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

import dualpath
from dualpath import dispatch
from dualpath.cute_kernels.attention.sm80 import launch as launch_sm80
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import SM90
from dualpath.errors import BuildError
from dualpath.runtime import architectures, notices, plans, registry
from dualpath.verify import first_use
from dualpath.verify.draw import Draw
from tests.emulator import emulated
from tests.support import DEVICE, Batch, assert_same, plant, replace_kernels
from tests.support.kernel_families import CALLS
from tests.support.serving import E5M2, FP8, PAGED, PLAIN, Flavour

KERNEL = "cute_attention_sm80"
OP = registry.find("varlen_attention")


@pytest.fixture(autouse=True)
def trusting(monkeypatch, tmp_path):
    """Replaces the suite's fixture of this name, which turns the check off."""
    monkeypatch.setenv("DUALPATH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(first_use, "_verdicts", {})


@pytest.fixture
def ran(monkeypatch, pretend):
    """On an sm_120 whose kernels are all the reference: the path of each run on real input."""
    paths = []

    def stand_in(kernel):
        def run(arch, call, outputs):
            paths.append(kernel.path if call.batch == 2 else f"trial of {kernel.path}")
            OP.reference.run(arch, call, outputs)

        return dataclasses.replace(kernel, run=run)

    pretend("sm_120")
    replace_kernels(monkeypatch, OP, [*map(stand_in, OP.kernels[:-1]), OP.reference])
    return paths


def new_process(ran):
    first_use._verdicts.clear()
    plans.clear()
    notices._warned.clear()
    ran.clear()


def small(size=16):
    return Batch.of([9, 4], heads=(1, 1), dims=(size, size))


def explain(batch):
    return dualpath.explain(OP.name, *batch.qkv, **batch.prefixes)


def wrong_row(outputs):
    outputs.out[7] *= 1.1


def replace_kernel(**changes):
    plans.clear()
    OP.kernels[:] = [
        dataclasses.replace(k, **changes) if k.name == KERNEL else k for k in OP.kernels
    ]


def test_a_right_kernel_is_tried_once(ran):
    batch, state = small(), torch.get_rng_state()
    assert explain(batch).kernel == KERNEL
    assert ran == []
    batch.check()
    assert ran[:2] == ["trial of cute", "trial of triton"]
    assert torch.equal(torch.get_rng_state(), state)
    batch.check()
    assert (ran.count("trial of cute"), ran[-2:]) == (1, ["cute", "cute"])
    new_process(ran)
    batch.check()
    assert ran == ["cute"]
    small(64).check()
    assert ran.count("trial of cute") == 1


def test_a_wrong_kernel_never_serves(ran, monkeypatch, tmp_path):
    plant(monkeypatch, "cute", wrong_row)
    batch, report = small(), "first-use check.*disagree.*The reference agrees with triton_attention"
    for tried in (True, False):
        new_process(ran)
        with pytest.warns(dualpath.FallbackWarning, match=report):
            batch.check()
        assert ("trial of cute" in ran, "cute" in ran, ran[-1]) == (tried, False, "triton")
    explanation, (verdict,) = explain(batch), tmp_path.iterdir()
    assert explanation.path == "triton"
    assert explanation.rejected[KERNEL][1] == f"to try it again, delete {verdict}"


@pytest.mark.parametrize("contents", [b"", b"\xff", b"[]", b'{"version": 99, "fault": ""}'])
def test_a_damaged_verdict_is_no_pass(ran, tmp_path, contents):
    small().run()
    (verdict,) = tmp_path.iterdir()
    verdict.write_bytes(contents)
    new_process(ran)
    small().run()
    assert ran[0] == "trial of cute"


def test_an_unwritable_cache_costs_one_trial_a_process(ran, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DUALPATH_CACHE_DIR", str(tmp_path / "file"))
    small().run()
    small().run()
    assert (ran.count("trial of cute"), ran.count("cute")) == (1, 2)


def test_a_build_failure_warns_and_is_not_kept(ran, tmp_path):
    def fail(*_):
        raise BuildError("it failed to load: driver too old")

    replace_kernel(run=fail)
    with pytest.warns(dualpath.FallbackWarning, match="driver too old"):
        small().check()
    assert ran == ["triton"]
    assert not list(tmp_path.iterdir())


def test_the_reference_judges_where_triton_is_missing(ran, monkeypatch):
    OP.kernels[-2] = dataclasses.replace(OP.kernels[-2], unavailable=lambda: "no triton")
    plant(monkeypatch, "cute", wrong_row)
    with pytest.warns(dualpath.FallbackWarning, match=f"{KERNEL} is the one in error"):
        small().check()


@pytest.mark.parametrize("build", [None, lambda _, call: Build("module", int(call.batch), SM90)])
def test_a_kernel_that_cannot_be_tried_is_not_chosen(ran, build):
    replace_kernel(build=build)
    with pytest.warns(dualpath.FallbackWarning, match="has no first-use check"):
        small().run()
    assert ran == ["triton"]


def test_no_trial_during_capture(ran, monkeypatch):
    with monkeypatch.context() as capturing:
        capturing.setattr(first_use, "_is_capturing", lambda _: True)
        with pytest.warns(dualpath.FallbackWarning, match="graph is captured"):
            small().run()
    assert ran == ["triton"]
    small().run()
    assert ran[-1] == "cute"


def test_no_trial_when_forced_or_on_hopper(ran, pretend):
    with dualpath.force("cute"):
        small().run()
    pretend("sm_90")
    small().run()
    assert ran == ["cute", "cute"]


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize(
    ("flavour", "heads"),
    [
        (PLAIN, (32, 1)),
        (FP8, (6, 2)),
        (PAGED._replace(page_size=512), (1, 1)),
        (Flavour(E5M2, (48, 16), page_size=16), (8, 2)),
    ],
    ids=str,
)
def test_the_miniature_is_a_valid_call_of_the_same_kernel(flavour, heads, softcap):
    arch, given = architectures.named("sm_89"), flavour.case([2], [3], heads).given
    if flavour is FP8:
        given |= {"out_dtype": E5M2, "out_scale": torch.ones(1, device=DEVICE)}
    call = dispatch.prepare(OP, **given, softcap=softcap)
    miniature = OP.validate(OP.checks.miniature(call))
    OP.checks.values(miniature)
    assert launch_sm80.build(arch, miniature) == launch_sm80.build(arch, call)


@pytest.fixture
def unproven_gpu(play):
    play("sm_120")


@pytest.mark.parametrize("family", CALLS)
def test_every_kernel_has_a_valid_miniature(family):
    (name, given), arch = CALLS[family], architectures.named("sm_120")
    op = registry.find(name)
    call = dispatch.prepare(op, **given)
    takers = [k for k in op.kernels if k.path == "cute" and not k.objections(arch, call)]
    for kernel in takers:
        miniature = op.checks.miniature(call)
        op.checks.values(miniature)
        assert not kernel.objections(arch, miniature)
        assert kernel.build(arch, miniature) == kernel.build(arch, call)
    assert takers or "512" in family or "attention mxfp8" in family


@pytest.mark.parametrize("name", registry.OPS)
def test_random_calls_keep_their_kernel_in_miniature(name):
    op, arch, tried = registry.find(name), architectures.named("sm_89"), 0
    for seed in range(12):
        call = dispatch.prepare(op, **op.checks.sample(Draw(seed, torch.device("cpu"))))
        for kernel in (k for k in op.kernels if k.build and not k.objections(arch, call)):
            miniature, tried = op.checks.miniature(call), tried + 1
            assert not kernel.objections(arch, miniature)
            assert kernel.build(arch, miniature) == kernel.build(arch, call)
    assert tried


@pytest.mark.emulator
@pytest.mark.offline
@pytest.mark.parametrize("family", ["merge", "merge backward"])
def test_the_emulated_merge_passes(monkeypatch, family):
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    name, given = CALLS[family]
    with emulated("sm_120") as device, dualpath.force("auto"):
        registry.find(name).function(**given)
    assert list(first_use._verdicts.values()) == [()]
    assert len(device.launches) == 2


@pytest.mark.emulator
@pytest.mark.offline
def test_the_emulated_decode_of_eight_queries_passes(monkeypatch):
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    replace_kernels(monkeypatch, OP, [k for k in OP.kernels if k.path != "triton"])
    q, kv = torch.randn(8, 2, 64).bfloat16(), torch.randn(70, 1, 64).bfloat16()
    lengths = {"seqlens_q": torch.tensor([8]), "seqlens_k": torch.tensor([70])}
    with emulated("sm_120"), dualpath.force("auto"):
        dualpath.varlen_attention(q, kv, kv, **lengths)
    found = [("decode" in build.module, x) for build, x in first_use._verdicts.items()]
    assert found == [(True, ())]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", [x for x in CALLS if "attention" not in CALLS[x][0] or "merge" in x]
)
def test_real_quantizers_and_products_pass(play, monkeypatch, family):
    play("sm_120" if "gemm squares" in family or "gemm strips" in family else "sm_80")
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    name, given = CALLS[family]
    registry.find(name).function(**pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, given))
    assert list(first_use._verdicts.values()) == [()]


@pytest.mark.gpu
def test_a_quantizer_with_one_wrong_scale_gives_way(unproven_gpu, monkeypatch):
    x = torch.randn(64, 256, device=DEVICE).bfloat16()
    expected = dualpath.quantize(x.cpu(), dualpath.MXFP8()).rowwise_scales
    plant(monkeypatch, "cute", lambda outputs: outputs.rowwise_scales[3, 1].add_(1))
    with pytest.warns(dualpath.FallbackWarning, match="failed its first-use check"):
        assert_same(dualpath.quantize(x, dualpath.MXFP8()).rowwise_scales.cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("flavour", [PLAIN, FP8._replace(page_size=16)], ids=str)
def test_the_real_kernel_passes(unproven_gpu, monkeypatch, flavour):
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    flavour.case([70, 1], [70, 300]).check("cute", causal=True)
    assert list(first_use._verdicts.values()) == [()]


@pytest.mark.gpu
def test_the_real_decode_of_eight_queries_passes(unproven_gpu, monkeypatch):
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    Batch.of([8, 8], [70, 300]).check(causal=True)
    assert [("decode" in build.module, x) for build, x in first_use._verdicts.items()] == [
        (True, ())
    ]


@pytest.mark.gpu
def test_the_real_kernel_with_a_planted_fault_gives_way(unproven_gpu, monkeypatch):
    plant(monkeypatch, "cute", wrong_row)
    with pytest.warns(dualpath.FallbackWarning, match="failed its first-use check"):
        PLAIN.case([70, 1], [70, 300]).check("triton")


@pytest.mark.gpu
def test_a_first_call_under_capture_takes_triton(unproven_gpu):
    case, graph = PLAIN.case([70, 1], [70, 300]), torch.cuda.CUDAGraph()
    with dualpath.force("triton"):
        expected = case.run()
    with warnings.catch_warnings(record=True) as caught, torch.cuda.graph(graph):
        warnings.simplefilter("always")
        result = case.run()
    graph.replay()
    assert_same(result, expected)
    assert any("graph is captured" in str(warning.message) for warning in caught)
    assert not first_use._verdicts
