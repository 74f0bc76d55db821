"""Time both paths on your GPU: on a layer of the given shape, or on a script's own calls."""

import argparse
import contextlib
import functools
import itertools
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from dualpath import dispatch
from dualpath.cli.common import add_json_option, default_device, positive, versions, write_json
from dualpath.cli.scripts import run_script
from dualpath.cli.sweep import compare
from dualpath.errors import UnsupportedError
from dualpath.runtime import architectures, records, registry
from dualpath.runtime.registry import AnyOp
from dualpath.verify import crosscheck, timing

_PATHS = ("cute", "triton")
_LAYER = {
    "lengths": [4096, 2048, 1024, 512, 300, 212],
    "heads": [32, 8],
    "head_dim": 128,
    "width": 2048,
    "experts": 8,
    "dtype": "bfloat16",
}


@dataclass(frozen=True)
class Timing:
    op: str
    arguments: dict[str, str]
    auto: str
    microseconds: dict[str, float]
    skipped: dict[str, str]
    mismatch: str | None


def _numbers(text: str) -> list[int]:
    return [positive(part.strip()) for part in text.split(",")]


def _heads(text: str) -> list[int]:
    queries, _, keys = text.partition("/")
    return [positive(queries), positive(keys or queries)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "script", nargs="?", type=Path, help="a Python file; each distinct call in it is timed"
    )
    layer = parser.add_argument_group("the layer, without a script")
    layer.add_argument("--lengths", type=_numbers, metavar="N,N", help="of the packed sequences")
    layer.add_argument("--heads", type=_heads, metavar="Q/KV", help="default: 32/8")
    layer.add_argument("--head-dim", type=positive, metavar="N", help="default: 128")
    layer.add_argument("--width", type=positive, metavar="N", help="of an expert (default: 2048)")
    layer.add_argument("--experts", type=positive, metavar="N", help="default: 8")
    layer.add_argument("--dtype", choices=("bfloat16", "float16"), help="default: bfloat16")
    add_json_option(parser)


def run(options: argparse.Namespace) -> int:
    given = {name: vars(options)[name] for name in _LAYER if vars(options)[name] is not None}
    if options.script and given:
        flag = next(iter(given)).replace("_", "-")
        raise ValueError(f"--{flag} was given, but a script makes its own calls")
    device = default_device()
    if device.type != "cuda":
        raise UnsupportedError("bench needs a GPU, and torch sees none")
    console = Console(markup=False, highlight=False, stderr=options.json == "-")
    # What a script prints must not end up in the JSON.
    printed = sys.stderr if options.json == "-" else sys.stdout
    with _timing_calls(registry.OPS) as timings, contextlib.redirect_stdout(printed):
        if options.script:
            run_script(options.script)
        else:
            _run_layer(argparse.Namespace(**_LAYER | given), device)
    if not timings:
        raise UnsupportedError(f"{options.script} made no dualpath call on a GPU")

    card, results = torch.cuda.get_device_name(device), list(timings.values())
    console.print(_table(results, card))
    for result in results:
        for path, why in result.skipped.items():
            console.print(f"{result.op}: {path} did not run: {why}", soft_wrap=True)
        if result.mismatch:
            console.print(result.mismatch, soft_wrap=True)
    if options.json:
        report = {"card": card, "versions": versions(), "calls": list(map(asdict, results))}
        write_json(options.json, report)
    return 1 if any(result.mismatch for result in results) else 0


def time_in_layer(name: str, device: torch.device) -> list[Timing]:
    """Times the calls that the default layer makes of one op."""
    layer = argparse.Namespace(**_LAYER)
    _run_layer(layer, device)  # After any first-use check, it is known which path `auto` takes.
    with _timing_calls([name]) as timings:
        _run_layer(layer, device)
    return list(timings.values())


@contextlib.contextmanager
def _timing_calls(ops: Collection[str]) -> Iterator[dict[str, Timing]]:
    """Within the block, each distinct call of these ops on a GPU is timed."""
    timings: dict[str, Timing] = {}

    def note(op: AnyOp, args: object) -> None:
        wanted = op.name in ops and op.lower(args).device.type == "cuda"
        if wanted and not torch.cuda.is_current_stream_capturing():
            key = f"{op.name} {list(map(crosscheck.describe, records.to_arguments(args).values()))}"
            if key not in timings:
                with Console(stderr=True).status(f"Compiling, checking and timing {op.name}"):
                    timings[key] = _time(op, args)

    with dispatch.watching(note):
        yield timings


def _run_layer(layer: argparse.Namespace, device: torch.device) -> None:
    """Causal attention and experts of equal load, forward and backward, and the quantizers."""
    dtype, tokens = getattr(torch, layer.dtype), sum(layer.lengths)
    hidden = layer.heads[0] * layer.head_dim
    normal = functools.partial(torch.randn, dtype=dtype, device=device, requires_grad=True)
    q, k, v = (normal(tokens, layer.heads[i], layer.head_dim) for i in (0, 1, 1))
    prefix = torch.tensor([0, *itertools.accumulate(layer.lengths)], device=device)
    out = dualpath.varlen_attention(q, k, v, cu_seqlens_q=prefix, causal=True)
    out.backward(torch.randn_like(out))

    ends = [tokens * (i + 1) // layer.experts for i in range(layer.experts)]
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    weights = normal(layer.experts, 2 * layer.width, hidden)
    gates = dualpath.grouped_gemm(normal(tokens, hidden), weights.mT, offsets)
    gates.backward(torch.randn_like(gates))

    ids = torch.arange(2 * tokens, device=device).view(tokens, 2) % layer.experts
    down = normal(layer.experts, hidden, layer.width)
    # Without this scaling, FP16 sums would overflow.
    up, down = weights * hidden**-0.5, down * layer.width**-0.5
    out = dualpath.moe(normal(tokens, hidden), up, down, ids, normal(tokens, 2))
    out.backward(torch.randn_like(out))

    both, gates = dualpath.MXFP8(columnwise=True, swizzle=True), torch.randn_like(gates)
    dualpath.gated_activation(gates, "swiglu", both)
    dualpath.gated_activation_backward(normal(tokens, layer.width), gates, "swiglu", both)
    dualpath.quantize(gates, dualpath.NVFP4())


@torch.no_grad()
def _time(op: AnyOp, args: object) -> Timing:
    """Checks the paths against each other first, which also compiles them."""
    call = op.lower(args)
    arch = architectures.of(call.device)
    checked = compare(op, "", records.to_arguments(args), with_reference=False)
    times: dict[str, float] = {}
    for kernel in op.kernels:
        untimed = kernel.path in _PATHS and kernel.path not in times and kernel.is_listed(arch)
        if untimed and not dispatch.objections(kernel, arch, call):
            times[kernel.path] = timing.microseconds(op, kernel, arch, call)
    with dualpath.force("auto"):
        auto = dispatch.explain_on(arch, op, call).path
    return Timing(op.name, checked.arguments, auto, times, checked.skipped, checked.mismatch)


def _table(results: list[Timing], card: str) -> Table:
    table = Table("op", "operands", *_PATHS, "auto takes", title=f"Microseconds on {card}")
    table.caption = "The median replay of a CUDA graph, with L2 flushed before each."
    for result in results:
        operands = [text.partition(", strides")[0] for text in result.arguments.values()][:2]
        times = (result.microseconds.get(path) for path in _PATHS)
        cells = ("-" if time is None else f"{time:.0f}" for time in times)
        table.add_row(result.op, "\n".join(operands), *cells, result.auto)
    return table
