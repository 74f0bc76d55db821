"""The on-disk cache of CuTe kernels, tried on a small function that needs no GPU."""

import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from cutlass import Int64, cute

import dualpath
from dualpath import dispatch
from dualpath.cute_kernels.attention.sm90.forward import launch as launch_sm90
from dualpath.cute_kernels.jit import cache, sources
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import SM90
from dualpath.errors import BuildError
from dualpath.runtime import architectures, notices, registry
from tests.support import ROOT, python

pytestmark = pytest.mark.offline


def entry_point(factor):
    @cute.jit
    def multiply(address: Int64):
        value = cute.make_tensor(cute.make_ptr(Int64, address), cute.make_layout(1))
        value[0] *= factor

    return multiply, Int64(0)


@pytest.fixture
def process(monkeypatch, tmp_path):
    """`process(factor)` loads as a new process would, and says whether it had to compile."""
    monkeypatch.setenv("DUALPATH_CACHE_DIR", str(tmp_path / "cache"))
    compiles, compile_kernel = [], cache.compile_kernel
    monkeypatch.setattr(
        cache, "compile_kernel", lambda *args: compiles.append(1) or compile_kernel(*args)
    )

    def load(factor, target=SM90):
        compiles.clear()
        value = torch.tensor(7)
        cache._load_or_build(Build(__name__, factor, target))(value.data_ptr())
        assert value == 7 * factor
        return bool(compiles)

    return load


def test_key_covers_options_target_toolchain_and_source(process, monkeypatch):
    assert process(2)
    assert not process(2)
    assert process(3)
    assert process(2, architectures.named("sm_80", present="sm_90"))
    monkeypatch.setattr(cache, "_toolchain", lambda: "newer")
    assert process(2)
    monkeypatch.setattr(sources, "digest", lambda _: "edited")
    assert process(2)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda b: b[: len(b) // 2], lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:]],
)
def test_damaged_entry_is_a_miss_and_is_replaced(process, tmp_path, damage):
    process(2)
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [process(2), process(2)] == [True, False]


def test_unwritable_cache_still_runs(process, tmp_path):
    (tmp_path / "cache").touch()
    assert [process(2), process(2)] == [True, True]


def test_a_compile_is_announced_once(process, caplog):
    notices.compiling.cache_clear()
    process(2), process(3)
    (record,) = (x for x in caplog.records if x.name == "dualpath")
    assert "dualpath precompile" in record.message
    notices.compiling.cache_clear()
    caplog.clear()
    process(2)
    assert not caplog.records


@pytest.mark.parametrize(
    "message", ["cudaErrorStreamCaptureInvalidated", "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"]
)
def test_a_passing_failure_is_not_remembered(monkeypatch, message):
    launch = mock.Mock(side_effect=[RuntimeError(message), None])
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setattr(cache, "_failed", {})
    monkeypatch.setattr(cache, "_load_or_build", lambda _: launch)
    with pytest.raises(BuildError, match=message):
        cache.kernel(Build(__name__, 2, SM90)).launch()
    cache.kernel(Build(__name__, 2, SM90)).launch()
    assert launch.call_count == 2 and not cache.failures()


@pytest.mark.parametrize("step", ["build", "load"])
def test_failure_is_remembered_and_explained(monkeypatch, pretend, step):
    def fail(*_):
        raise RuntimeError("driver too old")

    pretend("sm_90")
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setattr(cache, "_failed", {})
    monkeypatch.setattr(cache, "_load_or_build", fail if step == "build" else lambda *_: fail)
    op = registry.find("attention")
    arguments = op.checks.typical(torch.device("cpu"))
    build = launch_sm90.build(architectures.named("sm_90"), dispatch.prepare(op, **arguments))
    with pytest.raises(BuildError):
        cache.kernel(build).launch()
    explanation = dualpath.explain("attention", **arguments)
    assert explanation.path == "triton"
    assert explanation.rejected["cute_attention_sm90"] == (
        f"it failed to {step}: RuntimeError: driver too old",
    )


FORWARD, BACKWARD = (
    f"dualpath.cute_kernels.attention.sm90.{x}.kernel" for x in ("forward", "backward")
)
GEMM, QUANTIZE = (
    "dualpath.cute_kernels.grouped_gemm.sm90.kernel",
    "dualpath.cute_kernels.quantize.fused",
)


@pytest.mark.parametrize(
    ("edited", "rebuilt"),
    [
        ("cute_kernels/attention/sm90/backward/consumer.py", {BACKWARD}),
        ("cute_kernels/attention/common/metadata.py", {FORWARD, BACKWARD}),
        ("cute_kernels/grouped_gemm/common/epilogue.py", {GEMM}),
        ("cute_kernels/grouped_gemm/sm80/mainloop.py", set()),
        ("cute_kernels/common/ptx.py", {FORWARD, BACKWARD, GEMM, QUANTIZE}),
        ("cute_kernels/quantize/launch.py", set()),
        ("ops/attention/api.py", set()),
    ],
)
def test_an_edit_changes_only_the_keys_of_kernels_that_use_the_file(monkeypatch, edited, rebuilt):
    modules = {FORWARD, BACKWARD, GEMM, QUANTIZE}
    read, digest = Path.read_bytes, sources.digest.__wrapped__
    before, target = {module: digest(module) for module in modules}, ROOT / "dualpath" / edited
    assert target.exists()
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"\n" * (path == target))
    assert {module for module in modules if digest(module) != before[module]} == rebuilt


def test_a_kernels_key_covers_every_module_that_importing_it_loads():
    code = f"""
import importlib, sys, dualpath
before = set(sys.modules)
importlib.import_module("{FORWARD}")
new = (name for name in set(sys.modules) - before if name.startswith("dualpath"))
print(*(sys.modules[name].__file__ for name in new))
"""
    loaded = {Path(name) for name in python("-c", code).stdout.split()}
    assert len(loaded) > 20
    assert loaded <= sources.used_by(FORWARD)


def test_sm_107_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr("cutlass.CUDA_VERSION", types.SimpleNamespace(major=12))
    with pytest.raises(RuntimeError, match=r"install dualpath\[cu13\]"):
        cache.compile_kernel(Build(__name__, 2, architectures.named("sm_107")))


def test_a_remainder_truncates_and_compiles_quietly(monkeypatch, capfd):
    @cute.jit
    def remainder(address: Int64):
        value = cute.make_tensor(cute.make_ptr(Int64, address), cute.make_layout(1))
        value[0] %= 4

    monkeypatch.setitem(globals(), "entry_point", lambda _: (remainder, Int64(0)))
    value = torch.tensor(-7)
    cache.compile_kernel(Build(__name__, None, SM90))(value.data_ptr())
    assert value == -3
    assert "warning" not in "".join(capfd.readouterr())
