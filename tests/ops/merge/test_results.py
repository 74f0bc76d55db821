"""The values and gradients of merge_attention, and its argument checks."""

import gc
import math

import pytest
import torch

import dualpath
from tests.support import DEVICE, Batch, assert_same, capture, ints, largest_error


def parts(count, shape=(13, 3, 72), dtype=torch.bfloat16, layout="head_major"):
    """A quarter of the rows saw no key and hold NaN. The first saw none in any part."""
    outs = torch.randn(count, *shape, device=DEVICE).to(dtype)
    lses = 3 * torch.randn(count, *shape[:-1], device=DEVICE)
    no_keys = torch.rand_like(lses) < 0.25
    no_keys.flatten(1)[:, :1] = True
    outs[no_keys], lses[no_keys] = math.nan, -math.inf
    return list(outs), list(lses if layout == "token_major" else lses.mT.contiguous())


def oracle(outs, lses, lse_layout="head_major"):
    """A softmax over the parts, for autograd to differentiate."""
    flip = (lambda x: x) if lse_layout == "token_major" else (lambda x: x.mT)
    outs, lses = torch.stack(outs), flip(torch.stack(lses))
    live = lses > -math.inf
    logits = lses.where(live, -1e300)
    out = (logits.softmax(0)[..., None] * outs.where(live[..., None], 0)).sum(0)
    return out, flip(logits.logsumexp(0).where(live.any(0), -math.inf))


def with_gradients(function, outs, lses, upstream, **options):
    outs, lses = ([x.detach().requires_grad_() for x in group] for group in (outs, lses))
    out, lse = function(outs, lses, **options)
    gradients = torch.autograd.grad((out, lse), [*outs, *lses], upstream)
    return out, lse, torch.stack(gradients[: len(outs)]), torch.stack(gradients[len(outs) :])


def check(outs, lses, upstream=None, **options):
    """Each result must be the FP64 one, to within its own rounding and FP32 arithmetic."""
    upstream = upstream or [torch.randn_like(x) for x in (outs[0], lses[0])]
    results = with_gradients(dualpath.merge_attention, outs, lses, upstream, **options)
    wide = ([x.double() for x in group] for group in (outs, lses, upstream))
    for result, truth, like in zip(
        results, with_gradients(oracle, *wide, **options), [outs[0], lses[0]] * 2, strict=True
    ):
        assert result.dtype == like.dtype
        rounding = torch.finfo(like.dtype).eps / 2
        torch.testing.assert_close(result.double(), truth, rtol=rounding, atol=2e-5)
    return results


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["head_major", "token_major"])
@pytest.mark.parametrize("shape", [(90, 3, 128), (2, 7, 5, 72)], ids=["packed", "dense"])
def test_values_and_gradients(path, shape, layout, dtype):
    out, lse, *_ = check(*parts(2, shape, dtype, layout), lse_layout=layout)
    assert out.is_contiguous() and lse.is_contiguous()


@pytest.mark.parametrize("count", [1, 3, 8, 9, 66])
def test_any_number_of_parts(path, count):
    check(*parts(count, (5, 2, 16)))


@pytest.mark.parametrize("size", [1, 20, 200])
def test_any_head_size(path, size):
    check(*parts(2, (13, 3, size)))


def test_stacked_parts(path):
    outs, lses = parts(3)
    upstream = [torch.randn_like(x) for x in (outs[0], lses[0])]
    stacked = [torch.stack(group).requires_grad_() for group in (outs, lses)]
    merged = dualpath.merge_attention(*stacked)
    assert_same(
        (*merged, *torch.autograd.grad(merged, stacked, upstream)), check(outs, lses, upstream)
    )


