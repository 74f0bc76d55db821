"""Trains one Llama on one dataset, with dualpath's attention and with torch's. Needs a GPU."""

import argparse
import gc
import inspect
import itertools
import statistics
import time
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from benchmarks import timing
from examples.train_llama import MODES, Batch, Config, Trainer, dualpath_attention, make_batches

# torch 2.11 takes fewer KV heads unasked, and has no such argument.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def torch_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int) -> Any:
    lengths = cu_seqlens, cu_seqlens, longest, longest
    return varlen_attn(q, k, v, *lengths, window_size=(-1, 0), **_GROUPED)


ATTENTIONS = {"dualpath": dualpath_attention, "torch": torch_attention}


def measure(config: Config, batches: list[Batch], mode: str, attention: str) -> dict[str, Any]:
    """Peak memory includes the weights, the optimizer and a graph's capture, but no compiling."""
    release_earlier_runs()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    trainer = Trainer(config, batches[0].tokens.device, ATTENTIONS[attention], mode == "compile")
    if mode != "graph":
        trainer.warm_up(batches[0])
    torch.cuda.reset_peak_memory_stats()
    step = trainer.captured_step(batches[0]) if mode == "graph" else trainer.step
    torch.cuda.synchronize()
    setup_seconds = time.perf_counter() - start

    marks, losses = [mark()], []
    for batch in batches:
        losses.append(step(batch))
        marks.append(mark())
    torch.cuda.synchronize()
    step_ms = [begin.elapsed_time(end) for begin, end in itertools.pairwise(marks)]
    return {
        "median_step_ms": statistics.median(step_ms),
        "mean_step_ms": statistics.mean(step_ms),
        "peak_bytes": torch.cuda.max_memory_allocated() - before,
        "setup_seconds": setup_seconds,
        "losses": torch.stack(losses).tolist(),
    }


def mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def release_earlier_runs() -> None:
    torch.compiler.reset()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # Else only the first run would be charged for them.
    torch.cuda.empty_cache()


def show(report: dict[str, Any], console: Console) -> None:
    table = Table(
        *("mode", "attention"),
        title=f"{report['config']['tokens']} tokens a step on {report['card']}",
        caption="The gap is the largest distance from the first row's loss curve.",
    )
    for column in ("median ms", "peak MiB", "first loss", "last loss", "gap"):
        table.add_column(column, justify="right")
    runs = report["runs"]
    for run in runs:
        losses = run["losses"]
        gap = (torch.tensor(losses) - torch.tensor(runs[0]["losses"])).abs().max().item()
        figures = f"{run['median_step_ms']:.1f}", f"{run['peak_bytes'] / 2**20:.0f}"
        curve = (f"{value:.3f}" for value in (losses[0], losses[-1], gap))
        table.add_row(run["mode"], run["attention"], *figures, *curve)
    console.print(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--mode", action="append", choices=MODES, help="default: all")
    parser.add_argument("--attention", action="append", choices=ATTENTIONS, help="default: both")
    parser.add_argument("--steps", type=int, default=60, help="default: 60")
    options = timing.parse_arguments(parser)
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; it must be at least 1")
    config, progress = Config(), Console(stderr=True)
    batches = make_batches(config, options.steps, torch.device("cuda"))
    # Saving keeps only three decimals of a number.
    described = config._asdict() | {"learning_rate": str(config.learning_rate)}
    report: dict[str, Any] = timing.environment() | {"config": described, "runs": []}
    for mode, attention in itertools.product(
        options.mode or MODES, options.attention or ATTENTIONS
    ):
        progress.print(f"Training: {mode}, {attention}")
        result = measure(config, batches, mode, attention)
        report["runs"].append({"mode": mode, "attention": attention, **result})
        timing.save(report, options.json)  # A later failure then loses nothing.
    show(report, Console())


if __name__ == "__main__":
    main()
