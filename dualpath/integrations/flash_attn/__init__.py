"""flash-attn 2's functions, run by dualpath.

Each returns `out`, or `(out, lse, S_dmask)` with `return_attn_probs`. With dropout, `S_dmask` is
`exp(logit - the row's largest)`, negated where a probability was dropped. Without, it is empty.
"""

from typing import Any

from torch import Tensor

from dualpath.integrations._flash import arguments, dropout_mask, kv_cache
from dualpath.integrations._flash.arguments import Results, Window
from dualpath.integrations._flash.attend import attend
from dualpath.ops import rng
from dualpath.specs.attention import AttentionCall

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """Attention over `(B, S, H, D)` tensors. The LSE is `(B, H, Sq)`."""
    return _attend(
        (q, k, v), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """`flash_attn_func` with `kv` of shape `(B, Sk, 2, Hkv, D)`."""
    k, v = arguments.unstack("kv", kv, ("batch", "tokens"), 2)
    return _attend(
        (q, k, v), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """`flash_attn_func` with `qkv` of shape `(B, S, 3, H, D)`."""
    q, k, v = arguments.unstack("qkv", qkv, ("batch", "tokens"), 3)
    return _attend(
        (q, k, v), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Results:
    """Attention over `(T, H, D)` tensors. Prefixes are absolute rows. The LSE is `(H, Tq)`."""
    return _attend(
        (q, k, v, cu_seqlens_q, cu_seqlens_k), dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs, (max_seqlen_q, max_seqlen_k),
        block_table,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """`flash_attn_varlen_func` with `kv` of shape `(Tk, 2, Hkv, D)`."""
    k, v = arguments.unstack("kv", kv, ("tokens",), 2)
    return _attend(
        (q, k, v, cu_seqlens_q, cu_seqlens_k), dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs, (max_seqlen_q, max_seqlen_k),
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """`flash_attn_varlen_func` with `qkv` of shape `(T, 3, H, D)`."""
    q, k, v = arguments.unstack("qkv", qkv, ("tokens",), 3)
    return _attend(
        (q, k, v, cu_seqlens, cu_seqlens), dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs, (max_seqlen, max_seqlen),
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Results:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and then attends to the caches.

    Returns `out`, or `(out, lse)`. `cache_seqlens` itself is not advanced. As in flash-attn, with
    `num_splits` above 0 a sequence's result doesn't depend on the rest of the batch.
    """
    new = kv_cache.NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    out, lse = kv_cache.append_and_attend(
        q, k_cache, v_cache, new, cache_seqlens, cache_batch_idx, block_table,
        leftpad=cache_leftpad, scale=softmax_scale, causal=causal,
        window=arguments.bounds(window_size), softcap=arguments.cap(softcap),
        alibi_slopes=alibi_slopes, return_lse=return_softmax_lse, num_splits=num_splits,
    )  # fmt: skip
    return (out, lse) if return_softmax_lse else out


def _attend(
    tensors: tuple[Tensor, ...],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    longest: tuple[int, int] | None = None,
    block_table: Tensor | None = None,
) -> Results:
    options: dict[str, Any] = dict(
        dropout=dropout_p, scale=softmax_scale, causal=causal, window=arguments.bounds(window_size),
        softcap=arguments.cap(softcap), alibi_slopes=alibi_slopes, deterministic=deterministic,
    )  # fmt: skip
    wants_mask = return_attn_probs and dropout_p > 0
    if wants_mask:
        options["rng_state"] = rng.draw_state(tensors[0].device)
    out, lse = attend(*tensors, return_lse=return_attn_probs, page_table=block_table, **options)
    if not wants_mask:
        return (out, lse, out.new_empty(0)) if return_attn_probs else out
    call = AttentionCall(*tensors, **options)  # type: ignore[arg-type]
    queries, keys = longest or (call.q.shape[1], call.k.shape[1])
    return out, lse, dropout_mask.signed_probabilities(call, int(queries), int(keys))
