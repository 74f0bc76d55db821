"""Times training with a recipe, and `linear` with FP4 weights, beside BF16. Needs a GPU.

A step is the forward and the backward pass, with all quantizing. It quantizes the weights once, in
both directions. "reused" is a later micro-batch of an eager step, which finds them quantized. "one
thread" is an eager step without autograd's own thread. BF16 replays from a graph.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.utils import _pytree as pytree

import dualpath
from benchmarks import timing
from benchmarks.moe import MODELS, TOKENS
from dualpath.formats import Format
from dualpath.ops.recipes.table import RECIPES

DEVICE = "cuda"
DENSE = ((8192, 14336, 4096), (8192, 4096, 14336), (4096, 7168, 2048))  # M, N and K
WEIGHTS = ((4096, 4096), (4096, 14336), (28672, 4096), (1280, 8192))  # N and K
LAYERS = 16
FEW_ROWS = (1, 16, 64)
FP4: dict[str, Format] = {"nvfp4": dualpath.NVFP4(), "mxfp4": dualpath.MXFP4()}

Result = dict[str, Any]
Ceilings = dict[str, float]


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) * scale).requires_grad_()


def check(results: Sequence[Tensor], expected: Sequence[Tensor], name: str) -> None:
    """Each result must be as near BF16's as its format allows."""
    for ours, theirs in zip(results, expected, strict=True):
        error = float((ours - theirs).detach().norm() / theirs.detach().norm())
        if not error < (0.4 if "fp4" in name else 0.12):
            raise RuntimeError(f"{name} is off by {error:.2f} of BF16's result")


def kept_bytes(forward: Callable[[], Tensor], weights: Sequence[Tensor]) -> int:
    """What autograd saves for the backward pass, without the weights."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(sizes.values()) - sum(sizes.get(weight.data_ptr(), 0) for weight in weights)


def time_steps(
    layer: Callable[..., Tensor], inputs: list[Tensor], weights: list[Tensor], recipes: list[str]
) -> Result:
    dout = torch.randn_like(layer(recipe=None))

    def step(recipe: str | None) -> tuple[Tensor, ...]:
        out = layer(recipe=recipe)
        return out.detach(), *torch.autograd.grad(out, inputs + weights, dout)

    for recipe in recipes:
        check(step(recipe), step(None), recipe)
    named = {"bf16": None} | {recipe: recipe for recipe in recipes}
    kept = {x: kept_bytes(functools.partial(layer, recipe=y), weights) for x, y in named.items()}
    steps = {"bf16": timing.captured(functools.partial(step, None))}
    torch.optim.SGD(weights, lr=0.0).step()
    for recipe in recipes:
        steps[recipe] = functools.partial(step, recipe)
        steps[f"{recipe}, one thread"] = timing.on_one_thread(steps[recipe])
        steps[f"{recipe}, graph"] = timing.captured(steps[recipe])
    us = timing.device_times(steps, graph=False)
    for recipe in recipes:
        layer(recipe=recipe).backward(dout)
        us |= timing.device_times(
            {f"{recipe}, reused": functools.partial(step, recipe)}, graph=False
        )
    return {"us": us, "kept": kept}


def time_linear(recipes: list[str], ceilings: Ceilings) -> Iterator[Result]:
    """BF16 is cuBLAS. The floor is the three GEMMs at twice its best rate."""
    for m, n, k in DENSE:
        x, weight = random(m, k), random(n, k, scale=k**-0.5)
        result = time_steps(functools.partial(dualpath.linear, x, weight), [x], [weight], recipes)
        floor = 3 * m * n * k / ceilings["flops_per_us"]
        yield result | {"case": f"{m} x {n} x {k}", "floor": floor}


def time_stack(recipes: list[str], ceilings: Ceilings) -> Iterator[Result]:
    """A layer's share of an eager step of several, which share one backward pass as in a model."""
    for m, n, k in DENSE:
        xs = [random(m, k) for _ in range(LAYERS)]
        weights = [random(n, k, scale=k**-0.5) for _ in xs]
        step = functools.partial(_step_of_stack, xs, weights, random(m, n).detach())
        for recipe in recipes:
            check(step(recipe), step(None), recipe)
        steps = {"bf16": timing.captured(functools.partial(step, None))}
        torch.optim.SGD(weights, lr=0.0).step()
        steps |= {recipe: functools.partial(step, recipe) for recipe in recipes}
        us = {x: time / LAYERS for x, time in timing.device_times(steps, graph=False).items()}
        floor = 3 * m * n * k / ceilings["flops_per_us"]
        yield {"case": f"{m} x {n} x {k}", "us": us, "floor": floor}


