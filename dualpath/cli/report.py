"""Test and time the kernels on your GPU, and write a report to send to dualpath's maintainers."""

import argparse
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from rich.console import Console

from dualpath.cli import bench, compare, info, privacy, sweep, workers
from dualpath.cli.common import check_destination, default_device, positive, versions, write_json
from dualpath.runtime import architectures, child, registry, settings
from dualpath.verify import first_use

_FORMAT, _VERSION = "dualpath report", 1
_MOST_FAILURES = 3  # After this many in one part, the rest of it is left out.
# The report is about what a user gets by default.
_VARIABLES = {f"DUALPATH_{name}": "" for name in ("FORCE", "DEBUG", "DUMP_DIR", "ON_FALLBACK")}


class _Part(NamedTuple):
    """Items that one child process works through. `function` returns a list for each."""

    function: Callable[[Any], list[Any]]
    items: dict[str, Any]  # Each key says what the child is then doing.
    seconds: float


class _Done(NamedTuple):
    results: list[Any]
    failures: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", default="dualpath-report.json", help="default: dualpath-report.json"
    )
    compare.add_sweep_options(parser, parser)
    parser.add_argument(
        "--time-limit",
        type=positive,
        default=300,
        metavar="SECONDS",
        help="for one call, with its compiles (default: 300)",
    )


def run(options: argparse.Namespace) -> int:
    """This process never opens the GPU, so no kernel can keep it from writing the report."""
    check_destination(options.file, "the report")
    console = Console(markup=False, highlight=False, stderr=options.file == "-", soft_wrap=True)
    names = list(dict.fromkeys(options.op or registry.OPS))
    report: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, "versions": versions()}
    report |= {"played": settings.architecture(), "complete": False, "failures": []}

    def add(
        section: str, function: Callable[[Any], list[Any]], parts: Sequence[Any], jobs: int = 1
    ) -> None:
        tasks = [_Part(function, items, options.time_limit) for items in parts]
        done = workers.run(_work_through, tasks, jobs, f"Reporting: {section}")
        report[section] = [result for part in done for result in part.results]
        report["failures"] += [failure for part in done for failure in part.failures]
        if options.file != "-":  # An interrupted run still leaves what it has found.
            write_json(options.file, privacy.scrubbed(report))

    add("gpus", _gpus, [{"describing the GPU": None}])
    add("kernels", _kernels, [{f"trying {name}": name for name in names}])
    verdicts = (item for op in report["kernels"] for item in op["verdicts"].items())
    report["failures"] += [f"{name}: {why}" for name, why in verdicts if first_use.FAILED in why]
    cases = [[sweep.Case(name, 0, i) for i in range(options.cases)] for name in names]
    parts = [{f"comparing {x.op}, case {x.name}": x for x in each} for each in cases]
    free_bytes = report["gpus"][0]["free_bytes"] if report["gpus"] else None
    add("compare", _compare, parts, options.jobs or compare.default_jobs(free_bytes))
    add("bench", _bench, [{f"timing {name}": name for name in names}] if report["gpus"] else [])

    mismatches = [x["mismatch"] for x in (*report["compare"], *report["bench"]) if x["mismatch"]]
    report |= {"complete": True, "ok": not (mismatches or report["failures"])}
    write_json(options.file, privacy.scrubbed(report))
    _summarize(console, report, mismatches)
    if options.file != "-":
        console.print(f"The report is {options.file}. It holds no paths, user or host names.")
    return 0 if report["ok"] else 1


def _summarize(console: Console, report: dict[str, Any], mismatches: list[str]) -> None:
    for gpu in report["gpus"]:
        console.print(f"{gpu['name']}: {gpu['architecture']}, driver {gpu['driver']}")
    if not report["gpus"]:
        console.print("No GPU was found, so nothing was timed.")
    for each in report["bench"]:
        times = ", ".join(f"{path} {time:.0f} us" for path, time in each["microseconds"].items())
        console.print(f"{each['op']}: {times}; auto takes {each['auto']}")
    for problem in (*mismatches, *(f"Failure: {failure}" for failure in report["failures"])):
        console.print(problem)
    console.print(
        f"Calls compared: {len(report['compare'])}. Mismatches: {len(mismatches)}. "
        f"Hangs, faults and errors: {len(report['failures'])}."
    )


def _work_through(part: _Part) -> _Done:
    """After an item hangs or faults, a new child goes on from the next."""
    done, waiting = _Done([], []), list(part.items)
    while waiting and len(done.failures) < _MOST_FAILURES:
        rest = part._replace(items={doing: part.items[doing] for doing in waiting})
        values, failure = child.run(_in_child, rest, _VARIABLES)
        done.results.extend(result for value in values for result in value)
        del waiting[: len(values) + 1]
        if failure:
            done.failures.append(str(failure))
    if waiting:
        done.failures[-1] += f"; {len(waiting)} more after it were not tried"
    return done


def _in_child(part: _Part) -> Iterator[object]:
    torch.set_num_threads(1)
    for doing, item in part.items.items():
        yield child.Step(doing, part.seconds)
        results = part.function(item)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # A hang or a fault must show in the step that caused it.
        yield results


def _gpus(_: None) -> list[dict[str, Any]]:
    """The GPU that is tested, if there is one."""
    device = default_device()
    if device.type != "cuda":
        return []
    arch, (free, total) = architectures.real(device), torch.cuda.mem_get_info(device)
    gpu = {"name": torch.cuda.get_device_name(device), "architecture": arch.name}
    sizes = {"multiprocessors": arch.multiprocessors, "bytes": total, "free_bytes": free}
    return [{**gpu, **sizes, "driver": _driver()}]


def _driver() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=60).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None


def _kernels(name: str) -> list[dict[str, Any]]:
    return [{"op": name, "verdicts": info.verdicts(registry.find(name), default_device(), None)}]


def _compare(case: sweep.Case) -> list[dict[str, Any]]:
    return list(map(asdict, sweep.compare_cases([case], default_device())))


def _bench(name: str) -> list[dict[str, Any]]:
    return list(map(asdict, bench.time_in_layer(name, default_device())))
