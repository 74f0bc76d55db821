"""The first-use check of backward passes, which runs inside autograd's engine."""

import dataclasses
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import _pytree as pytree

import dualpath
from dualpath import dispatch
from dualpath.cute_kernels.attention.sm80.backward import launch
from dualpath.runtime import architectures, registry
from dualpath.verify import first_use, verdicts
from tests.emulator import emulated
from tests.emulator.cases import WITHOUT_GPU
from tests.support import DEVICE, Batch, assert_same, ints, replace_kernels
from tests.support.kernel_families import CALLS

KERNEL = "cute_attention_backward_sm80"
PACKED, DENSE = map(registry.find, ("varlen_attention_backward", "attention_backward"))
FAILED = f"{KERNEL}: it failed its first-use check.*The reference agrees with triton"


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    """The check is on, and nothing is kept. Forward attention is left to Triton, by choice."""
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(verdicts, "read", lambda _: None)
    monkeypatch.setattr(verdicts, "write", lambda *_: None)
    for op in map(registry.find, ("varlen_attention", "attention")):
        replace_kernels(monkeypatch, op, [k for k in op.kernels if k.path != "cute"])


def change(monkeypatch, op, path, run):
    """`run(kernel, arch, call, outputs)` takes the place of each kernel of the path."""

    def changed(kernel):
        return dataclasses.replace(kernel, run=lambda *given: run(kernel, *given))

    replace_kernels(monkeypatch, op, [changed(k) if k.path == path else k for k in op.kernels])


def pose_as(monkeypatch, path):
    """The reference does the work of this path's attention kernels."""
    for op in (PACKED, DENSE, *map(registry.find, ("varlen_attention", "attention"))):
        change(monkeypatch, op, path, lambda _, *given, op=op: op.reference.run(*given))


def watch(monkeypatch, op=PACKED):
    """Returns a list that gets "trial" or "call" for each run of the CuTe kernel."""
    runs = []

    def run(kernel, arch, call, outputs):
        runs.append("call" if call.forward.batch == 2 else "trial")
        kernel.run(arch, call, outputs)

    change(monkeypatch, op, "cute", run)
    return runs


def plant_wrong_row(monkeypatch, gradient):
    def run(kernel, arch, call, outputs):
        kernel.run(arch, call, outputs)
        getattr(outputs, gradient)[100:101] *= 1.1

    change(monkeypatch, PACKED, "cute", run)


def small(**options):
    return Batch.of([9, 4], **{"heads": (2, 1)} | options)


def with_every_feature():
    return dict(
        softcap=2.0,
        key_ranges=ints([[1, 7]] * 13),
        alibi_slopes=torch.rand(2, device=DEVICE),
        dropout=0.3,
        rng_state=torch.tensor([5, 6], device=DEVICE),
        deterministic=True,
    )


def outcomes():
    return list(first_use._verdicts.values())


def on_the_emulator(test):
    for mark in WITHOUT_GPU:
        test = mark(test)
    return test


@pytest.fixture
def stand_ins(monkeypatch, pretend):
    """On an sm_89 whose attention kernels are all the reference."""
    pretend("sm_89")
    pose_as(monkeypatch, "cute")
    pose_as(monkeypatch, "triton")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("heads", "dims"), [((2, 2), (64, 64)), ((24, 2), (192, 128))])
@pytest.mark.parametrize(
    "option", [None, "softcap", "key_ranges", "alibi_slopes", "dropout", "deterministic"]
)
def test_the_miniature_is_a_valid_call_of_the_same_kernel(dtype, heads, dims, option):
    batch, arch = small(heads=heads, dims=dims, dtype=dtype), architectures.named("sm_89")
    options = with_every_feature() | {"alibi_slopes": torch.rand(heads[0], device=DEVICE)}
    options = {name: x for name, x in options.items() if name in (option, "rng_state")}
    dout, lse = batch.upstream()[0], torch.zeros(13, heads[0], device=DEVICE)
    given = batch.prefixes | options | {"lse_layout": "token_major"}
    call = dispatch.prepare(PACKED, dout, *batch.qkv, dout, lse, **given)
    miniature = PACKED.validate(PACKED.checks.miniature(call))
    PACKED.checks.values(miniature)
    assert launch.build(arch, miniature) == launch.build(arch, call)


def test_it_is_tried_once_from_another_thread(stand_ins, monkeypatch):
    runs, batch = watch(monkeypatch), small()
    out = dualpath.varlen_attention(batch.q.requires_grad_(), batch.k, batch.v, **batch.prefixes)
    state = torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            pool.submit(out.sum().backward, retain_graph=True).result()
    assert (runs, outcomes()) == (["trial", "call", "call"], [()])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_dense_call_is_tried_under_autocast_and_create_graph(stand_ins, monkeypatch):
    runs, q = watch(monkeypatch, DENSE), torch.randn(2, 5, 2, 64, device=DEVICE).requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.autograd.grad(dualpath.attention(q, q, q).sum(), q, create_graph=True)
    assert (runs, outcomes()) == (["trial", "call"], [()])


