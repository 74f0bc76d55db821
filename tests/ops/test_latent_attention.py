"""Latent attention's results, schedule, arguments and place in torch."""

import math
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import dualpath
from dualpath.integrations import flash_mla
from tests.support import (
    DEVICE,
    HAS_GPU,
    assert_same,
    capture,
    ints,
    on_gpu,
    opcheck,
    paths,
    prefix,
)
from tests.support.latent import SIZES, Problem, check_mixed

path, kernel_path = paths.path, paths.kernel_path

# Only the CuTe kernel needs the usual sizes, and they would take the interpreter longer.
ANY = SIZES if HAS_GPU else (24, 8)


@pytest.mark.parametrize(
    ("heads", "page_size", "dtype"),
    [
        (16, 64, torch.bfloat16),
        on_gpu(128, 0, torch.bfloat16),
        on_gpu(1, 128, torch.bfloat16),
        on_gpu(100, 48, torch.bfloat16),
        on_gpu(5, 7, torch.bfloat16),
        (24, 1, torch.float16),
    ],
)
def test_a_mixed_batch(path, heads, page_size, dtype):
    check_mixed(heads, page_size, dtype)


@pytest.mark.parametrize("causal", [False, True])
def test_a_prefill_takes_several_passes(path, causal):
    Problem.of([40, 1], [150, 70], 8, 16, ANY).check(causal)


def test_without_query_lengths_the_sequences_share_the_tokens(path):
    Problem.of([2] * 3, [5, 700, 64], 16, 64, ANY).check(True, cu_seqlens_q=None)


def test_gaps_and_every_form_of_the_lengths(path):
    problem = Problem.at([(1, 2), (5, 1)], [(3, 70), (90, 200)], 16, sizes=ANY, spare=2)
    edges = {"cu_seqlens_q": ints([1, 5, 7]), "cu_seqlens_k": ints([3, 90, 292], torch.int64)}
    lengths = {"seqlens_q": ints([2, 9, 1])[::2], "seqlens_k": ints([70, 200])}
    expected, _ = problem.check(**edges, **lengths, rebase=False)
    out = torch.full_like(expected, 7.0)
    problem.run(**edges, **lengths, rebase=False, out=out)
    assert_same(out, expected.index_fill(0, ints([0, 3, 4, 6, 7], torch.int64), 7.0))

    problem = Problem.of([2, 1], [70, 200], 16, sizes=ANY)
    expected = problem.check()
    assert_same(problem.run(**dict.fromkeys(edges), **lengths), expected)
    assert_same(problem.run(**{name: x + 9 for name, x in problem.lengths.items()}), expected)


def test_bad_lengths_and_pages_are_clamped_and_debug_mode_names_them(kernel_path):
    problem = Problem.of([1, 1, 1], [64, 64, 128], 16, 64, ANY)
    problem.cache.nan_to_num_(0.5)
    for bad, message in (
        ({"seqlens_k": ints([-5, 2**31 - 1, 100])}, r"seqlens_k\[0\] is -5"),
        ({"cu_seqlens_q": ints([0, 2, 1, 99])}, r"cu_seqlens_q\[2\] is 1, after 2"),
        ({"page_table": ints([[6, 0], [-3, 0], [1, 2**31 - 1]])}, r"page_table\[0, 0\] is 6"),
    ):
        with dualpath.force("reference"):
            expected = problem.run(**bad)
        torch.testing.assert_close(problem.run(**bad), expected, atol=0.02, rtol=0.02)
        with dualpath.cross_check(), pytest.raises(ValueError, match=message):
            problem.run(**bad)


def test_empty_inputs(path):
    for page_size in (0, 64):
        problem = Problem.of([1, 2], [0, 0], 16, page_size, ANY)
        problem.cache = problem.cache[:0]
        out, lse = problem.run()
        assert not out.any() and (lse == -math.inf).all()
    no_batch = {"cu_seqlens_q": ints([0]), "cu_seqlens_k": ints([0])}
    out, lse = Problem.of([2], [9], 16, sizes=ANY).run(**no_batch)
    assert not out.any() and (lse == -math.inf).all()
    assert Problem.of([0], [9], 16, sizes=ANY).run()[0].shape == (0, 16, ANY[0])


def test_triton_takes_any_sizes_and_strides(allocations):
    problem = Problem.of([1, 2], [140, 9], 3, 5, (21, 3))
    with dualpath.force("triton"):
        problem.check(q_rope=problem.given["q_rope"].mT.contiguous().mT)


def test_large_logits_stay_finite(path):
    problem = Problem.of([1], [300], 16, 64, ANY)
    out, lse = problem.run(scale=1e6)
    expected, expected_lse = problem.batch.oracle(scale=1e6)
    torch.testing.assert_close(out.double(), expected, atol=0.02, rtol=0.01)
    torch.testing.assert_close(lse.double(), expected_lse, atol=0, rtol=1e-4)


@pytest.mark.parametrize(("batch", "longest", "heads"), [(21, 130, 2), on_gpu(600, 300, 16)])
def test_a_batch_with_more_passes_than_teams(kernel_path, batch, longest, heads):
    rng = random.Random(0)
    queries, keys = ([rng.randint(0, most) for _ in range(batch)] for most in (2, longest))
    Problem.of(queries, keys, heads, 64, ANY, spare=3).check(causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("keys", "heads"), [([40_000], 16), ([3000, 900] * 20, 128)])
