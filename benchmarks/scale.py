"""Times each family of ops, and weighs its memory, at ten times the usual size. Needs a GPU."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from benchmarks import attention, attention_backward, attention_cases, grouped_gemm, timing
from benchmarks.attention import PATHS
from benchmarks.quantize_cases import Case

_FACTORS = (1, 10)


def _batch(name: str, factor: int) -> dict[str, Any]:
    spec = attention_cases.WORKLOADS[name]
    return spec | {side: spec[side] * factor for side in ("q_lens", "kv_lens") if side in spec}


def _forward(name: str, factor: int, path: str) -> timing.Function:
    given = attention_cases.build(_batch(name, factor)).arguments
    return functools.partial(attention.on_path, path, given)


def _backward(factor: int, path: str) -> timing.Function:
    _, given, dout = attention_backward.trainable(_batch("finetune", factor))
    return attention_backward.backward_of(lambda: attention.on_path(path, given), given, dout)


def _swiglu(factor: int, path: str) -> timing.Function:
    function, args, _ = Case("", "swiglu", "both", shape=(4096 * factor, 18432)).bind()
    return lambda: _forced(path, function, *args)


def _nvfp4(factor: int, path: str) -> timing.Function:
    x = torch.randn(4096 * factor, 18432, dtype=torch.bfloat16, device="cuda")
    return lambda: _forced(path, dualpath.quantize, x, dualpath.NVFP4(swizzle=True))


def _experts(factor: int, path: str) -> timing.Function:
    case = grouped_gemm.CASES["many-small"]
    given = grouped_gemm.operands("bf16", case["group_rows"] * factor, case["k"], case["n"])
    return grouped_gemm.runner("bf16", path, given)


def _forced(path: str, function: Callable[..., Any], *args: Any) -> Any:
    with dualpath.force(path):
        return function(*args)


CASES: dict[str, Callable[[int, str], timing.Function]] = {
    "finetune": functools.partial(_forward, "finetune"),
    "serving": functools.partial(_forward, "serving"),
    "finetune, backward": _backward,
    "SwiGLU to MXFP8": _swiglu,
    "NVFP4": _nvfp4,
    "many-small": _experts,
}


def measure(name: str, factor: int, path: str) -> dict[str, float]:
    function = CASES[name](factor, path)
    function()
    peak = attention_backward.peak_bytes(function)
    times = timing.device_times({path: function}, rounds=1, graph="backward" not in name)
    return {"us": times[path], "peak_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    options, results = timing.parse_arguments(parser), {}
    table = Table("case", "path", "time", "peak memory", title="At ten times the size")
    for name in CASES:
        results[name] = {path: [measure(name, x, path) for x in _FACTORS] for path in PATHS}
        for path, (usual, large) in results[name].items():
            table.add_row(name, path, *(f"{large[key] / usual[key]:.1f}x" for key in usual))
    Console().print(table)
    timing.save(timing.environment() | {"cases": results}, options.json)


if __name__ == "__main__":
    main()
