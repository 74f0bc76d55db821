"""Every op on DTensors, on four gloo ranks with CPU tensors."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime import sharded_cases
from tests.support import python


@pytest.mark.offline
def test_every_case_equals_the_call_on_whole_tensors(tmp_path):
    loopback = socket.if_indextoname(1)

    def run(rank):
        python(
            "-m",
            sharded_cases.__name__,
            rank,
            tmp_path,
            GLOO_SOCKET_IFNAME=loopback,
            CUDA_VISIBLE_DEVICES="",
        )
        return json.loads((tmp_path / f"{rank}.json").read_text())

    with ThreadPoolExecutor(sharded_cases.RANKS) as pool:
        for failures in pool.map(run, range(sharded_cases.RANKS)):
            assert failures.keys() == sharded_cases.CASES.keys()
            assert not any(failures.values()), "\n".join(
                f"{x}: {y}" for x, y in failures.items() if y
            )
