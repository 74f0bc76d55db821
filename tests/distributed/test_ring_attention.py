"""Ring attention on several processes, against one process and the FP64 oracle.

The functions that take a group run on each of its ranks. With a GPU, all ranks share it.
"""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import dualpath
from dualpath.distributed import ring, ring_attention, shard, shard_positions, unshard
from tests.emulator import emulated
from tests.emulator.cases import WITHOUT_GPU
from tests.support import DEVICE, HAS_GPU, Batch, assert_same, ints, largest_error, prefix
from tests.support.ranks import group_of

RAGGED = [1300, 1, 0, 3, 517, 2] if HAS_GPU else [41, 1, 0, 3, 22, 2]


def batch_of(lengths, spare=0, heads=(4, 2), dims=(64, 64), **options):
    return Batch.of(lengths, heads=heads, dims=dims, rows=(sum(lengths) + spare,) * 2, **options)


def on_ranks(group, batch, upstream, attend=ring_attention, **options):
    """The whole batch's output, LSE and gradients. Padding holds NaN."""
    tokens, own = len(batch.q), functools.partial(shard, group=group, fill=math.nan)
    leaves = [own(x).requires_grad_() for x in batch.qkv]
    if "sinks" in options:
        options["sinks"] = options["sinks"].clone().requires_grad_()
        leaves.append(options["sinks"])
    if "key_ranges" in options:
        options["key_ranges"] = own(options["key_ranges"], fill=0)
    cu_seqlens = batch.prefixes["cu_seqlens_q"]
    out, lse = attend(*leaves[:3], cu_seqlens=cu_seqlens, group=group, return_lse=True, **options)
    gradients = torch.autograd.grad((out, lse), leaves, (own(upstream[0]), own(upstream[1], dim=1)))
    for dsinks in gradients[3:]:
        dist.all_reduce(dsinks, group=group)
    whole = functools.partial(unshard, tokens=tokens, group=group)
    results = whole(out.detach()), whole(lse.detach(), dim=1)
    return *results, *map(whole, gradients[:3]), *gradients[3:]


def check(group, lengths, spare=0, shape=None, sinks=False, ranges=False, **options):
    batch = batch_of(lengths, spare, **shape or {})
    upstream = batch.upstream(with_lse=True)
    if sinks:
        options["sinks"] = torch.randn(batch.q.shape[1], device=DEVICE)
    if ranges:
        bounds = torch.randint(-2, max(lengths) + 2, (len(batch.q), 2), device=DEVICE)
        options["key_ranges"] = bounds.sort().values
    results = on_ranks(group, batch, upstream, **options)
    if group.rank() > 0:
        return
    options = {"causal": True} | options
    batch.verify(results[:2], **options)
    batch.verify_gradients(results[2:], upstream, **options)
    with dualpath.force("reference"):
        alone = *batch.run(**options), *batch.gradients(upstream, **options)
    for ours, theirs in zip(results, alone, strict=True):
        # The kernels round each step's result before the ranks add them.
        largest = theirs.nan_to_num(neginf=0).abs().amax().item() if theirs.numel() else 0
        assert largest_error(ours, theirs) <= 2 * torch.finfo(batch.q.dtype).eps * max(largest, 1)


