"""The passes beneath flash-attn 3's functions, which context-parallel code calls directly.

Empty tensors stand for flash-attn's scratch buffers.
"""

from typing import Any

import torch
from torch import Tensor

from dualpath.integrations._flash import arguments, kv_cache
from dualpath.integrations._flash.absorbed import attend
from dualpath.integrations._flash.attend import differentiate

__all__ = ["_flash_attn_backward", "_flash_attn_forward"]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor | None, ...]:
    """Returns `out`, the LSE and two scratch buffers."""
    options: dict[str, Any] = dict(
        seqused_q=seqused_q, leftpad=leftpad_k, chunk=attention_chunk, scale=softmax_scale,
        causal=causal, window=arguments.bounds((window_size_left, window_size_right)),
        softcap=arguments.cap(softcap), out=out_, return_lse=True, qv=qv,
        **arguments.descales_3(q, k, q_descale, k_descale, v_descale),
    )  # fmt: skip
    if all(x is None for x in (k_new, v_new, rotary_cos, rotary_sin, kv_batch_idx)):
        out, lse = attend(
            q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k=seqused_k, page_table=page_table,
            **options,
        )  # fmt: skip
    else:
        arguments.refuse(cu_seqlens_k=cu_seqlens_k is not None)
        new = kv_cache.NewTokens(
            k_new, v_new, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new,
            seqlens_rotary,
        )  # fmt: skip
        out, lse = kv_cache.append_and_attend(
            q, k, v, new, seqused_k, kv_batch_idx, page_table, cu_seqlens_q, **options
        )
    return out, lse, out.new_empty(0), out.new_empty(0)


@torch.no_grad()
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # flash-attn spells these two so.
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    differentiate(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k,
        into=(dq, dk, dv), scale=softmax_scale, causal=is_causal,
        window=arguments.bounds((window_size_left, window_size_right)),
        softcap=arguments.cap(softcap), deterministic=deterministic,
    )  # fmt: skip
    return softmax_lse.new_empty(0)
