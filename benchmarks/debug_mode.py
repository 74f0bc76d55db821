"""What debug mode costs: attention's forward and backward pass on about 32,768 tokens."""

import argparse
import functools
import statistics
import time

import torch
from rich.console import Console
from rich.table import Table

import dualpath
from benchmarks import attention_cases, timing

CASES = ("long-causal", "finetune", "skewed", "encoder")


def _milliseconds(step: timing.Function) -> float:
    """Wall time, since debug mode waits for the GPU."""
    samples = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        samples.append(1000 * (time.perf_counter() - start))
    return statistics.median(samples[1:])


def measure(name: str) -> dict[str, float]:
    given = attention_cases.build(attention_cases.WORKLOADS[name]).arguments
    leaves = [given[x].requires_grad_() for x in "qkv"]
    attend = functools.partial(dualpath.varlen_attention, **given)
    dout = torch.randn_like(attend())

    def step() -> None:
        torch.autograd.grad(attend(), leaves, dout)

    plain = _milliseconds(step)
    with dualpath.cross_check():
        return {"tokens": len(dout), "plain_ms": plain, "debug_ms": _milliseconds(step)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.debug_mode", description=__doc__)
    options = timing.parse_arguments(parser)
    report = timing.environment()
    report["cases"] = {name: measure(name) for name in CASES}
    table = Table("case", "tokens", "plain, ms", "debug mode, ms", "ratio", title=report["card"])
    for name, case in report["cases"].items():
        tokens, plain, debug = case.values()
        table.add_row(name, str(tokens), f"{plain:.1f}", f"{debug:.1f}", f"{debug / plain:.1f}x")
    Console().print(table)
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
