"""Long runs: random calls, replays, threads and processes. `scripts/test -m soak` runs them."""

import functools
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import _pytree as pytree

import dualpath
from dualpath import MXFP8, NVFP4
from dualpath.runtime import registry
from tests.support import DEVICE, ROOT, Batch, capture, ints, prefix
from tests.support.quantize import assert_same_bits
from tests.support.random_calls import KINDS, random_call

pytestmark = [pytest.mark.soak, pytest.mark.gpu]

CALLS_OF_A_KIND = 80  # This count is for each op.


def test_there_are_enough_random_calls():
    assert len(registry.OPS) * KINDS * CALLS_OF_A_KIND >= 5000


@pytest.mark.filterwarnings("ignore::dualpath.FallbackWarning")
@pytest.mark.parametrize("kind", range(KINDS))
@pytest.mark.parametrize("name", registry.OPS)
def test_random_calls_in_debug_mode(allocations, name, kind):
    op = registry.find(name)
    for index in range(CALLS_OF_A_KIND):
        given = random_call(op, kind, index)
        with dualpath.cross_check():
            assert pytree.tree_leaves(op.function(**given))


def layer(batch, q_prefix, k_prefix, weights):
    out = batch.run({"cu_seqlens_q": q_prefix, "cu_seqlens_k": k_prefix}, causal=True)[0]
    gates = dualpath.grouped_gemm(out.flatten(1), weights, q_prefix[1:])
    sizes = q_prefix.diff()
    fused = dualpath.gated_activation(gates, "swiglu", MXFP8(columnwise=True))
    ids = (torch.arange(2 * len(out), device=DEVICE) * q_prefix[-1] // 7 % 9).view(-1, 2)
    down = weights.mT.reshape(len(weights), -1, 128)[:, :1024].contiguous()
    experts = functools.partial(dualpath.moe, out.flatten(1), weights.mT, down, ids, ids / 8)
    quantized = dualpath.quantize(gates, NVFP4(), group_sizes=sizes)
    return out, gates, fused, quantized, experts(), experts(recipe="blockfp8")


def operands(sequences=8):
    batch = Batch.of([100] * sequences, [2000] * sequences, heads=(8, 2), dims=(128, 128))
    return batch, (torch.randn(sequences, 256, 1024, device=DEVICE) / 32).bfloat16().mT


def random_prefixes(rng, sequences=8):
    queries = [rng.choice([0, 1, rng.randint(2, 100)]) for _ in range(sequences)]
    return prefix(queries), prefix([rng.randint(0, 2000) for _ in queries])


def test_ten_thousand_replays_with_changing_lengths(kernel_path):
    rng, (batch, weights) = random.Random(0), operands()
    cases = [random_prefixes(rng) for _ in range(100)]
    expected = [layer(batch, *case, weights) for case in cases]
    lengths = [x.clone() for x in cases[0]]
    graph, results = capture(lambda: layer(batch, *lengths, weights))
    wrong, used = ints(0), []
    for replay in range(10_000):
        index = rng.randrange(len(cases))
        torch._foreach_copy_(lengths, cases[index])
        graph.replay()
        for ours, right in zip(*map(pytree.tree_leaves, (results, expected[index])), strict=True):
            wrong += (ours.view(torch.uint8) != right.view(torch.uint8)).any()
        if replay in (100, 9_999):
            used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert wrong == 0
    assert used[0] == used[1]


def test_threads_on_their_own_streams_and_paths():
    rng, (batch, weights) = random.Random(1), operands()
    jobs = [(path, random_prefixes(rng)) for path in ("auto", "triton") * 4]

    def work(job, repeats):
        with dualpath.force(job[0]), torch.cuda.stream(torch.cuda.Stream()):
            results = [layer(batch, *job[1], weights) for _ in range(repeats)]
            torch.cuda.current_stream().synchronize()
        return results

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(jobs)) as pool:
        found = list(pool.map(work, jobs, [40] * len(jobs)))
    for job, results in zip(jobs, found, strict=True):
        assert_same_bits(results, work(job, 1) * 40)


_WORKER = """
import pathlib, sys, torch, dualpath
from dualpath.cute_kernels.jit import cache

compile_kernel = cache.compile_kernel
cache.compile_kernel = lambda build: pathlib.Path(sys.argv[1]).touch() or compile_kernel(build)
x = torch.arange(8.0, device="cuda").repeat(64, 16).bfloat16()
assert torch.equal(dualpath.dequantize(dualpath.quantize(x, dualpath.MXFP8())), x)
"""


def test_eight_processes_share_a_cold_cache_while_one_is_killed(tmp_path):
    search = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = {"DUALPATH_CACHE_DIR": str(tmp_path / "cache"), "DUALPATH_FORCE": "cute"}

    def start(name):
        command = [sys.executable, "-c", _WORKER, tmp_path / name]
        return subprocess.Popen(command, env=os.environ | variables | {"PYTHONPATH": search})

    victim, *others = [start(f"compiling-{i}") for i in range(8)]
    while not (tmp_path / "compiling-0").exists() and victim.poll() is None:
        time.sleep(0.01)
    victim.kill()
    assert [process.wait() for process in others] == [0] * 7
    assert victim.wait() < 0 or not (tmp_path / "compiling-0").exists()
    assert start("compiling-late").wait() == 0
    assert not (tmp_path / "compiling-late").exists()
