"""Every option against FP64, on every path."""

import math

import pytest
import torch

import dualpath
from tests.support import DEVICE, DTYPES, HAS_GPU, TUNED_HEAD_DIMS, Batch, assert_same, ints, on_gpu

# Lengths on both sides of every tile edge. The interpreter gets a shorter list.
QUERIES = [700, 1, 64, 193, 129, 0, 385, 17] if HAS_GPU else [150, 1, 0, 33]
KEYS = [333, 900, 64, 192, 0, 5, 1281, 81] if HAS_GPU else [70, 400, 5, 33]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dims", TUNED_HEAD_DIMS, ids=str)
@pytest.mark.parametrize("causal", [on_gpu(False), True])
def test_tuned_head_sizes(path, dims, dtype, causal):
    Batch.of(QUERIES, KEYS, dims=dims, dtype=dtype).check(causal=causal)


@pytest.mark.parametrize(
    "dims",
    [(8, 8), (40, 24), (72, 72), (96, 96), (48, 104), (160, 160), (64, 256), (248, 8), (224, 200)],
    ids=str,
)
def test_other_multiples_of_8(path, dims):
    Batch.of(QUERIES, KEYS, dims=dims).check(causal=True)


@pytest.mark.parametrize("dims", [(1, 1), (20, 20), (64, 3), (129, 255)], ids=str)
def test_any_head_size_runs_on_triton(allocations, dims):
    with dualpath.force("triton"):
        Batch.of(QUERIES, KEYS, dims=dims).check(causal=True)


@pytest.mark.parametrize(
    "heads", [(3, 3), (6, 2), (7, 1), (8, 2), (8, 1), (12, 1), (32, 1)], ids=str
)
def test_grouped_heads(path, heads):
    sinks = torch.randn(heads[0], device=DEVICE)
    Batch.of(QUERIES[1:], KEYS[1:], heads=heads).check(causal=True, sinks=sinks)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(10, 2), (14, 2), (24, 1), (40, 1), (130, 1)], ids=str)
def test_groups_that_leave_rows_of_a_tile_dead(path, heads):
    """The lengths lie on both sides of each choice between whole groups and powers of two."""
    queries = [*range(1, 28), 63, 64, 65, 127, 128, 129, 250, 384]
    batch = Batch.of(queries, [n + 37 * (n % 5) for n in queries], heads=heads, dims=(96, 80))
    batch.check(causal=True, sinks=torch.randn(heads[0], device=DEVICE))
    batch.check(window=(250, 90))


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(
    "mask",
    [
        {"causal": True},
        {"causal": True, "window": (31, 9)},
        {"window": (0, 0)},
        {"window": (17, 5)},
        {"window": (340, 200)},
        {"window": (None, 3)},
        {"window": (3, None)},
        {"window": (2**40, 2**31)},
    ],
    ids=str,
)
def test_masks(path, mask, align):
    for dims in TUNED_HEAD_DIMS if HAS_GPU else TUNED_HEAD_DIMS[:1]:
        Batch.of(QUERIES, KEYS, dims=dims).check(align=align, **mask)


@pytest.mark.parametrize("dtype", [torch.float32, *DTYPES], ids=str)
def test_sinks(path, dtype):
    sinks = torch.tensor([0, 9, -math.inf, 9, 4, 9, 300, 9], dtype=dtype, device=DEVICE)[::2]
    _, lse = Batch.of([40, 3], [20, 0]).check(causal=True, sinks=sinks)
    assert_same(lse[:, 0], sinks.float())
    assert_same(lse[:, 42], sinks.float())


@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_softcap(path, softcap, dtype):
    batch = Batch.of(QUERIES, KEYS, dims=(128, 128), dtype=dtype)
    batch.check(causal=True, softcap=softcap, scale=0.7, sinks=torch.randn(4, device=DEVICE))


@pytest.mark.parametrize("scale", [1e-4, 1.0, 0.0, -0.3])
def test_scale(path, scale):
    batch = Batch.of(QUERIES, KEYS)
    if path == "cute" and scale <= 0:
        with pytest.raises(dualpath.UnsupportedError, match="scale"):
            batch.run(scale=scale)
    else:
        batch.check(causal=True, scale=scale)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("slope", [0.01, 0.3, -0.3])
