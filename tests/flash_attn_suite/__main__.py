"""Runs a seeded sample of flash-attn's own tests, unchanged, on dualpath. It needs a GPU."""

import argparse
import math
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
from pathlib import Path

from tests.flash_attn_suite import report, sample

NEEDED = 0.95


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.flash_attn_suite", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone of Dao-AILab/flash-attention")
    parser.add_argument("out", type=Path, help="a new folder for the outcomes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clusters", type=int, default=150, help="how many to run")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start none after this")
    parser.add_argument(
        "--only", type=int, nargs="+", help="run just the clusters with these numbers"
    )
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    options.checkout, options.out = options.checkout.resolve(), options.out.resolve()
    if missing := [name for name in sample.FILES if not (options.checkout / name).exists()]:
        parser.error(f"{options.checkout} has no {missing[0]}")
    if any(options.out.glob("*.jsonl")):
        parser.error(f"{options.out} holds the outcomes of another run")
    options.out.mkdir(parents=True, exist_ok=True)
    options.deadline = time.time() + options.seconds

    workers = [_start(options) for _ in range(options.workers)]
    while workers:
        multiprocessing.connection.wait([worker.sentinel for worker in workers])
        ended = [worker for worker in workers if not worker.is_alive()]
        workers = [worker for worker in workers if worker not in ended]
        workers += [_start(options) for worker in ended if worker.exitcode == os.EX_TEMPFAIL]
    cases = report.read(options.out)
    print(report.text(cases))
    return int(report.pass_rate(cases) < NEEDED)


def _start(options):
    worker = multiprocessing.get_context("fork").Process(target=_work, args=(options,))
    worker.start()
    return worker


def _work(options):
    # Only workers import torch, so that each gets a CUDA context of its own.
    import pytest

    from tests.flash_attn_suite.plugin import Worker

    with (options.out / f"worker-{os.getpid()}.log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.chdir(options.out)  # One test writes a file where it runs.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = [
        *(str(options.checkout / name) for name in sample.FILES),
        *("--rootdir", str(options.checkout), "-c", os.devnull, "--noconftest"),
        *("--import-mode=importlib", "--tb=line", "-qq"),
        *("-p", "no:cacheprovider", "--show-capture=no", "-W", "ignore"),
    ]
    pytest.main(arguments, plugins=[Worker(options)])


if __name__ == "__main__":
    sys.exit(main())
