"""`dualpath bench`."""

import json

import pytest
import torch

from dualpath.cli import bench, main
from tests.support import HAS_GPU, plant

SCRIPT = """
import torch, dualpath

print("not JSON")
for rows in (128, 128, 256):
    dualpath.quantize(torch.ones(rows, 256, dtype=torch.bfloat16, device="cuda"), dualpath.MXFP8())
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "calls.py").write_text(SCRIPT)
    return str(tmp_path / "calls.py")


@pytest.mark.gpu
def test_a_layer(tmp_path, capsys):
    shape = "--lengths", "300,41", "--heads", "4/2", "--head-dim", "64", "--width", "128"
    assert main(["bench", *shape, "--json", str(tmp_path / "times.json")]) == 0
    calls = {
        call["op"]: call for call in json.loads((tmp_path / "times.json").read_text())["calls"]
    }
    assert {"varlen_attention_backward", "grouped_gemm_weight_gradient", "moe"} < set(calls)
    assert calls["varlen_attention"]["arguments"]["k"].startswith("bfloat16[341, 2, 64]")
    for call in calls.values():
        assert {*call["microseconds"], *call["skipped"]} == {"cute", "triton"}
        assert call["microseconds"][call["auto"]] > 0
    assert "Microseconds on" in capsys.readouterr().out


@pytest.mark.gpu
def test_each_distinct_call_of_a_script_is_timed_once(script, capsys):
    assert main(["bench", script, "--json"]) == 0
    calls = json.loads(capsys.readouterr().out)["calls"]
    assert [call["arguments"]["x"][:12] for call in calls] == ["bfloat16[128", "bfloat16[256"]


@pytest.mark.gpu
def test_a_mismatch_is_reported(script, monkeypatch, capsys):
    if torch.version.hip:
        pytest.skip("there is no CuTe result to disagree with")
    plant(monkeypatch, "triton", lambda outputs: outputs.rowwise_data.zero_())
    assert main(["bench", script]) == 1
    assert "disagree" in capsys.readouterr().out


def test_the_layer_is_valid_whatever_its_sizes():
    layer = bench._LAYER | {"lengths": [5, 2], "heads": [2, 1], "head_dim": 8, "width": 3}
    seen = []
    with bench.dispatch.watching(lambda op, _: seen.append(op.name)):
        bench._run_layer(bench.argparse.Namespace(**layer), torch.device("cpu"))
    assert len(seen) == 10


def test_a_script_takes_no_shape(script, capsys):
    assert main(["bench", script, "--head-dim", "64"]) == 2
    assert "--head-dim was given, but a script" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--lengths", "5,x"], ["--heads", "8/0"], ["--dtype", "int8"]])
def test_bad_shapes(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags])
    assert f"argument {flags[0]}" in capsys.readouterr().err


@pytest.mark.skipif(HAS_GPU, reason="it is about a machine without a GPU")
def test_it_needs_a_gpu(capsys):
    assert main(["bench"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
