"""flash-attn 4's functions (its `flash_attn.cute` module), run by dualpath.

Each returns `(out, lse)`. The LSE is None unless `return_lse` is set or an input requires grad.
Score and mask functions, sparsity, paging, `qv` and scheduler metadata raise `UnsupportedError`.
`num_splits`, `pack_gqa`, `min_seqlen_k` and `disable_scheduler_metadata` are tuning hints, which
dualpath doesn't need.
"""

from collections.abc import Callable

from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.integrations import _flash_attn_common as _common
from dualpath.integrations._flash_attn_common import Window

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., object] | None = None,
    score_mod_bwd: Callable[..., object] | None = None,
    mask_mod: Callable[..., object] | None = None,
    block_sparse_tensors: object = None,
    aux_tensors: list[Tensor] | None = None,
    aux_scalars: tuple[object, ...] | None = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention over `(T, H, D)` tensors, or `(B, S, H, D)` on a side whose prefix is None."""
    _common.refuse(
        qv=qv is not None,
        gather_kv_indices=gather_kv_indices is not None,
        score_mod=score_mod is not None,
        score_mod_bwd=score_mod_bwd is not None,
        mask_mod=mask_mod is not None,
        block_sparse_tensors=block_sparse_tensors is not None,
        aux_tensors=bool(aux_tensors),
        aux_scalars=bool(aux_scalars),
        scheduler_metadata=scheduler_metadata is not None,
        seqlen_k_per_split=seqlen_k_per_split is not None,
        gather_bwd_recompute_p=gather_bwd_recompute_p,
        gather_bwd_token_chunk=gather_bwd_token_chunk is not None,
    )
    trains = any(isinstance(x, Tensor) and x.requires_grad for x in (q, k, v, learnable_sink))
    return _common.attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, scale=softmax_scale,
        causal=causal, window=_bounds(window_size, causal), softcap=softcap, sinks=learnable_sink,
        deterministic=deterministic, return_lse=return_lse or trains, page_table=page_table,
    )  # fmt: skip


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., object] | None = None,
    score_mod_bwd: Callable[..., object] | None = None,
    mask_mod: Callable[..., object] | None = None,
    aux_tensors: list[Tensor] | None = None,
    aux_scalars: tuple[object, ...] | None = None,
    block_sparse_tensors: object = None,
    block_sparse_tensors_bwd: object = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention over `(B, S, H, D)` tensors. The LSE is `(B, H, Sq)`."""
    _common.refuse(block_sparse_tensors_bwd=block_sparse_tensors_bwd is not None)
    return flash_attn_varlen_func(
        q, k, v, qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, learnable_sink=learnable_sink, softcap=softcap,
        deterministic=deterministic, score_mod=score_mod, score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod, block_sparse_tensors=block_sparse_tensors, aux_tensors=aux_tensors,
        aux_scalars=aux_scalars, return_lse=return_lse,
        gather_bwd_recompute_p=gather_bwd_recompute_p,
        gather_bwd_token_chunk=gather_bwd_token_chunk,
    )  # fmt: skip


def _bounds(window_size: Window, causal: bool) -> tuple[int | None, int | None]:
    """Two negative sides mean no window. One alone moves the window off the diagonal."""
    left, right = _common.pair(window_size)
    left_negative, right_negative = left is not None and left < 0, right is not None and right < 0
    if left_negative and right_negative:
        return None, None
    if left_negative or (right_negative and not causal):
        raise UnsupportedError(
            f"window_size is {window_size}, but a window that leaves out the diagonal is not "
            "supported; in flash-attn 4, None means no bound"
        )
    return left, 0 if causal else right
