"""`dualpath report`."""

import getpass
import json
import platform

import pytest

from dualpath.cli import info, main, privacy, report
from dualpath.runtime import child
from dualpath.runtime.child import Cause, Failure, Outcome, Step
from dualpath.verify import first_use
from tests.support import HAS_GPU, planted_kernels


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves starting an interpreter for each part."""

    def run(function, task, variables):
        return Outcome([x for x in function(task) if not isinstance(x, Step)], None)

    monkeypatch.setattr(child, "run", run)


def test_a_report_has_every_part_and_replaces_an_older_one(in_this_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for cases in (1, 2):
        assert main(["report", "--op", "quantize", "--cases", str(cases)]) == 0
        found = json.loads((tmp_path / "dualpath-report.json").read_text())
        assert [case["case"] for case in found["compare"]] == ["0.0", "0.1"][:cases]
    assert (found["ok"], found["complete"], found["failures"]) == (True, True, [])
    assert found["versions"]["dualpath"]
    assert any(x.startswith("chosen") for x in found["kernels"][0]["verdicts"].values())
    assert len(found["gpus"]) == len(found["bench"]) == HAS_GPU
    assert all(each["microseconds"]["triton"] > 0 for each in found["bench"])


def test_a_failed_first_use_check_is_a_failure(in_this_process, monkeypatch, capsys):
    why = f"{first_use.FAILED}. It hung."
    monkeypatch.setattr(info, "verdicts", lambda *_: {"triton_amax": "chosen", "cute_amax": why})
    assert main(["report", "-", "--op", "amax", "--cases", "1"]) == 1
    assert json.loads(capsys.readouterr().out)["failures"] == [f"cute_amax: {why}"]


def test_a_hang_costs_one_case(monkeypatch, tmp_path, capsys):
    real = child.run

    def only_compare(function, part, variables):
        if part.function is not planted_kernels.compare_with_a_hang:
            return Outcome([[]], None)
        # The hang is the first case, and the second needs time to compile on a busy machine.
        return real(function, part._replace(seconds=1 if len(part.items) == 2 else 300), variables)

    monkeypatch.setattr(child, "run", only_compare)
    monkeypatch.setattr(report, "_compare", planted_kernels.compare_with_a_hang)
    assert main(["report", str(tmp_path / "a.json"), "--op", "amax", "--cases", "2"]) == 1
    found = json.loads((tmp_path / "a.json").read_text())
    assert found["failures"] == ["while comparing amax, case 0.0, it did not finish in 1 s"]
    assert [(case["case"], case["mismatch"]) for case in found["compare"]] == [("0.1", None)]
    assert "Hangs, faults and errors: 1." in capsys.readouterr().out


def test_a_part_that_keeps_failing_is_cut_short_and_tells_nothing_private(monkeypatch, capsys):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab7.example.org")
    monkeypatch.setenv("DUALPATH_CACHE_DIR", "/data/secret project/cache")
    detail = (
        "ada@lab7 can't read '/home/ada/x.py' or /data/secret project/cache/y on lab7.example.org"
    )
    failure = Failure(Step("trying", 1), Cause.ERROR, detail)
    monkeypatch.setattr(child, "run", lambda *_: Outcome([], failure))
    assert main(["report", "-", "--op", "amax", "--cases", "5"]) == 1
    failures = json.loads(capsys.readouterr().out)["failures"]
    expected = "while trying, <name>@<name> can't read <path> or <path> on <name>"
    assert failures == [expected] * 4 + [f"{expected}; 2 more after it were not tried"]


def test_a_user_may_share_a_name_with_a_path_of_ours(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "triton")
    timing = {"auto": "triton", "microseconds": {"triton": 1.5}}
    assert privacy.scrubbed(timing) == timing


def test_a_report_replaces_no_other_file(tmp_path, capsys):
    (file := tmp_path / "notes.json").write_text("{}")
    assert main(["report", str(file)]) == 2
    assert "the report would replace" in capsys.readouterr().err
    assert file.read_text() == "{}"


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_a_real_report_of_attention(tmp_path):
    assert main(["report", str(tmp_path / "a"), "--op", "varlen_attention", "--cases", "1"]) == 0
    found = json.loads((tmp_path / "a").read_text())
    assert found["gpus"][0]["multiprocessors"] > 0
    assert found["bench"][0]["microseconds"]["triton"] > 0
    assert "/" not in (tmp_path / "a").read_text()
