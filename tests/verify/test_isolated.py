"""The first-use check of an emulated kernel, which runs in a child process."""

import dataclasses
import json
import logging
import os
import pickle
import re
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.cli import main
from dualpath.cute_kernels.jit import cache
from dualpath.ops.attention.workloads import WORKLOADS
from dualpath.runtime import architectures, notices, plans, registry
from dualpath.runtime.architectures import BLACKWELL, HOPPER
from dualpath.runtime.child import Cause, Failure, Outcome, Step
from dualpath.runtime.registry import Evidence
from dualpath.specs.attention import total_rows
from dualpath.verify import first_use, isolated, verdicts
from dualpath.verify.draw import Draw
from dualpath.verify.verdicts import Times, Verdict
from tests.support import DEVICE, ROOT, Batch, python, replace_kernels
from tests.support import planted_kernels as planted
from tests.support.kernel_families import CALLS, GPUS
from tests.support.planted_kernels import NAME, OP, processes

CPU = torch.device("cpu")
# Each of these starts an interpreter, so the default run leaves them out.
FURTHER = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    """Replaces the suite's fixture of this name, which turns the check off."""
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_times", {})


@pytest.fixture
def folder(monkeypatch, tmp_path):
    (tmp_path / "log").touch()
    monkeypatch.setenv("PLANTED_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("DUALPATH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def bytecode(monkeypatch, tmp_path_factory):
    """Where Python keeps no bytecode, every child would spend most of its time compiling torch."""
    if not os.path.exists(torch.__spec__.cached):
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


@pytest.fixture
def plant(monkeypatch, pretend, folder, bytecode):
    """`plant(flaw)` gives a pretended sm_100 an emulated kernel with that flaw."""
    for name, stand_in in (planted.TOOLCHAIN | {"_loaded": {}}).items():
        monkeypatch.setattr(cache, name, stand_in)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    pretend("sm_100")
    return lambda flaw: replace_kernels(monkeypatch, OP, planted.listing(flaw))


def arguments(queries, **options):
    q, kv = torch.ones(queries, 2, 8).half(), torch.ones(40, 2, 8).half()
    lengths = {"seqlens_q": torch.tensor([queries]), "seqlens_k": torch.tensor([40])}
    return {"q": q, "k": kv, "v": kv, **lengths, **options}


def served(queries=30, **options):
    """The path that serves a call in this process."""
    before = {path: processes(path).count(os.getpid()) for path in ("cute", "triton")}
    assert dualpath.varlen_attention(**arguments(queries, **options)).eq(1).all()
    (path,) = (x for x, count in before.items() if processes(x).count(os.getpid()) > count)
    return path


def explain(queries=30):
    return dualpath.explain(OP.name, **arguments(queries))


def children():
    return set(processes("cute")) - {os.getpid()}


def is_gone(process):
    """A zombie would still take the signal."""
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


def new_process():
    for state in (first_use._verdicts, first_use._times, notices._warned, plans):
        state.clear()


def store(verdict):
    arch, call = architectures.of(CPU), dispatch.prepare(OP, **arguments(30))
    path = cache.entry_path(OP.kernels[1].build(arch, call)).with_suffix(".verdict")
    verdicts.write(path, verdict)
    return path


def test_a_right_and_fast_kernel_is_checked_once_for_all_who_share_a_cache(plant, caplog):
    plant(planted.flawless)
    notices.checking.cache_clear()
    state = torch.get_rng_state()
    assert explain().kernel == NAME
    assert not children()
    # Threads take the same file lock as ranks do.
    with caplog.at_level(logging.WARNING, "dualpath"), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: dualpath.varlen_attention(**arguments(30)), range(3)))
    assert caplog.text.count("in a child process") == 1
    assert torch.equal(torch.get_rng_state(), state)
    assert processes("compile") == [os.getpid()]
    new_process()
    assert (served(30), served(1)) == ("cute", "cute")
    (child,) = children()
    assert is_gone(child)
    assert [line.split()[5] for line in explain().evidence[1:]] == ["prefill", "decode"]


@pytest.mark.parametrize(
    ("flaw", "report"),
    [
        (
            planted.hang,
            "While running the kernel on the edge-case workload, it did not finish in 3",
        ),
        (planted.crash, r"the process ended \(Segmentation fault"),
        (planted.wrong_after_a_wave, "multi-wave workload.*The reference agrees with triton"),
        pytest.param(planted.cuda_error, r"illegal memory access was encountered\.", marks=FURTHER),
    ],
)
def test_a_kernel_that_fails_never_runs_in_this_process(plant, monkeypatch, folder, flaw, report):
    plant(flaw)
    if flaw is planted.hang:
        monkeypatch.setattr(isolated, "_HANG_SECONDS", 3)
    for _ in range(2):
        new_process()
        with pytest.warns(dualpath.FallbackWarning, match=f"failed its first-use check.*{report}"):
            assert served() == "triton"
    with dualpath.cross_check():
        assert served() == "triton"
    (child,), (verdict,) = children(), folder.glob("*.verdict")
    assert is_gone(child)
    assert explain().rejected[NAME][1] == f"to try it again, delete {verdict}"


