"""Causal attention over a packed batch whose tokens are split between ranks.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Rank r holds the r-th equal slice of the tokens, so a sequence may span ranks. Keys and values go
round a ring, each rank attends to one slice at a time, and `merge_attention` joins the results.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import dualpath


def rotate(tensor: Tensor, distance: int) -> Tensor:
    """Sends `tensor` to the rank `distance` further on, and returns the one from as far back."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sent = tensor.contiguous()
    received = torch.empty_like(sent)
    transfers = [
        dist.P2POp(dist.isend, sent, (rank + distance) % ranks),
        dist.P2POp(dist.irecv, received, (rank - distance) % ranks),
    ]
    for transfer in dist.batch_isend_irecv(transfers):
        transfer.wait()
    return received


class PassOn(torch.autograd.Function):
    """One step round the ring. Gradients travel the other way."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return rotate(tensor, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return rotate(gradient, -1)


def context_parallel_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    """This rank's slice of the output, from its slices of `q`, `k` and `v`.

    `cu_seqlens` describes the whole batch and starts at 0. Every rank must call this with the same
    `cu_seqlens` and number of tokens, and must run the backward pass if any does.
    """
    rank, ranks, tokens = dist.get_rank(), dist.get_world_size(), q.shape[0]

    def within(owner: int) -> Tensor:
        """Each sequence's piece of that rank's slice. Most pieces are empty."""
        return (cu_seqlens - owner * tokens).clamp(0, tokens)

    outs, lses = [], []
    for step in range(ranks):
        if step:
            both = PassOn.apply(torch.cat([k, v], -1))
            k, v = both.split([k.shape[-1], v.shape[-1]], -1)
        owner = (rank - step) % ranks
        # A later slice is all in the future. It gets no keys rather than no call, which keeps it in
        # the autograd graph: every rank has to take part in each step of the backward ring.
        cu_seqlens_k = within(owner) if owner <= rank else torch.zeros_like(cu_seqlens)
        out, lse = dualpath.varlen_attention(
            q,
            k,
            v,
            cu_seqlens_q=within(rank),
            cu_seqlens_k=cu_seqlens_k,
            causal=owner == rank,
            return_lse=True,
        )
        outs.append(out)
        lses.append(lse)
    return dualpath.merge_attention(outs, lses)[0]


def compare_with_one_process(device: torch.device) -> None:
    rank, ranks, tokens = dist.get_rank(), dist.get_world_size(), 256
    total, mine = ranks * tokens, slice(rank * tokens, (rank + 1) * tokens)
    cu_seqlens = torch.tensor([0, 70, total - 100, total], device=device)
    seeded = torch.Generator().manual_seed(0)  # Every rank must draw the same batch.
    *whole, dout = (
        torch.randn(total, heads, 64, generator=seeded).to(device, torch.bfloat16).requires_grad_()
        for heads in (8, 2, 2, 8)
    )

    q, k, v = whole
    out = dualpath.varlen_attention(q, k, v, cu_seqlens_q=cu_seqlens, causal=True)
    expected = [x[mine] for x in (out, *torch.autograd.grad(out, whole, dout))]

    q, k, v = (x[mine] for x in whole)
    out = context_parallel_attention(q, k, v, cu_seqlens)
    results = out, *torch.autograd.grad(out, (q, k, v), dout[mine])

    errors = (
        f"{name} {(ours - theirs).float().norm() / theirs.float().norm():.1e}"
        for name, ours, theirs in zip(("out", "dq", "dk", "dv"), results, expected, strict=True)
    )
    print(f"rank {rank} on {device}, relative difference from one process: {', '.join(errors)}")


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start it with: torchrun --standalone --nproc-per-node 2 {__file__}")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        compare_with_one_process(device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
