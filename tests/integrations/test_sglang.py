"""The calls that SGLang 1.0.1 makes of flash-attn 3, against attention in FP64."""

import dataclasses

import pytest
import torch

import dualpath
from dualpath.integrations import flash_attn_3 as v3
from dualpath.integrations import flash_attn_4 as v4
from tests.support import DEVICE, Batch, assert_same, back_to_back, ints, largest_error, prefix
from tests.support.absorbed import absorbed_batch
from tests.support.serving import E4M3

QUERIES, KEYS, SCALE = [6, 1, 3], [20, 9, 3], 0.07


def with_kvcache(q, k_cache, v_cache, table, lengths, queries, **options):
    """SGLang's wrapper passes the first 28 arguments by position, and describes no new keys."""
    get, cu_q, cu_k = options.get, prefix(queries), prefix(lengths)
    return v3.flash_attn_with_kvcache(
        q, k_cache, v_cache, None, None, get("qv"), None, None, ints(lengths), None, None, table,
        cu_q, cu_k, max(queries), None, None, get("k_descale"), get("v_descale"), SCALE,
        get("causal", False), get("window", (-1, -1)), None, get("softcap", 0.0), True, None,
        get("num_splits", 0), None, sm_margin=0, only_qv=False, return_softmax_lse=True,
        sinks=get("sinks"), out=get("out"),
    )[:2]  # fmt: skip


class Pool:
    """A batch's keys, scattered over pages of one token. The other pages hold NaN."""

    def __init__(self, batch, mla=False):
        self.slots = torch.randperm(2 * len(batch.k), device=DEVICE)[: len(batch.k)]
        self.spans, self.q, self.extra = batch.k_spans, batch.q, {}
        self.caches = [self.scattered(x) for x in (batch.k, batch.v)]
        if mla:
            entries = torch.cat([self.caches[1], self.caches[0][..., :64]], -1)
            self.caches = [entries[..., 512:], entries[..., :512]]
            self.q, self.extra = batch.q[..., :64], {"qv": batch.q[..., 64:]}

    def scattered(self, x):
        pool = x.new_full((2 * len(x), 1, *x.shape[1:]), torch.nan)
        pool[self.slots, 0] = x
        return pool

    def table(self, rows):
        table = torch.zeros(len(rows), 24, dtype=torch.int32, device=DEVICE)
        for i, each in enumerate(rows):
            table[i, : len(each)] = self.slots[list(each)]
        return table

    def attend(self, queries, rows=None, **options):
        rows = rows or [range(start, start + length) for start, length in self.spans]
        lengths = [len(each) for each in rows]
        options |= self.extra
        return with_kvcache(self.q, *self.caches, self.table(rows), lengths, queries, **options)


def batch_of(queries, keys, mla=False):
    spans = back_to_back(queries), back_to_back(keys)
    return absorbed_batch(*spans, (4, 1), (64, 512)) if mla else Batch.at(*spans)


def test_an_extend_with_every_option():
    batch, sinks = batch_of(QUERIES, KEYS), torch.randn(4, device=DEVICE).bfloat16()
    options = dict(causal=True, window=(7, 0), softcap=2.0, sinks=sinks)
    buffer = torch.empty_like(batch.q)
    result = Pool(batch).attend(QUERIES, out=buffer, num_splits=1, **options)
    assert result[0] is buffer
    batch.verify(result, scale=SCALE, **options)


@pytest.mark.parametrize("queries", [QUERIES, [1, 1, 1]], ids=["extend", "decode"])
def test_absorbed_mla(queries):
    batch = batch_of(queries, KEYS, mla=True)
    batch.verify(Pool(batch, mla=True).attend(queries, causal=True), causal=True, scale=SCALE)


def test_16_bit_queries_over_an_fp8_cache():
    batch = batch_of(QUERIES, KEYS)
    batch = dataclasses.replace(batch, **{x: getattr(batch, x).to(E4M3).bfloat16() for x in "kv"})
    pool, (of_k, of_v) = Pool(batch), torch.tensor([0.5, 4.0], device=DEVICE)
    pool.caches = [x.to(E4M3) for x in pool.caches]
    descales = dict(k_descale=of_k.expand(3, 2), v_descale=of_v.expand(3, 2))
    result = pool.attend(QUERIES, causal=True, **descales)
    meant = dataclasses.replace(batch, k=batch.k / 2, v=batch.v * 4)
    meant.verify(result, causal=True, scale=SCALE)
    fourth = v4.flash_attn_varlen_func(
        pool.q, *pool.caches, cu_seqlens_q=prefix(QUERIES), seqused_k=ints(KEYS), causal=True,
        page_table=pool.table([range(a, a + n) for a, n in pool.spans]), softmax_scale=SCALE,
        scales=v4.TensorwiseScales(None, *descales.values()), return_lse=True,
    )  # fmt: skip
    assert_same(fourth, result)


@pytest.mark.parametrize("mla", [False, True])
def test_a_tree_of_drafts_is_two_calls_and_a_merge(mla):
    paths, contexts = [[0], [0, 1], [0, 2], [0, 2, 3]], [11, 5]
    batch = batch_of([4, 4], [context + 4 for context in contexts], mla)
    pool, shared, own = Pool(batch, mla), [], []
    for (start, _), context in zip(batch.k_spans, contexts, strict=True):
        shared.append(range(start, start + context))
        own += [[start + context + node for node in path] for path in paths]
    outs, lses = zip(pool.attend([4, 4], shared), pool.attend([1] * 8, own), strict=True)
    token_major = [lse.T.contiguous() for lse in lses]
    out, lse = dualpath.merge_attention(outs, token_major, lse_layout="token_major")

    seen = [[*shared[i // 4], *ancestors] for i, ancestors in enumerate(own)]
    rows, spans = ints([row for each in seen for row in each]), back_to_back(list(map(len, seen)))
    each_node = Batch(batch.q, batch.k[rows], batch.v[rows], back_to_back([1] * 8), spans)
    exact, plain = (each_node.oracle(x, scale=SCALE) for x in (torch.float64, out.dtype))
    assert largest_error(out, exact[0]) <= 2 * largest_error(plain[0], exact[0])
    assert largest_error(lse.T, exact[1]) < 1e-3


def test_unabsorbed_mla_prefill():
    batch = Batch.of(QUERIES, KEYS, heads=(2, 2), dims=(192, 128))
    buffer, sinks = batch.v.new_empty(10, 2, 128), torch.randn(2, device=DEVICE)
    out, lse, *_ = v3.flash_attn_varlen_func(
        *batch.qkv, **batch.prefixes, max_seqlen_q=6, max_seqlen_k=20, page_table=None,
        softmax_scale=SCALE, causal=True, only_qv=False, return_softmax_lse=True, sinks=sinks,
        out=buffer,
    )  # fmt: skip
    assert out is buffer
    batch.verify((out, lse), causal=True, scale=SCALE, sinks=sinks)
