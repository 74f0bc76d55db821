"""The runner of flash-attn's own tests, on a small stand-in for a checkout."""

import collections
import itertools
import subprocess
import sys

import pytest

from tests.flash_attn_suite import report, sample
from tests.support import ROOT

TESTS = """
import pytest, torch
from flash_attn import flash_attn_func

attempts = []

@pytest.mark.parametrize("d", [16, 32])
@pytest.mark.parametrize("kind,number", [("passes", 1), ("fails", 2), ("skips", 3), ("full", 4)])
def test_kinds(d, kind, number, monkeypatch):
    assert flash_attn_func.__module__ == "dualpath.integrations.flash_attn"
    attempts.append((d, kind))
    if kind == "skips":
        pytest.skip("not here")
    if kind == "full" and attempts.count((d, kind)) == 1:
        raise torch.OutOfMemoryError("CUDA out of memory")
    assert number != 2

@pytest.mark.skipif(True, reason="never")
def test_marked():
    raise AssertionError
"""


def grid(name, version, **axes):
    return sample.Grid(name, version, [[{key: x} for x in each] for key, each in axes.items()])


GRIDS = [
    grid("large", 2, d=range(40), dtype="ab", seqlen_q=[*range(199), 1 << 24]),
    grid("small", 2, d=range(25), seqlen_q=range(40)),
    grid("other", 3, d=range(60), causal=[False, True]),
]


def test_the_sample_is_seeded_stratified_and_clustered():
    first, again, another = (list(sample.clusters(GRIDS, seed)) for seed in (0, 0, 1))
    assert first == again != another
    counts = collections.Counter(drawn.name for drawn, _ in first[:100])
    assert counts == {"large": 40, "small": 10, "other": 50}
    cases = [(drawn.name, *case.items()) for drawn, cases in first for case in cases]
    assert len(set(cases)) == len(cases) == (80 + 25) * sample.CLUSTER + 120
    for _, cases in first:
        assert len({(case["d"], case.get("dtype")) for case in cases}) == 1
        assert max(map(sample.size, cases)) <= sample.LARGEST


def test_every_case_of_a_test_is_as_likely():
    grids = [grid("test", 2, d=range(3), seqlen_q=range(2 * sample.CLUSTER))]
    draws = (next(sample.clusters(grids, seed))[1] for seed in range(1200))
    counts = collections.Counter(tuple(x.values()) for x in itertools.chain.from_iterable(draws))
    assert len(counts) == grids[0].size
    # The mean is 200, and the standard deviation 13.
    assert 140 < min(counts.values()) <= max(counts.values()) < 260


@pytest.mark.offline
def test_a_run_records_every_outcome(tmp_path):
    for name in (*sample.FILES, "flash_attn/cute/testing.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(TESTS if name == "tests/test_flash_attn.py" else "")
    command = [sys.executable, "-m", "tests.flash_attn_suite", tmp_path, tmp_path / "out"]
    run = subprocess.run([*command, "--workers=1"], cwd=ROOT, capture_output=True, text=True)
    cases = report.read(tmp_path / "out")
    outcomes = collections.Counter((case["outcome"], case.get("retries")) for case in cases)
    assert outcomes == {
        ("passed", None): 2,
        ("passed", 1): 2,
        ("failed", None): 2,
        ("skipped", None): 3,
    }
    assert run.returncode == 1
    assert "66.7%  all" in run.stdout
    assert "2  version 2, test_flash_attn.py:16: assert N != N" in run.stdout


def test_cases_that_never_ended_count_against_the_rate(tmp_path):
    (tmp_path / "0.jsonl").write_text('{"cases": 4}\n{"outcome": "passed"}\n')
    assert report.pass_rate(report.read(tmp_path)) == 0.25
