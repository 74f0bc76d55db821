"""flash-attn 4's functions (its `flash_attn.cute` module), run by dualpath.

Each returns `(out, lse)`. The LSE is None unless `return_lse` is set or an input requires grad.
With `qv`, its heads are the last axis, and `q` and `k` may both be None.
Score and mask functions, sparsity, `config` and block scales raise `UnsupportedError`.
`num_splits`, `pack_gqa`, `min_seqlen_k` and the scheduler's metadata tune flash-attn's kernels, and
change nothing here.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.integrations._flash import arguments
from dualpath.integrations._flash.absorbed import attend_4
from dualpath.integrations._flash.arguments import Window
from dualpath.integrations._flash.combine import combine

__all__ = [
    "TensorwiseScales",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
]


class TensorwiseScales(NamedTuple):
    """The FP32 descales of FP8 operands, each `(B, Hkv)`. A missing one is 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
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
    config: object = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention over `(T, H, D)` tensors, or `(B, S, H, D)` on a side whose prefix is None.

    With `seqlen_k_per_split`, a sequence's result doesn't depend on the rest of the batch.
    """
    arguments.refuse(
        gather_kv_indices=gather_kv_indices is not None,
        score_mod=score_mod is not None,
        score_mod_bwd=score_mod_bwd is not None,
        mask_mod=mask_mod is not None,
        block_sparse_tensors=block_sparse_tensors is not None,
        aux_tensors=bool(aux_tensors),
        aux_scalars=bool(aux_scalars),
        gather_bwd_recompute_p=gather_bwd_recompute_p,
        gather_bwd_token_chunk=gather_bwd_token_chunk is not None,
        config=config is not None,
    )
    return attend_4(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table=page_table,
        scale=softmax_scale, causal=causal, window=arguments.bounds_4(window_size, causal),
        softcap=arguments.cap_4(softcap), sinks=learnable_sink,
        deterministic=deterministic, qv=qv, seqlen_k_per_split=seqlen_k_per_split,
        return_lse=return_lse or arguments.trains(q, k, v, qv, learnable_sink),
        **arguments.descales_4(scales),
    )  # fmt: skip


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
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
    config: object = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention over `(B, S, H, D)` tensors. The LSE is `(B, H, Sq)`."""
    arguments.refuse(block_sparse_tensors_bwd=block_sparse_tensors_bwd is not None)
    return flash_attn_varlen_func(
        q, k, v, qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, learnable_sink=learnable_sink, softcap=softcap,
        deterministic=deterministic, score_mod=score_mod, score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod, block_sparse_tensors=block_sparse_tensors, aux_tensors=aux_tensors,
        aux_scalars=aux_scalars, return_lse=return_lse,
        gather_bwd_recompute_p=gather_bwd_recompute_p,
        gather_bwd_token_chunk=gather_bwd_token_chunk, config=config, scales=scales,
    )  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Merges `(parts, B, S, H, D)` or `(parts, T, H, D)` outputs by their token-major LSEs.

    Every row is merged and written. `cu_seqlens`, `seqused` and `virtual_batch_idx` only tell
    flash-attn which rows to visit, and in what order.
    """
    out, lse = combine(out_partial, lse_partial, out, out_dtype)
    return out, lse if return_lse else None


def get_scheduler_metadata(
    max_seqlen_q: int,
    max_seqlen_k: int,
    nheads: int,
    nheads_kv: int,
    headdim: int,
    num_splits: int,
    headdim_v: int | None = None,
    pack_gqa: bool | None = None,
    causal: bool = False,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqlen_k_new: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqlen_k_per_split: int | None = None,
    _arch: int | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """None, because each of dualpath's calls plans its own work on the device."""
