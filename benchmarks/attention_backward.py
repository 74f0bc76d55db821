"""Times attention's backward pass on both paths, beside the peers and the floor. Needs a GPU.

Under DUALPATH_ARCH=sm_120 it times the warp-MMA kernel, and torch's FlashAttention-2 is the peer.
"""

import argparse
import contextlib
import functools
import gc
from collections.abc import Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

from benchmarks import attention as forward
from benchmarks import attention_cases as cases
from benchmarks import timing
from benchmarks.attention_peers import PEERS, Arguments, import_peers
from benchmarks.markdown import PATHS
from dualpath.runtime import settings

HEADLINE = ("long-causal", "finetune", "encoder")
_COUNTED = (*HEADLINE, "long-full", "window-sinks", "mla", "d256")  # The means are over these.
_DETERMINISTIC = "cute, deterministic"
_OWN = (*PATHS, _DETERMINISTIC, "auto")


def trainable(spec: dict[str, Any]) -> tuple[cases.Case, Arguments, Tensor]:
    """(case, its arguments with q, k and v as leaves, the output's gradient)."""
    case = cases.build(spec)
    given = case.arguments | {name: case.arguments[name].requires_grad_() for name in "qkv"}
    dout = given["q"].new_empty(*given["q"].shape[:2], given["v"].shape[2]).normal_()
    return case, given | {"out": None}, dout


def fitting_peers() -> tuple[dict[str, Any], dict[str, str]]:
    """When another GPU is played, only torch's kernel is one that the part could run."""
    return ({"torch": torch}, {}) if settings.architecture() else import_peers()


def forwards(given: Arguments, peers: dict[str, Any]) -> dict[str, timing.Function]:
    ordered = functools.partial(forward.on_path, "cute", given | {"deterministic": True})
    functions = forward.bound(given, peers) | {_DETERMINISTIC: ordered}
    if settings.architecture():  # Triton still compiles to wgmma, so that choice would say nothing.
        return functions
    return functions | {"auto": functools.partial(forward.on_path, "auto", given)}


def backward_of(function: timing.Function, given: Arguments, dout: Tensor) -> timing.Function:
    """It stays on this thread. Handing over to autograd's can take longer than a short case."""
    out, leaves = function(), [given[name] for name in "qkv"]
    return timing.on_one_thread(
        functools.partial(torch.autograd.grad, out, leaves, dout, retain_graph=True)
    )


def check(
    name: str, gradients: Sequence[Tensor], expected: Sequence[Tensor], rows: list[int]
) -> None:
    """Each head's live rows must be within two BF16 steps of the reference, by norm."""
    for gradient, truth, live in zip(gradients, expected, rows, strict=True):
        ours, theirs = (x[:live].transpose(0, 1).flatten(1) for x in (gradient, truth))
        forward.check(name, ours, theirs, len(theirs))


def peak_bytes(function: timing.Function) -> int:
    """Device memory that a call takes at its peak, gradients included."""
    gc.collect()  # Garbage that is freed during the call would hide as much of its memory.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function()
    return torch.cuda.max_memory_allocated() - before


def contenders(
    functions: dict[str, timing.Function], given: Arguments, dout: Tensor
) -> tuple[dict[str, timing.Function], dict[str, str]]:
    """(the backward passes of those `functions` that give the right result, why not the others)."""
    rows = [int(given[f"cu_seqlens_{side}"][-1]) for side in "qkk"]

    @functools.cache
    def expected(sinks: bool) -> Sequence[Tensor]:
        arguments = given | ({} if sinks else {"sinks": None})
        return backward_of(lambda: forward.on_path("reference", arguments), given, dout)()

    passes, skipped = {}, {}
    for name, function in functions.items():
        try:
            backward = backward_of(function, given, dout)
            sinks = given["sinks"] is not None and (name in _OWN or PEERS[name].has_sinks)
            check(name, backward(), expected(sinks), rows)
            passes[name] = backward
        except Exception as error:
            skipped[name] = forward.reason_to_skip(name in _OWN, error)
    return passes, skipped


def measure(
    spec: dict[str, Any], peers: dict[str, Any], ceilings: dict[str, float]
) -> dict[str, Any]:
    case, given, dout = trainable(spec)
    functions, skipped = contenders(forwards(given, peers), given, dout)
    # It has five GEMMs where the forward pass has two, and twice the tensors.
    head_dim, head_dim_v = given["q"].shape[2], given["v"].shape[2]
    flops = case.flops * (3 * head_dim + 2 * head_dim_v) / (head_dim + head_dim_v)
    floor = max(flops / ceilings["flops_per_us"], 2 * case.least_bytes / ceilings["bytes_per_us"])
    return {
        "us": {"floor": floor, **timing.device_times(functions, ms=40, graph=False)},
        "peak_bytes": {name: peak_bytes(function) for name, function in functions.items()},
        "skipped": skipped,
    }


def tenfold_memory(name: str) -> dict[str, int]:
    """Peak bytes with ten times as many sequences."""
    spec = cases.WORKLOADS[name]
    _, given, dout = trainable(spec | {"q_lens": spec["q_lens"] * 10})
    return {
        path: peak_bytes(backward_of(function, given, dout))
        for path, function in forward.bound(given, {}).items()
    }


def _first_calls(name: str) -> None:
    _, given, dout = trainable(cases.WORKLOADS[name])
    for function in forwards(given, fitting_peers()[0]).values():
        with contextlib.suppress(Exception):  # It is reported when it fails again.
            backward_of(function, given, dout)()


def show_memory(report: dict[str, Any], console: Console) -> None:
    rows = {name: result["peak_bytes"] for name, result in report["cases"].items()}
    rows |= {f"{name} x 10": peaks for name, peaks in report["tenfold_peak_bytes"].items()}
    columns = list(dict.fromkeys(column for peaks in rows.values() for column in peaks))
    table = Table("case", *columns, title="Peak MiB, gradients included")
    for name, peaks in rows.items():
        table.add_row(name, *(str(peaks[c] >> 20) if c in peaks else "-" for c in columns))
    console.print(table)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.attention_backward", description=__doc__
    )
    parser.add_argument("--case", action="append", choices=cases.WORKLOADS, help="default: all")
    options = timing.parse_arguments(parser)
    names = options.case or list(cases.WORKLOADS)
    timing.fill_caches(_first_calls, names)
    peers, skipped = fitting_peers()
    ceilings = timing.ceilings()
    report = timing.environment() | {"ceilings": ceilings, "skipped": skipped}
    results, tenfold = report["cases"], report["tenfold_peak_bytes"] = {}, {}
    for name in track(names, "Timing", console=Console(stderr=True)):
        results[name] = measure(cases.WORKLOADS[name], peers, ceilings)
        skipped |= {f"{who} on {name}": why for who, why in results[name].pop("skipped").items()}
        if name in HEADLINE:
            tenfold[name] = tenfold_memory(name)
        counted = [x for x in results if x in _COUNTED or settings.architecture()]
        report["speedups"] = forward.speedups({case: results[case] for case in counted})
        timing.save(report, options.json)  # A peer's crash then loses nothing.
    show_memory(report, Console())
    forward.show(report, Console())


if __name__ == "__main__":
    main()
