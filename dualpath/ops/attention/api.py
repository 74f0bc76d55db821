"""Packed and dense attention: the public functions and their declarations."""

import functools
from typing import Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from dualpath.cute_kernels.attention.decode import launch as decode
from dualpath.cute_kernels.attention.sm80 import launch as sm80
from dualpath.cute_kernels.attention.sm90.forward import launch as sm90
from dualpath.cute_kernels.attention.sm100 import launch as sm100
from dualpath.ops import kernels
from dualpath.ops.attention import backward, flops, samples, sharding, tolerance, validate, values
from dualpath.ops.attention.miniature import miniature, other_sizes
from dualpath.ops.attention.workloads import WORKLOADS
from dualpath.reference import attention as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.records import keywords_of
from dualpath.runtime.registry import Checks, Gradient, Op
from dualpath.specs.attention import (
    PACKED_ONLY,
    AttentionCall,
    AttentionOutputs,
    DenseOptions,
    PackedOptions,
)
from dualpath.triton_kernels.attention import launch as triton

Results = Tensor | tuple[Tensor, ...]


@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False,
    return_amax: Literal[False] = False, **options: Unpack[PackedOptions],
) -> Tensor: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True],
    return_amax: Literal[False] = False, **options: Unpack[PackedOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False,
    return_amax: Literal[True], **options: Unpack[PackedOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True],
    return_amax: Literal[True], **options: Unpack[PackedOptions],
) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False,
    return_amax: bool = False, **options: Unpack[PackedOptions],
) -> Results: ...  # fmt: skip
@keywords_of(AttentionCall)
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, return_amax: bool = False,
    **options: Unpack[PackedOptions],
) -> Results:  # fmt: skip
    """Attention over sequences that lie one after another along the token axis.

    Args:
        q, k, v: `(Tq, Hq, D)`, `(Tk, Hkv, D)` and `(Tk, Hkv, Dv)`, in FP16, BF16 or FP8. `k` and
            `v` may be FP8 under a 16-bit `q`, and then take `k_descale` and `v_descale` alone.
        cu_seqlens_q, cu_seqlens_k: `(B + 1,)` prefix sums, int32 or int64.
        seqlens_q, seqlens_k: `(B,)` lengths. Beside a prefix, the rows used in each of its slots.
            With neither given for the keys, they lie as the queries do.
        rebase: Subtract each prefix's first entry. If False, entries are absolute rows.
        max_seqlen_q, max_seqlen_k: Optional hints. They never change the result.
        causal: A query sees no key right of its diagonal.
        align: Query i's diagonal is key `i + Sk - Sq` ("bottom_right") or key i ("top_left").
        window: How many keys a query sees left and right of its diagonal. None is unbounded. A
            negative bound leaves out the diagonal: `(None, -1)` is strictly causal.
        key_ranges: `(Tq, 2)` integers. A query sees keys `start <= j < end` of its own sequence,
            and only those that `causal` and `window` allow too.
        scale: Multiplies `q . k`. The default is `D ** -0.5`.
        softcap: Logits become `softcap * tanh(logit / softcap)`.
        alibi_slopes: FP32 `(Hq,)` or `(B, Hq)`. Logits then get `-slope * |j - diagonal|` added.
        dropout: The chance that a probability is set to 0. The others are divided by `1 - dropout`.
        rng_state: The int64 `(seed, offset)`, on the device, that decides the dropout mask. By
            default it is drawn from torch's generator.
        sinks: `(Hq,)` logits that join the softmax denominator and add no value.
        return_lse: Also return the FP32 natural log of each softmax denominator.
        lse_layout: "head_major" for `(Hq, Tq)`, or "token_major" for `(Tq, Hq)`.
        out: Where to write. Its rows that are in no sequence are left as they are.
        deterministic: A sequence's result has the same bits whatever else is in the batch, and
            gradients have the same bits on every run, as the forward pass always has.
        page_table: `(B, pages per sequence)` indices into `k` and `v`, which are then
            `(pages, page size, Hkv, D)`. It needs `seqlens_k`. If the queries then have no
            lengths, each sequence has `Tq / B` of them.
        q_descale, k_descale, v_descale: FP32 factors of FP8 inputs: one value, or `(B, Hkv)`. Or
            the bytes that `quantize_sequences` makes, which select MXFP8.
        out_dtype: For FP8 inputs: BF16 (the default), FP16 or FP8.
        out_scale: One FP32 value that multiplies the output before it is rounded to FP8.
        return_amax: For FP8 inputs, also return the output's largest magnitude before scaling.

    Returns:
        `out` of shape `(Tq, Hq, Dv)`, followed by the LSE and the amax if asked for. A row that
        sees no key has output 0.
    """
    call = AttentionCall(q, k, v, return_lse=return_lse, return_amax=return_amax, **options)
    out, lse, amax = frontend.call(PACKED, call)
    return out if lse is None and amax is None else _several(out, lse, amax)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False,
    return_amax: Literal[False] = False, **options: Unpack[DenseOptions],
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True],
    return_amax: Literal[False] = False, **options: Unpack[DenseOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False,
    return_amax: Literal[True], **options: Unpack[DenseOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True],
    return_amax: Literal[True], **options: Unpack[DenseOptions],
) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False,
    return_amax: bool = False, **options: Unpack[DenseOptions],
) -> Results: ...  # fmt: skip
@keywords_of(AttentionCall, without=PACKED_ONLY)
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, return_amax: bool = False,
    **options: Unpack[DenseOptions],
) -> Results:  # fmt: skip
    """Attention over dense `(B, S, H, D)` tensors, with the options of `varlen_attention`.

    `seqlens_q` and `seqlens_k` give the rows in use at the start of each batch entry. `seqlens_q`
    alone applies to the keys too. `key_ranges` is `(B, Sq, 2)`. The LSE is `(B, Hq, Sq)`, or
    `(B, Sq, Hq)` if token-major.
    """
    call = AttentionCall(q, k, v, return_lse=return_lse, return_amax=return_amax, **options)
    out, lse, amax = frontend.call(DENSE, call)
    return out if lse is None and amax is None else _several(out, lse, amax)


