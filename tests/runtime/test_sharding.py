"""Every op on DTensors, on four gloo ranks with CPU tensors."""

import json

import pytest

from tests.runtime import sharded_cases
from tests.support import run_ranks


@pytest.mark.offline
def test_every_case_equals_the_call_on_whole_tensors(tmp_path):
    run_ranks(sharded_cases.__name__, sharded_cases.RANKS, tmp_path)
    for rank in range(sharded_cases.RANKS):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert failures.keys() == sharded_cases.CASES.keys()
        assert not any(failures.values()), "\n".join(f"{x}: {y}" for x, y in failures.items() if y)
