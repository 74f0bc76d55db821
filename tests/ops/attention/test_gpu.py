"""What only a GPU can check: no host reads, graphs, streams, memory and compile counts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dualpath
from dualpath.cute_kernels.jit import cache
from tests.support import (
    DEVICE,
    Batch,
    assert_same,
    capture,
    ints,
    no_synchronisation,
    prefix,
    python,
    sanitize,
)

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_synchronisation(kernel_path):
    batch = Batch.of([200, 150], rows=(400, 400))
    lengths, sinks = batch.prefixes | {"seqlens_k": ints([200, 150])}, torch.randn(4, device=DEVICE)
    hint, dense = ints(200), [x[None, :350] for x in batch.qkv]
    with no_synchronisation():
        result = batch.run(lengths, sinks=sinks, max_seqlen_q=hint)
        dualpath.attention(*dense, seqlens_q=hint[None])
    batch.verify(result, sinks=sinks)


def test_graph_follows_lengths_rewritten_in_place(kernel_path, allocations):
    batch, lengths = Batch.of([1000]), {"cu_seqlens_q": prefix([200, 150])}
    graph, result = capture(lambda: batch.run(lengths, causal=True))
    for values in ([200, 150], [200, 150], [64, 33], [0, 0], [700, 300]):
        lengths["cu_seqlens_q"].copy_(prefix(values))
        for tensor in result:
            tensor.fill_(torch.nan)
        graph.replay()
        assert_same(result, batch.run(lengths, causal=True))


def test_first_call_may_be_the_captured_one(kernel_path):
    batch = Batch.of([200, 150], heads=(4, 1), dims=(32, 136), dtype=torch.float16)
    lengths, graph = batch.prefixes, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = batch.run(lengths)
    graph.replay()
    batch.verify(result)


def test_graphs_share_a_pool_and_replay_in_any_order(kernel_path):
    pool = torch.cuda.graph_pool_handle()
    batches = [Batch.of([90] * size) for size in (64, 1, 7)]
    lengths = [batch.prefixes for batch in batches]
    graphs = [capture(lambda i=i: batches[i].run(lengths[i]), pool) for i in range(3)]
    for i in (2, 0, 1, 1, 2, 0):
        graphs[i][0].replay()
        assert_same(graphs[i][1], batches[i].run())


def test_threads_on_their_own_streams(kernel_path):
    batches = [Batch.of([300 + 50 * i] * 8) for i in range(4)]
    expected = [batch.run() for batch in batches]
    torch.cuda.synchronize()

    def work(batch):
        with dualpath.force(kernel_path), torch.cuda.stream(torch.cuda.Stream()):
            lengths = batch.prefixes
            return [batch.run(lengths) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, batches))
    torch.cuda.synchronize()
    for runs, wanted in zip(results, expected, strict=True):
        assert_same(runs, [wanted] * 20)


@pytest.mark.parametrize("busy", ["default", "side"])
def test_all_work_goes_on_the_current_stream(kernel_path, busy):
    batch = Batch.of([200, 150])
    expected, true_prefix, true_qkv = batch.check(), prefix([200, 150]), torch.cat(batch.qkv, 1)
    late_prefix, late_qkv = torch.zeros_like(true_prefix), torch.zeros_like(true_qkv)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side if busy == "side" else None):
        torch.cuda._sleep(200_000_000)
    with torch.cuda.stream(side):
        late_prefix.copy_(true_prefix)
        qkv = late_qkv.copy_(true_qkv).split([4, 2, 2], 1)
        result = dualpath.varlen_attention(*qkv, cu_seqlens_q=late_prefix, return_lse=True)
        assert_same(result, expected)


def test_debug_mode_skips_under_capture_and_warns_once(kernel_path):
    batch = Batch.of([200, 150])
    lengths = batch.prefixes
    with dualpath.cross_check(), pytest.warns(UserWarning, match="graph is captured") as caught:
        graph, results = capture(lambda: [batch.run(lengths) for _ in range(2)])
    said = [str(x.message) for x in caught]
    assert said == ["dualpath skips its debug checks while a CUDA graph is captured"]
    graph.replay()
    batch.verify(results[1])


def test_sizes_choose_no_kernel_but_tritons_for_decodes(kernel_path):
    from dualpath.triton_kernels.attention import forward, metadata

    def compiled():
        kernels = (forward.attention_forward, metadata.attention_setup)
        return len(cache._loaded) + sum(len(k.device_caches[0][0]) for k in kernels)

    def count_after(lengths):
        Batch.of(lengths).run(max_seqlen_q=max(lengths), max_seqlen_k=max(lengths))
        return compiled()

    prefills = {*map(count_after, ([100, 50], [9], [16] * 16, [3000, 1, 7], [13] * 700))}
    decodes = {*map(count_after, ([1], [8] * 16, [5] * 700))}
    assert len(prefills) == len(decodes) == 1
    assert decodes.pop() - prefills.pop() <= (kernel_path == "triton")


@pytest.mark.parametrize(("sequences", "length"), [(10, 100), (10, 10_000), (10_000, 10)])
def test_workspace_grows_only_with_the_batch(kernel_path, sequences, length):
    batch = Batch.of([length] * sequences)
    lengths, out = {"cu_seqlens_q": prefix([length] * sequences)}, torch.empty_like(batch.q)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    dualpath.varlen_attention(*batch.qkv, **lengths, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 2048 + 40 * sequences


COUNT_COMPILES = """
import dualpath, triton
from dualpath.cute_kernels.jit import cache
from tests.support import Batch
compiles, compile_kernel = [], cache.compile_kernel
cache.compile_kernel = lambda *args: compiles.append(1) or compile_kernel(*args)
triton.knobs.compilation.listener = lambda cache_hit, **_: compiles.append(not cache_hit)
Batch.of([70, 9]).check()
print(sum(compiles))
"""


def test_second_process_compiles_nothing(kernel_path, tmp_path):
    variables = dict.fromkeys(("DUALPATH_CACHE_DIR", "TRITON_CACHE_DIR"), str(tmp_path))
    counts = [
        int(python("-c", COUNT_COMPILES, DUALPATH_FORCE=kernel_path, **variables).stdout)
        for _ in range(2)
    ]
    assert counts[0] > 0
    assert counts[1] == 0


@pytest.mark.exhaustive
def test_memcheck(kernel_path):
    sanitize("memcheck", "attention", kernel_path)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_inputs_on_another_device(kernel_path):
    batch = Batch.of([200, 150])
    moved = [x.to("cuda:1") for x in (*batch.qkv, prefix([200, 150]))]
    result = dualpath.varlen_attention(*moved[:3], cu_seqlens_q=moved[3], return_lse=True)
    batch.verify([x.to(DEVICE) for x in result])