CASES = {
    "sinks": dict(lengths=RAGGED, spare=6, sinks=True),
    "one sequence": dict(lengths=RAGGED[:1], shape=dict(heads=(2, 2), dtype=torch.float16)),
    "fewer tokens than ranks": dict(lengths=[1, 2, 1, 3, 0, 2, 1], shape=dict(heads=(16, 8))),
    "ranks with only padding": dict(lengths=[1], spare=10, sinks=True),
    "only padding": dict(lengths=[0], spare=5, sinks=True),
    "unequal head sizes": dict(lengths=RAGGED, shape=dict(heads=(3, 1), dims=(48, 24))),
    "scale and softcap": dict(lengths=RAGGED, scale=0.3, softcap=2.0),
    "window": dict(lengths=RAGGED, window=(9, 0), sinks=True),
    "window within the ring": dict(lengths=RAGGED, window=(2, None)),
    "not causal": dict(lengths=RAGGED, spare=3, causal=False),
    "two-sided window": dict(lengths=RAGGED, causal=False, window=(6, 5)),
    "strictly causal": dict(lengths=RAGGED, window=(None, -1)),
    "key ranges": dict(lengths=RAGGED, spare=3, ranges=True, causal=False),
    "key ranges and a window": dict(lengths=RAGGED, ranges=True, window=(17, 0)),
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", CASES)
def test_the_reference_on_ranks_equals_one_process(ranks, name, size):
    ranks.run(size, check, **CASES[name], path="reference")


@pytest.mark.parametrize(
    ("name", "size"),
    [("sinks", 2), *(pytest.param(x, 3, marks=pytest.mark.exhaustive) for x in CASES)],
)
def test_kernels_on_ranks_equal_one_process(ranks, kernel_path, name, size):
    ranks.run(size, check, **CASES[name], path=kernel_path)


def _emulated(group, name):
    with emulated("sm_90") as device:
        check(group, **CASES[name])
    assert device.launches


@pytest.mark.emulator
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=WITHOUT_GPU) for x in ("sinks", "ranks with only padding")]
)
def test_hoppers_kernels_on_the_emulator(ranks, name):
    ranks.run(3, _emulated, name)


@pytest.mark.parametrize("size", [1, 3])
def test_any_number_of_ranks(ranks, size):
    ranks.run(size, check, **CASES["sinks"])


def _with_few_parts(group, parts):
    with mock.patch.object(ring, "MOST_PARTS", parts):
        check(group, **CASES["sinks"])


@pytest.mark.parametrize("parts", [2, 3])
def test_more_ranks_than_one_merge_takes(ranks, parts):
    ranks.run(4, _with_few_parts, parts)


def _empty(group):
    q = torch.zeros(0, 2, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    out = ring_attention(q, q, q, cu_seqlens=ints([0]), group=group)
    assert out.shape == torch.autograd.grad(out.sum(), q)[0].shape == q.shape


def test_an_empty_batch(ranks):
    ranks.run(2, _empty)


def _other_forms(group):
    q, k, v = (shard(x, group=group) for x in batch_of([30, 9, 9]).qkv)
    attend = functools.partial(ring_attention, group=group, return_lse=True)
    cu_seqlens = ints([0, 30, 39, 48])
    out, lse = expected = attend(q, k, v, cu_seqlens=cu_seqlens)
    assert_same(attend(q, k, v, cu_seqlens=cu_seqlens.long() + 7), expected)
    assert_same(attend(q, k, v, cu_seqlens=ints([0, 30, 20, 39, 99])), expected)
    assert_same(attend(q, k, v, cu_seqlens=cu_seqlens, lse_layout="token_major"), (out, lse.T))
    harmless = dict(dropout=0.0, alibi_slopes=None, max_seqlen_q=1, align="top_left")
    assert_same(attend(q, k, v, cu_seqlens=cu_seqlens, **harmless), expected)
    fused = torch.cat([q, k, v], 1).split([4, 2, 2], 1)
    assert_same(attend(*fused, cu_seqlens=cu_seqlens), expected)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same(attend(q.float(), k.float(), v, cu_seqlens=cu_seqlens), expected)
    assert_same(ring_attention(q, k, v, cu_seqlens=cu_seqlens, group=group), out)


def test_other_forms_of_the_same_call(ranks):
    ranks.run(2, _other_forms)


def _wrapped(group, how):
    if how == "checkpoint":
        wrapped = functools.partial(checkpoint, ring_attention, use_reentrant=False)
    else:
        wrapped = torch.compile(ring_attention, fullgraph=True, dynamic=True, backend=how)
    options = dict(sinks=torch.randn(4, device=DEVICE), window=(20, 0), deterministic=True)
    for lengths, stance in (([30, 9, 9, 1, 0], "default"), ([5, 1, 30, 33], "fail_on_recompile")):
        batch = batch_of(lengths)
        upstream = batch.upstream(with_lse=True)
        with torch.compiler.set_stance(stance):
            results = on_ranks(group, batch, upstream, wrapped, **options)
        assert_same(results, on_ranks(group, batch, upstream, **options))


@pytest.mark.parametrize(
    ("how", "size"),
    [
        ("checkpoint", 2),
        ("aot_eager", 1),
        pytest.param("inductor", 2, marks=pytest.mark.exhaustive),
    ],
)
def test_under_checkpointing_and_compiled(ranks, how, size):
    ranks.run(size, _wrapped, how)


def _helpers(group):
    rank, tokens = group.rank(), torch.arange(10.0, device=DEVICE).expand(2, 10).requires_grad_()
    own = shard(tokens, dim=-1, fill=-100)
    assert own[1].tolist() == [[0, 4, 8], [1, 5, 9], [2, 6, -100], [3, 7, -100]][rank]
    assert own.is_contiguous()
    whole = unshard(own, 10, dim=-1)
    assert_same(whole, tokens)
    (gradient,) = torch.autograd.grad(whole, tokens, tokens)
    assert_same(gradient, tokens * (tokens % 4 == rank))
    positions = shard_positions(prefix([3, 0, 5, 1], base=4), 10)
    assert positions.dtype == torch.int64
    assert unshard(positions, 12).tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 0, 0, 0]
    with pytest.raises(ValueError, match="x has 3 tokens along axis 0, but a shard of 13 tokens"):
        unshard(positions, 13)