def test_a_slow_kernel_is_a_choice_and_not_a_fallback(plant, monkeypatch, folder):
    plant(planted.slow)
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    for _ in range(2):
        new_process()
        assert (served(30), served(1)) == ("triton", "triton")
    (verdict,) = folder.glob("*.verdict")
    cute, triton = verdicts.read(verdict).times["prefill"]
    assert cute > 120_000 > triton > 40_000
    (reason,) = explain().rejected[NAME]
    assert reason.startswith("can run, but Triton is faster")
    assert f"a prefill at {cute:.0f} us, and Triton at {triton:.0f} us" in reason
    assert len(children()) == 1
    with dualpath.force("cute"):
        assert served() == "cute"


def test_each_call_goes_by_the_workload_that_it_is_like(plant):
    plant(planted.flawless)
    store(Verdict("", {"prefill": Times(1, 2), "decode": Times(4, 3)}))
    for _ in range(3):  # The later rounds run from plans.
        assert [served(30), served(1), served(1, deterministic=True)] == ["cute", "triton", "cute"]
    assert "a decode at 4 us, and Triton at 3 us" in explain(1).rejected[NAME][0]


@pytest.mark.parametrize(
    ("flaw", "report"),
    [(planted.out_of_memory, "CUDA out of memory"), (planted.killed, "Killed")],
)
@FURTHER
def test_a_failure_that_may_pass_is_not_kept(plant, folder, flaw, report):
    plant(flaw)
    with pytest.warns(dualpath.FallbackWarning, match=f"could not be done.*{report}"):
        assert served() == "triton"
    assert (served(), len(children())) == ("triton", 1)
    assert report in explain().rejected[NAME][0]
    assert not list(folder.glob("*.verdict"))


@pytest.mark.parametrize(
    ("doing", "cause", "detail", "lasting"),
    [
        ("running the kernel", Cause.ERROR, "CUDA error: an illegal instruction", True),
        ("running the kernel", Cause.ERROR, "BuildError: CUDA_ERROR_ILLEGAL_ADDRESS", True),
        ("running the kernel", Cause.ERROR, "BuildError: the driver is too old", False),
        ("running the kernel", Cause.ERROR, "OutOfMemoryError: CUDA out of memory", False),
        ("running the kernel", Cause.OUTSIDE, "the process ended (Killed)", False),
        ("opening the GPU", Cause.ERROR, "CUDA-capable device(s) is/are busy", False),
        ("loading the kernel", Cause.TIMEOUT, "it did not finish", False),
        ("timing Triton", Cause.CRASH, "the process ended (Aborted)", False),
    ],
)
def test_only_the_kernels_own_failures_are_kept(
    plant, monkeypatch, folder, doing, cause, detail, lasting
):
    plant(planted.flawless)
    failure = Failure(Step(doing, 1), cause, detail)
    monkeypatch.setattr(isolated.child, "run", lambda *_: Outcome([], failure))
    with pytest.warns(dualpath.FallbackWarning, match=re.escape(detail)):
        assert served() == "triton"
    assert len(list(folder.glob("*.verdict"))) == lasting


@pytest.mark.parametrize("interpreter", ["no-such-python", shutil.which("false"), None])
def test_a_child_that_cannot_start_is_not_held_against_the_kernel(
    plant, monkeypatch, folder, interpreter
):
    plant(planted.flawless)
    monkeypatch.setattr(sys, "executable", interpreter)
    with pytest.warns(dualpath.FallbackWarning, match="while starting a child process"):
        assert served() == "triton"
    assert not list(folder.glob("*.verdict"))


@FURTHER
def test_an_interrupt_ends_the_child_and_leaves_no_verdict(plant, folder):
    plant(planted.interrupt_and_hang)
    with pytest.raises(KeyboardInterrupt):
        served()
    (child,) = children()
    assert is_gone(child)
    assert not first_use._verdicts and not list(folder.glob("*.verdict"))


