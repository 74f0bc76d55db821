"""Times packed attention on both paths, beside the peers and the floor. Needs a GPU."""

import argparse
import contextlib
import functools
import statistics
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

import dualpath
from benchmarks import attention_cases as cases
from benchmarks import timing
from benchmarks.attention_peers import PEERS, Arguments, import_peers
from benchmarks.markdown import PATHS
from benchmarks.paths import forced

_TWO_BF16_STEPS = 2 * torch.finfo(torch.bfloat16).eps


class WrongResultError(Exception):
    pass


def on_path(path: str, given: Arguments) -> Any:
    return forced(path, dualpath.varlen_attention, **given)


def bound(given: Arguments, peers: dict[str, Any]) -> dict[str, Any]:
    functions: dict[str, Any] = {path: functools.partial(on_path, path, given) for path in PATHS}
    return functions | {name: PEERS[name].bind(module, given) for name, module in peers.items()}


def check(
    name: str,
    result: torch.Tensor,
    expected: torch.Tensor,
    rows: int,
    tolerance: float = _TWO_BF16_STEPS,
) -> None:
    """Every live row of every head must be that near the reference, by norm."""
    result, expected = result[:rows].float(), expected[:rows].float()
    sizes = expected.norm(dim=-1).clamp(min=torch.finfo().tiny)  # Dropout can leave a row of 0.
    error = ((result - expected).norm(dim=-1) / sizes).max().item()
    if not error <= tolerance:
        raise WrongResultError(f"{name} is wrong: a row has relative error {error:.3g}")


def reason_to_skip(ours: bool, error: Exception) -> str:
    """A peer may fail in any way, and a path of ours only by not taking the call."""
    if ours and not isinstance(error, dualpath.UnsupportedError):
        raise error
    return f"{type(error).__name__}: {str(error)[:200]}"


def contenders(given: Arguments, peers: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """(checked functions to time, why the others were left out)."""
    rows = int(given["cu_seqlens_q"][-1])

    @functools.cache
    def expected(sinks: bool) -> torch.Tensor:
        return on_path("reference", given | {"out": None} | ({} if sinks else {"sinks": None}))

    functions, skipped = bound(given, peers), {}
    for name, function in functions.items():
        if given["out"] is not None:
            given["out"].fill_(torch.nan)
        try:
            sinks = given["sinks"] is not None and (name in PATHS or PEERS[name].has_sinks)
            check(name, function(), expected(sinks), rows)
        except Exception as error:
            skipped[name] = reason_to_skip(name in PATHS, error)
    return {name: functions[name] for name in functions if name not in skipped}, skipped


def measure(
    spec: dict[str, Any], peers: dict[str, Any], ceilings: dict[str, float]
) -> dict[str, Any]:
    case = cases.build(spec)
    functions, skipped = contenders(case.arguments, peers)
    if "capacity" in spec:
        tight = contenders(cases.build(cases.declared_tightly(spec)).arguments, {})[0]
        functions |= {f"{path}, tight": function for path, function in tight.items()}
    floor = max(case.flops / ceilings["flops_per_us"], case.least_bytes / ceilings["bytes_per_us"])
    return {
        "us": {"floor": floor, **timing.device_times(functions)},
        "extra_bytes": {path: extra_bytes(functions[path]) for path in PATHS if path in functions},
        "skipped": skipped,
    }


def extra_bytes(function: timing.Function) -> int:
    """Peak device memory during a call, beyond what it returns."""
    torch.cuda.reset_peak_memory_stats()
    result = function()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


def speedups(results: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Each peer's time over each path's, on the cases that both ran."""
    found = {}
    for path in PATHS:
        for peer in PEERS:
            times = [result["us"] for result in results.values()]
            ratios = [us[peer] / us[path] for us in times if peer in us and path in us]
            if ratios:
                found[f"{path} against {peer}"] = {
                    "geometric_mean": statistics.geometric_mean(ratios),
                    "worst": min(ratios),
                    "cases": len(ratios),
                }
    return found


def show(report: dict[str, Any], console: Console) -> None:
    rows = {name: result["us"] for name, result in report["cases"].items()}
    columns = list(dict.fromkeys(column for times in rows.values() for column in times))
    table = Table("case", title=f"Microseconds on {report['card']}")
    for column in columns:
        table.add_column(column, justify="right")
    for name, times in rows.items():
        table.add_row(name, *(f"{times[c]:.0f}" if c in times else "-" for c in columns))
    console.print(table)
    for name, speedup in report["speedups"].items():
        console.print(
            f"{name}: {speedup['geometric_mean']:.2f}x over {speedup['cases']} cases, "
            f"worst {speedup['worst']:.2f}x"
        )
    for name, reason in report["skipped"].items():
        console.print(f"skipped {name}: {reason}", markup=False)


def first_calls(spec: dict[str, Any]) -> None:
    for function in bound(cases.build(spec).arguments, import_peers()[0]).values():
        with contextlib.suppress(Exception):  # It is reported when it fails again.
            function()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    parser.add_argument("--case", action="append", choices=cases.WORKLOADS, help="default: all")
    options = timing.parse_arguments(parser)
    names = options.case or list(cases.WORKLOADS)
    timing.fill_caches(first_calls, [cases.WORKLOADS[name] for name in names])
    peers, skipped = import_peers()
    ceilings, results = timing.ceilings(), {}
    for name in track(names, "Timing", console=Console(stderr=True)):
        results[name] = measure(cases.WORKLOADS[name], peers, ceilings)
        skipped |= {f"{who} on {name}": why for who, why in results[name].pop("skipped").items()}
    report = timing.environment() | {
        "ceilings": ceilings,
        "cases": results,
        "speedups": speedups(results),
        "skipped": skipped,
    }
    show(report, Console())
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
