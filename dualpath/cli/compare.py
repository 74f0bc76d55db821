"""Run seeded random calls on every path, and compare the results with each other."""

import argparse
import functools
import itertools
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from dualpath.cli import workers
from dualpath.cli.common import add_json_option, default_device, positive, versions, write_json
from dualpath.cli.sweep import CASES_IN_A_ROUND, Case, Comparison, compare, compare_cases
from dualpath.errors import UnsupportedError
from dualpath.runtime import registry
from dualpath.verify import dumps

_MOST_JOBS = 16
_GPU_BYTES_FOR_A_JOB = 3 << 30
_NAMES = {"cute": "CuTe", "triton": "Triton"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    add_sweep_options(parser, what)
    what.add_argument("--replay", type=Path, metavar="FILE", help="run a mismatch dump instead")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    add_json_option(parser)


def add_sweep_options(parser: argparse.ArgumentParser, group: Any) -> None:
    """`group` is the parser, or a group of its arguments, that gets `--op`."""
    group.add_argument("--op", action="append", choices=registry.OPS, help="default: every op")
    parser.add_argument(
        "--cases", type=positive, default=CASES_IN_A_ROUND, help="calls per op (default: 16)"
    )
    parser.add_argument(
        "--jobs", type=positive, help=f"processes (default: one a core, up to {_MOST_JOBS})"
    )


def default_jobs(free_gpu_bytes: int | None) -> int:
    jobs = workers.default_jobs(_MOST_JOBS)
    if free_gpu_bytes is None:
        return jobs
    return min(jobs, max(1, free_gpu_bytes // _GPU_BYTES_FOR_A_JOB))


def run(options: argparse.Namespace) -> int:
    device = default_device()
    # With JSON on standard output, everything else moves out of its way.
    console = Console(markup=False, highlight=False, stderr=options.json == "-")
    if device.type == "cuda":
        note = f"Comparing the paths on {torch.cuda.get_device_name(device)}."
        console.print(f"{note} The first run takes longer, as it compiles the kernels.")
    else:
        note = "No GPU: comparing Triton, in its interpreter, with the reference."
        console.print(note)

    results = [_replay(options.replay, device)] if options.replay else _sweep(options, device)
    if not any(result.errors for result in results):
        raise UnsupportedError(f"nothing was compared.\n{_reasons_skipped(results)}")

    mismatches = [result for result in results if result.mismatch]
    by_op = [list(group) for _, group in itertools.groupby(results, lambda result: result.op)]
    console.print(_table(by_op))
    console.print(_reasons_skipped(results))
    for result in mismatches:
        console.print(f"\nCase {result.case}: {result.mismatch}", soft_wrap=True)
    console.print("", *map(_verdict, by_op), sep="\n", soft_wrap=True)
    console.print(f"Calls: {len(results)}. Mismatches: {len(mismatches)}.")
    if options.json:
        report = {"ok": not mismatches, "note": note, "device": str(device), "versions": versions()}
        write_json(options.json, report | {"cases": [asdict(result) for result in results]})
    return 1 if mismatches else 0


def _replay(path: Path, device: torch.device) -> Comparison:
    name, arguments = dumps.load(path, device)
    try:
        op = registry.find(name)
        op.bind(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} doesn't hold a valid call: {error}") from error
    return compare(op, path.name, arguments)


def _sweep(options: argparse.Namespace, device: torch.device) -> list[Comparison]:
    """One process takes all the cases of a variant, so that its kernels compile once."""
    names = dict.fromkeys(options.op or registry.OPS)
    cases = [Case(name, options.seed, i) for name in names for i in range(options.cases)]
    groups: dict[object, list[Case]] = {}
    for case in cases:
        groups.setdefault((case.op, case.variant), []).append(case)
    # Attention takes the longest to compile, so it starts first.
    tasks = sorted(groups.values(), key=lambda task: "attention" not in task[0].op)
    on_gpu = device.type == "cuda"
    jobs = options.jobs or default_jobs(torch.cuda.mem_get_info(device)[0] if on_gpu else None)
    done = workers.run(functools.partial(compare_cases, device=device), tasks, jobs, "Comparing")
    found = {(result.op, result.case): result for results in done for result in results}
    return [found[case.op, case.name] for case in cases]


def _table(by_op: list[list[Comparison]]) -> Table:
    table = Table(
        *("op", "path", "calls", "largest error against the reference"),
        caption="For FP8 data and E8M0 scales, the error is the share of bytes that differ.",
    )
    for comparisons in by_op:
        for path in _paths(comparisons):
            ran = [c.errors[path] for c in comparisons if path in c.errors]
            worst: dict[str, float] = {}
            for name, error in (item for errors in ran for item in errors.items()):
                worst[name] = max(worst.get(name, 0), math.inf if error is None else error)
            shown = [f"{name} {error:.1e}" for name, error in worst.items() if error]
            table.add_row(comparisons[0].op, path, str(len(ran)), "\n".join(shown) or "0")
    return table


def _paths(comparisons: list[Comparison]) -> list[str]:
    return [path for path in _NAMES if any(path in each.errors for each in comparisons)]


def _verdict(comparisons: list[Comparison]) -> str:
    op, ran = comparisons[0].op, [each for each in comparisons if each.errors]
    if not ran:
        return f"{op}: no kernel ran."
    wrong, calls = (
        sum(bool(each.mismatch) for each in ran),
        f"{len(ran)} call{'s' * (len(ran) > 1)}",
    )
    verdict = (
        f"the paths DISAGREE on {wrong} of {calls}" if wrong else f"the paths agree on {calls}"
    )
    nearness = []
    for path in _paths(ran):
        shares = [each.tolerance_used.get(path, 0.0) for each in ran]
        used = max(math.inf if share is None else share for share in shares)
        words = (
            "is beyond any tolerance" if used == math.inf else f"used {used:.0%} of its tolerance"
        )
        nearness.append(f"{_NAMES[path]} {words}")
    return f"{op}: {verdict}. {', and '.join(nearness)}."


def _reasons_skipped(results: list[Comparison]) -> str:
    lines = (
        f"{path} did not run: {why}" for result in results for path, why in result.skipped.items()
    )
    return "\n".join(dict.fromkeys(lines))