def _step_of_stack(
    xs: list[Tensor], weights: list[Tensor], dout: Tensor, recipe: str | None
) -> tuple[Tensor, ...]:
    outs = [dualpath.linear(x, w, recipe=recipe) for x, w in zip(xs, weights, strict=True)]
    return torch.autograd.grad(outs, xs + weights, [dout] * len(outs))


def time_moe(recipes: list[str], ceilings: Ceilings) -> Iterator[Result]:
    """BF16 is `moe` without a recipe. The floor is as for `linear`."""
    for name, (experts, top_k, hidden, inner) in MODELS.items():
        x, up = random(TOKENS, hidden), random(experts, 2 * inner, hidden, scale=hidden**-0.5)
        down = random(experts, hidden, inner, scale=inner**-0.5)
        shares, ids = torch.rand(TOKENS, experts, device=DEVICE).topk(top_k)
        layer = functools.partial(dualpath.moe, x, up, down, ids, shares.requires_grad_())
        floor = 9 * TOKENS * top_k * hidden * inner / ceilings["flops_per_us"]
        yield time_steps(layer, [x, shares], [up, down], recipes) | {"case": name, "floor": floor}


@torch.no_grad()
def time_few_rows(_: list[str], ceilings: Ceilings) -> Iterator[Result]:
    """BF16 is cuBLAS. The floor is reading MXFP4 weights once."""
    for n, k in WEIGHTS:
        plain = random(n, k, scale=k**-0.5)
        weights = {"bf16": plain} | {x: dualpath.quantize(plain, fmt) for x, fmt in FP4.items()}
        sizes = {x: sum(y.nbytes for y in pytree.tree_leaves(w)) for x, w in weights.items()}
        for rows in FEW_ROWS:
            x, us = random(rows, k), {}
            for name, weight in weights.items():
                check([dualpath.linear(x, weight)], [x @ plain.T], name)
                us[name] = timing.time_per_layer(
                    functools.partial(_on_a_copy, x, weight), sizes[name]
                )
            floor = sizes["mxfp4"] / ceilings["bytes_per_us"]
            yield {"case": f"{rows} x {n} x {k}", "us": us, "floor": floor}


def _on_a_copy(x: Tensor, weight: Any) -> Callable[[], Tensor]:
    return functools.partial(dualpath.linear, x, pytree.tree_map(Tensor.clone, weight))


PARTS = {"linear": time_linear, "stack": time_stack, "moe": time_moe, "few-rows": time_few_rows}


def show(part: str, results: list[Result], card: str) -> None:
    names = list(results[0]["us"])[1:]
    kept = [name for name in results[0].get("kept", ()) if name != "bf16"]
    headers = "case", "floor", "bf16", *names, *(f"{name}, memory kept" for name in kept)
    table = Table(*headers, title=f"{part}: microseconds on {card}")
    table.caption = "In brackets: BF16's time over that time."
    ratios = {name: [x["us"]["bf16"] / x["us"][name] for x in results] for name in names}
    for i, result in enumerate(results):
        us = result["us"]
        cells = [f"{us[name]:.1f} ({ratios[name][i]:.2f})" for name in names]
        cells += [f"{result['kept'][name] / result['kept']['bf16']:.2f}" for name in kept]
        table.add_row(result["case"], f"{result['floor']:.1f}", f"{us['bf16']:.1f}", *cells)
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        table.add_row(label, "", "", *(f"({summary(ratios[name]):.2f})" for name in names))
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--recipe", action="append", choices=RECIPES, help="default: blockfp8")
    parser.add_argument("--path", choices=("auto", "cute", "triton"), default="cute")
    options = timing.parse_arguments(parser)
    report, ceilings = timing.environment() | {"path": options.path}, timing.ceilings()
    for part in options.part or PARTS:
        with dualpath.force(options.path):
            report[part] = list(PARTS[part](options.recipe or ["blockfp8"], ceilings))
        timing.save(report, options.json)
        show(part, report[part], report["card"])


if __name__ == "__main__":
    main()
