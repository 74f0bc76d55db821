"""Times attention's backward pass beside flash-attn-4 on seeded random batches. Needs a GPU."""

import contextlib
import itertools
from typing import Any

from rich.console import Console
from rich.progress import track

from benchmarks import attention, timing
from benchmarks import attention_backward as backward
from benchmarks import attention_cases as cases
from benchmarks.attention_peers import Arguments, import_peers
from benchmarks.markdown import PEER
from benchmarks.random_batches import draw, parse_arguments


def training_batches(seed: int, count: int) -> list[dict[str, Any]]:
    """Nobody trains on decodes, so those batches are passed over."""
    drawn = (draw(seed, index) for index in itertools.count())
    return list(itertools.islice((spec for spec in drawn if "kv_lens" not in spec), count))


def _forwards(given: Arguments) -> dict[str, timing.Function]:
    every = attention.bound(given, import_peers()[0])
    return {name: function for name, function in every.items() if name in ("cute", PEER)}


def _first_calls(spec: dict[str, Any]) -> None:
    _, given, dout = backward.trainable(spec)
    for function in _forwards(given).values():
        with contextlib.suppress(Exception):  # It is reported when it fails again.
            backward.backward_of(function, given, dout)()


def main() -> None:
    options = parse_arguments("random_backward", __doc__, seed=2)
    specs = training_batches(options.seed, options.cases)
    timing.fill_caches(_first_calls, specs)
    report: dict[str, Any] = timing.environment() | {"seed": options.seed}
    report |= {"cases": {}, "skipped": {}}
    for index, spec in enumerate(track(specs, "Timing", console=Console(stderr=True))):
        _, given, dout = backward.trainable(spec)
        passes, left_out = backward.contenders(_forwards(given), given, dout)
        times = timing.device_times(passes, ms=30, graph=False)
        report["cases"][f"{index}: {cases.describe(spec)}"] = {"us": times}
        report["skipped"] |= {f"{who} on {index}": why for who, why in left_out.items()}
    report["speedups"] = attention.speedups(report["cases"])
    attention.show(report, Console())
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