def _several(*outputs: Tensor | None) -> tuple[Tensor, ...]:
    return tuple([output for output in outputs if output is not None])


def _allocate(call: AttentionCall) -> AttentionOutputs:
    q, out = call.q, call.out
    return AttentionOutputs(
        out=q.new_empty(call.out_shape, dtype=call.result_dtype) if out is None else out,
        lse=q.new_empty(call.lse_shape, dtype=torch.float32) if call.return_lse else None,
        amax=q.new_empty((), dtype=torch.float32) if call.return_amax else None,
    )


_declare = functools.partial(
    Op,
    arguments=AttentionCall,
    outputs=AttentionOutputs,
    prepare=validate.with_rng_state,
    lower=validate.lower,
    allocate=_allocate,
    kernels=(
        kernels.cute("attention_decode", decode, kernels.ON_NVIDIA_GPUS, may_hang=False),
        kernels.cute("attention_sm90", sm90, kernels.ON_HOPPER),
        kernels.cute(
            "attention_sm100", sm100, kernels.ON_BLACKWELL, mma="tcgen05", workloads=WORKLOADS
        ),
        kernels.cute("attention_sm80", sm80, kernels.ON_WARP_MMA_GPUS, mma="mma.sync"),
        kernels.triton("attention", triton.run),
        kernels.reference("attention", reference.run),
    ),
    writes="out",
    gradient=Gradient(
        inputs=("q", "k", "v", "sinks"),
        backward=backward.differentiate,
        saved_outputs={"out": None, "lse": "return_lse"},
    ),
    autocast=lambda _: ("q", "k", "v"),
    flops=flops.forward,
    splits=sharding.splits,
    other_sizes=other_sizes,
)
_checks = functools.partial(Checks, tolerance.differences, values=values.check, miniature=miniature)

PACKED: Op[AttentionCall, AttentionCall, AttentionOutputs] = library.register(
    _declare(
        varlen_attention,
        validate=validate.packed,
        checks=_checks(samples.typical_packed, samples.any_packed, samples.PACKED_VARIANTS),
    )
)
DENSE: Op[AttentionCall, AttentionCall, AttentionOutputs] = library.register(
    _declare(
        attention,
        validate=validate.dense,
        checks=_checks(samples.typical_dense, samples.any_dense, samples.DENSE_VARIANTS),
    )
)