def test_long_sequences_are_split_and_give_the_same_bits_each_time(kernel_path, keys, heads):
    problem = Problem.of([1] * len(keys), keys, heads, 64)
    expected = problem.check()
    for _ in range(20):
        assert_same(problem.run(), expected)


@pytest.mark.gpu
def test_a_captured_call_follows_its_lengths(kernel_path):
    problem = Problem.of([1, 1, 1], [3000, 70, 500], 16, 64)
    graph, result = capture(problem.run)
    for queries, keys in (([0, 2, 1], [3000, 9, 0]), ([1, 0, 1], [64, 70, 500])):
        problem.lengths["cu_seqlens_q"].copy_(prefix(queries))
        problem.lengths["seqlens_k"].copy_(ints(keys))
        graph.replay()
        assert_same(result, problem.run())


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("page_size", [64, 1])
def test_offsets_beyond_32_bits(kernel_path, gigabytes, page_size):
    problem, skipped = Problem.of([1], [200], 16, page_size), (1 << 22) // page_size
    cache = problem.cache.new_empty(skipped + len(problem.cache), page_size, sum(SIZES))
    cache[skipped:], problem.cache = problem.cache, cache
    problem.check(page_table=problem.lengths["page_table"] + skipped)


def test_opcheck_and_compile_with_any_scale():
    problem, path = Problem.of([1, 1], [70, 9], 16, 64, ANY), "auto"
    problem.cache.nan_to_num_(0.0)
    opcheck("latent_attention", path, **problem.given)
    torch._dynamo.reset()
    backend = "inductor" if HAS_GPU else "aot_eager"
    compiled = torch.compile(
        dualpath.latent_attention, fullgraph=True, dynamic=True, backend=backend
    )
    for scale in (0.1, 0.2):
        assert_same(compiled(**problem.given | {"scale": scale}), problem.run(scale=scale))


def test_flops():
    with FlopCounterMode(display=False) as counter:
        Problem.of([2, 1], [70, 9], 16, sizes=ANY).run()
    assert counter.get_total_flops() == 2 * 16 * (2 * 70 + 9) * (2 * ANY[0] + ANY[1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q_latent", lambda x: x.float(), "q_latent has dtype torch.float32"),
        ("q_latent", lambda x: x.repeat(1, 1, 2), r"must be \(tokens, heads, 1 to 512\)"),
        ("q_latent", lambda x: x.clone().requires_grad_(), "q_latent requires grad"),
        ("q_rope", lambda x: x[:, 1:], "it has q_latent's tokens and heads"),
        ("latent", lambda x: x.half(), "latent has dtype torch.float16; .*like q_latent"),
        ("latent", lambda x: x[0], r"with page_table it must be \(pages, page size, 512\)"),
        ("k_rope", lambda x: x[..., 1:], "latent's, with q_rope's size"),
        ("scale", lambda _: None, "scale is a NoneType"),
        ("scale", lambda _: -1.0, "scale is -1.0"),
        ("seqlens_k", lambda _: None, "the keys have no lengths"),
        ("cu_seqlens_q", lambda _: None, "3 tokens, which 2 sequences can't share equally"),
        ("cu_seqlens_q", lambda x: x[1:], "seqlens_k has 2 entries; it must have 1"),
        ("page_table", lambda x: x[1:], r"page_table has shape \(1, 3\)"),
    ],
)
def test_bad_input_is_named(name, change, message):
    given = Problem.of([2, 1], [70, 9], 2, 64).given
    with pytest.raises((TypeError, ValueError), match=message):
        dualpath.latent_attention(**given | {name: change(given[name])})


def flash_mla_arguments(problem, tokens):
    table, lengths = problem.lengths["page_table"], problem.lengths["seqlens_k"]
    return problem.batch.q.unflatten(0, (-1, tokens)), problem.cache[:, :, None], table, lengths


def test_flash_mla():
    problem = Problem.of([2] * 3, [70, 200, 2], 16, 64)
    given = flash_mla_arguments(problem, 2)
    metadata, num_splits = flash_mla.get_mla_metadata(given[3], 2 * 16, 1)
    assert (metadata.device, num_splits.shape) == (DEVICE, (4,))
    for planned in ((metadata, num_splits), flash_mla.get_mla_metadata()):
        out, lse = flash_mla.flash_mla_with_kvcache(*given, 512, *planned, causal=True)
        assert (out.shape, lse.shape) == ((3, 2, 16, 512), (3, 16, 2))
        problem.batch.verify((out.flatten(0, 1), lse.transpose(0, 1).flatten(1)), causal=True)


def test_flash_mla_names_what_it_refuses():
    q, cache, table, lengths = flash_mla_arguments(Problem.of([1], [9], 2, 64), 1)
    with pytest.raises(dualpath.UnsupportedError, match="leave out is_fp8_kvcache, indices"):
        flash_mla.flash_mla_with_kvcache(
            q, cache, table, lengths, 512, is_fp8_kvcache=True, indices=table
        )
    with pytest.raises(ValueError, match="one head of q's size"):
        flash_mla.flash_mla_with_kvcache(q, cache.expand(-1, -1, 2, -1), table, lengths, 512)
    with pytest.raises(ValueError, match="one length for each of q's 1 sequences"):
        flash_mla.flash_mla_with_kvcache(q, cache, table, lengths.repeat(2), 512)
