"""Times each family of ops, and weighs its memory, at ten times the usual size. Needs a GPU."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from benchmarks import (
    attention,
    attention_backward,
    attention_cases,
    grouped_gemm,
    latent_attention,
    moe,
    rotary,
    timing,
)
from benchmarks.markdown import PATHS
from benchmarks.paths import forced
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
    return lambda: forced(path, function, *args)


def _nvfp4(factor: int, path: str) -> timing.Function:
    x = _normal(4096 * factor, 18432)
    return lambda: forced(path, dualpath.quantize, x, dualpath.NVFP4(swizzle=True))


def _experts(factor: int, path: str) -> timing.Function:
    case = grouped_gemm.CASES["many-small"]
    given = grouped_gemm.operands("bf16", case["group_rows"] * factor, case["k"], case["n"])
    return grouped_gemm.runner("bf16", path, given)


def _expert_layer(recipe: str | None, factor: int, path: str) -> timing.Function:
    given = moe.trained(moe.arguments(moe.MODELS["qwen3"], moe.TOKENS * factor))
    layer, dout = functools.partial(dualpath.moe, recipe=recipe), torch.randn_like(given["x"])
    return lambda: forced(path, moe.both_passes, layer, given, dout)


def _linear(factor: int, path: str) -> timing.Function:
    x, weight, dout = (
        _normal(8192 * factor, 4096),
        _normal(4096, 4096),
        _normal(8192 * factor, 4096),
    )
    leaves = x.requires_grad_(), weight.requires_grad_()
    layer = functools.partial(dualpath.linear, *leaves, recipe="blockfp8")
    return lambda: torch.autograd.grad(forced(path, layer), leaves, dout)


def _latent(factor: int, path: str) -> timing.Function:
    case = latent_attention.Case([4096] * 64 * factor, heads=128)
    return latent_attention.on_new_operands(path, case)


def _append(factor: int, path: str) -> timing.Function:
    return functools.partial(forced, path, rotary.prefill("append_kv", rotary.TOKENS * factor)[0])


def _merge(factor: int, path: str) -> timing.Function:
    outs, lses = _normal(2, 16384 * factor, 32, 128), _normal(2, 32, 16384 * factor).float()
    return lambda: forced(path, dualpath.merge_attention, outs, lses)


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


CASES: dict[str, Callable[[int, str], timing.Function]] = {
    "finetune": functools.partial(_forward, "finetune"),
    "serving": functools.partial(_forward, "serving"),
    "finetune, backward": _backward,
    "SwiGLU to MXFP8": _swiglu,
    "NVFP4": _nvfp4,
    "many-small": _experts,
    "Qwen3's experts, both passes": functools.partial(_expert_layer, None),
    "The same in blockfp8": functools.partial(_expert_layer, "blockfp8"),
    "Linear in blockfp8, both passes": _linear,
    "Latent attention": _latent,
    "Rotating and appending": _append,
    "Merging": _merge,
}


def measure(name: str, factor: int, path: str) -> dict[str, float]:
    function = CASES[name](factor, path)
    function()
    peak = attention_backward.peak_bytes(function)
    times = timing.device_times({path: function}, rounds=1, ms=40, graph="backward" not in name)
    return {"us": times[path], "peak_bytes": peak}


def _first_call(job: tuple[str, str]) -> None:
    name, path = job
    CASES[name](1, path)()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    options, results = timing.parse_arguments(parser), {}
    timing.fill_caches(_first_call, itertools.product(CASES, PATHS))
    table = Table("case", "path", "time", "peak memory", title="At ten times the size")
    for name in CASES:
        results[name] = {path: [measure(name, x, path) for x in _FACTORS] for path in PATHS}
        for path, (usual, large) in results[name].items():
            table.add_row(name, path, *(f"{large[key] / usual[key]:.1f}x" for key in usual))
    Console().print(table)
    timing.save(timing.environment() | {"cases": results}, options.json)


if __name__ == "__main__":
    main()
