"""Times a SwiGLU expert layer beside SonicMoE, torch's `grouped_mm` and the floor. Needs a GPU."""

import argparse
import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.utils import _pytree as pytree

import dualpath
from benchmarks import moe_peers, timing
from benchmarks.markdown import PATHS
from benchmarks.paths import forced


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


MODELS = {
    "qwen3": Model(128, 8, 2048, 768),
    "gptoss": Model(32, 4, 2880, 2880),
    "mixtral": Model(8, 2, 4096, 14336),
}
GROUPS = ("uniform", "skewed", "decode", "host")
SONIC = "SonicMoE"
TOKENS, DECODE_TOKENS = 16384, (1, 16, 128)
DEVICE = "cuda"

_BUSY_SHARE = 0.8  # With skewed routing, a few experts draw this share of the probability.
_TRAINED = ("x", "down", "expert_weights", "up")
_LARGEST_ERROR = 0.02
_HOST_MODEL = Model(8, 2, 256, 128)  # The GPU keeps up with the host on this.

Arguments = dict[str, Any]
Layer = Callable[..., Tensor]
Contenders = dict[str, tuple[Layer, Arguments]]
# Each result has a "case", a "unit", and "values" for the contenders and the floor.
Result = dict[str, Any]


def arguments(model: Model, tokens: int, skewed: bool = False, mxfp4: bool = False) -> Arguments:
    experts, top_k, hidden, inner = model
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
    shares = torch.ones(experts, device=DEVICE)
    if skewed:
        busy = max(top_k, experts // 8)
        shares[:busy] = _BUSY_SHARE / (1 - _BUSY_SHARE) * (experts - busy) / busy
    given: Arguments = {
        "x": normal(tokens, hidden),
        "expert_ids": shares.expand(tokens, -1).multinomial(top_k),
        "expert_weights": normal(tokens, top_k).float().softmax(1),
    }
    for name, rows, depth in (("up", 2 * inner, hidden), ("down", hidden, inner)):
        weights = normal(experts, rows, depth).mul_(depth**-0.5)
        given[name] = dualpath.quantize(weights, dualpath.MXFP4()) if mxfp4 else weights
    return given


def _contenders(names: Sequence[str], given: Arguments) -> Contenders:
    found: Contenders = {}
    for name in names:
        if name == SONIC:
            found[name] = moe_peers.sonic_layer, moe_peers.sonic_arguments(given)
        elif name == "torch":
            found[name] = moe_peers.torch_layer, given
        else:
            found[name] = functools.partial(forced, name, dualpath.moe), given
    return found


def trained(given: Arguments) -> Arguments:
    return given | {name: given[name].detach().requires_grad_() for name in _TRAINED}


def both_passes(layer: Layer, given: Arguments, dout: Tensor) -> list[Tensor]:
    out = layer(**given)
    return [out.detach(), *torch.autograd.grad(out, [given[name] for name in _TRAINED], dout)]


def _checked(runs: dict[str, Callable[[], list[Tensor]]], expected: list[Tensor]) -> list[str]:
    """Returns the contenders that run here. A wrong result stops the benchmark."""
    names = []
    for name, run in runs.items():
        try:
            results = run()
        except dualpath.UnsupportedError as error:
            Console(stderr=True, markup=False).print(f"{name} is left out: {error}")
            continue
        # SonicMoE's gradient of `up`, which comes last, has its rows in another order.
        for result, truth in list(zip(results, expected, strict=True))[: 4 if name == SONIC else 5]:
            norms = [x.norm(dtype=torch.float32) for x in (result - truth, truth)]
            if not norms[0] <= _LARGEST_ERROR * norms[1]:
                raise AssertionError(f"{name} is off by {norms[0] / norms[1]:.2g} of torch's norm")
        names.append(name)
    return names


def _kept_bytes(layer: Layer, given: Arguments) -> int:
    """What a forward pass leaves allocated, with its result."""
    before = torch.cuda.memory_allocated()
    out = layer(**given)
    kept: int = torch.cuda.memory_allocated() - before
    del out
    return kept


def _weight_bytes(given: Arguments) -> int:
    """Those of the experts that the routing names."""
    total = sum(x.nbytes for x in pytree.tree_leaves([given["up"], given["down"]]) if x is not None)
    share: int = total * len(given["expert_ids"].unique()) // given["up"].shape[0]
    return share


def measure_passes(
    model: Model, names: Sequence[str], ceilings: dict[str, float], skewed: bool
) -> Iterator[Result]:
    """These calls are long enough to hide their host time, so they are timed eagerly."""
    given = arguments(model, TOKENS, skewed)
    dout, inferring = torch.randn_like(given["x"]), _contenders(names, given)
    training = {name: (layer, trained(each)) for name, (layer, each) in inferring.items()}
    steps = {name: functools.partial(both_passes, *each, dout) for name, each in training.items()}
    names = _checked({**steps}, both_passes(moe_peers.torch_layer, trained(given), dout))
    forwards = {name: functools.partial(inferring[name][0], **inferring[name][1]) for name in names}

    flops = 6 * TOKENS * model.top_k * model.hidden * model.inner
    for case, runs, passes in (("forward", forwards, 1), ("forward and backward", steps, 3)):
        floor = passes * flops / ceilings["flops_per_us"]
        chosen, ms = {name: runs[name] for name in names}, max(60, int(6 * floor / 1000))
        times = timing.device_times(chosen, rounds=4, ms=ms, graph=False)
        yield {"case": case, "unit": "us", "values": times | {"floor": floor}}
    if not skewed:
        kept = {name: _kept_bytes(*training[name]) / 2**20 for name in names}
        yield {"case": "kept for backward", "unit": "MiB", "values": kept}


def measure_decodes(
    model: Model, names: Sequence[str], ceilings: dict[str, float]
) -> Iterator[Result]:
    """A call's time is its share of one graph that walks over copies of the weights."""
    for mxfp4, tokens in itertools.product((False, True), DECODE_TOKENS):
        given = arguments(model, tokens, mxfp4=mxfp4)
        layers = _contenders(
            [x for x in names if x in PATHS or (x, mxfp4) == ("torch", False)], given
        )
        plain = {x: dualpath.dequantize(given[x]) for x in ("up", "down")} if mxfp4 else {}
        runs = {name: functools.partial(_forward, *each) for name, each in layers.items()}
        size, times = _weight_bytes(given), {}
        for name in _checked({**runs}, _forward(moe_peers.torch_layer, given | plain)):
            times[name] = timing.time_per_layer(functools.partial(_on_copies, *layers[name]), size)
        case = f"T = {tokens}, {'MXFP4' if mxfp4 else 'BF16'}"
        yield {
            "case": case,
            "unit": "us",
            "values": times | {"floor": size / ceilings["bytes_per_us"]},
        }


def _forward(layer: Layer, given: Arguments) -> list[Tensor]:
    return [layer(**given)]


def _on_copies(layer: Layer, given: Arguments) -> timing.Function:
    return functools.partial(layer, **pytree.tree_map_only(Tensor, torch.clone, given))


def measure_host(names: Sequence[str]) -> Iterator[Result]:
    """Entering `force` takes host time too, so it stays outside the calls."""
    for tokens in (1, 256):
        given, times = arguments(_HOST_MODEL, tokens), {}
        for name in (x for x in names if x != SONIC):
            layer = dualpath.moe if name in PATHS else moe_peers.torch_layer
            call = functools.partial(layer, **given)
            path = name if name in PATHS else "auto"
            with dualpath.force(path), contextlib.suppress(dualpath.UnsupportedError):
                call()
                times[name] = timing.host_time(call, calls=40)
        yield {"case": f"T = {tokens}", "unit": "us", "values": times}


def speedups(results: list[Result]) -> dict[str, dict[str, float]]:
    """Over the models, a peer's time over ours."""
    ratios: dict[str, list[float]] = {}
    for result, (path, peer) in itertools.product(results, (("cute", SONIC), ("triton", "torch"))):
        values = result["values"]
        if result["unit"] == "us" and path in values and peer in values:
            key = f"{result['group']}, {result['case']}: {path} against {peer}"
            ratios.setdefault(key, []).append(values[peer] / values[path])
    return {
        key: {"geometric_mean": statistics.geometric_mean(each), "worst": min(each)}
        for key, each in ratios.items()
    }


def show(results: list[Result], card: str) -> None:
    columns = ("floor", *PATHS, SONIC, "torch")
    table = Table("group", "model", "case", "unit", *columns, title=f"An expert layer on {card}")
    table.caption = "In brackets: the floor over that time."
    for result in results:
        values = result["values"]
        cells = {name: f"{value:.0f}" for name, value in values.items()}
        for name in values.keys() - {"floor"} if "floor" in values else ():
            cells[name] += f" ({values['floor'] / values[name]:.2f})"
        labels = (result[key] for key in ("group", "model", "case", "unit"))
        table.add_row(*labels, *(cells.get(name, "-") for name in columns))
    console = Console(width=160)
    console.print(table)
    for key, found in speedups(results).items():
        console.print(f"{key}: {found['geometric_mean']:.2f}x, worst {found['worst']:.2f}x")


def _first_call(job: tuple[str, Model, int, bool]) -> None:
    """Widths are in no compile key, so narrow weights build the kernels that the model takes."""
    name, model, tokens, mxfp4 = job
    given = arguments(model._replace(hidden=256, inner=256), tokens, mxfp4=mxfp4)
    ((layer, given),) = _contenders([name], given).values()
    with contextlib.suppress(dualpath.UnsupportedError):
        if tokens == TOKENS:
            both_passes(layer, trained(given), given["x"])
        layer(**given)


def _jobs(options: argparse.Namespace) -> Iterator[tuple[str, Model, int, bool]]:
    """SonicMoE has none. It starts processes of its own, which keep a pool's worker from ending."""
    trains, models = {"uniform", "skewed"} & {*options.group}, [MODELS[x] for x in options.model]
    for name in (x for x in options.contender if x in PATHS):
        # Triton's kernels are compiled for a class of E and of K.
        for model in models[: len(models) if name == "triton" else 1] if trains else ():
            yield name, model, TOKENS, False
        if "decode" in options.group:
            for case in itertools.product(models, DECODE_TOKENS, (False, True)):
                yield name, *case


def measure(
    group: str, options: argparse.Namespace, ceilings: dict[str, float]
) -> Iterator[Result]:
    if group == "host":
        yield from ({"model": "small"} | each for each in measure_host(options.contender))
        return
    for name in options.model:
        given = MODELS[name], options.contender, ceilings
        found = (
            measure_decodes(*given)
            if group == "decode"
            else measure_passes(*given, group == "skewed")
        )
        yield from ({"model": name} | each for each in found)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.moe", description=__doc__)
    choices = {"group": GROUPS, "model": tuple(MODELS), "contender": (*PATHS, SONIC, "torch")}
    for flag, every in choices.items():
        parser.add_argument(f"--{flag}", action="append", choices=every, help="default: all")
    parser.add_argument(
        "--tune-sonic-fully", action="store_true", help="default: the best of three tiles a kernel"
    )
    options = timing.parse_arguments(parser)
    vars(options).update({flag: vars(options)[flag] or [*every] for flag, every in choices.items()})
    if SONIC in options.contender and (why := moe_peers.sonic_unavailable()):
        Console(stderr=True, markup=False).print(f"{SONIC} is left out: {why}")
        options.contender.remove(SONIC)
    if SONIC in options.contender and not options.tune_sonic_fully:
        moe_peers.shorten_sonic_tuning()
    timing.fill_caches(_first_call, list(_jobs(options)))
    report: dict[str, Any] = timing.environment() | {"ceilings": timing.ceilings()}
    results = []
    for group in options.group:
        for result in measure(group, options, report["ceilings"]):
            results.append({"group": group} | result)
            print(results[-1], flush=True)
            timing.save(report | {"cases": results, "speedups": speedups(results)}, options.json)
    show(results, report["card"])


if __name__ == "__main__":
    main()
