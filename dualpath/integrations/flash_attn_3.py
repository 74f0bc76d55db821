"""flash-attn 3's functions (its `flash_attn_interface` module), run by dualpath.

The attention functions return `out`, or `(out, lse)` with `return_attn_probs`. `pack_gqa`,
`sm_margin` and `scheduler_metadata` tune flash-attn's kernels and change nothing here. Nor does
`num_splits`, except with a cache.
"""

import torch
from torch import Tensor

from dualpath.integrations._flash import arguments, kv_cache
from dualpath.integrations._flash.absorbed import attend
from dualpath.integrations._flash.arguments import Results, Window
from dualpath.integrations._flash.combine import combine

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    page_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    only_qv: bool = False,
) -> Results:
    """Attention over `(T, H, D)` tensors, or `(B, S, H, D)` on a side whose prefix is None.

    The keyword-only arguments are SGLang's additions, and mean what they do with a cache.
    """
    arguments.refuse(only_qv=only_qv)
    out, lse = attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, scale=softmax_scale,
        causal=causal, window=arguments.bounds(window_size), chunk=attention_chunk,
        softcap=arguments.cap(softcap), deterministic=deterministic, qv=qv, sinks=sinks, out=out,
        return_lse=return_attn_probs or return_softmax_lse, page_table=page_table,
        **arguments.descales_3(q, k, q_descale, k_descale, v_descale),
    )  # fmt: skip
    if return_softmax_lse:
        return out, lse, out.new_empty(0), out.new_empty(0)
    return (out, lse) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Results:
    """Attention over `(B, S, H, D)` tensors. The LSE is `(B, H, Sq)`."""
    return flash_attn_varlen_func(
        q, k, v, None, None, None, None, None, None, softmax_scale, causal, qv, q_descale,
        k_descale, v_descale, window_size, attention_chunk, softcap, num_splits, pack_gqa,
        deterministic, sm_margin, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Results:
    """`qkv` is `(B, S, 3, H, D)`, or `(B, S, Hq + 2 * Hkv, D)` with `num_heads_q`."""
    if qkv.ndim == 4:
        heads = arguments.kv_heads(qkv, num_heads_q)
        q, k, v = qkv.split([qkv.shape[2] - 2 * heads, heads, heads], 2)
    else:
        q, k, v = arguments.unstack("qkv", qkv, ("batch", "tokens"), 3)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    only_qv: bool = False,
) -> Results:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and then attends to the caches.

    Returns `out`. With `return_softmax_lse`, the LSE follows, and two empty tensors that stand for
    flash-attn's scratch buffers. With `num_splits` above 0, a sequence's result doesn't depend on
    the rest of the batch. `sinks` and `out` are SGLang's additions, and mean what dualpath's do.
    Its `only_qv` is refused.
    """
    arguments.refuse(only_qv=only_qv)
    new = kv_cache.NewTokens(
        k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens
    )
    out, lse = kv_cache.append_and_attend(
        q, k_cache, v_cache, new, cache_seqlens, cache_batch_idx, page_table, cu_seqlens_q,
        leftpad=cache_leftpad, scale=softmax_scale, causal=causal,
        window=arguments.bounds(window_size), chunk=attention_chunk or 0, sinks=sinks, out=out,
        softcap=arguments.cap(softcap), return_lse=return_softmax_lse, num_splits=num_splits, qv=qv,
        **arguments.descales_3(q, k_cache, q_descale, k_descale, v_descale),
    )  # fmt: skip
    return (out, lse, out.new_empty(0), out.new_empty(0)) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges `(parts, B, S, H, D)` outputs by their `(parts, B, S, H)` LSEs."""
    return combine(out_partial, lse_partial, out, out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor, because each of dualpath's calls plans its own work on the device."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
