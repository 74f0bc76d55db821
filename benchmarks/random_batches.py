"""Times attention beside the peers on seeded random batches, which nothing is tuned on."""

import argparse
import functools
import math
import random
from typing import Any

from rich.console import Console
from rich.progress import track

from benchmarks import attention, timing
from benchmarks import attention_cases as cases
from benchmarks.attention_peers import import_peers

# Query and KV heads, and head sizes, of open models.
_HEADS = [(32, 8), (64, 8), (16, 16), (12, 12), (28, 4), (24, 8), (40, 8), (16, 2), (8, 1), (8, 4)]
_HEAD_DIMS = [(64, 64), (64, 64), (80, 80), (96, 96), *[(128, 128)] * 3, (192, 128), (256, 256)]
_LONGEST = 16384


def draw(seed: int, index: int) -> dict[str, Any]:
    """A case in the form of `workloads.json`: packed documents, or decodes beside a prefill."""
    rng = random.Random(f"{seed}.{index}")
    (heads_q, heads_kv), (head_dim, head_dim_v) = rng.choice(_HEADS), rng.choice(_HEAD_DIMS)
    spec: dict[str, Any] = {"heads_q": heads_q, "heads_kv": heads_kv, "causal": True}
    spec |= {"head_dim": head_dim, "head_dim_v": head_dim_v}
    median, spread = 2 ** rng.uniform(6, 12.5), rng.uniform(0, 1.2)

    def length(typical: float) -> int:
        return max(1, min(round(rng.lognormvariate(math.log(typical), spread)), _LONGEST))

    if rng.random() < 0.25:
        contexts = [length(max(median, 512)) for _ in range(rng.randint(8, 128))]
        prefill = min(rng.choice([1, 256, 2048]), contexts[0])
        return spec | {"q_lens": [prefill] + [1] * (len(contexts) - 1), "kv_lens": contexts}
    lengths, tokens = [length(median)], rng.choice([8192, 16384, 32768])
    while sum(lengths) < tokens:
        lengths.append(length(median))
    mask = rng.choice(["causal", "causal", "none", "window"])
    if mask == "window":
        spec["window"] = [rng.choice([127, 511, 1023, 4095]), 0]
    return spec | {"q_lens": lengths, "causal": mask != "none"}


def _first_calls(seed: int, index: int) -> None:
    attention.first_calls(draw(seed, index))


def parse_arguments(module: str, description: str, seed: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--seed", type=int, default=seed, help=f"default: {seed}")
    parser.add_argument("--cases", type=int, default=20, help="default: 20")
    return timing.parse_arguments(parser)


def main() -> None:
    options = parse_arguments("random_batches", __doc__, seed=1)
    timing.fill_caches(functools.partial(_first_calls, options.seed), range(options.cases))
    (peers, skipped), results = import_peers(), {}
    for index in track(range(options.cases), "Timing", console=Console(stderr=True)):
        spec = draw(options.seed, index)
        name = f"{index}: {cases.describe(spec)}"
        functions, left_out = attention.contenders(cases.build(spec).arguments, peers)
        results[name] = {"us": timing.device_times(functions, ms=30)}
        skipped |= {f"{who} on {index}": why for who, why in left_out.items()}
    report = timing.environment() | {"seed": options.seed, "cases": results, "skipped": skipped}
    report["speedups"] = attention.speedups(results)
    attention.show(report, Console())
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