def test_torchs_deterministic_mode_has_a_verdict_of_its_own(stand_ins):
    small().check_gradients()
    torch.use_deterministic_algorithms(True)
    try:
        small().check_gradients()
    finally:
        torch.use_deterministic_algorithms(False)
    found = {build.config.deterministic: x for build, x in first_use._verdicts.items()}
    assert found == {False: (), True: ()}


def test_a_call_without_query_heads_passes(stand_ins):
    batch = small(heads=(0, 1))
    assert not batch.gradients(batch.upstream())[1].any()
    assert outcomes() == [()]


def test_no_trial_during_capture(stand_ins, monkeypatch):
    runs = watch(monkeypatch)
    with monkeypatch.context() as capturing:
        capturing.setattr(first_use, "_is_capturing", lambda _: True)
        with pytest.warns(dualpath.FallbackWarning, match="graph is captured"):
            small().check_gradients()
    assert (runs, outcomes()) == ([], [])
    small().check_gradients()
    assert runs == ["trial", "call"]


@pytest.mark.parametrize("gradient", ["dq", "dk", "dv"])
def test_one_wrong_row_is_found(stand_ins, monkeypatch, gradient):
    plant_wrong_row(monkeypatch, gradient)
    runs = watch(monkeypatch)
    with pytest.warns(dualpath.FallbackWarning, match=FAILED):
        small().check_gradients()
    assert runs == ["trial"]


@on_the_emulator
@pytest.mark.parametrize(
    ("gpu", "features"),
    [("sm_120", False), pytest.param("sm_80", True, marks=pytest.mark.emulator)],
)
def test_the_emulated_kernel_passes(monkeypatch, gpu, features):
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    pose_as(monkeypatch, "triton")
    runs = watch(monkeypatch)
    with emulated(gpu) as device, dualpath.force("auto"):
        small().check_gradients(**with_every_feature() if features else {})
    assert (runs, outcomes()) == (["trial", "call"], [()])
    assert device.launches


@on_the_emulator
@pytest.mark.emulator
@pytest.mark.parametrize(
    "slip",
    [{"window": (141, None)}, {"causal": False}, {"softcap": 3.3}, {"dropout": 0.2}],
    ids=str,
)
def test_an_emulated_kernel_that_misreads_an_option_gives_way(monkeypatch, slip):
    def run(kernel, arch, call, outputs):
        kernel.run(arch, call._replace(forward=call.forward._replace(**slip)), outputs)

    pose_as(monkeypatch, "triton")
    change(monkeypatch, PACKED, "cute", run)
    runs, warns = watch(monkeypatch), pytest.warns(dualpath.FallbackWarning, match=FAILED)
    with emulated("sm_80"), dualpath.force("auto"), warns:
        small().check_gradients(**with_every_feature())
    assert runs == ["trial"]


@pytest.mark.gpu
@pytest.mark.parametrize("features", [False, True])
def test_the_real_kernel_passes(play, monkeypatch, features):
    play("sm_120")
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    runs = watch(monkeypatch)
    small().check_gradients(**with_every_feature() if features else {})
    assert (runs, outcomes()) == (["trial", "call"], [()])


@pytest.mark.gpu
def test_the_real_kernel_with_a_planted_fault_gives_way(play, monkeypatch):
    play("sm_120")
    plant_wrong_row(monkeypatch, "dk")
    with pytest.warns(dualpath.FallbackWarning, match=FAILED):
        small().check_gradients()


@pytest.mark.gpu
def test_a_first_backward_pass_under_capture_takes_triton(play, monkeypatch):
    play("sm_120")
    runs, batch, graph = watch(monkeypatch), small(), torch.cuda.CUDAGraph()
    given = batch.upstream(), batch.prefixes
    with dualpath.force("triton"):
        expected = batch.gradients(*given, deterministic=True)
    with warnings.catch_warnings(record=True) as caught, torch.cuda.graph(graph):
        warnings.simplefilter("always")
        result = batch.gradients(*given, deterministic=True)
    graph.replay()
    assert_same(result, expected)
    assert any("graph is captured" in str(warning.message) for warning in caught)
    assert (runs, outcomes()) == ([], [])


@pytest.mark.gpu
def test_the_real_expert_layer_passes_in_both_directions(play, monkeypatch):
    play("sm_120")
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    given = pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, CALLS["moe few"][1])
    given["x"].requires_grad_()
    dualpath.moe(**given).sum().backward()
    assert outcomes() == [(), ()]
