"""Inputs at the edges of what the number formats hold."""

import math

import pytest
import torch

import dualpath
from dualpath.reference import attention as reference
from dualpath.runtime import registry
from tests.support import DEVICE, Batch, assert_same
from tests.support.serving import UNSCALED, cast_to_fp8


def row_errors(ours, truth):
    return (ours - truth).norm(dim=-1) / truth.norm(dim=-1).clamp(
        min=truth.norm(dim=-1).max() / 100
    )


def diverged(size, queries=100, keys=200, dtype=torch.bfloat16):
    batch = Batch.of([queries], [keys], heads=(4, 1), dims=(128, 128), dtype=dtype)
    for x in batch.qkv:
        x *= size
    return batch


def check_large_logits(path, size, causal):
    batch, (dout, _) = diverged(size), diverged(1).upstream()
    out, lse = batch.run(causal=causal)
    exact_out, exact_lse = batch.oracle(causal=causal)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=size**2 * 1e-5)
    gradients = batch.gradients((dout, None), causal=causal)
    # Backward takes delta from the rounded output. The oracle gets the same delta, by way of dlse.
    delta_error = (dout * (out - exact_out)).sum(-1) * (row_errors(out, exact_out) <= 2**-7)
    exact = batch._differentiate(
        lambda b, **o: b.oracle(**o), (dout, -delta_error.T), torch.float64, {"causal": causal}
    )
    assert all(x.isfinite().all() for x in (out, *gradients))
    # In FP32, two logits that nearly tie may change places. That is rare, and moves whole rows.
    for ours, truth in ((out, exact_out), (gradients[2], exact[2])):
        assert (row_errors(ours, truth) > 2**-7).float().mean() <= 0.02 * (path != "reference")
    # The terms of dQ and dK nearly cancel. What is left comes from FP32's error in dP - delta.
    for gradient, truth in zip(gradients[:2], exact, strict=False):
        assert (gradient - truth).abs().max() <= size**2 * (
            2**-30 if path == "reference" else 2**-9
        )


@pytest.mark.parametrize("size", [1e3, 1e4, 1e5])
@pytest.mark.parametrize("causal", [False, True])
def test_very_large_logits(path, size, causal):
    check_large_logits(path, size, causal)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e3, 1e5])
def test_very_large_logits_on_the_warp_mma_kernel(warp_mma, size):
    batch = diverged(size)
    assert (row_errors(batch.run()[0], batch.oracle()[0]) > 2**-7).float().mean() <= 0.02


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("queries", "keys"), [(70, 300), (1, 3000)])
def test_equal_large_logits_average_the_values(path, sign, queries, keys):
    batch = diverged(1, queries, keys)
    batch.q.fill_(3e4), batch.k.fill_(sign * 7e4)
    out, lse = batch.run()
    torch.testing.assert_close(out, batch.v.mean(0).expand_as(out), atol=2**-9, rtol=2**-7)
    torch.testing.assert_close(lse.double(), batch.oracle()[1], atol=0, rtol=1e-6)


def test_a_sink_logit_beside_large_logits(path):
    batch = diverged(1e4)
    sinks = torch.tensor([0, 1e12, -1e12, 2.5e8], device=DEVICE)
    (out, lse), (exact, exact_lse) = batch.run(sinks=sinks), batch.oracle(sinks=sinks)
    assert (row_errors(out, exact) > 2**-7).float().mean() <= 0.02
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=0)


def test_large_logits_in_fp8(path):
    batch = diverged(1)
    fp8 = cast_to_fp8(batch)
    out, _ = fp8.run(**UNSCALED, scale=1e9)
    assert (row_errors(out, fp8.oracle(scale=1e9)[0]) > 2**-7).float().mean() <= 0.02


@pytest.mark.parametrize("softcap", [1e20, 1e30, torch.finfo(torch.float32).max])
def test_a_huge_softcap_is_no_cap(path, softcap):
    batch = diverged(1, 20, 70)
    upstream = batch.upstream()
    assert_same(batch.run(softcap=softcap), batch.run())
    assert_same(
        *(batch.gradients(upstream, softcap=x, deterministic=True) for x in (softcap, None))
    )


@pytest.mark.parametrize("softcap", [1e-30, 1e-42, 1e19])
def test_other_extreme_softcaps(path, softcap):
    batch = diverged(1, 20, 70)
    batch.q[3] = 0
    exact = batch.oracle(softcap=softcap)[0]
    assert row_errors(batch.run(softcap=softcap)[0], exact).max() < 2**-7


def check_tail_behind_a_sink(queries, keys, lead, place):
    batch = Batch.of([queries], [keys], heads=(4, 1), dims=(128, 128))
    batch.q[..., 0], batch.k[..., 0], batch.k[place] = 8, 0, 0
    batch.k[place, :, 0] = lead * math.sqrt(128) / 8
    batch.v.add_(1)[place] = 0
    fp8 = cast_to_fp8(batch)
    with dualpath.cross_check():
        out, _ = fp8.run(**UNSCALED)
    assert row_errors(out, fp8.oracle()[0]).max() <= 0.05


TAILS = pytest.mark.parametrize(
    ("keys", "lead", "place"), [(131_072, 14, 0), (32_768, 12, 0), (8192, 13, 3000)]
)


@pytest.mark.gpu
@TAILS
@pytest.mark.parametrize("queries", [1, 256])
def test_fp8_keeps_the_tail_behind_a_sink(kernel_path, queries, keys, lead, place):
    check_tail_behind_a_sink(queries, keys, lead, place)


@pytest.mark.gpu
@TAILS
def test_the_warp_mma_kernel_keeps_it_too(warp_mma, keys, lead, place):
    check_tail_behind_a_sink(256, keys, lead, place)


def test_the_references_work_grows_with_the_window_and_not_the_length():
    def scores(tokens):
        batch = Batch.of([tokens], heads=(1, 1), dims=(8, 8))
        op = registry.find("varlen_attention")
        call = op.lower(op.bind(*batch.qkv, **batch.prefixes, window=(128, 0)))
        return sum(len(x.q) * len(x.k) for x in reference.chunks(call, torch.float32))

    assert scores(32_768) <= 8.5 * scores(4096) <= 8.5 * 4096 * 700