def test_shards_and_their_positions(ranks):
    ranks.run(4, _helpers)


def _debug_mode(group):
    q = torch.ones(4 + group.rank(), 2, 64, dtype=torch.bfloat16, device=DEVICE)
    with dualpath.cross_check():
        check(group, [9, 5], sinks=True)
        for x, edges, message in [
            (q, [0, 8], r"q's shape is \(4, 2, 64\) on the group's rank 0 and \(5, 2, 64\) on its"),
            (q[:4], [0, 7 + group.rank()], r"cu_seqlens is \[0, 7\] on the group's rank 0"),
            (q[:4], [0, 9], r"cu_seqlens\[1\] is 9, which is row 9; the whole batch has 8 rows"),
        ]:
            with pytest.raises(ValueError, match=message):
                ring_attention(x, x, x, cu_seqlens=ints(edges), group=group)


def test_debug_mode_names_what_ranks_disagree_on(ranks):
    ranks.run(2, _debug_mode)


def _refusals(group):
    """None of these may send anything, so one rank makes them alone."""
    if group.rank() > 0:
        return
    q, one = torch.ones(4, 2, 64, dtype=torch.bfloat16), torch.ones(2)
    valid = dict(q=q, k=q, v=q, cu_seqlens=torch.tensor([0, 8]), group=group)
    lacked = dict(dropout=0.1, alibi_slopes=one, out=q, page_table=one, seqlens_q=one, rebase=False)
    for changed, error, message in [
        *(({name: x}, TypeError, f"ring_attention takes no {name};") for name, x in lacked.items()),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        ({"k": q.to(torch.float8_e4m3fn)}, TypeError, "k has dtype torch.float8_e4m3fn; ring"),
        ({"k": q[:3], "v": q[:3]}, ValueError, "k and v have 3 rows; they must have q's, 4"),
        ({"cu_seqlens": [0, 8]}, TypeError, "cu_seqlens is a list"),
        ({"cu_seqlens": torch.tensor([[0, 8]])}, ValueError, r"cu_seqlens has shape \(1, 2\)"),
        ({"window": (-1, -1)}, ValueError, "use None for a side with no bound"),
        ({"sinks": one[:1]}, ValueError, r"sinks has shape \(1,\)"),
        ({"group": [0, 1]}, TypeError, "group is a list; it must be a ProcessGroup"),
        ({"group": group_of(2)}, ValueError, "rank 0 is not in group"),
    ]:
        with pytest.raises(error, match=message):
            ring_attention(**valid | changed)


def test_bad_arguments_are_named_before_anything_is_sent(ranks):
    ranks.run(4, _refusals)


def _second_derivative(group):
    q = torch.ones(4, 2, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    out = ring_attention(q, q, q, cu_seqlens=ints([0, 4]), group=group)
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="ring_attention has no second derivative"):
        gradient.sum().backward()


def test_a_second_derivative_is_refused(ranks):
    ranks.run(1, _second_derivative)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="there is no process group; call"):
        shard(torch.ones(3))
