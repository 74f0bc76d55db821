"""`dualpath precompile`."""

import re

import pytest
import torch

from dualpath.cli import main
from dualpath.cute_kernels.jit import cache
from dualpath.runtime import architectures, registry
from tests.support import DEVICE, HAS_GPU, python

SCRIPT = """
import torch, dualpath

device = "cuda" if torch.cuda.is_available() else "cpu"
rows = 16 if device == "cpu" else 1000
x = torch.ones(rows, 256, dtype=torch.bfloat16, device=device)
assert torch.equal(dualpath.dequantize(dualpath.quantize(x, dualpath.MXFP8())), x)
"""
LAYER = """
q = x.view(rows, 4, 64).requires_grad_()
out = dualpath.varlen_attention(q, q, q, seqlens_q=torch.tensor([rows], device=device))
offsets = torch.tensor([rows], dtype=torch.int32, device=device)
y = dualpath.grouped_gemm(out.flatten(1), x.new_ones(1, 8, 256).mT, offsets)
y.sum().backward()
assert (y == 256).all() and q.grad.isfinite().all()
"""
NO_COMPILING = "from dualpath.cute_kernels.jit import cache\ncache.compile_kernel = None\n"


@pytest.fixture(autouse=True)
def script(monkeypatch, tmp_path):
    monkeypatch.setenv("DUALPATH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "200")
    (tmp_path / "calls.py").write_text(SCRIPT)
    return tmp_path / "calls.py"


@pytest.fixture
def stored(monkeypatch):
    builds = []
    monkeypatch.setattr(cache, "store", builds.append)
    return builds


def precompile(*arguments):
    return main(["precompile", "--jobs", "1", *map(str, arguments)])


@pytest.mark.offline
def test_it_compiles_only_what_is_missing(script, tmp_path, capsys):
    kernels = [op.kernels for op in registry.OPS.values()]
    assert precompile(script, "--arch", "sm_89") == 0
    assert re.search(r"sm_89\W+cute_quantize\W+1\W+0", capsys.readouterr().out)
    first, second = (tmp_path / "cache").iterdir()
    first.write_bytes(b"damaged")
    written = second.stat().st_mtime_ns
    assert precompile(script, "--arch", "sm_89") == 0
    assert first.stat().st_size > 1000
    assert second.stat().st_mtime_ns == written
    assert [op.kernels for op in registry.OPS.values()] == kernels


def test_it_covers_the_fusion_of_a_recipe(script, stored, capsys):
    layer = "x, x.new_ones(2, 256, 256), x.new_ones(2, 256, 128), ids, ids.float()"
    call = f"ids = x[:, :1].long()\ndualpath.moe({layer}, recipe='blockfp8')\n"
    script.write_text(SCRIPT + call)
    assert precompile(script, "--arch", "sm_90", "--arch", "sm_120") == 0
    found = re.findall(r"(sm_\d+)\W+cute_gated_gemm", capsys.readouterr().out)
    assert found == ["sm_90"]


def test_it_covers_gradients_every_size_and_several_gpus(script, stored, capsys):
    script.write_text(SCRIPT + LAYER)
    assert precompile(script, "--arch", "sm_90", "--arch", "sm_120") == 0
    output = capsys.readouterr().out
    assert {build.target.name for build in stored} == {"sm_90", "sm_120"}
    assert re.search(r"sm_90\W+cute_attention_backward_sm90\W+2", output)
    # There are three tile heights, for the GEMM and for the gradient of its input.
    assert re.search(r"sm_90\W+cute_grouped_gemm_sm90\W+6", output)
    assert re.search(r"sm_120\W+cute_attention_backward_sm80\W+1", output)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_serving_call_of_any_size_covers_prefills_decodes_and_drafts(
    script, stored, capsys, queries
):
    call = f"q = x.new_ones(1, {queries}, 4, 64); kv = x.new_ones(1, 50, 1, 64)\n"
    script.write_text(SCRIPT + call + "dualpath.attention(q, kv, kv)")
    assert precompile(script, "--arch", "sm_90") == 0
    output = capsys.readouterr().out
    assert re.search(r"cute_attention_decode\W+2.*cute_attention_sm90\W+1", output, re.DOTALL)


def test_the_common_calls_all_have_a_hopper_kernel(stored, capsys):
    assert precompile("--arch", "sm_90") == 0
    assert len(stored) > 20
    assert "no CuTe kernel" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "arch", "message"),
    [
        (None, "sm_90", "which is not a file"),
        ("", "sm_90", "made no dualpath call"),
        ("1 / 0", "sm_90", "failed.*ZeroDivisionError"),
        ("raise SystemExit(3)", "sm_90", "exited with 3"),
        (SCRIPT, "gfx942", "nothing to compile.*it is for sm_80 to sm_12x, not gfx942"),
        (SCRIPT, "hopper", "--arch is 'hopper'"),
    ],
    ids=["missing", "empty", "raises", "exits", "amd", "misspelt"],
)
def test_bad_input(script, stored, capsys, text, arch, message):
    script.unlink() if text is None else script.write_text(text)
    assert precompile(script, "--arch", arch) == 2
    assert re.search(message, capsys.readouterr().err, re.DOTALL)
    assert not stored


@pytest.mark.skipif(HAS_GPU, reason="with a GPU, that one is the default")
def test_it_needs_to_know_the_gpu(script, capsys):
    assert precompile(script) == 2
    assert "name one with --arch" in capsys.readouterr().err


@pytest.mark.offline
def test_an_unwritable_cache_is_an_error(script, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert precompile(script, "--arch", "sm_90") == 2
    assert str(tmp_path / "cache") in capsys.readouterr().err


@pytest.mark.gpu
def test_a_cache_made_without_a_gpu_serves_without_compiling(script, monkeypatch):
    if architectures.real(DEVICE).family is not architectures.HOPPER or torch.version.hip:
        pytest.skip("only Hopper has a CuTe kernel for each of these calls")
    monkeypatch.delenv("DUALPATH_ARCH", raising=False)
    script.write_text(SCRIPT + LAYER)
    command = "-m", "dualpath", "precompile", script, "--arch", "sm_90", "--jobs", "2"
    python(*command, CUDA_VISIBLE_DEVICES="")
    python("-c", NO_COMPILING + SCRIPT + LAYER, DUALPATH_FORCE="cute")
