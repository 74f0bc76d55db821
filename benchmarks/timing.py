"""Timers, the card's measured ceilings, and the record of what was used."""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from dualpath.cli.common import check_destination, installed_version, versions
from dualpath.runtime import settings
from dualpath.runtime.files import published

Function = Callable[[], Any]

_PEER_PACKAGES = ("flash-attn-4", "flash-attn-3", "torchao", "sonic-moe", "quack-kernels")
_WALKED_BYTES, _MOST_LAYERS = 256 << 20, 256


def fill_caches(first_call: Callable[[Any], None], cases: Iterable[Any]) -> None:
    """Compiles in parallel, into the on-disk caches. flash-attn-4's is off by default."""
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    workers = min(os.cpu_count() or 1, 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(first_call, cases))


def captured(function: Function) -> Function:
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def on_one_thread(function: Function) -> Function:
    """Any backward pass in it then runs on the caller's thread."""

    def run() -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return function()

    return run


def device_times(
    functions: Mapping[str, Function], rounds: int = 3, ms: int = 100, graph: bool = True
) -> dict[str, float]:
    """Median microseconds of a graph replay, or of an eager call, with L2 flushed before each.

    These kernels hit the power limit, and one that starts on a rested card gains up to 8%. So each
    measurement follows the same pause, and each round starts with a different function.
    """
    from triton.testing import do_bench

    replays = [(name, captured(run) if graph else run) for name, run in functions.items()]
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for turn in range(rounds):
        for name, replay in replays[turn:] + replays[:turn]:
            time.sleep(2 * ms / 1000)
            median = do_bench(replay, warmup=ms // 4, rep=ms, return_mode="median")
            samples[name].append(1000 * median)
    return {name: statistics.median(times) for name, times in samples.items()}


def time_per_layer(make: Callable[[], Function], size: int) -> float:
    """A call's share of one graph that walks over layers, as a model does.

    `make` returns a call on fresh operands of `size` bytes. Together they outgrow L2, if they can.
    """
    layers = [make() for _ in range(max(4, min(_WALKED_BYTES // size, _MOST_LAYERS)))]
    return device_times({"": lambda: [layer() for layer in layers]}, ms=12)[""] / len(layers)


def host_time(function: Function, calls: int = 200, rounds: int = 9) -> float:
    """Median microseconds for an eager call to return. Too few calls to fill the launch queue."""
    samples = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        samples.append((time.perf_counter() - start) / calls * 1e6)
    torch.cuda.synchronize()
    return statistics.median(samples)


def copies(size: int) -> dict[str, Function]:
    """Two ways to move `size` bytes, half of them read. In a graph, a memcpy can be the slower."""
    source, target = torch.randn(2, size // 32 * 4, device="cuda")
    return {"memcpy": lambda: target.copy_(source), "kernel": lambda: torch.neg(source, out=target)}


def with_best_copy(times: dict[str, float]) -> dict[str, float]:
    others = {name: us for name, us in times.items() if name not in ("memcpy", "kernel")}
    return others | {"copy": min(times["memcpy"], times["kernel"])}


def ceilings() -> dict[str, float]:
    """Bytes a copy reads and writes, and FLOPs of a large BF16 GEMM, per microsecond."""
    size = 8192
    a, b = (torch.randn(size, size, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    times = with_best_copy(device_times(copies(1 << 31) | {"product": lambda: a @ b}))
    return {
        "bytes_per_us": (1 << 31) / times["copy"],
        "flops_per_us": 2 * size**3 / times["product"],
    }


def environment() -> dict[str, Any]:
    played = settings.architecture()
    return {
        "card": torch.cuda.get_device_name() + (f", as {played}" if played else ""),
        "date": time.strftime("%Y-%m-%d"),
        "versions": versions() | {name: installed_version(name) for name in _PEER_PACKAGES},
    }


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "The benchmarks need a GPU, and torch sees none.\n")
    try:
        check_destination(options.json)
    except ValueError as error:
        parser.error(str(error))
    return options


def save(report: dict[str, Any], path: Path | None) -> None:
    if path is not None:
        rounded = json.loads(json.dumps(report), parse_float=lambda text: round(float(text), 3))
        with published(path) as scratch:
            scratch.write_text(json.dumps(rounded, indent=1) + "\n")
