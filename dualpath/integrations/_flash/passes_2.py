"""The passes beneath flash-attn 2's functions, which ring attention and diffusers call directly.

The backward ones return an empty tensor in place of flash-attn's scratch buffer.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dualpath.integrations._flash import arguments, dropout_mask
from dualpath.integrations._flash.attend import attend, differentiate
from dualpath.ops import rng
from dualpath.specs.attention import MAX_ROWS, AttentionCall

__all__ = [
    "USE_TRITON_ROCM",
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

USE_TRITON_ROCM = False


def _get_block_size_n(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The number of keys that share a maximum in `S_dmask`. Here that is the whole row."""
    return MAX_ROWS


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int | None = -1,
    window_size_right: int | None = -1,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Returns `(out, lse, S_dmask, rng_state)`. Rows in no sequence are always zeroed."""
    wants_mask = return_softmax and dropout_p > 0
    arguments.refuse(leftpad_k=wants_mask and leftpad_k is not None)
    state = rng.draw_state(q.device) if dropout_p else None
    options: dict[str, Any] = dict(
        dropout=dropout_p, rng_state=state, scale=softmax_scale, causal=causal,
        window=arguments.bounds((window_size_left, window_size_right)),
        softcap=arguments.cap(softcap), alibi_slopes=alibi_slopes,
    )  # fmt: skip
    out, lse = attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, None, seqused_k, page_table=block_table,
        leftpad=leftpad_k, deterministic=num_splits > 0, return_lse=True, **options,
    )  # fmt: skip
    mask = out.new_empty(0)
    if wants_mask:
        call = AttentionCall(q, k, v, cu_seqlens_q, cu_seqlens_k, None, seqused_k, **options)
        mask = dropout_mask.signed_probabilities(call, int(max_seqlen_q), int(max_seqlen_k))
    return out, lse, mask, out.new_empty(2, dtype=torch.int64) if state is None else state


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    return _flash_attn_varlen_forward(
        q, k, v, None, None, q.shape[1], k.shape[1], dropout_p, softmax_scale, causal,
        window_size_left, window_size_right, softcap, alibi_slopes, return_softmax,
    )  # fmt: skip


@torch.no_grad()
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    # flash-attn 2 marks a row that sees no key with +inf.
    lse = softmax_lse.nan_to_num(math.nan, -math.inf, -math.inf)
    differentiate(
        dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, into=(dq, dk, dv), dropout=dropout_p,
        rng_state=rng_state if dropout_p else None, scale=softmax_scale, causal=causal,
        window=arguments.bounds((window_size_left, window_size_right)),
        softcap=arguments.cap(softcap), alibi_slopes=alibi_slopes, deterministic=deterministic,
    )  # fmt: skip
    return lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    return _flash_attn_varlen_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, None, None, q.shape[1], k.shape[1], dropout_p,
        softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
        deterministic, rng_state,
    )  # fmt: skip


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
