"""Attention's gradients, against autograd on the FP64 oracle."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dualpath
from dualpath.specs import attention_backward as spec
from tests.support import (
    DEVICE,
    DTYPES,
    HAS_GPU,
    TUNED_HEAD_DIMS,
    Batch,
    assert_same,
    back_to_back,
    ints,
    live_rows,
    on_gpu,
    paths,
)

path, kernel_path = paths.path, paths.kernel_path

LENGTHS = ([300, 1, 129, 700], [300, 77, 64, 513]) if HAS_GPU else ([70, 1, 9], [70, 66, 5])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dims", TUNED_HEAD_DIMS, ids=str)
def test_tuned_head_sizes(path, dims, dtype):
    # On a GPU, more than one wave of blocks.
    lengths = [900, 40, 1300, 257] * 4 if HAS_GPU else [70, 9]
    Batch.of(lengths, dims=dims, dtype=dtype).check_gradients(causal=True)


@pytest.mark.parametrize("dims", [(8, 8), (72, 40), (40, 128), (64, 200)], ids=str)
def test_other_head_sizes(path, dims):
    Batch.of(*LENGTHS, dims=dims).check_gradients()


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(80, 96), (136, 72)], ids=str)
def test_head_sizes_that_end_within_a_panel(kernel_path, dims):
    Batch.of(*LENGTHS, dims=dims).check_backward(causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_key_tiles_may_arrive_in_any_order(kernel_path, causal):
    """Thousands of short work tiles contend for dQ. A lost or doubled term is far above a step."""
    for dims in TUNED_HEAD_DIMS:
        lengths = torch.randint(600, (2, 64)).tolist()
        batch = Batch.of(*lengths, heads=(8, 8), dims=dims)
        given = batch.upstream()[0], *batch.qkv, *batch.run(causal=causal)
        options = batch.prefixes | {"causal": causal}
        ordered = dualpath.varlen_attention_backward(*given, **options, deterministic=True).dq
        for _ in range(10):
            dq = dualpath.varlen_attention_backward(*given, **options).dq
            torch.testing.assert_close(dq, ordered, rtol=2**-7, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(512, 512), (320, 264), (64, 512)], ids=str)
def test_head_sizes_above_256(kernel_path, dims):
    Batch.of(*LENGTHS, dims=dims).check_backward(causal=True)


def test_head_size_that_only_triton_takes(allocations):
    with dualpath.force("triton"):
        Batch.of(*LENGTHS, dims=(21, 3)).check_gradients(causal=True)


@pytest.mark.parametrize("heads", [(2, 2), (6, 2), (6, 1), (32, 1)], ids=str)
def test_groups_of_heads(path, heads):
    Batch.of(*LENGTHS, heads=heads).check_gradients(causal=True)


@pytest.mark.parametrize("deterministic", [False, on_gpu(True)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "align": "top_left"},
        {"window": (40, 7)},
        {"window": (3, None), "align": "top_left"},
        {"scale": 0.3},
    ],
    ids=str,
)
def test_masks(path, options, deterministic):
    Batch.of(*LENGTHS).check_gradients(deterministic=deterministic, **options)


@pytest.mark.parametrize("dims", [(64, 64), (256, 256)], ids=str)
def test_softcap(path, dims):
    Batch.of(*LENGTHS, dims=dims).check_gradients(softcap=1.5, causal=True)


def test_negative_scale_on_triton(allocations):
    with dualpath.force("triton"):
        Batch.of(*LENGTHS).check_gradients(scale=-0.1, causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("with_lse", [False, True])
def test_sinks(path, with_lse, dtype):
    sinks = (2 * torch.randn(4, device=DEVICE)).to(dtype)
    batch = Batch.of(*LENGTHS, rows=(sum(LENGTHS[0]) + 9, None))
    assert batch.check_gradients(sinks=sinks, with_lse=with_lse, causal=True)[3].dtype == dtype


def test_through_the_lse_alone_in_both_layouts(path):
    batch = Batch.of(*LENGTHS)
    dlse = batch.upstream(with_lse=True)[1]
    gradients = batch.gradients((None, dlse), deterministic=True)
    batch.verify_gradients(gradients, (None, dlse))
    token_major = batch.gradients((None, dlse.T), lse_layout="token_major", deterministic=True)
    assert_same(token_major, gradients)


@pytest.mark.parametrize("deterministic", [False, on_gpu(True)])
@pytest.mark.parametrize(
    ("edges", "used", "rows"), [([0, 144, 432, 944], None, 946), ([0, 3, 7, 9], [2, 3, 1], 9)]
)
def test_unused_rows_get_zeros(path, edges, used, rows, deterministic):
    lengths = {"cu_seqlens_q": ints(edges), "seqlens_q": used and ints(used)}
    spans = list(zip(edges, used or ints(edges).diff().tolist(), strict=False))
    # Many heads, because the largest error of six rows is mostly chance.
    batch = Batch.at(spans, spans, heads=(2, 1) if rows > 9 else (16, 8), rows=(rows, rows))
    gradients = batch.check_gradients(lengths, True, deterministic, causal=True)
    for gradient in gradients:
        assert not gradient[~live_rows(spans, rows)].any()


@pytest.mark.parametrize("deterministic", [False, True])
def test_sequences_without_keys_or_queries(path, deterministic):
    batch = Batch.of([70, 0, 5, 0], [0, 83, 77, 0], rows=(80, 200))
    dq, dk, dv = batch.check_gradients(deterministic=deterministic)
    assert not (dq[:70].any() or dk[:83].any() or dv[:83].any())


@pytest.mark.parametrize(("queries", "keys"), [([5], [0]), ([0], [5]), ([], [])], ids=str)
def test_empty_inputs(path, queries, keys):
    batch = Batch.at(back_to_back(queries), back_to_back(keys))
    dout, dlse = batch.upstream(with_lse=True)
    *gradients, dsinks = batch.gradients((dout, dlse), sinks=torch.randn(4, device=DEVICE))
    assert_same(gradients, [torch.zeros_like(x) for x in batch.qkv])
    torch.testing.assert_close(dsinks, dlse.sum(1))


def test_nan_stays_in_its_sequence(path):
    batch = Batch.of([70, 9, 70])
    upstream = batch.upstream()
    clean = batch.gradients(upstream, deterministic=True)
    for tensor in (*batch.qkv, upstream[0]):
        tensor[70:79] = math.nan
    others = live_rows([(0, 70), (79, 70)], 149)
    gradients = batch.gradients(upstream, deterministic=True)
    assert_same([x[others] for x in gradients], [x[others] for x in clean])


def test_logits_far_below_zero(path):
    """Against such an LSE, the zeros past a sequence's last key would have infinite weight."""
    batch = Batch.of([9], [70])
    batch.q[..., 0], batch.k[..., 0] = 40, -40
    batch.check_gradients()