@FURTHER
def test_a_compile_in_the_child_is_no_hang(plant, monkeypatch):
    plant(planted.flawless)
    # The kernel is in this process, but its entry has been deleted.
    monkeypatch.setattr(cache, "kernel", lambda _: None)
    monkeypatch.setattr(isolated, "_HANG_SECONDS", 4)
    monkeypatch.setenv("PLANTED_COMPILE_SECONDS", "9")
    assert served() == "cute"
    assert set(processes("compile")) == children()


SCRIPT = """
import multiprocessing, os, sys
os.environ.pop("PYTHONPATH")
sys.path.insert(0, {root!r})
import torch, dualpath
from dualpath.runtime import architectures
from tests.support import planted_kernels as planted

planted.note("script")
architectures.of = lambda _: architectures.named("sm_100")
planted.OP.kernels = planted.listing(planted.flawless)
vars(planted.cache).update(planted.TOOLCHAIN)
torch.set_num_threads(1)

def work():
    q = torch.ones(30, 2, 8).half()
    for _ in range(2):
        dualpath.varlen_attention(q, q, q, seqlens_q=torch.tensor([30]))

worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
worker.start()
worker.join()
print(worker.pid)
sys.exit(worker.exitcode)
"""


def test_a_daemonic_worker_of_an_unguarded_script_with_an_unwritable_cache(
    folder, bytecode, tmp_path
):
    folder.touch()
    (script := tmp_path / "script.py").write_text(SCRIPT.format(root=str(ROOT)))
    worker = int(python(script, DUALPATH_ON_FALLBACK="error", OMP_NUM_THREADS="1").stdout)
    assert len(processes("script")) == 1
    assert processes("compile") == [worker]
    assert (processes("cute").count(worker), len(children() - {worker})) == (2, 1)


def test_version_1_verdicts_are_read(plant, monkeypatch):
    plant(planted.flawless)
    path = store(Verdict(""))
    assert json.loads(path.read_text())["version"] == 2
    path.write_text('{"version": 1, "fault": "They disagree."}')
    assert "They disagree." in explain().rejected[NAME][0]
    path.write_text('{"version": 1, "fault": ""}')
    assert verdicts.read(path) == Verdict("")
    # That pass says nothing of speed, so it isn't enough for an emulated kernel.
    new_process()
    monkeypatch.setattr(isolated, "check", lambda *_: Verdict("It was tried again."))
    with pytest.warns(dualpath.FallbackWarning, match="It was tried again"):
        served()


@pytest.mark.parametrize("times", ["3", '{"decode": 1}', '{"decode": {"cute": "x", "triton": 1}}'])
def test_damaged_times_are_no_verdict(tmp_path, times):
    (path := tmp_path / "a").write_text(f'{{"version": 2, "fault": "", "microseconds": {times}}}')
    assert verdicts.read(path) is None


def test_a_kernel_without_workloads_is_not_chosen(plant):
    plant(planted.hang)
    OP.kernels[1] = dataclasses.replace(OP.kernels[1], workloads=None)
    with pytest.warns(dualpath.FallbackWarning, match="has no first-use check"):
        assert served() == "triton"


def test_explain_and_info_name_the_kernel_and_its_evidence(plant, monkeypatch, capsys):
    plant(planted.hang)
    evidence = "emulated: it has run on a PTX emulator, and never on the part"
    assert (explain().kernel, explain().evidence) == (NAME, (evidence,))
    assert evidence in str(explain())
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(registry, "OPS", {OP.name: OP})
    OP.kernels.pop(0)  # Listing the real kernel would import its toolchain.
    assert main(["info", "--arch", "sm_100"]) == 0
    lines = capsys.readouterr().out.splitlines()
    (row,) = (i for i, line in enumerate(lines) if NAME in line and "chosen" in line)
    assert evidence in lines[row + 1]
    assert not processes("cute")


def test_emulated_quantizers_would_need_no_child():
    arch = architectures.named("sm_100")
    ops = map(registry.find, ("quantize", "dequantize", "quantize_sequences", "quantize_routed"))
    quantizers = [k for op in ops for k in op.kernels if k.path == "cute"]
    assert quantizers
    for kernel in quantizers:
        emulated = dataclasses.replace(kernel, evidence={BLACKWELL: Evidence.EMULATED})
        assert emulated.needs_first_use_check(arch) and not emulated.needs_isolation(arch)


def test_every_kernel_that_needs_a_child_can_be_sent_to_one():
    for op in (OP, registry.find("attention")):
        assert len(pickle.loads(pickle.dumps(op.kernels))) == len(op.kernels)
    for kernel in (kernel for op in registry.OPS.values() for kernel in op.kernels):
        if any(kernel.needs_isolation(architectures.named(gpu)) for gpu in GPUS):
            assert pickle.loads(pickle.dumps(kernel)).workloads, kernel.name


