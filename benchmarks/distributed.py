"""One rank of ring attention and of expert parallelism, beside its share of one GPU's call.

The other ranks don't exist. A copy stands in for each transfer, so the links are not timed.
"""

import argparse
import contextlib
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import dualpath
from benchmarks import timing
from dualpath import distributed

RANKS = 8
# Lengths, query heads, KV heads and head size.
RINGS = {
    "128k": ([131072], 32, 8, 128),
    "32k": ([32768], 32, 8, 128),
    "packed": ([40000, 17001, 5000, 2003, 900, 632], 32, 8, 128),
}
# Tokens on a rank, top k, all ranks' experts, hidden size and inner size.
LAYERS = {"prefill": (16384, 8, 128, 2048, 768), "decode": (16, 8, 128, 2048, 768)}


@contextlib.contextmanager
def lone_rank() -> Iterator[None]:
    """A ring gets back what it sent. Experts get from each rank what this one sent itself."""
    finished = types.SimpleNamespace(wait=lambda: None)

    def copy(received: Tensor, sent: Tensor, *_: Any, async_op: bool = False, **__: Any) -> Any:
        if async_op:
            received.copy_(sent)
        else:
            received.unflatten(0, (RANKS, -1)).copy_(sent[: len(sent) // RANKS])
        return finished

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    try:
        with mock.patch.object(dist, "all_to_all_single", copy):
            yield
    finally:
        dist.destroy_process_group()


def _leaf(device: str, *shape: int, gain: float = 1) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(gain).requires_grad_()


def _passes(name: str, function: Any, *leaves: Tensor) -> dict[str, timing.Function]:
    dout = torch.randn_like(function(*leaves))
    return {
        f"{name} forward": torch.no_grad()(functools.partial(function, *leaves)),
        f"{name} both": lambda: torch.autograd.grad(function(*leaves), leaves, dout),
    }


def ring(
    device: str, lengths: list[int], heads: int, kv_heads: int, size: int
) -> dict[str, timing.Function]:
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    whole = [_leaf(device, sum(lengths), count, size) for count in (heads, kv_heads, kv_heads)]
    own = [distributed.shard(x.detach()).requires_grad_() for x in whole]
    alone = functools.partial(dualpath.varlen_attention, cu_seqlens_q=cu_seqlens, causal=True)
    rank = functools.partial(distributed.ring_attention, cu_seqlens=cu_seqlens)
    return _passes("floor", alone, *whole) | _passes("rank", rank, *own)


def layer(
    device: str, tokens: int, top_k: int, experts: int, hidden: int, inner: int
) -> dict[str, timing.Function]:
    """The floor is `moe` with as many real choices, and this rank's experts."""
    own = experts // RANKS
    up = _leaf(device, own, 2 * inner, hidden, gain=hidden**-0.5)
    down = _leaf(device, own, hidden, inner, gain=inner**-0.5)
    weights = torch.rand(tokens, top_k, device=device)
    # Shifting the same choices by each number of ranks gives every rank equally many rows.
    ids = torch.rand(tokens // RANKS, experts, device=device).topk(top_k).indices
    ids = torch.cat([(ids + shift * own) % experts for shift in range(RANKS)])
    leaves, own_ids = (_leaf(device, tokens, hidden), up, down, weights.requires_grad_()), ids % own

    def alone(x: Tensor, up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
        return dualpath.moe(x, up, down, own_ids, weights)

    def rank(x: Tensor, up: Tensor, down: Tensor, weights: Tensor, **bound: Any) -> Tensor:
        return distributed.moe(x, up, down, ids, weights, **bound)

    padded = functools.partial(rank, max_tokens=tokens)
    forms = {"floor": alone, "rank": rank, "padded": padded}
    return {k: v for name, form in forms.items() for k, v in _passes(name, form, *leaves).items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    options = timing.parse_arguments(parser)
    time = functools.partial(timing.device_times, ms=50, graph=False)
    with lone_rank():
        rings = {name: time(ring("cuda", *case)) for name, case in RINGS.items()}
        layers = {name: time(layer("cuda", *case)) for name, case in LAYERS.items()}
    for times in rings.values():
        times |= {name: us / RANKS for name, us in times.items() if name.startswith("floor")}
    report = timing.environment() | {"ranks": RANKS, "rings": rings, "layers": layers}
    for cases in (rings, layers):
        title = f"us of eager calls on {report['card']}, as one of {RANKS} ranks"
        table = Table("case", *next(iter(cases.values())), title=title)
        for name, times in cases.items():
            table.add_row(name, *(f"{us:.0f}" for us in times.values()))
        Console().print(table)
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
