"""flash-attn's `qv`, against attention over the joined features."""

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.integrations import flash_attn_3 as v3
from dualpath.integrations import flash_attn_4 as v4
from dualpath.integrations._flash import latent, passes_3, passes_4
from tests.support import DEVICE, assert_same, back_to_back, capture, ints
from tests.support.absorbed import absorbed_batch, apart
from tests.support.serving import E4M3

MLA, NARROW = (64, 512), (64, 256)


def dense_batch(heads=(4, 1), dims=MLA, queries=5, keys=16):
    batch = absorbed_batch(back_to_back([queries] * 2), back_to_back([keys] * 2), heads, dims)
    return batch, [x.unflatten(0, (2, -1)) for x in apart(batch, dims[0])]


def packed(out, lse):
    return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)


def chunks(batch, size, pads=(0, 0, 0)):
    ranges = torch.zeros(batch.q.shape[0], 2, dtype=torch.int32)
    for (first, queries), (_, keys), pad in zip(batch.q_spans, batch.k_spans, pads, strict=False):
        for i in range(queries):
            start = (i + keys - queries - pad) // size * size + pad
            ranges[first + i] = torch.tensor([max(start, pad), start + size])
    return ranges.to(DEVICE)


MASKS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.03}, {"causal": True, "scale": 0.03}),
    ({"window_size": (-1, 0)}, {"causal": True}),
    ({"window_size": (3, 2)}, {"window": (3, 2)}),
    ({"window_size": (6, 2), "causal": True}, {"window": (6, 0)}),
    ({"attention_chunk": 6, "window_size": (-1, 1)}, {"window": (None, 1)}),
]


@pytest.mark.parametrize(("theirs", "ours"), MASKS, ids=str)
@pytest.mark.parametrize(("heads", "dims"), [((4, 1), MLA), ((4, 2), MLA), ((4, 2), NARROW)])
def test_dense(heads, dims, theirs, ours):
    batch, (q, k, v, qv) = dense_batch(heads, dims)
    if "attention_chunk" in theirs:
        ours = ours | {"key_ranges": chunks(batch, 6)}
    batch.verify(
        packed(*v3.flash_attn_func(q, k, v, qv=qv, return_attn_probs=True, **theirs)), **ours
    )


@pytest.mark.parametrize(("theirs", "ours"), MASKS, ids=str)
def test_packed_with_unused_rows_and_more_queries_than_keys(theirs, ours, monkeypatch):
    monkeypatch.setattr(latent, "_MOST_LISTED_KEYS", 40)
    spans = [(1, 7), (9, 0), (10, 3)], [(2, 4), (8, 3), (11, 14)]
    batch = absorbed_batch(*spans, (6, 2), MLA, rows=(15, 27))
    if "attention_chunk" in theirs:
        ours = ours | {"key_ranges": chunks(batch, 6)}
    q, k, v, qv = apart(batch, 64)
    lengths = ints([1, 9, 10, 14]), ints([2, 8, 11, 26]), 8, 15, ints([7, 0, 3]), ints([4, 3, 14])
    result = v3.flash_attn_varlen_func(q, k, v, *lengths, qv=qv, return_attn_probs=True, **theirs)
    batch.verify(result, **ours)


@pytest.mark.parametrize("dims", [MLA, NARROW])
@pytest.mark.parametrize("padded", [False, True])
def test_a_paged_cache_is_appended_to_and_read_in_place(dims, padded):
    batch, (q, k, v, qv) = dense_batch(dims=dims, queries=2)
    table = torch.randperm(8, device=DEVICE).int().view(2, 4)
    entries = torch.cat([v, k], -1)
    entries[:, 14:] = torch.nan
    cache = entries.view(8, 4, 1, -1)[table.flatten().argsort()]
    options = dict(cache_leftpad=ints([3, 0]), attention_chunk=5) if padded else {}
    read, buffer = [], torch.empty_like(qv)
    with dispatch.watching(lambda op, call: read.append(call)):
        out, lse, *_ = v3.flash_attn_with_kvcache(
            q, cache[..., dims[1] :], cache[..., : dims[1]], k[:, 14:], v[:, 14:], qv, causal=True,
            cache_seqlens=14, page_table=table, return_softmax_lse=True, out=buffer, **options,
        )  # fmt: skip
    assert out is buffer and len(read) == 2 and read[1].latent.data_ptr() == cache.data_ptr()
    ranges = chunks(batch, 5, [3, 0]) if padded else None
    batch.verify(packed(out, lse), causal=True, key_ranges=ranges)


@pytest.mark.parametrize("left", [None, 3])
def test_dense_operands_with_gaps_and_unused_rows(left):
    batch = absorbed_batch([(0, 4), (5, 2)], [(0, 7), (12, 9)], (2, 1), MLA, rows=(10, 24))
    q, k, v, qv = (x.unflatten(0, (2, -1)) for x in apart(batch, 64))
    result = v3.flash_attn_varlen_func(
        q, k[:, :10], v[:, :10], None, None, 5, 10, ints([4, 2]), ints([7, 9]), qv=qv,
        window_size=(left or -1, -1), return_attn_probs=True,
    )  # fmt: skip
    batch.verify(packed(*result), window=(left, None))