def attention_calls():
    for family, (name, given) in CALLS.items():
        if name == OP.name:
            yield pytest.param(name, given, id=family)
    for name in (OP.name, "attention"):
        for seed in range(4):
            given = registry.find(name).checks.sample(Draw(seed, CPU))
            yield pytest.param(name, given, id=f"{name} {seed}")
    yield pytest.param(OP.name, arguments(30, window=(127, 0)), id="narrow window")


@pytest.mark.parametrize(("name", "given"), list(attention_calls()))
def test_each_workload_is_a_valid_call_of_the_same_kernel(name, given):
    op = registry.find(name)
    call = dispatch.prepare(op, **given)
    for make in WORKLOADS.makers.values():
        made = make(call, architectures.named("sm_100"))
        conformed = WORKLOADS.conform(made, call)
        for each in (made, conformed):
            OP.checks.values(OP.validate(each))
        for arch in map(architectures.named, ("sm_90", "sm_100")):
            waiting = (k for k in op.kernels if k.build and k.may_hang)
            for kernel in (k for k in waiting if not k.objections(arch, call)):
                assert not kernel.objections(arch, made)
                builds = kernel.build(arch, made), kernel.build(arch, conformed)
                assert kernel.build(arch, call) in builds


@pytest.mark.parametrize("heads", [(2, 2), (8, 2), (64, 1)], ids=str)
def test_workloads_grow_with_the_gpu(heads):
    q, kv = (torch.ones(1, count, 8).half() for count in heads)
    call = dispatch.prepare(OP, q, kv, kv, seqlens_q=torch.tensor([1]))
    arch = architectures.named("sm_100", 148)
    waves, prefill, decode = (
        WORKLOADS.makers[name](call, arch) for name in ("multi-wave", "prefill", "decode")
    )
    # No work tile spans two sequences or two KV heads.
    assert waves.cu_seqlens_q.diff().count_nonzero() * waves.k.shape[1] >= 3 * 148
    assert total_rows(prefill.q) * prefill.q.shape[1] >= 4 * 256 * 148
    assert [WORKLOADS.closest(x) for x in (prefill, decode)] == ["prefill", "decode"]


@pytest.fixture
def emulated_hopper(monkeypatch, request):
    """Makes the real Hopper kernel count as emulated. Returns a prefill, and the cache."""
    arch = architectures.of(DEVICE)
    if arch.family is not HOPPER:
        pytest.skip("it needs the Hopper kernel")
    batch = Batch.of([300, 41], heads=(8, 2), dims=(128, 128))
    (hopper,) = (kernel for kernel in OP.kernels if kernel.name == "cute_attention_sm90")
    # The compiled kernel comes from the usual cache, and the verdict must stay out of it.
    build = hopper.build(arch, dispatch.prepare(OP, *batch.qkv, **batch.prefixes))
    cache.kernel(build)
    entry, folder = cache.entry_path(build), request.getfixturevalue("folder")
    folder.mkdir()
    if entry.exists():
        shutil.copy(entry, folder)
    emulated = dataclasses.replace(
        hopper, evidence={HOPPER: Evidence.EMULATED}, workloads=WORKLOADS
    )
    replace_kernels(monkeypatch, OP, [emulated, *(k for k in OP.kernels if k.path != "cute")])
    return batch, folder


@pytest.mark.gpu
def test_the_hopper_kernel_passes_in_a_child_and_is_chosen(emulated_hopper):
    batch, folder = emulated_hopper
    with warnings.catch_warnings():
        warnings.simplefilter("error", dualpath.FallbackWarning)
        batch.check(causal=True)
    (verdict,) = map(verdicts.read, folder.glob("*.verdict"))
    assert (verdict.fault, list(verdict.times)) == ("", ["prefill", "decode"])
    assert all(20 < time < 20_000 for times in verdict.times.values() for time in times)
    explanation = dualpath.explain(OP.name, *batch.qkv, **batch.prefixes, causal=True)
    assert explanation.kernel == "cute_attention_sm90", explanation


@pytest.mark.gpu
def test_an_illegal_access_in_the_child_spares_this_context(emulated_hopper):
    batch, folder = emulated_hopper
    OP.kernels[0] = dataclasses.replace(OP.kernels[0], run=planted.illegal_access)
    with pytest.warns(dualpath.FallbackWarning, match="failed its first-use check.*illegal"):
        batch.check(causal=True)
    torch.cuda.synchronize()
    (verdict,) = map(verdicts.read, folder.glob("*.verdict"))
    assert verdict.fault.startswith("While running the kernel on the edge-case workload")
