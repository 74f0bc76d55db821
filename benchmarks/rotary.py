"""`rotary` and `append_kv` beside a copy, and what the append adds to a decode's attention."""

import argparse
import itertools
from functools import cache, partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from benchmarks import timing
from benchmarks.markdown import PATHS
from benchmarks.paths import forced
from dualpath.integrations.flash_attn import flash_attn_with_kvcache
from dualpath.ops.rotary.samples import tables

PREFILLS = ("rotary", "rotary, interleaved", "append_kv", "append_kv to FP8")
DECODES = ((1, 2048), (8, 2048), (64, 1024))
TOKENS, _HEADS, _KV_HEADS, _SIZE, _PAGE = 16384, 32, 8, 128, 16


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _tables(positions: int) -> dict[str, Any]:
    cos, sin = tables(positions, _SIZE)
    return {"cos": cos.cuda(), "sin": sin.cuda()}


def prefill(name: str, tokens: int = TOKENS) -> tuple[timing.Function, int]:
    """The call, and the bytes of tokens that it reads and writes."""
    q, (k, v) = _normal(tokens, _HEADS, _SIZE), _normal(2, tokens, _KV_HEADS, _SIZE)
    given = _tables(tokens)
    given["positions"] = torch.arange(tokens, device="cuda")
    if name.startswith("rotary"):
        interleaved = name.endswith("interleaved")
        return lambda: dualpath.rotary(q, **given, interleaved=interleaved), 2 * q.nbytes
    caches = _normal(2, tokens // _PAGE, _PAGE, _KV_HEADS, _SIZE)
    if name.endswith("FP8"):
        caches = caches.to(torch.float8_e4m3fn)
        given |= dict.fromkeys(("k_descale", "v_descale"), torch.tensor(0.05, device="cuda"))
    pages = torch.randperm(tokens // _PAGE, device="cuda")
    slots = (pages[:, None] * _PAGE + torch.arange(_PAGE, device="cuda")).flatten()
    size = 2 * (q.nbytes + k.nbytes) + caches.nbytes
    return lambda: dualpath.append_kv(caches[0], caches[1], k, v, slots, q=q, **given), size


def decode(path: str, batch: int, keys: int, appends: bool) -> timing.Function:
    """One layer's `flash_attn_with_kvcache`, on a cache of its own."""
    pages = batch * keys // _PAGE
    caches, q = _normal(2, pages, _PAGE, _KV_HEADS, _SIZE), _normal(batch, 1, _HEADS, _SIZE)
    return partial(forced, path, flash_attn_with_kvcache, q, *caches, **_step(batch, keys, appends))


@cache
def _step(batch: int, keys: int, appends: bool) -> dict[str, Any]:
    """What all layers share."""
    table = torch.randperm(batch * keys // _PAGE, device="cuda", dtype=torch.int32)
    lengths = torch.full((batch,), keys - appends, dtype=torch.int32, device="cuda")
    given = {"block_table": table.view(batch, -1), "cache_seqlens": lengths}
    if appends:
        given |= dict(zip("kv", _normal(2, batch, 1, _KV_HEADS, _SIZE), strict=True))
        given |= {f"rotary_{name}": x.bfloat16() for name, x in _tables(keys).items()}
    return given


def first_call(case: tuple[str, Any]) -> None:
    path, what = case
    if what in PREFILLS:
        forced(path, prefill(what)[0])
    else:
        decode(path, what[0], what[1], True)()


def measure(ms: int) -> dict[str, Any]:
    prefills, decodes = {}, {}
    for name in PREFILLS:
        function, size = prefill(name)
        with dualpath.cross_check():
            forced("cute", function)
        functions = {path: partial(forced, path, function) for path in PATHS} | timing.copies(size)
        prefills[name] = timing.with_best_copy(timing.device_times(functions, ms=ms))
    for batch, keys in DECODES:
        with dualpath.cross_check():
            decode("cute", batch, keys, appends=True)()
        size = 4 * batch * keys * _KV_HEADS * _SIZE
        decodes[f"{batch} x {keys}"] = {
            f"{path} {name}": timing.time_per_layer(
                partial(decode, path, batch, keys, appends), size
            )
            for path in PATHS
            for name, appends in (("attention", False), ("step", True))
        }
    return {"prefills": prefills, "decodes": decodes}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rotary", description=__doc__)
    parser.add_argument("--ms", type=int, default=20, help="length of a measurement")
    options = timing.parse_arguments(parser)
    timing.fill_caches(first_call, itertools.product(PATHS, (DECODES[0], DECODES[-1], *PREFILLS)))
    report = timing.environment() | measure(options.ms)
    for cases in (report["prefills"], report["decodes"]):
        table = Table("case", *next(iter(cases.values())), title=f"us on {report['card']}")
        for name, times in cases.items():
            table.add_row(name, *(f"{us:.1f}" for us in times.values()))
        Console().print(table)
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
