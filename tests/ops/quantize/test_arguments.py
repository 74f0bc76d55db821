"""Errors for bad input, and what `explain` says about the quantization kernels."""

import dataclasses
import re

import pytest
import torch

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from dualpath.runtime import registry
from tests.support import replace_kernels

X = torch.zeros(4, 64, dtype=torch.bfloat16)
SIZES, AMAX = torch.tensor([1, 2, 1]), torch.ones(())
HADAMARD = NVFP4(columnwise=True, hadamard=True)
VECTOR, GENERAL = "cute_quantize", "cute_quantize_general"


def damaged(fmt=None, **changes):
    return dataclasses.replace(dualpath.quantize(X, fmt or MXFP8()), **changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MXFP8(rowwise=False), ValueError, "no direction"),
        (lambda: BlockFP8(rowwise=False), ValueError, "no direction"),
        (lambda: MXFP8(torch.float16), TypeError, "dtype is torch.float16"),
        (lambda: MXFP8(swizzle="no"), TypeError, "swizzle is 'no'"),
        (lambda: BlockFP8((1, 64)), ValueError, r"block is \(1, 64\)"),
        (lambda: dualpath.quantize(X.int(), MXFP8()), TypeError, "x has dtype torch.int32"),
        (lambda: dualpath.quantize(X[0, 0], MXFP8()), ValueError, "at least one dimension"),
        (lambda: dualpath.quantize(X, MXFP8), TypeError, r"must be a format, such as MXFP8\(\)"),
        (lambda: dualpath.quantize(X, None), TypeError, "fmt is None"),
        (
            lambda: dualpath.quantize(X[:1].expand(2**31, 64), MXFP8()),
            ValueError,
            "2147483648 rows",
        ),
        (
            lambda: dualpath.quantize(X, MXFP8(), group_sizes=X),
            TypeError,
            "group_sizes has dtype torch.bfloat16",
        ),
        (
            lambda: dualpath.activation(X, "swiglu"),
            ValueError,
            "kind is 'swiglu'; it must be one of gelu",
        ),
        (
            lambda: dualpath.activation(X, "gelu", with_amax=True),
            ValueError,
            "with_amax needs a format",
        ),
        (
            lambda: dualpath.activation_backward(X.half(), X, "gelu"),
            TypeError,
            "dy has dtype torch.float16",
        ),
        (lambda: dualpath.activation_backward(X, None, "gelu"), TypeError, "x is a NoneType"),
        (
            lambda: dualpath.gated_activation(X, "silu"),
            ValueError,
            "kind is 'silu'; it must be one of swiglu",
        ),
        (lambda: dualpath.gated_activation(X[:, :63], "swiglu"), ValueError, "63 columns.*even"),
        (
            lambda: dualpath.gated_activation(X, "swiglu", limit=7),
            TypeError,
            "swiglu has no parameter limit",
        ),
        (lambda: dualpath.gated_activation(X, "swiglu", interleave=5), ValueError, "divisor of 32"),
        (
            lambda: dualpath.gated_activation(X, "swiglu", interleave=0),
            ValueError,
            "interleave is 0",
        ),
        (lambda: dualpath.gated_activation(X, "situ_glu", beta1=0), ValueError, "beta1 is 0.0"),
        (
            lambda: dualpath.gated_activation(X, "clamped_swiglu", limit=-1),
            ValueError,
            "limit is -1.0",
        ),
        (
            lambda: dualpath.gated_activation_backward(X, X, "glu"),
            ValueError,
            r"dy has shape.*\(4, 32\)",
        ),
        (lambda: NVFP4(rowwise=False), ValueError, "no direction"),
        (lambda: NVFP4(stochastic=1), TypeError, "stochastic is 1"),
        (lambda: NVFP4(hadamard=True), ValueError, "set columnwise"),
        (lambda: dualpath.quantize(X.half(), HADAMARD), TypeError, "hadamard needs torch.bfloat16"),
        (lambda: dualpath.quantize(X, NVFP4(), with_amax=True), ValueError, "rowwise_amax"),
        (
            lambda: dualpath.activation(X, "relu", NVFP4(), with_amax=True),
            ValueError,
            "rowwise_amax",
        ),
        (lambda: dualpath.quantize(X, MXFP8(), amax=AMAX), ValueError, "only NVFP4"),
        (lambda: dualpath.amax(X, MXFP8()), ValueError, "only NVFP4"),
        (lambda: dualpath.quantize(X, NVFP4(), amax=1.0), TypeError, "amax is a float"),
        (lambda: dualpath.quantize(X, HADAMARD, amax=AMAX), ValueError, r"must be \(2,\)"),
        (
            lambda: dualpath.quantize(X, NVFP4(), amax=AMAX, group_sizes=SIZES),
            ValueError,
            r"must be \(2, 3\)",
        ),
        (lambda: dualpath.quantize(X, NVFP4(), rng_state=SIZES), ValueError, "stochastically"),
        (
            lambda: dualpath.quantize(X, NVFP4(stochastic=True), rng_state=SIZES),
            ValueError,
            "a seed and an offset",
        ),
        (
            lambda: dualpath.quantize(X, NVFP4(), group_sizes=[4]),
            TypeError,
            "group_sizes is a list",
        ),
        (
            lambda: dualpath.quantize(X, NVFP4(), group_sizes=SIZES[None]),
            ValueError,
            "one dimension",
        ),
        (
            lambda: dualpath.quantize(X, NVFP4(), group_sizes=SIZES.to("meta")),
            ValueError,
            "group_sizes is on meta",
        ),
        (
            lambda: dualpath.quantize(X, NVFP4(), group_sizes=SIZES[:1].expand(2**23)),
            ValueError,
            "too many",
        ),
        (lambda: damaged().split(), ValueError, "no groups"),
        (
            lambda: dualpath.dequantize(damaged(NVFP4(), rowwise_amax=None)),
            TypeError,
            "qt.rowwise_amax is a NoneType",
        ),
        (
            lambda: dualpath.dequantize(damaged(group_sizes=SIZES)),
            ValueError,
            "qt.rowwise_scales has shape",
        ),
        (lambda: dualpath.dequantize(X), TypeError, "qt is a Tensor"),
        (lambda: dualpath.dequantize(damaged(shape=())), ValueError, r"qt has shape \(\); it must"),
        (lambda: dualpath.dequantize(damaged(), torch.int8), TypeError, "dtype is torch.int8"),
        (lambda: dualpath.dequantize(damaged(), columnwise=True), ValueError, "no columnwise data"),
        (
            lambda: dualpath.dequantize(damaged(shape=(4, 640))),
            ValueError,
            "qt.rowwise_data has shape",
        ),
        (
            lambda: dualpath.dequantize(damaged(rowwise_scales=X)),
            TypeError,
            "qt.rowwise_scales has dtype",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("op", "arguments", "reason"),
    [
        ("quantize", (X[:, :60], MXFP8()), "60 columns; it needs a multiple of 8"),
        ("quantize", (X[:, 1:33], MXFP8()), "starts 2 bytes past"),
        ("quantize", (X.view(-1)[:204].view(3, 68)[:, :64], MXFP8()), "row stride 68"),
        ("quantize", (X[:3], BlockFP8(columnwise=True)), "3 rows"),
        ("quantize", (X[:, :56], NVFP4()), "56 columns; it needs a multiple of 16"),
        (
            "gated_activation_backward",
            (X[:, :24], X[:, :48], "swiglu", MXFP8()),
            "24 apart.*multiple of 32",
        ),
    ],
)
def test_general_kernel_takes_what_the_vector_kernel_cannot(pretend, op, arguments, reason):
    pretend("sm_90")
    explanation = dualpath.explain(op, *arguments)
    assert (explanation.path, explanation.kernel) == ("cute", GENERAL)
    assert re.search(reason, explanation.rejected[VECTOR][0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_choice_by_architecture(pretend, dtype):
    for name, kernel in (
        ("sm_90", VECTOR),
        ("sm_80", VECTOR),
        ("sm_121", VECTOR),
        ("gfx942", "triton_quantize"),
        ("cpu", "reference_quantize"),
    ):
        pretend(name)
        assert (
            dualpath.explain(dualpath.gated_activation, X.to(dtype), "glu", interleave=1).kernel
            == kernel
        )


def test_general_kernel_is_no_fallback(pretend, monkeypatch):
    pretend("sm_90")
    op, ran = registry.find("quantize"), []
    kernels = [dataclasses.replace(k, run=lambda *_, k=k: ran.append(k.name)) for k in op.kernels]
    replace_kernels(monkeypatch, op, kernels)
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    dualpath.quantize(X[:, :60], MXFP8())
    assert ran == [GENERAL]
