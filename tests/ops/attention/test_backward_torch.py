"""The backward pass under torch.compile, forcing, the cross-check and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dualpath
from dualpath.cli import main
from dualpath.cute_kernels.jit import cache
from tests.support import (
    DEVICE,
    HAS_GPU,
    Batch,
    assert_same,
    capture,
    no_synchronisation,
    opcheck,
    plant,
    prefix,
    sanitize,
)


def test_opcheck(kernel_path):
    batch = Batch.of([20, 9])
    qkv, sinks = [x.requires_grad_() for x in batch.qkv], torch.randn(4, device=DEVICE)
    options = batch.prefixes | {"sinks": sinks, "deterministic": True}
    opcheck("varlen_attention", kernel_path, *qkv, **options)
    out, lse = (x.detach() for x in batch.run(sinks=sinks))
    operands = [x.detach() for x in qkv]
    opcheck("varlen_attention_backward", kernel_path, out, *operands, out, lse, dlse=lse, **options)


def test_one_dynamic_graph_trains_every_size(kernel_path):
    def loss(q, k, v, sinks, lengths):
        options = {"causal": True, "sinks": sinks, "deterministic": True}
        return dualpath.varlen_attention(q, k, v, **lengths, **options).float().square().sum()

    torch._dynamo.reset()
    counter, frames = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager"), []
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([20, 9], [5, 30, 7, 1], [3, 3, 11, 2, 2]):
        batch = Batch.of(lengths, rows=(sum(lengths) + 5,) * 2)
        leaves = [x.requires_grad_() for x in (*batch.qkv, torch.randn(4, device=DEVICE))]
        assert_same(
            *(torch.autograd.grad(f(*leaves, batch.prefixes), leaves) for f in (compiled, loss))
        )
        frames.append(counter.frame_count)
    assert frames[-1] == frames[0] > 0


def trainable(**options):
    batch = Batch.of([70, 9])
    batch.q.requires_grad_()
    return batch.q, batch.run(**options)[0]


def test_forcing_carries_to_the_backward_pass(monkeypatch):
    with dualpath.force("triton"):
        q, out = trainable()
    plant(monkeypatch, "triton", lambda gradients: gradients.dq.fill_(7))
    out.sum().backward()
    assert (q.grad == 7).all()


@pytest.mark.parametrize("name", ["dq", "dk", "dv", "dsinks"])
def test_cross_check_catches_a_wrong_gradient(kernel_path, monkeypatch, tmp_path, name):
    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path))
    with dualpath.cross_check():
        _, out = trainable(sinks=torch.randn(4, device=DEVICE))
    dout = torch.randn_like(out)
    out.backward(dout, retain_graph=True)
    with monkeypatch.context() as planted:
        plant(planted, kernel_path, lambda gradients: getattr(gradients, name)[3].mul_(1.25))
        with pytest.raises(dualpath.CrossCheckError, match=rf"(?s)_backward on .*\n{name}: "):
            out.backward(dout)
    (dump,) = tmp_path.iterdir()
    assert main(["compare", "--replay", str(dump)]) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cancellation_raises_no_false_alarm(kernel_path, dtype):
    """Offsets common to all keys and values drop out of the exact dQ, but not of its error."""
    batch = Batch.of([70, 1], dtype=dtype)
    batch.k += 8
    batch.v += 30
    with dualpath.cross_check():
        gradients = batch.gradients(batch.upstream(), causal=True)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_second_derivative_is_refused():
    q, out = trainable()
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()


def test_lengths_rewritten_before_the_backward_pass_are_an_error():
    lengths = {"cu_seqlens_q": prefix([70, 9])}
    _, out = trainable(lengths=lengths)
    lengths["cu_seqlens_q"][1] = 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (300, 100)}], ids=str)
def test_deterministic_gradients_repeat_bit_for_bit(kernel_path, dims, options):
    batch = Batch.of([2000, 100, 3000, 700], heads=(8, 4), dims=dims)
    upstream, options = batch.upstream(), options | {"sinks": torch.randn(8, device=DEVICE)}
    first = batch.gradients(upstream, deterministic=True, **options)
    batch.verify_gradients(first, upstream, **options)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [batch.gradients(upstream, **options) for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(runs, [first] * 5)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_whole_step_is_one_graph_that_follows_new_lengths(kernel_path, allocations):
    batch, lengths = Batch.of([1000]), {"cu_seqlens_q": prefix([200, 150])}
    upstream, sinks = batch.upstream(with_lse=True), torch.randn(4, device=DEVICE)

    def step():
        return batch.gradients(upstream, lengths, causal=True, sinks=sinks, deterministic=True)

    graph, gradients = capture(step)
    for values in ([200, 150], [64, 33], [0, 0], [700, 300]):
        lengths["cu_seqlens_q"].copy_(prefix(values))
        for gradient in gradients:
            gradient.fill_(torch.nan)
        graph.replay()
        with no_synchronisation():
            eager = step()
        assert_same(gradients, eager)


@pytest.mark.gpu
def test_80_000_short_sequences(kernel_path):
    few = Batch.of([16] * 4, heads=(2, 1))
    dout, _ = few.upstream()
    *qkv, many_dout = (x.repeat(20_000, 1, 1) for x in (*few.qkv, dout))
    lengths = {"cu_seqlens_q": prefix([16] * 80_000)}
    gradients = Batch(*qkv, [], []).gradients((many_dout, None), lengths, causal=True)
    assert_same(
        gradients, [x.repeat(20_000, 1, 1) for x in few.gradients((dout, None), causal=True)]
    )


@pytest.mark.gpu
def test_sizes_are_in_no_compile_key(kernel_path):
    from dualpath.triton_kernels.attention import backward_keys, backward_queries

    kernels = (backward_keys.attention_backward_keys, backward_queries.attention_backward_queries)
    counts = set()
    for lengths in ([100, 50], [1], [16] * 16, [3000, 1, 7], [5] * 700):
        batch = Batch.of(lengths)
        batch.gradients(batch.upstream())
        counts.add(len(cache._loaded) + sum(len(k.device_caches[0][0]) for k in kernels))
    assert len(counts) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["attention_backward", "merge"])
@pytest.mark.exhaustive
def test_memcheck(kernel_path, family):
    sanitize("memcheck", family, kernel_path)
