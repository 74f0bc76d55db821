"""Run seeded random calls on every path, and compare the results with each other."""

import argparse
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from dualpath import dispatch
from dualpath.cli.common import add_json_option, default_device, positive, versions, write_json
from dualpath.errors import BuildError, UnsupportedError
from dualpath.runtime import architectures, records, registry
from dualpath.runtime.registry import AnyOp
from dualpath.verify import crosscheck, dumps
from dualpath.verify.comparison import Result, distance


@dataclass(frozen=True)
class Comparison:
    op: str
    case: str
    arguments: dict[str, str]
    # Each path's largest absolute error against the reference, by output. None is not finite.
    # For an output of bytes, the share of them that differ.
    errors: dict[str, dict[str, float | None]]
    skipped: dict[str, str]
    mismatch: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--op", action="append", choices=registry.OPS, help="default: every op")
    what.add_argument("--replay", type=Path, metavar="FILE", help="run a mismatch dump instead")
    parser.add_argument("--cases", type=positive, default=16, help="calls per op (default: 16)")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    add_json_option(parser)


def run(options: argparse.Namespace) -> int:
    device = default_device()
    # With JSON on standard output, everything else moves out of its way.
    console = Console(markup=False, highlight=False, stderr=options.json == "-")
    if device.type == "cuda":
        note = f"Comparing the paths on {torch.cuda.get_device_name(device)}."
    else:
        note = "No GPU: comparing Triton, in its interpreter, with the reference."
    console.print(note)

    total = 1 if options.replay else options.cases * len(options.op or registry.OPS)
    progress = track(
        _cases(options, device), "Comparing", total, console=Console(stderr=True), transient=True
    )
    results = [compare(*case) for case in progress]
    if not any(result.errors for result in results):
        raise UnsupportedError(f"nothing was compared.\n{_reasons_skipped(results)}")

    mismatches = [result for result in results if result.mismatch]
    console.print(_table(results))
    console.print(_reasons_skipped(results))
    for result in mismatches:
        console.print(f"\nCase {result.case}: {result.mismatch}", soft_wrap=True)
    console.print(f"Calls: {len(results)}. Mismatches: {len(mismatches)}.")
    if options.json:
        report = {"ok": not mismatches, "note": note, "device": str(device), "versions": versions()}
        write_json(options.json, report | {"cases": [asdict(result) for result in results]})
    return 1 if mismatches else 0


def _cases(
    options: argparse.Namespace, device: torch.device
) -> Iterator[tuple[AnyOp, str, dict[str, Any]]]:
    if options.replay:
        name, arguments = dumps.load(options.replay, device)
        yield registry.find(name), options.replay.name, arguments
        return
    for name, index in itertools.product(options.op or registry.OPS, range(options.cases)):
        op, case = registry.find(name), f"{options.seed}.{index}"
        yield op, case, op.checks.sample(random.Random(f"{name} {case}"), device)


def compare(
    op: AnyOp, case: str, arguments: dict[str, Any], with_reference: bool = True
) -> Comparison:
    args = op.prepare(op.bind(**arguments))
    call, arguments = op.lower(args), records.to_arguments(args)
    arch = architectures.of(call.device)
    results: dict[str, Result] = {}
    skipped = {}
    for kernel in op.kernels if with_reference else op.kernels[:-1]:
        if kernel.path in results or not kernel.is_listed(arch):
            continue
        reasons = dispatch.objections(kernel, arch, call)
        try:
            if not reasons:
                results[kernel.path] = crosscheck.result_of(op, arch, op.isolate(call), kernel)
        except BuildError as error:
            reasons = (str(error),)
        if reasons:
            skipped[kernel.path] = reasons[0]
    skipped = {path: reason for path, reason in skipped.items() if path not in results}

    pairs = itertools.combinations(results.values(), 2)
    mismatch = next(
        filter(None, (crosscheck.mismatch(op, arch, call, a, b, arguments) for a, b in pairs)), None
    )
    if mismatch:
        mismatch += crosscheck.dump(op, args, mismatch)
    errors = {}
    if truth := results.pop("reference", None):
        errors = {path: _errors(result.outputs, truth.outputs) for path, result in results.items()}
    described = {name: crosscheck.describe(value) for name, value in arguments.items()}
    return Comparison(op.name, case, described, errors, skipped, mismatch)


def _errors(outputs: Any, truth: Any) -> dict[str, float | None]:
    errors = {}
    for name, result, expected in zip(outputs._fields, outputs, truth, strict=True):
        if result is not None and result.numel():
            apart = distance(result, expected)
            error = ((apart > 0).float().mean() if result.itemsize == 1 else apart.max()).item()
            errors[name] = error if math.isfinite(error) else None
    return errors


def _table(results: list[Comparison]) -> Table:
    table = Table(
        *("op", "path", "calls", "largest error against the reference"),
        caption="For FP8 data and E8M0 scales, the error is the share of bytes that differ.",
    )
    for op, group in itertools.groupby(results, lambda result: result.op):
        comparisons = list(group)
        for path in dict.fromkeys(path for comparison in comparisons for path in comparison.errors):
            ran = [c.errors[path] for c in comparisons if path in c.errors]
            worst: dict[str, float] = {}
            for name, error in (item for errors in ran for item in errors.items()):
                worst[name] = max(worst.get(name, 0), math.inf if error is None else error)
            shown = [f"{name} {error:.1e}" for name, error in worst.items() if error]
            table.add_row(op, path, str(len(ran)), "\n".join(shown) or "0")
    return table


def _reasons_skipped(results: list[Comparison]) -> str:
    lines = (
        f"{path} did not run: {why}" for result in results for path, why in result.skipped.items()
    )
    return "\n".join(dict.fromkeys(lines))
