"""Strides and alignment never change a result."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dualpath
from tests.support import DEVICE, TUNED_HEAD_DIMS, Batch, assert_same


def spaced(tensor, token_gap=0, head_gap=0, offset=0, heads_first=False):
    """The same values, with NaN between tokens and between heads."""
    tokens, heads, size = tensor.shape
    inner = size + head_gap
    outer = inner * (tokens if heads_first else heads) + token_gap
    storage = torch.full(
        (offset + outer * max(tokens, heads),), math.nan, dtype=tensor.dtype, device=DEVICE
    )
    strides = (inner, outer, 1) if heads_first else (outer, inner, 1)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


def with_operands(batch, q, k, v):
    return Batch(q, k, v, batch.q_spans, batch.k_spans)


def test_keys_and_values_from_one_buffer(path):
    batch = Batch.of([70, 33], [90, 12])
    k, v = torch.stack([batch.k, batch.v], dim=1).unbind(1)
    assert_same(with_operands(batch, batch.q, k, v).run(), batch.check())


def test_slices_of_a_fused_projection(path):
    batch = Batch.of([70, 33])
    assert_same(
        with_operands(batch, *torch.cat(batch.qkv, dim=1).split([4, 2, 2], 1)).run(), batch.run()
    )


def test_expanded_heads_and_entries(path):
    q, k, v = Batch.of([40], heads=(4, 1)).qkv
    q, k, v = q.expand(3, -1, -1, -1), k.expand(3, -1, 2, -1), v.expand(3, -1, 2, -1)
    assert_same(
        dualpath.attention(q, k, v),
        dualpath.attention(q.contiguous(), k.contiguous(), v.contiguous()),
    )


def test_stride_of_an_axis_of_one_is_ignored(path):
    batch = Batch.of([1], [30], heads=(2, 1))
    q, k = batch.q.as_strided((1, 2, 64), (3, 64, 1)), batch.k.as_strided((30, 1, 64), (64, 5, 1))
    assert_same(with_operands(batch, q, k, batch.v).run(), batch.check())


def layouts(step):
    gap = st.integers(0, 9).map(lambda n: step * n)
    return st.tuples(*[st.tuples(gap, gap, gap, st.booleans())] * 4)


def assert_layout_does_not_matter(layout, dims):
    torch.manual_seed(0)
    batch = Batch.of([70, 1, 33], [20, 130, 33], dims=dims)
    expected = batch.run(causal=True)
    tensors = (*batch.qkv, torch.zeros_like(expected[0]))
    *qkv, out = (spaced(tensor, *spacing) for tensor, spacing in zip(tensors, layout, strict=True))
    assert_same(with_operands(batch, *qkv).run(causal=True, out=out), expected)


@given(layout=layouts(8), dims=st.sampled_from(TUNED_HEAD_DIMS))
def test_any_aligned_strides(path, layout, dims):
    assert_layout_does_not_matter(layout, dims)


@pytest.mark.parametrize(
    "layout",
    [
        [(3, 0, 0, False), (0, 0, 0, False), (0, 5, 0, True), (0, 0, 0, False)],
        [(0, 0, 1, False), (8, 0, 3, False), (0, 0, 0, False), (0, 0, 7, True)],
    ],
)
def test_unaligned_tensors_run_on_triton(allocations, layout):
    with dualpath.force("triton"):
        assert_layout_does_not_matter(layout, (64, 64))


def test_strided_features_run_on_triton(allocations):
    batch = Batch.of([70, 33])
    transposed = [x.permute(2, 1, 0).contiguous().permute(2, 1, 0) for x in (*batch.qkv, batch.q)]
    with dualpath.force("triton"):
        batch.verify(with_operands(batch, *transposed[:3]).run(out=transposed[3]))


@pytest.mark.huge
@pytest.mark.usefixtures("gigabytes")
def test_rows_past_2_to_the_31(path):
    batch = Batch.of([2, 32], heads=(2, 2))
    # Memory that is never touched costs a CPU nothing.
    stride = 2**26 + 64
    wide = torch.empty(33 * stride + 512, dtype=torch.bfloat16, device=DEVICE)
    q, k, v, out = wide.as_strided((4, 34, 2, 64), (128, stride, 64, 1))
    for view, values in zip((q, k, v), batch.qkv, strict=True):
        view.copy_(values)
    expected = batch.check()
    assert_same(with_operands(batch, q, k, v).run(), expected)
    assert_same(batch.run(out=out), expected)


@pytest.mark.parametrize("name", "qkv")
def test_out_may_be_an_input(path, name):
    batch = Batch.of([200, 33], heads=(2, 2))
    expected = batch.run()
    assert_same(batch.run(out=getattr(batch, name)), expected)
