"""Dropout's mask: its statistics, and how it follows torch's generator."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dualpath
from dualpath import dispatch
from dualpath.reference.dropout import kept
from tests.support import DEVICE, assert_same, ints
from tests.support.philox import narrow_philox

SIZE = 1024


def test_oracles_generator_is_philox():
    """These are the known answers that Random123 publishes."""
    assert narrow_philox((0, 0), 0) == (0x257A3673, 0xCD26BE2A)
    assert narrow_philox((0x243F6A88, 0x85A308D3), 0x13198A2E) == (0xBEDBBE6B, 0xE4C770B3)


def standardized(state, p, sequence=0, head=0):
    tokens = torch.arange(SIZE)
    mask = kept(torch.tensor(state), p, sequence, torch.tensor([head]), tokens, tokens)[:, 0]
    return (mask.double() - (1 - p)) / (p * (1 - p)) ** 0.5


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5])
def test_mask_looks_like_independent_draws(p):
    """Each sum of products is held to five of its standard deviations."""
    z = standardized([0, 0], p)
    others = [z.roll(shift, axis) for axis in range(2) for shift in (1, 2, 8, 64)]
    others += [standardized(state, p) for state in ([1, 0], [0, 1], [0, 1 << 32])]
    others += [standardized([0, 0], p, sequence=1), standardized([0, 0], p, head=1), z.T.triu(1)]
    for other in (1, *others):
        assert (z * other).sum().abs() < 5 * SIZE
    for axis in range(2):
        assert z.sum(axis).var() / SIZE == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_mask_hides_that_it_is_a_product(p):
    """A mask of low rank would have a larger singular value, and its rectangles would correlate."""
    z = standardized([3, 4], p)
    assert torch.linalg.matrix_norm(z, 2) / (2 * SIZE**0.5) == pytest.approx(1, abs=0.02)
    for rows, columns in itertools.product((1, 5), repeat=2):
        pairs = z * z.roll(rows, 0)
        assert (pairs * pairs.roll(columns, 1)).sum().abs() < 5 * SIZE


def operands():
    return [torch.randn(2, 24, 2, 64, device=DEVICE).bfloat16().requires_grad_() for _ in range(3)]


def attend(*qkv, **options):
    return dualpath.attention(*qkv, dropout=0.25, deterministic=True, **options)


def step(function, qkv, seed=5):
    torch.manual_seed(seed)
    out = function(*qkv)
    return out, *torch.autograd.grad(out.float().square().sum(), qkv)


def test_mask_follows_the_seed_and_is_fresh_on_each_call():
    qkv = operands()
    first = step(attend, qkv)
    assert not torch.equal(attend(*qkv), first[0])
    assert not torch.equal(step(attend, qkv, seed=6)[0], first[0])
    assert_same(step(attend, qkv), first)


@pytest.mark.parametrize("drawing", ["attention", "stochastic rounding"])
def test_a_call_draws_once_also_if_it_is_checked_or_watched(drawing):
    """Those calls leave their plan after the draw, both while it is made and when it is reused."""
    qkv, fmt = [x.detach() for x in operands()], dualpath.NVFP4(stochastic=True)

    def two_calls():
        torch.manual_seed(2)
        if drawing == "attention":
            return attend(*qkv), attend(*qkv)
        return tuple(dualpath.fake_quantize(qkv[0], fmt) for _ in range(2))

    expected = two_calls()
    for context in (dualpath.cross_check(), dispatch.watching(lambda *_: None)):
        with context:
            assert_same(two_calls(), expected)


def test_no_dropout_and_a_given_state_leave_the_generator_alone():
    qkv, state = operands(), ints([7, 0, 8], torch.int64)[::2]
    torch.manual_seed(1)
    assert_same(dualpath.attention(*qkv, dropout=0, rng_state=state), dualpath.attention(*qkv))
    assert_same(attend(*qkv, rng_state=state), attend(*qkv, rng_state=state.contiguous()))
    dualpath.explain("attention", *qkv, dropout=0.25)
    following = torch.rand(4, device=DEVICE)
    torch.manual_seed(1)
    assert_same(torch.rand(4, device=DEVICE), following)


def test_dense_and_packed_batches_get_one_mask():
    qkv, state = operands(), ints([7, 8], torch.int64)
    packed = dualpath.varlen_attention(
        *(x.flatten(0, 1) for x in qkv), seqlens_q=ints([24, 24]), dropout=0.25, rng_state=state
    )
    assert_same(packed, attend(*qkv, rng_state=state).flatten(0, 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(reentrant):
    qkv = operands()
    expected = step(attend, qkv)
    torch.manual_seed(5)
    out = checkpoint(attend, *qkv, use_reentrant=reentrant)
    out.float().square().sum().backward()
    assert_same((out, *(x.grad for x in qkv)), expected)


def test_compiled_code_draws_a_mask_and_keeps_it_for_backward():
    qkv = operands()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(step(compiled, qkv), step(attend, qkv))
    assert not torch.equal(compiled(*qkv), compiled(*qkv))


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_a_fresh_mask(kernel_path):
    qkv = [x.detach() for x in operands()]
    attend(*qkv)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*qkv)
    # A capture writes the old seed on its own stream, which may run after the first replay's write.
    torch.cuda.synchronize()

    def replay():
        graph.replay()
        return out.clone()

    torch.manual_seed(3)
    first, second = replay(), replay()
    assert not torch.equal(first, second)
    torch.manual_seed(3)
    assert_same(replay(), first)
