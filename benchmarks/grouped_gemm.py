"""Times the grouped GEMM beside torch's BF16 `grouped_mm`. Needs a GPU."""

import argparse
import functools
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor
from torch.nn.functional import grouped_mm

import dualpath
from benchmarks import timing
from benchmarks.markdown import PATHS
from benchmarks.paths import available, forced
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from dualpath.formats import Format
from dualpath.ops.grouped_gemm.api import grouped_gemm_weight_gradient, quantized_weight_gradient

CASES = json.loads((Path(__file__).parent / "workloads.json").read_text())["grouped_gemm"]
FORMATS: dict[str, Format] = {"mxfp8": MXFP8(), "nvfp4": NVFP4(), "blockfp8": BlockFP8((128, 128))}
# "bf16" has weights contiguous along K, as a model stores them. The gradient of `a` reads them as
# "bf16 by column" does.
KINDS = ("bf16", "bf16 by column", "weight gradient", *FORMATS)
# These are weights beside 16-bit rows, and the GEMMs of a step with both operands quantized.
DECODED: dict[str, Format] = {"mxfp4": MXFP4(), "decoded blockfp8": BlockFP8((128, 128))}
_MXFP8, _NVFP4 = MXFP8(columnwise=True, swizzle=True), NVFP4(columnwise=True, swizzle=True)
STEPS: dict[str, tuple[Format, Format]] = {
    "blockfp8": (BlockFP8(columnwise=True), BlockFP8((128, 128), columnwise=True)),
    "mxfp8": (_MXFP8, _MXFP8),
    "nvfp4": (_NVFP4, _NVFP4),
}
PASSES = ("forward", "input gradient", "weight gradient")
MORE_KINDS = (*DECODED, *(f"{name}: {each}" for name in STEPS for each in PASSES))

Operands = tuple[Any, ...]


def operands(kind: str, sizes: list[int], k: int, n: int, device: str = "cuda") -> Operands:
    random = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    a = random(sum(sizes), k)
    offsets = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)
    if ": " in kind:
        return _of_step(kind, a, random(len(a), n), random(len(sizes) * n, k), offsets)
    if kind == "weight gradient":
        return random(len(a), n), a, offsets
    if kind == "bf16 by column":
        return a, random(len(sizes), k, n), offsets
    weights = random(len(sizes), n, k)
    if kind == "bf16":
        return a, weights.mT, offsets
    tokens = dualpath.quantize(a, BlockFP8()) if kind == "blockfp8" else a
    return tokens, dualpath.quantize(weights, (FORMATS | DECODED)[kind]), offsets


def _of_step(kind: str, x: Tensor, dy: Tensor, weights: Tensor, offsets: Tensor) -> Operands:
    name, which = kind.split(": ")
    fmt, weights_fmt = STEPS[name]
    sizes = torch.nn.functional.pad(offsets, (1, 0)).diff()
    xq, dyq = (dualpath.quantize(rows, fmt, group_sizes=sizes) for rows in (x, dy))
    if which == "weight gradient":
        return dyq, xq
    equal = torch.full_like(sizes, dy.shape[1])
    wq = dualpath.quantize(weights, weights_fmt, group_sizes=equal)
    return xq if which == "forward" else dyq, wq, offsets


def function_of(kind: str) -> Callable[..., Tensor]:
    if kind.endswith("weight gradient"):
        return quantized_weight_gradient if ": " in kind else grouped_gemm_weight_gradient
    return functools.partial(dualpath.grouped_gemm, columnwise=kind.endswith("input gradient"))


def runner(kind: str, path: str, given: Operands) -> Callable[[], Tensor]:
    return functools.partial(forced, path, function_of(kind), *given)


def _first_calls(job: tuple[str, int]) -> None:
    """One call with few rows per group, or many, builds the kernel that all such calls use."""
    kind, rows = job
    given = operands(kind, [rows] * 2, 256, 256)
    for path in PATHS:
        available(runner(kind, path, given))


def measure(name: str, kind: str) -> dict[str, Any]:
    case = CASES[name]
    extents = case["group_rows"], case["k"], case["n"]
    given = operands(kind, *extents)
    runs = {path: runner(kind, path, given) for path in PATHS}
    with dualpath.cross_check():
        runs = {path: run for path, run in runs.items() if available(run)}
    gradient = kind.endswith("weight gradient")
    peer = "weight gradient" if gradient else kind if kind.startswith("bf16") else "bf16"
    a, b, offsets = given if kind == peer else operands(peer, *extents)
    runs["torch"] = lambda: grouped_mm(a.T if gradient else a, b, offs=offsets)
    ms = 40 if len(a) * case["k"] * case["n"] > 2**39 else 16
    return {"case": name, "kind": kind, "us": timing.device_times(runs, rounds=3, ms=ms)}


def speedups(results: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """For each kind and path, the geometric mean of torch's time over ours."""
    ratios: dict[str, dict[str, list[float]]] = {}
    for result in results:
        us, of_kind = result["us"], ratios.setdefault(result["kind"], {})
        for path in filter(us.__contains__, PATHS):
            of_kind.setdefault(path, []).append(us["torch"] / us[path])
    return {
        kind: {path: statistics.geometric_mean(values) for path, values in paths.items()}
        for kind, paths in ratios.items()
    }


def show(results: list[dict[str, Any]], card: str) -> None:
    table = Table("operands", "case", "torch, BF16", *PATHS, title=f"Microseconds on {card}")
    table.caption = "In brackets: torch's time over that time."
    for kind, means in speedups(results).items():
        for result in (result for result in results if result["kind"] == kind):
            us = result["us"]
            cells = (f"{us[p]:.0f} ({us['torch'] / us[p]:.2f})" if p in us else "-" for p in PATHS)
            table.add_row(kind, result["case"], f"{us['torch']:.0f}", *cells)
        cells = (f"({means[path]:.2f})" if path in means else "-" for path in PATHS)
        table.add_row(kind, "geometric mean", "", *cells, end_section=True)
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grouped_gemm", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument(
        "--kind", action="append", choices=(*KINDS, *MORE_KINDS), help=f"default: {KINDS}"
    )
    options = timing.parse_arguments(parser)
    kinds = options.kind or KINDS
    timing.fill_caches(_first_calls, itertools.product(kinds, (256, 8)))
    jobs = list(itertools.product(kinds, options.case or CASES))
    environment, results = timing.environment(), []
    for kind, name in track(jobs, "Timing", console=Console(stderr=True)):
        results.append(measure(name, kind))
        timing.save(environment | {"cases": results, "speedups": speedups(results)}, options.json)
    show(results, environment["card"])


if __name__ == "__main__":
    main()
