"""Times the quantizers beside a copy of the same bytes. Needs a GPU."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

import dualpath
from benchmarks import timing
from benchmarks.markdown import PATHS
from benchmarks.paths import available, forced
from benchmarks.quantize_cases import FORMATS, Case, all_cases, bytes_of

GROUPS = ("headline", "activations", "formats", "other")
DTYPES = ("bfloat16", "float16", "float32")


def runner(case: Case, path: str) -> Callable[[], Any]:
    function, args, options = case.bind()
    return functools.partial(forced, path, function, *args, **options)


def _first_calls(case: Case) -> None:
    """Sizes are in no compile key, so a small call builds the kernel that a large one uses."""
    rows, columns = (128 + extent % 128 for extent in case.shape)
    for path in PATHS:
        available(runner(dataclasses.replace(case, shape=(rows, columns)), path))


def torchao_runner(case: Case) -> Callable[[], Any] | None:
    """The same work from compiled torchao, whose scales are not swizzled. None if it is missing."""
    try:
        from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    except ImportError:
        return None
    fmt = FORMATS[case.format]
    assert fmt is not None

    def work(*operands: torch.Tensor) -> list[Any]:
        y = operands[-1]
        if case.operation != "quantize":
            a, b = y.float().chunk(2, 1)
            s = a.sigmoid()
            if len(operands) == 1:
                y = (a * s * b).to(case.dtype)
            else:
                dy = operands[0].float()
                y = torch.cat([(s + a * s * (1 - s)) * dy * b, a * s * dy], 1).to(case.dtype)
        matrices = [y, y.T.contiguous()] if fmt.columnwise else [y]
        return [to_mx(matrix, fmt.dtype, 32, ScaleCalculationMode.RCEIL) for matrix in matrices]

    tensors = [argument for argument in case.bind()[1] if isinstance(argument, torch.Tensor)]
    return functools.partial(torch.compile(work, dynamic=False), *tensors)


def measure(case: Case, with_torchao: bool) -> dict[str, Any]:
    runs = {path: runner(case, path) for path in PATHS}
    with dualpath.cross_check():
        runs = {path: run for path, run in runs.items() if available(run)}
    function, args, options = case.bind()
    size = bytes_of(args, function(*args, **options))
    runs |= timing.copies(size)
    peer = torchao_runner(case) if with_torchao else None
    if peer is not None:
        runs["torchao"] = peer
    headline = case.group == "headline"
    times = timing.device_times(runs, rounds=3 if headline else 1, ms=24 if headline else 12)
    return dataclasses.asdict(case) | {
        "dtype": str(case.dtype).removeprefix("torch."),
        "bytes": size,
        "us": timing.with_best_copy(times),
    }


def show(results: list[dict[str, Any]], card: str) -> None:
    columns = ("cute", "triton", "torchao")
    table = Table(
        "operation", "format", "dtype", "shape", "copy", *columns, title=f"Microseconds on {card}"
    )
    table.caption = "In brackets: the copy's time over that time."
    for result in results:
        us = result["us"]
        labels = (
            result["operation"],
            result["format"],
            result["dtype"],
            "x".join(map(str, result["shape"])),
        )
        cells = (
            f"{us[name]:.0f} ({us['copy'] / us[name]:.2f})" if name in us else "-"
            for name in columns
        )
        table.add_row(*labels, f"{us['copy']:.0f}", *cells)
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantize", description=__doc__)
    parser.add_argument("--group", action="append", choices=GROUPS, help="default: all")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="default: all")
    options = timing.parse_arguments(parser)
    groups, dtypes = options.group or GROUPS, [getattr(torch, x) for x in options.dtype or DTYPES]
    cases = [case for case in all_cases() if case.group in groups and case.dtype in dtypes]
    timing.fill_caches(_first_calls, cases)
    environment, results = timing.environment(), []
    for case in track(cases, "Timing", console=Console(stderr=True)):
        with_torchao = case.group == "headline" and case.shape == cases[0].shape
        results.append(measure(case, with_torchao and case.format == "both"))
        # An interruption then loses nothing.
        timing.save(environment | {"cases": results}, options.json)
    show(results, environment["card"])


if __name__ == "__main__":
    main()
