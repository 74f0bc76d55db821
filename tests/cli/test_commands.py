import json
import re
import signal
import subprocess
import sys

import pytest
import torch

from dualpath.cli import main
from dualpath.runtime import registry
from tests.support import HAS_GPU, ROOT, plant, python

DUMP = {"format": "dualpath mismatch", "version": 1, "op": "activation", "arguments": {}}


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")


def test_info():
    output = python("-m", "dualpath", "info").stdout
    for text in (torch.__version__, *registry.OPS, "chosen", "cute_attention_sm90"):
        assert text in output


def test_info_answers_for_another_gpu(capsys):
    assert main(["info", "--arch", "sm_121"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"cute_attention_sm80\W+chosen", output)
    assert "it needs a Hopper GPU (sm_90), not sm_121" in output
    assert "99 KiB of shared memory, mma.sync, TMA, FP4 conversion" in output
    assert main(["info", "--arch", "blackwell"]) == 2
    assert "--arch is 'blackwell'; it must name a GPU" in capsys.readouterr().err


def test_compare_reports_each_paths_error(capsys):
    assert main(["compare", "--cases", "3", "--op", "attention", "--jobs", "2", "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert report["ok"]
    assert [case["op"] for case in report["cases"]] == ["attention"] * 3
    # For an FP8 output, the figure is a share of bytes instead.
    plain = [c for c in report["cases"] if "float8" not in c["arguments"].get("out_dtype", "")]
    assert plain
    assert all(0 < case["errors"]["triton"]["out"] < 0.05 for case in plain)
    assert all(0 < case["tolerance_used"]["triton"] < 1 for case in report["cases"])
    assert re.search(r"attention: the paths agree on 3 calls. .*Triton used \d+% of", printed.err)
    assert ("No GPU: comparing Triton" in printed.err) != HAS_GPU


def test_mismatch_exits_with_1_and_replays(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path / "dumps"))
    report = tmp_path / "report.json"
    with monkeypatch.context() as planted:
        plant(planted, "triton", lambda outputs: outputs.out.add_(0.5))
        assert (
            main(["compare", "--cases", "1", "--op", "varlen_attention", "--json", str(report)])
            == 1
        )
        (dump,) = (tmp_path / "dumps").iterdir()
        assert main(["compare", "--replay", str(dump)]) == 1
    assert "disagree" in json.loads(report.read_text())["cases"][0]["mismatch"]
    assert main(["compare", "--replay", str(dump)]) == 0
    output = capsys.readouterr().out
    assert "varlen_attention: the paths DISAGREE on 1 of 1 call." in output
    assert "Calls: 1. Mismatches: 0." in output


def test_version_1_dump_still_replays():
    assert main(["compare", "--replay", str(ROOT / "tests" / "data" / "mismatch-v1.pt")]) == 0


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"text", "is damaged, or is not a dualpath mismatch dump"),
        ({"weights": 1}, "is not a dualpath mismatch dump"),
        ({"format": "dualpath mismatch", "version": 99}, "version 99.*upgrade dualpath"),
        *(
            ({x: y for x, y in DUMP.items() if x != field}, f"its {field} field is missing")
            for field in ("version", "op", "arguments")
        ),
        (DUMP | {"op": "sort"}, "doesn't hold a valid call: op is 'sort'"),
        (DUMP, "doesn't hold a valid call: missing a required argument: 'x'"),
    ],
)
def test_bad_replay_file(tmp_path, capsys, contents, message):
    file = tmp_path / "dump.pt"
    if isinstance(contents, bytes):
        file.write_bytes(contents)
    elif contents:
        torch.save(contents, file)
    assert main(["compare", "--replay", str(file)]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_comparing_nothing_is_not_a_pass(pretend, capsys):
    pretend("sm_75")
    assert main(["compare", "--cases", "1", "--jobs", "1"]) == 2
    assert "nothing was compared" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["bench", "compare"])
@pytest.mark.parametrize("contents", [b"import torch", b'{"versions": 3}', b"{\xff", b"PK\x03\x04"])
def test_json_replaces_no_other_file(tmp_path, capsys, command, contents):
    (file := tmp_path / "calls.py").write_bytes(contents)
    assert main([command, "--json", str(file)]) == 2
    assert "is not a report of dualpath's" in capsys.readouterr().err
    assert file.read_bytes() == contents


def test_json_replaces_an_empty_file_or_a_report(tmp_path, capsys):
    (file := tmp_path / "report.json").touch()
    command = ["compare", "--op", "amax", "--cases", "1", "--json"]
    for seed in "01":
        assert main([*command, str(file), "--seed", seed]) == 0
        assert json.loads(file.read_text())["cases"][0]["case"] == f"{seed}.0"
    assert main([*command, str(tmp_path / "missing" / "report.json")]) == 2
    assert "a folder that exists" in capsys.readouterr().err


def test_a_reader_that_leaves_ends_the_command_quietly():
    command = [sys.executable, "-m", "dualpath", "info", "--arch", "sm_90"]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as info:
        info.stdout.close()
        assert (info.stderr.read(), info.wait()) == (b"", -signal.SIGPIPE)
