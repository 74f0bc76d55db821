"""Times FP4 beside a copy, grouped beside ungrouped, and fused beside two calls. Needs a GPU."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from benchmarks import WORKLOADS, timing
from benchmarks.markdown import PATHS
from benchmarks.paths import available, forced
from benchmarks.quantize_cases import bytes_of
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from dualpath.formats import Format
from dualpath.specs.buffers import round_up

FORMATS: dict[str, Format] = {
    "NVFP4 rowwise": NVFP4(swizzle=True),
    "NVFP4 both, 2D": NVFP4(columnwise=True, swizzle=True, block_2d=True),
    "NVFP4 both, Hadamard": NVFP4(columnwise=True, swizzle=True, hadamard=True),
    "NVFP4 both, Hadamard, stochastic": NVFP4(
        columnwise=True, swizzle=True, hadamard=True, stochastic=True
    ),
    "MXFP4 rowwise": MXFP4(swizzle=True),
    "MXFP4 both": MXFP4(columnwise=True, swizzle=True),
    "MXFP8 rowwise": MXFP8(swizzle=True),
    "MXFP8 both": MXFP8(columnwise=True, swizzle=True),
    "1x128 rowwise": BlockFP8(),
    "1x128 both": BlockFP8(columnwise=True),
}
ROWWISE, SQUARES, ACTIVATION, GRADIENT, MX_ROWWISE, MX_BOTH, *FP8 = FORMATS


class Case(NamedTuple):
    operation: str
    format: str
    workload: str

    def inputs(self, small: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """(x, group sizes). A grouped case quantizes the activations of a grouped GEMM."""
        if self.operation == "grouped":
            spec = WORKLOADS["grouped_gemm"][self.workload]
            sizes, columns = spec["group_rows"], spec["k"]
        else:
            spec = WORKLOADS["quantize"][self.workload]
            sizes, columns = [spec["rows"]], spec["cols"]
        # Ungrouped, a ragged height would take a slower kernel and flatter the grouped one.
        rows = 128 if small else round_up(sum(sizes), 128)
        x = torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda")
        return x, torch.tensor(sizes, device="cuda")

    def runs(
        self, x: torch.Tensor, sizes: torch.Tensor
    ) -> tuple[dict[str, Callable[[], Any]], int]:
        """What to time, and the bytes that it must move. An amax pass reads x a second time."""
        fmt = FORMATS[self.format]
        function, reads = functools.partial(dualpath.quantize, x, fmt), [x]
        reads += [x] * isinstance(fmt, NVFP4)
        variants: dict[str, Callable[[], Any]] = {"": function}
        if self.operation == "grouped":
            variants[" grouped"] = functools.partial(function, group_sizes=sizes)
        elif self.operation == "quantize, amax given":
            amax = x.abs().max().float().repeat(2)
            variants[""], reads = functools.partial(function, amax=amax), [x]
        elif self.operation == "swiglu":
            swiglu = functools.partial(dualpath.gated_activation, x, "swiglu")
            variants[""] = functools.partial(swiglu, fmt)
            variants[" two calls"] = lambda: dualpath.quantize(swiglu(), fmt)
        elif self.operation == "fake_quantize":
            variants[""] = functools.partial(dualpath.fake_quantize, x, fmt)
        elif self.operation.startswith("dequantize"):
            qt, columnwise = function(), self.operation.endswith("columnwise")
            variants[""] = functools.partial(dualpath.dequantize, qt, columnwise=columnwise)
            reads = [x for x in (qt.rowwise_data, qt.rowwise_scales) if x is not None]
        runs: dict[str, Callable[[], Any]] = {
            path + name: functools.partial(forced, path, variant)
            for path in PATHS
            for name, variant in variants.items()
        }
        return runs, bytes_of(reads, variants[""]())


CASES = [
    *(Case("quantize", fmt, "wide") for fmt in (ROWWISE, SQUARES, ACTIVATION, GRADIENT)),
    *(Case("quantize", fmt, "small") for fmt in (ROWWISE, GRADIENT)),
    *(Case("quantize, amax given", fmt, "wide") for fmt in (ROWWISE, GRADIENT)),
    *(Case("swiglu", fmt, "wide") for fmt in (ROWWISE, ACTIVATION)),
    Case("fake_quantize", ROWWISE, "wide"),
    Case("dequantize", ROWWISE, "wide"),
    Case("dequantize columnwise", SQUARES, "wide"),
    *(Case("quantize", fmt, "wide") for fmt in (MX_ROWWISE, MX_BOTH)),
    *(Case(operation, MX_ROWWISE, "wide") for operation in ("fake_quantize", "dequantize")),
    *(
        Case("grouped", fmt, workload)
        for fmt in (ROWWISE, GRADIENT, *FP8)
        for workload in ("few-large", "many-small")
    ),
]


def _available(runs: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    return {name: run for name, run in runs.items() if available(run)}


def _first_calls(job: tuple[Case, str]) -> None:
    """Sizes are in no compile key, so a small call builds the kernels that a large one uses."""
    case, path = job
    with dualpath.force("reference"):
        runs = case.runs(*case.inputs(small=True))[0]
    _available({name: run for name, run in runs.items() if name.startswith(path)})


def measure(case: Case) -> dict[str, Any]:
    x, sizes = case.inputs()
    runs, size = case.runs(x, sizes)
    with dualpath.cross_check():
        runs = _available(runs)
    if case.operation == "grouped":
        return case._asdict() | {"shape": x.shape, "us": timing.device_times(runs, 1, 20)}
    times = timing.with_best_copy(timing.device_times(runs | timing.copies(size), 1, 20))
    return case._asdict() | {"shape": x.shape, "bytes": size, "us": times}


def show(results: list[dict[str, Any]], card: str) -> None:
    table = Table("operation", "format", "shape", *PATHS, title=f"Microseconds on {card}")
    table.caption = "In brackets: a copy's time over ours, or grouped over ungrouped."
    for result in results:
        us = result["us"]
        cells = (
            "-"
            if path not in us
            else f"{us[path]:.0f} ({us['copy'] / us[path]:.2f})"
            if "copy" in us
            else f"{us[path + ' grouped']:.0f} ({us[path + ' grouped'] / us[path]:.2f}x)"
            for path in PATHS
        )
        shape = "x".join(map(str, result["shape"]))
        table.add_row(result["operation"], result["format"], shape, *cells)
        apart = [us.get(f"{path} two calls") for path in PATHS]
        if any(apart):
            cells = ("-" if x is None else f"{x:.0f} ({us['copy'] / x:.2f})" for x in apart)
            table.add_row(f"{result['operation']}, then quantize", result["format"], shape, *cells)
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nvfp4", description=__doc__)
    options = timing.parse_arguments(parser)
    distinct = {case[:2]: case for case in CASES}.values()
    timing.fill_caches(_first_calls, [(case, path) for path in PATHS[::-1] for case in distinct])
    environment, results = timing.environment(), []
    for case in CASES:
        results.append(measure(case))
        # An interruption then loses nothing.
        timing.save(environment | {"cases": results}, options.json)
    show(results, environment["card"])


if __name__ == "__main__":
    main()
