"""`varlen_attention_backward`, called directly."""

import pytest
import torch

import dualpath
from tests.support import DEVICE, Batch, assert_same, ints


def test_it_gives_what_autograd_does(path):
    batch = Batch.of([20, 0, 9], heads=(2, 1), rows=(33, 33))
    options = dict(causal=True, dropout=0.2, rng_state=ints([3, 4], torch.int64), softcap=9.0)
    options |= dict(deterministic=True)
    dout, dlse = upstream = batch.upstream(with_lse=True)
    *gradients, dsinks = dualpath.varlen_attention_backward(
        dout, *batch.qkv, *batch.run(**options), dlse=dlse, **batch.prefixes, **options
    )
    assert_same(gradients, batch.gradients(upstream, **options))
    assert dsinks is None


@pytest.mark.parametrize("debug", [False, True])
def test_the_lse_may_cover_more_keys(kernel_path, debug):
    """The second part has the diagonal, and all the keys of the last sequence."""
    batch, sinks = Batch.of([20, 5, 3], [70, 9, 3], heads=(2, 1)), torch.randn(2, device=DEVICE)
    with dualpath.force("reference"):
        results = batch.run(causal=True, sinks=sinks)
    dout, dlse = upstream = batch.upstream(with_lse=True)

    def part(**options):
        with dualpath.cross_check(debug):
            return dualpath.varlen_attention_backward(
                dout, *batch.qkv, *results, dlse=dlse, seqlens_q=ints([20, 5, 3]), **options
            )

    first = part(cu_seqlens_k=ints([0, 70, 79, 82]), seqlens_k=ints([41, 4, 0]), sinks=sinks)
    later = dict(cu_seqlens_k=ints([41, 74, 79, 82]), seqlens_k=ints([29, 5, 3]), rebase=False)
    second = part(**later, causal=True)
    sums = [a.float() + b for a, b in zip(first[:3], second[:3], strict=True)]
    batch.verify_gradients([*sums, first.dsinks], upstream, causal=True, sinks=sinks)


Q, LSE = torch.zeros(5, 2, 8, dtype=torch.bfloat16), torch.zeros(2, 5)
VALID = dict(dout=Q, q=Q, k=Q, v=Q, out=Q, lse=LSE, seqlens_q=torch.tensor([5]))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"lse": LSE.T}, ValueError, r"lse has shape \(5, 2\).*lse_layout is 'head_major'"),
        ({"lse": None}, TypeError, "lse is a NoneType"),
        ({"dlse": LSE.half()}, TypeError, "dlse has dtype torch.float16"),
        ({"dout": Q.float()}, TypeError, "dout has dtype torch.float32"),
        ({"out": Q[:4]}, ValueError, r"out has shape \(4, 2, 8\)"),
        ({"dropout": 0.1}, ValueError, "rng_state is missing"),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
    ],
)
def test_bad_argument_is_named(changed, error, message):
    with pytest.raises(error, match=message):
        dualpath.varlen_attention_backward(**VALID | changed)
