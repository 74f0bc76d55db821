"""cuDNN's attention ops for packed sequences, which `varlen_attn` prefers from torch 2.14 on.

Each returns NotImplemented to decline, as those in `_aten_flash` do. Dense calls come from SDPA,
whose choice of backend stands. So does a choice of cuDNN that disables flash attention.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath.integrations._aten_flash import can_serve, laid_out_like
from dualpath.integrations._flash.attend import attend, differentiate


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    compute_lse: bool,
    dropout_p: float = 0.0,
    causal: bool = False,
    return_debug_mask: bool = False,
    **keywords: Any,
) -> Any:
    if bias is not None or dropout_p or return_debug_mask:
        return NotImplemented
    result = _attend(None, q, k, v, cu_q, cu_k, causal, **keywords)
    if result is NotImplemented:
        return NotImplemented
    out, lse = result
    seed, offset = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    return _with_axes_like(q, out), lse, cu_q, cu_k, max_q, max_k, seed, offset, None


def forward_into(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    causal: bool = False,
    **keywords: Any,
) -> Any:
    result = _attend(out, q, k, v, cu_q, cu_k, causal, **keywords)
    return NotImplemented if result is NotImplemented else result[1]


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    causal: bool,
    *,
    scale: float | None = None,
    **others: Any,
) -> Any:
    if bias is not None or dropout_p or others or not _takes(q, k, v, cu_q, cu_k):
        return NotImplemented
    *gradients, _ = differentiate(
        dout, q, k, v, out, lse.nan_to_num(math.nan, -math.inf, -math.inf), cu_q, cu_k,
        into=(None, None, None), causal=causal, align="top_left", scale=scale,
    )  # fmt: skip
    return tuple(map(laid_out_like, (q, k, v), gradients))


ADAPTERS: dict[str, Callable[..., Any]] = {
    "_cudnn_attention_forward": forward,
    "_cudnn_attention_forward_no_dropout_inplace": forward_into,
    "_cudnn_attention_backward": backward,
}


def _attend(
    out: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    causal: bool,
    *,
    scale: float | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    **others: Any,
) -> Any:
    if others or not _takes(q, k, v, cu_q, cu_k, block_table):
        return NotImplemented
    # cuDNN aligns the diagonal bottom-right only for a KV cache.
    align = "top_left" if seqused_k is None else "bottom_right"
    return attend(
        q, k, v, cu_q, cu_k, None, seqused_k, page_table=block_table, causal=causal, align=align,
        scale=scale, return_lse=True, out=out,
    )  # fmt: skip


def _takes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    table: Tensor | None = None,
) -> bool:
    # Unlike flash attention, cuDNN lets V have a head size of its own.
    return (
        cu_q is not None
        and torch.backends.cuda.flash_sdp_enabled()
        and can_serve(q, k, k, cu_q, cu_k, table)
        and (v.dtype, v.device, v.shape[:-1]) == (k.dtype, k.device, k.shape[:-1])
    )


def _with_axes_like(q: Tensor, out: Tensor) -> Tensor:
    """torch promises compiled code an output whose axes lie in the order of q's."""
    if out.shape == q.shape:
        return laid_out_like(q, out)
    order = sorted(range(q.ndim), key=lambda axis: -q.stride()[axis])
    if order == sorted(order):
        return out
    return torch.empty_permuted(out.shape, order, dtype=out.dtype, device=out.device).copy_(out)
