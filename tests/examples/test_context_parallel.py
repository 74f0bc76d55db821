"""The context-parallel example on gloo ranks, against one process. It runs on CPU tensors."""

import datetime
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import dualpath
from examples.context_parallel import context_parallel_attention
from tests.support import on_gpu, python

TOKENS = 96
BATCHES = [
    [0, 96],  # one sequence over every rank
    [0, 10, 10, 70, 96],  # an empty one, and one that crosses a border
    [0, 32, 48, 96],  # each ends on a border
    [0, 1, 49, 90],  # one token past a border, and unused rows at the end
]


def inputs():
    seeded = torch.Generator().manual_seed(0)
    shapes = [(4, 32), (2, 32), (2, 16), (4, 16)]  # q, k, v and the output's gradient
    return [torch.randn(TOKENS, *shape, generator=seeded).half() for shape in shapes]


def with_gradients(attend, q, k, v, dout):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout)]


def run_rank(rank, ranks, folder):
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(f"{folder}/store", ranks),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(seconds=120),
    )
    mine = [x.chunk(ranks)[rank] for x in inputs()]
    results = [
        with_gradients(lambda *qkv, cu=cu: context_parallel_attention(*qkv, cu), *mine)
        for cu in map(torch.tensor, BATCHES)
    ]
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


# With two ranks, the ring is the same in both directions.
@pytest.mark.parametrize("ranks", [on_gpu(2), 3])
@pytest.mark.skipif(not dist.is_available(), reason="torch was built without torch.distributed")
def test_ranks_match_one_process(tmp_path, ranks):
    loopback = "lo0" if sys.platform == "darwin" else "lo"

    def start(rank):
        python(__file__, rank, ranks, tmp_path, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
        return torch.load(tmp_path / f"{rank}.pt")

    with ThreadPoolExecutor(ranks) as pool:
        by_rank = list(pool.map(start, range(ranks)))
    for cu, *slices in zip(map(torch.tensor, BATCHES), *by_rank, strict=True):
        expected = with_gradients(
            lambda *qkv, cu=cu: dualpath.varlen_attention(*qkv, cu_seqlens_q=cu, causal=True),
            *inputs(),
        )
        for pieces, whole in zip(zip(*slices, strict=True), expected, strict=True):
            # The ranks round each slice's result to FP16 before they add them.
            step = torch.finfo(torch.float16).eps * whole.abs().max().item()
            torch.testing.assert_close(torch.cat(pieces), whole, atol=2 * step, rtol=0)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
