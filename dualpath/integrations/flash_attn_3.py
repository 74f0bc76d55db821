"""flash-attn 3's functions (its `flash_attn_interface` module), run by dualpath.

Each returns `out`, or `(out, lse)` with `return_attn_probs`. `qv`, `attention_chunk` and
`sm_margin` raise `UnsupportedError`. `num_splits` and `pack_gqa` are tuning hints, which
dualpath doesn't need.
"""

from torch import Tensor

from dualpath.integrations import _flash_attn_common as _common
from dualpath.integrations._flash_attn_common import Results, Window

__all__ = ["flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func"]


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
) -> Results:
    """Attention over `(T, H, D)` tensors, or `(B, S, H, D)` on a side whose prefix is None."""
    _common.refuse(
        qv=qv is not None,
        attention_chunk=attention_chunk != 0,
        sm_margin=sm_margin != 0,
    )
    out, lse = _common.attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, scale=softmax_scale,
        causal=causal, window=_common.bounds(window_size), softcap=softcap,
        deterministic=deterministic, return_lse=return_attn_probs, q_descale=q_descale,
        k_descale=k_descale, v_descale=v_descale,
    )  # fmt: skip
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
        q, k, v = _split_heads(qkv, num_heads_q)
    else:
        q, k, v = _common.unstack("qkv", qkv, ("batch", "tokens"), 3)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )  # fmt: skip


def _split_heads(qkv: Tensor, q_heads: int | None) -> tuple[Tensor, ...]:
    heads = qkv.shape[2]
    if q_heads is None or not 0 < q_heads < heads or (heads - q_heads) % 2:
        raise ValueError(
            f"num_heads_q is {q_heads}; it must leave k and v an equal share of qkv's {heads} heads"
        )
    kv_heads = (heads - q_heads) // 2
    return qkv.split([q_heads, kv_heads, kv_heads], 2)