@pytest.mark.parametrize("deterministic", [False, True])
def test_few_keys_share_their_queries_among_blocks(kernel_path, monkeypatch, deterministic):
    asked, query_parts = [], spec.query_parts
    monkeypatch.setattr(spec, "query_parts", lambda *a: asked.append(query_parts(*a)) or asked[-1])
    batch = Batch.of([3000] if HAS_GPU else [400], [300] if HAS_GPU else [20], heads=(4, 1))
    batch.check_gradients(deterministic=deterministic, causal=True, align="top_left")
    assert asked[0] > 1


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 96, 128])
def test_a_long_causal_sequence_with_grouped_heads(kernel_path, size):
    """Its work tiles are cut into parts, and dQ is summed between passes."""
    Batch.of([4200], heads=(8, 2), dims=(size, size)).check_gradients(causal=True)


@settings(max_examples=40 if HAS_GPU else 4)
@given(
    lengths=st.lists(
        st.tuples(*[st.integers(0, 400 if HAS_GPU else 70)] * 2), min_size=1, max_size=3
    ),
    window=st.tuples(*[st.none() | st.integers(0, 150)] * 2),
    align=st.sampled_from(["top_left", "bottom_right"]),
    dims=st.sampled_from([(64, 64), (128, 128), (192, 128)]),
    deterministic=st.booleans(),
)
def test_any_lengths_and_window(kernel_path, lengths, window, align, dims, deterministic):
    torch.manual_seed(0)
    batch = Batch.of(*zip((30, 30), *lengths, strict=True), dims=dims)
    batch.check_gradients(deterministic=deterministic, window=window, align=align)


def test_dense_equals_packed(path):
    spans = [(0, 70), (80, 33)], [(0, 20), (66, 66)]
    batch = Batch.at(*spans, rows=(160, 132))
    dout, _ = batch.upstream()
    # Stored head-major, as most models have them.
    leaves = [
        x.unflatten(0, (2, -1)).transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
        for x in batch.qkv
    ]
    out = dualpath.attention(
        *leaves, seqlens_q=ints([70, 33]), seqlens_k=ints([20, 66]), causal=True
    )
    gradients = torch.autograd.grad(out, leaves, dout.unflatten(0, (2, -1)))
    batch.verify_gradients([x.flatten(0, 1) for x in gradients], (dout, None), causal=True)


def test_views_and_an_expanded_output_gradient(path):
    batch = Batch.of([70, 33])
    ones = batch.q.new_ones(()).expand(batch.q.shape)
    fused = Batch(*torch.cat(batch.qkv, 1).split([4, 2, 2], 1), batch.q_spans, batch.k_spans)
    gradients = fused.gradients((ones, None), deterministic=True)
    batch.verify_gradients(gradients, (ones, None))


@pytest.mark.huge
@pytest.mark.usefixtures("gigabytes")
def test_rows_past_2_to_the_31(path):
    batch = Batch.of([2, 32], heads=(2, 2))
    stride, (dout, _) = 2**26 + 64, batch.upstream()
    wide = torch.empty(33 * stride + 512, dtype=torch.bfloat16, device=DEVICE)
    views = wide.as_strided((4, 34, 2, 64), (128, stride, 64, 1))
    for view, values in zip(views, (*batch.qkv, dout), strict=True):
        view.copy_(values)
    far = Batch(*views[:3], batch.q_spans, batch.k_spans)
    assert_same(far.gradients((views[3], None)), batch.gradients((dout, None)))
