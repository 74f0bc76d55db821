"""Bad input gets an error that names the argument, what was given and what is needed."""

import math

import numpy as np
import pytest
import torch

import dualpath


def zeros(*shape, dtype=torch.bfloat16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


def call(**changes):
    given = {"q": zeros(8, 4, 16), "k": zeros(8, 2, 16), "v": zeros(8, 2, 16)}
    return dualpath.varlen_attention(**given | {"cu_seqlens_q": torch.tensor([0, 3, 8])} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q is a list; it must be a tensor"),
        (
            {"q": zeros(8, 4, 16, dtype=torch.float32)},
            TypeError,
            "q has dtype torch.float32.*bfloat16",
        ),
        (
            {"v": zeros(8, 2, 16, dtype=torch.float16)},
            TypeError,
            "v has dtype torch.float16.*like q",
        ),
        ({"k": zeros(8, 2, 16, device="meta")}, ValueError, "k is on meta; it must be on cpu"),
        ({"q": zeros(1, 8, 4, 16)}, ValueError, r"q has shape \(1, 8, 4, 16\).*tokens, heads"),
        ({"k": zeros(8, 2, 32)}, ValueError, "k has head size 32.*16"),
        ({"v": zeros(8, 2, 520)}, ValueError, "v has head size 520; it must be 1 to 512"),
        ({"v": zeros(9, 2, 16)}, ValueError, r"v has shape \(9, 2, 16\)"),
        ({"q": zeros(8, 3, 16)}, ValueError, "q has 3 heads.*multiple of k's 2"),
        ({"q": zeros(1, 4, 16).expand(2**30, 4, 16)}, ValueError, "q has 1073741824 tokens"),
        ({"cu_seqlens_q": None}, ValueError, "give cu_seqlens_q, seqlens_q or both"),
        ({"cu_seqlens_q": [0, 8]}, TypeError, "cu_seqlens_q is a list"),
        ({"cu_seqlens_q": zeros(3)}, TypeError, "cu_seqlens_q has dtype.*int32 or torch.int64"),
        ({"cu_seqlens_q": zeros(0, dtype=torch.int32)}, ValueError, r"must be \(B \+ 1,\)"),
        (
            {"seqlens_k": torch.tensor([1, 2, 3])},
            ValueError,
            "seqlens_k has 3 entries; it must have 2",
        ),
        ({"seqlens_k": torch.tensor([[1, 2]])}, ValueError, r"seqlens_k has shape \(1, 2\)"),
        ({"max_seqlen_q": 2.5}, TypeError, "max_seqlen_q is a float"),
        ({"align": "bottom"}, ValueError, "align is 'bottom'.*'top_left' or 'bottom_right'"),
        ({"lse_layout": "TH"}, ValueError, "lse_layout is 'TH'"),
        ({"window": 5}, TypeError, "window is 5; it must be a pair"),
        ({"window": (-1, -1)}, ValueError, r"window is \(-1, -1\).*None for a side"),
        ({"window": (-1, 0)}, ValueError, "holds no key"),
        ({"window": (-1, None), "causal": True}, ValueError, "no key under a causal mask"),
        ({"window": (None, -(2**40))}, ValueError, r"window\[1\] is -1099511627776"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5; it must be from 0 to 1"),
        ({"dropout": -0.1}, ValueError, "dropout is -0.1"),
        ({"dropout": None}, TypeError, "dropout is a NoneType"),
        ({"rng_state": torch.arange(3)}, ValueError, r"rng_state has shape \(3,\)"),
        ({"rng_state": torch.arange(2).int()}, TypeError, "it must be torch.int64$"),
        ({"alibi_slopes": torch.ones(4, device="meta")}, ValueError, "on cpu, like q$"),
        ({"alibi_slopes": zeros(4)}, TypeError, "alibi_slopes has dtype torch.bfloat16"),
        ({"alibi_slopes": torch.ones(3, 4)}, ValueError, r"must be \(4,\) or \(2, 4\)"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, ValueError, "gets no gradient"),
        ({"key_ranges": zeros(8, 2)}, TypeError, "key_ranges has dtype torch.bfloat16"),
        ({"key_ranges": torch.ones(2, 8).int()}, ValueError, r"it must be \(8, 2\)"),
        ({"window": (1, 0.5)}, TypeError, r"window\[1\] is a float"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale is a Tensor"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"sinks": zeros(2)}, ValueError, r"sinks has shape \(2,\); it must be \(4,\)"),
        ({"sinks": torch.arange(4)}, TypeError, "sinks has dtype torch.int64"),
        (
            {"out": zeros(8, 4, 8)},
            ValueError,
            r"out has shape \(8, 4, 8\); it must be \(8, 4, 16\)",
        ),
        ({"out": zeros(8, 4, 16, dtype=torch.float32)}, TypeError, "out has dtype torch.float32"),
        ({"out": zeros(1, 4, 16).expand(8, 4, 16)}, ValueError, "must not share memory"),
        (
            {"out": zeros(8, 4, 16), "k": zeros(8, 2, 16, requires_grad=True)},
            ValueError,
            "k requires grad",
        ),
    ],
)
def test_packed(changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ((3, 8), {}, "batch size 3; it must equal q's, 2"),
        ((2, 8), {"seqlens_k": torch.tensor([1])}, "seqlens_k has 1 entries; it must have 2"),
        ((2, 9), {"seqlens_q": torch.tensor([1, 1])}, "give seqlens_k as well"),
    ],
)
def test_dense(keys, options, message):
    with pytest.raises(ValueError, match=message):
        dualpath.attention(zeros(2, 8, 2, 16), zeros(*keys, 2, 16), zeros(*keys, 2, 16), **options)


def test_numpy_scalars_and_lists_are_accepted():
    v = torch.randn(8, 2, 16).bfloat16()
    out = call(
        v=v, window=[np.int64(0), 0], scale=np.float32(0.5), softcap=0, max_seqlen_q=np.int32(5)
    )
    assert torch.equal(out, v.repeat_interleave(2, 1))
