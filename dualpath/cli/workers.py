"""Runs a command's tasks in several processes, with a progress bar."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track

from dualpath.runtime import notices

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")


def default_jobs(most: int) -> int:
    return min(os.cpu_count() or 1, most)


def run(
    function: Callable[[Task], Outcome], tasks: Sequence[Task], jobs: int, doing: str
) -> list[Outcome]:
    """The outcomes come in the order in which the tasks end. A single job runs in this process."""
    jobs = min(jobs, len(tasks))
    with contextlib.ExitStack() as stack:
        outcomes: Iterable[Outcome] = map(function, tasks)
        if jobs > 1:
            pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start)
            stack.callback(pool.shutdown, cancel_futures=True)
            futures = [pool.submit(function, task) for task in tasks]
            outcomes = (future.result() for future in as_completed(futures))
        return list(
            track(outcomes, doing, len(tasks), console=Console(stderr=True), transient=True)
        )


def _start() -> None:
    torch.set_num_threads(1)
    notices.logger.disabled = True  # The progress bar already says why the user waits.