VIEWS = {
    "heads outermost": lambda x: x.movedim(-2, 0).contiguous().movedim(0, -2),
    "last axis strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "padded rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_each_tensor_has_its_own_strides(path, view):
    outs, lses = parts(2, (2, 5, 3, 16))
    upstream = [view(torch.randn_like(x)) for x in (outs[0], lses[0])]
    check([outs[0], view(outs[1])], [view(lses[0]), lses[1]], upstream)


def test_expanded_upstream_gradients(path):
    outs, lses = parts(2)
    check(outs, lses, [x.new_ones(()).expand(x.shape) for x in (outs[0], lses[0])])


@pytest.mark.parametrize("count", [2, 9])
def test_rows_without_keys_are_zero_whatever_they_hold(path, count):
    out = torch.full((4, 2, 16), math.nan, dtype=torch.bfloat16, device=DEVICE)
    lse = torch.full((2, 4), -math.inf, device=DEVICE)
    merged, merged_lse, douts, dlses = with_gradients(
        dualpath.merge_attention, [out] * count, [lse] * count, (out, lse)
    )
    assert_same(merged_lse, lse)
    assert not (merged.any() or douts.any() or dlses.any())


def test_the_only_part_with_keys_comes_back_exactly(path):
    out, lse = torch.randn(9, 2, 64, device=DEVICE), 50 * torch.randn(2, 9, device=DEVICE)
    merged = dualpath.merge_attention([out * math.nan, out], [lse - math.inf, lse])
    assert_same(merged, (out, lse))


@pytest.mark.parametrize("offset", [-3e4, 3e4])
def test_large_lses_do_not_overflow(path, offset):
    outs, lses = parts(2)
    check(outs, [lse + offset for lse in lses])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("other", [0.0, -math.inf])
def test_invalid_lse_makes_its_row_nan_and_no_other(path, bad, other):
    outs = torch.ones(2, 2, 1, 8, device=DEVICE)
    lses = torch.tensor([[[bad, 0.0]], [[other, 0.0]]], device=DEVICE)
    out, lse = dualpath.merge_attention(outs, lses)
    assert out[0].isnan().all() and lse[0, 0].isnan()
    assert_same(out[1], outs[0, 1])


@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 0, 8), (0, 3, 2, 8), (3, 2, 0)], ids=str)
def test_empty(path, shape):
    assert check(*parts(2, shape))[0].shape == shape


def test_attention_over_split_keys_is_attention_over_all(path):
    batch = Batch.of([20], [50])
    with dualpath.force("reference"):
        results = [
            dualpath.varlen_attention(
                batch.q, k, v, seqlens_q=ints([20]), seqlens_k=ints([len(k)]), return_lse=True
            )
            for k, v in zip(batch.k.split([7, 0, 43]), batch.v.split([7, 0, 43]), strict=True)
        ]
    batch.verify(dualpath.merge_attention(*zip(*results, strict=True)))


OUT, LSE = torch.zeros(5, 2, 8, dtype=torch.bfloat16), torch.zeros(2, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs has no parts"),
        ([OUT], LSE[None][:0], ValueError, "lses has no parts"),
        (iter([OUT]), [LSE], TypeError, "outs is a list_iterator; it must be a sequence"),
        ([OUT, OUT], [LSE], ValueError, "outs has 2 parts and lses has 1"),
        ([OUT, None], [LSE, LSE], TypeError, r"outs\[1\] is a NoneType"),
        ([OUT.double()], [LSE], TypeError, r"outs\[0\] has dtype torch.float64"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, r"outs\[1\] has dtype torch.float16.*like outs"),
        ([OUT], [LSE.half()], TypeError, r"lses\[0\] has dtype torch.float16; .* torch.float32$"),
        ([OUT[0]], [LSE], ValueError, r"outs\[0\] has shape \(2, 8\)"),
        ([OUT, OUT[:4]], [LSE, LSE], ValueError, r"outs\[1\] has shape \(4, 2, 8\)"),
        ([OUT], [LSE.T], ValueError, r"must be \(2, 5\): lse_layout is 'head_major'"),
        ([OUT], [LSE.to("meta")], ValueError, r"lses\[0\] is on meta"),
    ],
)
def test_bad_argument_is_named(outs, lses, error, message):
    with pytest.raises(error, match=message):
        dualpath.merge_attention(outs, lses)


def test_bad_layout_is_named():
    with pytest.raises(ValueError, match="lse_layout is 'tokens'; it must be 'head_major' or"):
        dualpath.merge_attention([OUT], [LSE], lse_layout="tokens")


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 9])
def test_graph_replays_both_passes_on_rewritten_values(kernel_path, count):
    outs, lses = parts(count)
    upstream = [torch.randn_like(x) for x in (outs[0], lses[0])]
    graph, results = capture(lambda: with_gradients(dualpath.merge_attention, outs, lses, upstream))
    for targets, sources in zip((outs, lses), parts(count), strict=True):
        torch._foreach_copy_(targets, sources)
    graph.replay()
    assert_same(results, check(outs, lses, upstream))


@pytest.mark.gpu
def test_allocates_only_its_results(kernel_path):
    outs, lses = parts(8, (1024, 8, 128))
    outs = [VIEWS["heads outermost"](out) for out in outs]
    gc.collect()  # An earlier test's tensor, freed during the call, would count as a peak.
    torch.cuda.reset_peak_memory_stats()
    out, _lse = dualpath.merge_attention(outs, lses)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert largest_error(out, oracle(*([x.double() for x in g] for g in (outs, lses)))[0]) <= 2**-6


def test_offsets_beyond_32_bits(kernel_path):
    outs, lses = parts(2, (3, 2, 64))
    # On a CPU, only the pages that are touched take memory.
    spread = outs[0].new_empty(2**31 + 1024).as_strided((3, 2, 64), (2**30 + 8, 64, 1))
    check([outs[0], spread.copy_(outs[1])], lses)
