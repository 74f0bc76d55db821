"""flash-attn 2's functions, run by dualpath.

Each returns `out`, or `(out, lse, probabilities)` with `return_attn_probs`. The probabilities are
an empty tensor, as they are in flash-attn without dropout. Dropout and ALiBi raise
`UnsupportedError`.
"""

import torch
from torch import Tensor

from dualpath.integrations import _flash_attn_common as _common
from dualpath.integrations import _kv_cache
from dualpath.integrations._flash_attn_common import Results, Window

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
    k, v = _common.unstack("kv", kv, ("batch", "tokens"), 2)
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
    q, k, v = _common.unstack("qkv", qkv, ("batch", "tokens"), 3)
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
        softcap, alibi_slopes, deterministic, return_attn_probs, block_table,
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
    k, v = _common.unstack("kv", kv, ("tokens",), 2)
    return _attend(
        (q, k, v, cu_seqlens_q, cu_seqlens_k), dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs,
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
    q, k, v = _common.unstack("qkv", qkv, ("tokens",), 3)
    return _attend(
        (q, k, v, cu_seqlens, cu_seqlens), dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


@torch.no_grad()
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
    _common.refuse(
        cache_batch_idx=cache_batch_idx is not None,
        cache_leftpad=cache_leftpad is not None,
        alibi_slopes=alibi_slopes is not None,
    )
    window = _common.bounds(window_size)
    lengths = _kv_cache.lengths_before(q, k_cache, v_cache, cache_seqlens, block_table)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("to add to the caches, give all of k, v and cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("for rotary embeddings, give all of rotary_cos, rotary_sin, k and v")
    if k is not None and v is not None:
        positions = _kv_cache.positions_after(lengths, k.shape[1])
        if rotary_cos is not None and rotary_sin is not None:
            rotary = rotary_cos, rotary_sin, rotary_interleaved
            # Without a mask, flash-attn puts every query at the first new position.
            queries = q.shape[1] if causal or window != (None, None) else 1
            q = _kv_cache.rotated(q, _kv_cache.positions_after(lengths, queries), *rotary)
            k = _kv_cache.rotated(k, positions, *rotary)
        _kv_cache.append((k_cache, v_cache), (k, v), positions, block_table)
        lengths = lengths + k.shape[1]
    batch = len(q) if block_table is None else None  # A cache may have spare entries.
    out, lse = _common.attend(
        q, k_cache[:batch], v_cache[:batch], seqused_k=lengths, page_table=block_table,
        scale=softmax_scale, causal=causal, window=window, softcap=softcap,
        return_lse=return_softmax_lse, deterministic=num_splits > 0,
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
    block_table: Tensor | None = None,
) -> Results:
    _common.refuse(dropout_p=dropout_p != 0, alibi_slopes=alibi_slopes is not None)
    out, lse = _common.attend(
        *tensors,
        scale=softmax_scale,
        causal=causal,
        window=_common.bounds(window_size),
        softcap=softcap,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        page_table=block_table,
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out
