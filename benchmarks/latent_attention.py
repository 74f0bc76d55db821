"""Latent attention's decodes, beside the floor that the card's ceilings give."""

import argparse
import itertools
import random
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from benchmarks import timing
from benchmarks.markdown import PATHS
from benchmarks.paths import forced
from dualpath.specs.buffers import ceil_div
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE

_SIZES = [LATENT_SIZE, ROPE_SIZE]


class Case(NamedTuple):
    keys: list[int]
    heads: int
    tokens: int = 1
    page_size: int = 64

    def floor(self, ceilings: dict[str, float]) -> float:
        rows, per_row = self.tokens * self.heads, 2 * LATENT_SIZE + ROPE_SIZE
        flops = 2 * rows * sum(self.keys) * per_row
        size = 2 * (sum(self.keys) * sum(_SIZES) + len(self.keys) * rows * per_row)
        return max(flops / ceilings["flops_per_us"], size / ceilings["bytes_per_us"])


_EVEN, _UNEVEN = [4096] * 64, random.Random(0).choices(range(100, 8100), k=100)
CASES = {
    "64 x 4096, 16 heads": Case(_EVEN, 16),
    "64 x 4096, 64 heads": Case(_EVEN, 64),
    "64 x 4096, 128 heads": Case(_EVEN, 128),
    "64 x 4096, 128 heads, 2 tokens": Case(_EVEN, 128, tokens=2),
    "64 x 4096, 16 heads, pages of 16": Case(_EVEN, 16, page_size=16),
    "64 x 4096, 128 heads, pages of 16": Case(_EVEN, 128, page_size=16),
    "64 x 4096, 16 heads, pages of 1": Case(_EVEN, 16, page_size=1),
    "64 x 4096, 128 heads, pages of 1": Case(_EVEN, 128, page_size=1),
    "100 x 100 to 8100, 16 heads": Case(_UNEVEN, 16),
    "100 x 100 to 8100, 128 heads": Case(_UNEVEN, 128),
    "128 x 1024, 16 heads": Case([1024] * 128, 16),
    "8 x 4096, 128 heads": Case([4096] * 8, 128),
    "1 x 32768, 16 heads": Case([32768], 16),
    "1 x 1024, 16 heads": Case([1024], 16),
}


def on_new_operands(path: str, case: Case) -> timing.Function:
    batch, columns = len(case.keys), ceil_div(max(case.keys), case.page_size)
    q, cache = (
        torch.randn(*shape, sum(_SIZES), device="cuda", dtype=torch.bfloat16)
        for shape in ((batch * case.tokens, case.heads), (batch * columns, case.page_size))
    )
    operands = [part for x in (q, cache) for part in torch.split(x, _SIZES, -1)]
    given: dict[str, Any] = {
        "page_table": torch.randperm(len(cache), device="cuda", dtype=torch.int32).view(batch, -1),
        "seqlens_k": torch.tensor(case.keys, device="cuda", dtype=torch.int32),
    }
    attend = partial(dualpath.latent_attention, *operands, scale=192**-0.5, causal=True, **given)
    return partial(forced, path, attend)


def first_call(job: tuple[str, Case]) -> None:
    path, case = job
    on_new_operands(path, case._replace(keys=[64]))()


def measure() -> dict[str, Any]:
    ceilings, cases = timing.ceilings(), {}
    for name, case in CASES.items():
        with dualpath.cross_check():
            on_new_operands("cute", case)()
        size, cases[name] = 2 * sum(case.keys) * sum(_SIZES), {"floor": case.floor(ceilings)}
        for path in PATHS:
            cases[name][path] = timing.time_per_layer(partial(on_new_operands, path, case), size)
    return {"ceilings": ceilings, "cases": cases}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latent_attention")
    parser.description = __doc__
    options = timing.parse_arguments(parser)
    variants = [Case([], 16), Case([], 128), Case([], 128, page_size=16), Case([], 16, page_size=1)]
    timing.fill_caches(first_call, itertools.product(PATHS, variants))
    report = timing.environment() | measure()
    table = Table("case", "floor", *PATHS, title=f"us on {report['card']}")
    for name, us in report["cases"].items():
        shares = (f"{us[path]:.1f} ({us['floor'] / us[path]:.2f})" for path in PATHS)
        table.add_row(name, f"{us['floor']:.1f}", *shares)
    Console().print(table)
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
