"""One attention layer over a packed causal batch whose tokens are divided among ranks.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each rank prints how far its results are from those of one process with the whole batch.
"""

import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import dualpath
from dualpath.distributed import ring_attention, shard, shard_positions, unshard

WIDTH, HEADS, KV_HEADS, HEAD_DIM = 256, 8, 2, 64
LENGTHS = (70, 3, 338, 100)


def layer(x: Tensor, positions: Tensor, weight: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    """Everything but the attention treats each token alone, so it runs on a shard unchanged."""
    frequencies = 10000 ** -torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
    angles = torch.outer(torch.arange(max(LENGTHS), device=x.device), frequencies)
    q, k, v = (x @ weight.T).unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
    q, k = (dualpath.rotary(each, angles.cos(), angles.sin(), positions) for each in (q, k))
    return attend(q, k, v)


def compare_with_one_process(device: torch.device) -> dict[str, float]:
    torch.manual_seed(0)  # Every rank must draw the same batch and weights.
    tokens, cu_seqlens = sum(LENGTHS), torch.tensor([0, *LENGTHS], device=device).cumsum(0)
    x = torch.randn(tokens, WIDTH).to(device, torch.bfloat16)
    weight = torch.randn((HEADS + 2 * KV_HEADS) * HEAD_DIM, WIDTH) * WIDTH**-0.5
    weight = weight.to(x).requires_grad_()

    on_ring = functools.partial(ring_attention, cu_seqlens=cu_seqlens)
    out = layer(shard(x), shard_positions(cu_seqlens, tokens), weight, on_ring)
    (gradient,) = torch.autograd.grad(out.float().square().sum(), weight)
    dist.all_reduce(gradient)  # Each rank has the term of its own tokens.
    results = {"out": unshard(out.detach(), tokens), "weight gradient": gradient}

    alone = functools.partial(dualpath.varlen_attention, cu_seqlens_q=cu_seqlens, causal=True)
    out = layer(x, torch.cat([torch.arange(n, device=device) for n in LENGTHS]), weight, alone)
    expected = out.detach(), *torch.autograd.grad(out.float().square().sum(), weight)
    return {
        name: float((ours - theirs).float().norm() / theirs.float().norm())
        for (name, ours), theirs in zip(results.items(), expected, strict=True)
    }


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start it with: torchrun --standalone --nproc-per-node 2 {__file__}")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        errors = ", ".join(f"{x} {y:.1e}" for x, y in compare_with_one_process(device).items())
        print(f"rank {dist.get_rank()} on {device}, relative difference from one process: {errors}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