def test_maximum_that_keeps_moving(path, slope, dtype):
    batch = Batch.of([40], [640], dtype=dtype)
    batch.q[..., 0] = 8
    batch.k[..., 0] = slope * torch.arange(640, device=DEVICE)[:, None]
    batch.check(causal=True)


@pytest.mark.parametrize("slope", [0.05, 0.3])
def test_maximum_that_rises_far_below_zero(path, slope):
    batch = Batch.of([40], [640], dtype=torch.float16)
    batch.q[..., 0] = 8
    batch.k[..., 0] = slope * torch.arange(-700, -60, device=DEVICE)[:, None]
    batch.check(causal=True)


def test_masking_selects_and_does_not_add(path):
    batch = Batch.of([20])
    batch.q[..., 0], batch.k[..., 0] = 512, -512
    batch.k[10:, :, 0] = 3e38
    out, _ = batch.run(window=(0, 0))
    assert_same(out[:10], batch.v[:10].repeat_interleave(2, 1))


def test_lse_layouts(path):
    batch = Batch.of([70, 9], rows=(90, 90))
    out, lse = batch.check()
    assert lse.is_contiguous()
    token_major = batch.run(lse_layout="token_major")[1]
    assert token_major.is_contiguous()
    assert_same(token_major, lse.T)
    assert_same(dualpath.varlen_attention(*batch.qkv, **batch.prefixes), out)


def test_hints_and_determinism_change_nothing(path):
    batch = Batch.of(QUERIES, KEYS)
    expected = batch.run()
    assert_same(batch.run(max_seqlen_q=1, max_seqlen_k=10**12), expected)
    assert_same(batch.run(max_seqlen_q=ints(3), deterministic=True), expected)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("lengths", [None, ([70, 0, 33], [9, 45, 0])], ids=str)
def test_dense(path, lengths, heads_first):
    q_lengths, k_lengths = lengths or ([70] * 3, [45] * 3)
    q_spans = [(70 * i, length) for i, length in enumerate(q_lengths)]
    k_spans = [(45 * i, length) for i, length in enumerate(k_lengths)]
    batch = Batch.at(q_spans, k_spans, rows=(210, 135))
    dense = [x.unflatten(0, (3, -1)) for x in batch.qkv]
    if heads_first:
        dense = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in dense]
    given = {"seqlens_q": ints(q_lengths), "seqlens_k": ints(k_lengths)} if lengths else {}
    out, lse = dualpath.attention(*dense, **given, causal=True, return_lse=True)
    assert (out.shape, lse.shape) == ((3, 70, 4, 64), (3, 4, 70))
    batch.verify((out.flatten(0, 1), lse.transpose(0, 1).flatten(1)), causal=True)
    token_major = dualpath.attention(
        *dense, **given, causal=True, return_lse=True, lse_layout="token_major"
    )
    assert_same(token_major, (out, lse.mT))


def test_dense_query_lengths_apply_to_keys(path):
    dense = [x.unflatten(0, (2, -1)) for x in Batch.at(*[[(0, 9), (20, 20)]] * 2).qkv]
    lengths = ints([9, 20])
    both = dualpath.attention(*dense, seqlens_q=lengths, seqlens_k=lengths)
    assert_same(dualpath.attention(*dense, seqlens_q=lengths), both)


def test_dense_agrees_with_torch(path):
    q, k, v = (x.unflatten(0, (2, -1)) for x in Batch.of([50, 50], [80, 80]).qkv)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True
    )
    out = dualpath.attention(q, k, v, causal=True, align="top_left")
    torch.testing.assert_close(out.double(), expected.transpose(1, 2), atol=2**-7, rtol=2**-8)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_a_window_that_gets_narrower_tiles(kernel_path, size):
    batch = Batch.of([700, 1, 90, 161], [700, 3000, 50, 161], heads=(8, 1), dims=(size, size))
    batch.check(window=(127, 0))
    batch.check(window=(20, 30))
