"""Times FP8, MXFP8, head size 512, pages and decodes on both paths. Needs a GPU."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

import dualpath
from benchmarks import serving_cases as cases
from benchmarks import timing
from benchmarks.attention import (
    WrongResultError,
    check,
    extra_bytes,
    on_path,
    reason_to_skip,
)
from benchmarks.attention_peers import PEERS, Arguments, import_peers
from benchmarks.markdown import PATHS

_PEER = "flash-attn-4"
# Rounding the weights to E4M3 moves each by up to 2^-4, on top of what BF16 is allowed.
_FP8_PRODUCTS_TOLERANCE = 2**-4 + 2**-5
_CAPACITIES = (2**12, 2**17, 2**22)


class Contender(NamedTuple):
    who: str  # This is a path, a peer or a kind of copy.
    variant: str
    run: timing.Function
    check: Callable[[Any], None]  # It raises if the result of `run` is wrong.


class Comparison(NamedTuple):
    contenders: Callable[[str], Iterator[Contender]]
    cases: tuple[str, ...]
    baseline: str  # This is a variant on the same path, or another contender.
    ms: int = 20  # Each measurement lasts this long.


def _checker(given: Arguments) -> Callable[..., None]:
    expected = functools.cache(lambda: on_path("reference", given))
    return lambda result, **limit: check("it", result, expected(), len(result), **limit)


def _attention(variant: str, given: Arguments) -> Iterator[Contender]:
    checker = _checker(given)
    for path in PATHS:
        fp8_products = path == "cute" and variant == "FP8"
        limit = {"tolerance": _FP8_PRODUCTS_TOLERANCE} if fp8_products else {}
        run = functools.partial(on_path, path, given)
        yield Contender(path, variant, run, functools.partial(checker, **limit))


def _copies(size: int) -> Iterator[Contender]:
    for name, run in timing.copies(size).items():
        yield Contender(name, "", run, lambda _: None)


def fp8(name: str) -> Iterator[Contender]:
    given = cases.in_bf16(name)
    yield from _attention("BF16", given)
    yield from _attention("FP8", cases.in_fp8(given))


def wide(name: str) -> Iterator[Contender]:
    return _attention("BF16", cases.in_bf16(name))


def paged(name: str) -> Iterator[Contender]:
    given = cases.in_bf16(name)
    yield from _attention("unpaged", given)
    for size in (16, 64, 256):
        yield from _attention(f"pages of {size}", cases.in_pages(given, size))
    for peer, module in import_peers()[0].items():
        if peer == _PEER:
            yield Contender(peer, "", PEERS[peer].bind(module, given), _checker(given))


def decode(name: str) -> Iterator[Contender]:
    given = cases.in_bf16(name)
    yield from _copies(given["k"].nbytes + given["v"].nbytes)
    yield from _attention("BF16", given)
    yield from _attention("deterministic", given | {"deterministic": True})
    yield from _attention("pages of 64", cases.in_pages(given, 64))


def fp8_decode(name: str) -> Iterator[Contender]:
    given = cases.in_fp8(cases.in_bf16(name))
    yield from _copies(given["k"].nbytes + given["v"].nbytes)
    yield from _attention("FP8", given)


def mxfp8(name: str) -> Iterator[Contender]:
    given = cases.in_bf16(name)
    yield from _attention("MXFP8", cases.in_mxfp8(given))
    # `dequantize` doesn't read attention's layout, so it gets as many elements in its own.
    formats = {x: dualpath.MXFP8(rowwise=x != "v", columnwise=x == "v") for x in "qkv"}
    stored = {x: dualpath.quantize(given[x].flatten(1), fmt) for x, fmt in formats.items()}

    def dequantized() -> Arguments:
        return given | {
            x: dualpath.dequantize(qt, columnwise=x == "v").view_as(given[x])
            for x, qt in stored.items()
        }

    def in_two_steps(path: str) -> Any:
        with dualpath.force(path):
            return dualpath.varlen_attention(**dequantized())

    checker = _checker(dequantized())
    for path in PATHS:
        yield Contender(path, "dequantized", functools.partial(in_two_steps, path), checker)


def quantize(name: str) -> Iterator[Contender]:
    case, operand = name.split()
    given = cases.in_bf16(case)
    x, prefix = given[operand], cases.prefix_of(given, operand)

    def run(path: str) -> tuple[Tensor, Tensor]:
        with dualpath.force(path):
            return dualpath.quantize_sequences(x, operand, cu_seqlens=prefix)

    expected = functools.cache(lambda: run("reference"))

    def same_bytes(result: tuple[Tensor, Tensor]) -> None:
        for ours, right in zip(result, expected(), strict=True):
            if not torch.equal(ours.view(torch.uint8), right.view(torch.uint8)):
                raise WrongResultError("its bytes are not the reference's")

    yield from _copies(x.nbytes + x.numel() + x.numel() // 32)
    for path in PATHS:
        yield Contender(path, "", functools.partial(run, path), same_bytes)


_LONG = ("long-causal", "long-full", "finetune")
_THROTTLED_MS = 100  # In this time, large GEMMs settle at the power limit.
_DECODES = ("decode-64", "decode-1")
GROUPS = {
    "fp8": Comparison(fp8, (*_LONG, "mla", "d256", "encoder"), "BF16", _THROTTLED_MS),
    "d512": Comparison(wide, ("d512",), "", _THROTTLED_MS),
    "paged": Comparison(paged, ("serving",), _PEER),
    "decode": Comparison(decode, _DECODES, "copy"),
    "fp8-decode": Comparison(fp8_decode, _DECODES, "copy"),
    "mxfp8": Comparison(mxfp8, (*_LONG, "serving"), "dequantized", _THROTTLED_MS),
    "quantize": Comparison(
        quantize, ("finetune q", "finetune v", "serving v", "mla k", "encoder k"), "copy"
    ),
}


def measure(comparison: Comparison, case: str) -> dict[str, Any]:
    functions, baselines, skipped = {}, {}, {}
    for who, variant, run, verify in comparison.contenders(case):
        name = f"{who} {variant}".strip()
        try:
            verify(run())
        except WrongResultError as error:
            if who in PATHS:
                raise WrongResultError(f"{name} on {case}: {error}") from None
            skipped[name] = str(error)
        except Exception as error:
            skipped[name] = reason_to_skip(who in PATHS, error)
        else:
            functions[name] = run
            baselines[name] = (f"{who} {comparison.baseline}", comparison.baseline)
    times = timing.device_times(functions, ms=comparison.ms)
    times = timing.with_best_copy(times) if "memcpy" in times else times
    speedups = {
        name: times[baseline] / us
        for name, us in times.items()
        for baseline in baselines.get(name, ())
        if baseline in times and baseline != name
    }
    return {"us": times, "speedup": speedups, "skipped": skipped}


def workspace_bytes() -> dict[str, dict[int, int]]:
    """Of 64 decodes of 4096 keys, by the keys that the page table has room for in each."""
    given = cases.in_pages(cases.in_bf16("decode-64"), 64)
    return {
        path: {
            keys: extra_bytes(functools.partial(on_path, path, cases.with_capacity(given, keys)))
            for keys in _CAPACITIES
        }
        for path in PATHS
        if _takes(path, given)
    }


def _takes(path: str, given: Arguments) -> bool:
    with contextlib.suppress(dualpath.UnsupportedError):
        return on_path(path, given) is not None
    return False


def show(group: str, results: dict[str, Any], console: Console) -> None:
    baseline = GROUPS[group].baseline
    title = f"{group}: microseconds" + f" (speed against {baseline})" * bool(baseline)
    table = Table(Column(no_wrap=True), *results, title=title, box=box.SIMPLE, padding=(0, 1, 0, 0))
    for name in dict.fromkeys(name for result in results.values() for name in result["us"]):
        table.add_row(name, *(_cell(result, name) for result in results.values()))
    console.print(table)
    for case, result in results.items():
        for name, reason in result["skipped"].items():
            console.print(f"skipped {name} on {case}: {reason}", markup=False)


def _cell(result: dict[str, Any], name: str) -> str:
    if name not in result["us"]:
        return "-"
    speedup = result["speedup"].get(name)
    return f"{result['us'][name]:.0f}" + (f" ({speedup:.2f})" if speedup else "")


def _first_calls(job: tuple[str, str, str]) -> None:
    group, case, who = job
    for contender in GROUPS[group].contenders(case):
        if contender.who == who:
            with contextlib.suppress(Exception):  # It is reported when it fails again.
                contender.run()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--group", action="append", choices=GROUPS, help="default: all")
    options = timing.parse_arguments(parser)
    groups, console = options.group or list(GROUPS), Console()
    jobs = [
        (group, case, path) for group in groups for case in GROUPS[group].cases for path in PATHS
    ]
    timing.fill_caches(_first_calls, [("paged", "serving", _PEER)] * ("paged" in groups) + jobs)
    report = timing.environment()
    console.print(report["card"])
    for group in groups:
        report[group] = {}
        for case in GROUPS[group].cases:
            report[group][case] = measure(GROUPS[group], case)
            timing.save(report, options.json)
        show(group, report[group], console)
    if "decode" in groups:
        report["workspace_bytes"] = workspace_bytes()
        timing.save(report, options.json)
        console.print("Workspace bytes by declared keys a sequence:", report["workspace_bytes"])


if __name__ == "__main__":
    main()