def test_narrower_heads_take_a_softcap_and_have_gradients():
    batch, operands = dense_batch((4, 2), NARROW)
    q, k, v, qv = (x.clone().requires_grad_() for x in operands)
    out, lse = v3.flash_attn_func(q, k, v, qv=qv, softcap=1.5, return_attn_probs=True)
    batch.verify(packed(out, lse), softcap=1.5)
    dout = torch.randn_like(out)
    dq, dk, dv, dqv = torch.autograd.grad(out, (q, k, v, qv), dout)
    exact = batch._differentiate(
        lambda b, **o: b.oracle(**o), (dout.flatten(0, 1), None), torch.float64, {"softcap": 1.5}
    )
    truths = exact[0], exact[1][..., :64], exact[1][..., 64:] + exact[2]
    for ours, truth in zip((torch.cat([dq, dqv], -1), dk, dv), truths, strict=True):
        assert (ours.flatten(0, 1) - truth).norm() < 2**-7 * truth.norm()


def test_at_mla_sizes_the_backward_pass_raises():
    batch, (q, k, v, qv) = dense_batch()
    result = v3.flash_attn_func(q, k, v, qv=qv.clone().requires_grad_(), return_attn_probs=True)
    batch.verify(packed(*result))
    with pytest.raises(dualpath.UnsupportedError, match="nor has qv"):
        result[0].sum().backward()


def test_version_4_has_a_token_major_lse_and_takes_qv_alone():
    _, (q, k, v, qv) = dense_batch()
    out, lse = v3.flash_attn_func(q, k, v, qv=qv, causal=True, return_attn_probs=True)
    assert_same(v4.flash_attn_func(q, k, v, qv, causal=True, return_lse=True), (out, lse.mT))
    assert_same(passes_3._flash_attn_forward(q, k, v, qv=qv, causal=True)[:2], (out, lse))
    found = passes_4._flash_attn_fwd(q, k, v, qv, causal=True, return_lse=True)
    assert_same(found[:2], (out, lse.mT))
    alone = dualpath.attention(qv, v, v, return_lse=True, lse_layout="token_major")
    assert_same(v4.flash_attn_func(None, None, v, qv, return_lse=True), alone)
    with pytest.raises(TypeError, match="unless both are None"):
        v4.flash_attn_func(q, None, v, qv)


@pytest.mark.parametrize("window", [(-1, -1), (2, 0)])
@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (3, 0)])
def test_empty_sides(queries, keys, window):
    q, k = (torch.ones(2, n, 1, 576, device=DEVICE).half() for n in (queries, keys))
    out = v3.flash_attn_func(
        q[..., :64], k[..., :64], k[..., 64:], qv=q[..., 64:], window_size=window
    )
    assert out.shape == (2, queries, 1, 512) and not out.any()


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (lambda _: {"softcap": 2.0}, dualpath.UnsupportedError, "qv with softcap only if"),
        (lambda _: {"num_splits": 1}, dualpath.UnsupportedError, "qv with num_splits only if"),
        (lambda qv: {"sinks": qv[0, 0, :, 0]}, dualpath.UnsupportedError, "qv with sinks only if"),
        (lambda qv: {"qv": qv[..., :8]}, ValueError, "qv has shape"),
        (lambda qv: {"qv": qv.half()}, TypeError, "qv has dtype"),
    ],
)
def test_a_refusal_is_named_and_leaves_the_cache_alone(given, error, message):
    _, (q, k, v, qv) = dense_batch()
    caches = torch.zeros_like(k), torch.zeros_like(v)
    with pytest.raises(error, match=message):
        v3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, **{"qv": qv} | given(qv))
    assert not caches[0].any()


def test_fp8_is_refused():
    _, (q, k, v, qv) = dense_batch()
    with pytest.raises(dualpath.UnsupportedError, match="qv with FP8"):
        v3.flash_attn_func(q, k.to(E4M3), v.to(E4M3), qv=qv)


def decode(q, k, v, qv, lengths, window):
    return v3.flash_attn_with_kvcache(
        q, k, v, qv=qv, cache_seqlens=lengths, causal=True, window_size=window
    )


@pytest.mark.parametrize("window", [(-1, -1), (5, 0)])
def test_it_traces_whole(window):
    arguments = *dense_batch()[1], ints([16, 9]), window
    compiled = torch.compile(decode, fullgraph=True, backend="eager")
    assert_same(compiled(*arguments), decode(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("left", [None, 5])
def test_a_captured_call_follows_new_lengths(kernel_path, left):
    (batch, operands), lengths = dense_batch(), ints([5, 12])
    graph, out = capture(lambda: decode(*operands, lengths, (-1 if left is None else left, 0)))
    lengths.fill_(16)
    graph.replay()
    exact, plain = (batch.oracle(x, window=(left, 0))[0] for x in (torch.float64, out.dtype))
    assert (out.flatten(0, 1) - exact).abs().max() <= 2 * (plain - exact).abs().max()
