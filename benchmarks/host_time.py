"""The host time of small eager calls, beside torch's flash attention op in the same run."""

import argparse
import contextlib
import itertools
import statistics
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from benchmarks import timing
from benchmarks.attention_peers import PEERS, import_peers

BASELINE = "torch's flash attention op"
_TOKENS, _WIDTH, _ROUNDS = 128, 1024, 7


def _normal(*shape: int, trains: bool = False) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=trains)


def _attention(tokens: int, trains: bool = False) -> dict[str, Any]:
    q, k, v = (_normal(tokens, heads, 128, trains=trains) for heads in (8, 2, 2))
    prefix = torch.tensor([0, tokens // 2, tokens], dtype=torch.int32, device="cuda")
    lengths = dict(
        cu_seqlens_q=prefix, cu_seqlens_k=prefix, max_seqlen_q=tokens, max_seqlen_k=tokens
    )
    return dict(q=q, k=k, v=v, **lengths, causal=True, window=(None, None), sinks=None)


def calls(trains: bool) -> dict[str, timing.Function]:
    """Each is so small that the GPU keeps up with the host."""
    given, x = _attention(_TOKENS, trains), _normal(_TOKENS, _WIDTH, trains=trains)
    batched, weights = (
        _normal(2, _TOKENS // 2, _WIDTH, trains=trains),
        _normal(2, 128, _WIDTH, trains=trains),
    )
    offsets = torch.tensor([_TOKENS // 2, _TOKENS], dtype=torch.int32, device="cuda")
    b, mxfp8, nvfp4 = weights.mT, dualpath.MXFP8(), dualpath.NVFP4()
    growing = itertools.cycle([_attention(_TOKENS + extra, trains) for extra in range(64)])
    functions: dict[str, timing.Function] = {
        "varlen_attention": lambda: dualpath.varlen_attention(**given),
        "The same, with a new length each call": lambda: dualpath.varlen_attention(**next(growing)),
        "gated_activation": lambda: dualpath.gated_activation(x, "swiglu"),
        "The same, on three dimensions": lambda: dualpath.gated_activation(batched, "swiglu"),
        "grouped_gemm": lambda: dualpath.grouped_gemm(x, b, offsets),
    }
    if trains:
        return functions
    packed = dualpath.quantize(weights, nvfp4)
    return functions | {
        "The same, with NVFP4 weights": lambda: dualpath.grouped_gemm(x, packed, offsets),
        "quantize to MXFP8": lambda: dualpath.quantize(x, mxfp8),
        "quantize to NVFP4": lambda: dualpath.quantize(x, nvfp4),
        "gated_activation to MXFP8": lambda: dualpath.gated_activation(x, "swiglu", mxfp8),
    }


def peers(trains: bool) -> dict[str, timing.Function]:
    given, names = _attention(_TOKENS, trains), {"torch": BASELINE}
    return {
        names.get(x, x): PEERS[x].bind(module, given) for x, module in import_peers()[0].items()
    }


def measure() -> dict[str, dict[str, float]]:
    """The contenders take turns, so that a slow spell of the host falls on all of them."""
    columns = {
        "cute": ("cute", calls(False) | peers(False)),
        "cute, with gradients": ("cute", calls(True) | peers(True)),
        "triton": ("triton", calls(False)),
    }
    samples: dict[str, dict[str, list[float]]] = {}
    for _ in range(_ROUNDS):
        for column, (path, functions) in columns.items():
            # The default setting is what users run, and takes CuTe for all of these.
            with dualpath.force(path) if path == "triton" else contextlib.nullcontext():
                for name, function in functions.items():
                    function()
                    times = samples.setdefault(name, {}).setdefault(column, [])
                    times.append(timing.host_time(function, rounds=3))
    return {
        name: {x: statistics.median(y) for x, y in row.items()} for name, row in samples.items()
    }


def first_call(case: tuple[str, int]) -> None:
    path, index = case
    with dualpath.force(path):
        list(calls(False).values())[index]()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    options = timing.parse_arguments(parser)
    timing.fill_caches(first_call, itertools.product(("cute", "triton"), (0, 2, 4, 5, 6, 8)))
    report = timing.environment() | {"host_us": measure()}
    baseline, columns = report["host_us"][BASELINE]["cute"], list(report["host_us"]["grouped_gemm"])
    table = Table("call", *columns, title=f"Microseconds of host time on {report['card']}")
    for name, row in report["host_us"].items():
        table.add_row(
            name,
            *(f"{row[x]:.1f} ({row[x] / baseline:.2f}x)" if x in row else "-" for x in columns),
        )
    Console().print(table)
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
