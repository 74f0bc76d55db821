"""torch's flash attention ops in terms of dualpath's. Each returns NotImplemented to decline.

The dispatcher leaves out keyword arguments that are at their defaults. So whatever lands in
`**others` is a request that we don't know, and schemas can grow without being misread.

Results have the strides that torch's meta kernels promise, because compiled code relies on them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath.ops.attention.api import attention, varlen_attention
from dualpath.ops.attention.backward import attention_backward, varlen_attention_backward
from dualpath.specs.attention import MAX_ROWS

_LARGEST_HEAD_DIM = 256  # This is torch's limit, so larger heads get torch's own error.


def forward(q: Tensor, *args: Any, **kwargs: Any) -> Any:
    # Our own output is contiguous. Any other layout has to be given, with its spare rows zeroed.
    out = None
    if not torch.empty_like(q, device="meta").is_contiguous():
        out = torch.zeros_like(q) if q.ndim == 3 else torch.empty_like(q)
    result = _attend(out, q, *args, **kwargs)
    if result is NotImplemented:
        return NotImplemented
    # Only dropout reads the generator's state and the debug mask.
    rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)
    unused = torch.empty((), dtype=torch.uint64, device=q.device)
    return *result, rng_state, unused, q.new_empty(0)


def forward_into(*args: Any, **kwargs: Any) -> Any:
    result = _attend(*args, **kwargs)
    return NotImplemented if result is NotImplemented else result[1]


def _attend(
    out: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    num_splits: int | None = None,  # This is only a tuning hint.
    **others: Any,
) -> Any:
    if dropout_p or return_debug_mask or others or not _can_serve(q, k, v, cu_q, cu_k):
        return NotImplemented
    options = _options(causal, scale, window_size_left, window_size_right)
    if cu_q is not None:
        out, lse = varlen_attention(
            q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, seqlens_k=seqused_k, rebase=False,
            return_lse=True, out=out, **options,
        )  # fmt: skip
    elif seqused_k is None:
        out, lse = attention(q, k, v, return_lse=True, out=out, **options)
    else:
        return NotImplemented
    return out, _mark_empty_rows(lse, q, k, math.inf)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: Any,
) -> Any:
    if dropout_p or others or not _can_serve(q, k, v, cu_q, cu_k):
        return NotImplemented
    options = _options(causal, scale, window_size_left, window_size_right)
    tensors = (dout, q, k, v, out, _mark_empty_rows(lse, q, k, -math.inf))
    if cu_q is None:
        dq, dk, dv, _ = attention_backward(*tensors, **options)
    else:
        dq, dk, dv, _ = varlen_attention_backward(
            *tensors, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, rebase=False, **options
        )
    return _laid_out_like(q, dq), _laid_out_like(k, dk), _laid_out_like(v, dv)


def sdpa_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    causal: bool = False,
    return_debug_mask: bool = False,
    **keywords: Any,
) -> Any:
    if not q.ndim == k.ndim == v.ndim == 4:
        return NotImplemented
    maxima = q.shape[2], k.shape[2]
    result = forward(
        *_swap_heads(q, k, v), None, None, *maxima, dropout_p, causal, return_debug_mask, **keywords
    )
    if result is NotImplemented:
        return NotImplemented
    out, lse, *for_dropout = result
    return out.transpose(1, 2), lse, None, None, *maxima, *for_dropout


def sdpa_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *args: Any, **keywords: Any
) -> Any:
    if not q.ndim == k.ndim == v.ndim == 4:
        return NotImplemented
    dout, q, k, v, out = _swap_heads(dout, q, k, v, out)
    gradients = backward(dout, q, k, v, out, *args, **keywords)
    return NotImplemented if gradients is NotImplemented else _swap_heads(*gradients)


ADAPTERS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": forward,
    "_flash_attention_forward_no_dropout_inplace": forward_into,
    "_flash_attention_backward": backward,
    "_scaled_dot_product_flash_attention": sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": sdpa_backward,
}


def _can_serve(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None) -> bool:
    """Malformed calls are declined too, so that they raise what they always did."""
    if cu_q is None or cu_k is None:
        batches_agree = cu_q is cu_k and q.ndim == k.ndim == 4 and q.shape[0] == k.shape[0]
    else:
        batches_agree = (
            q.ndim == k.ndim == 3
            and cu_q.dtype == cu_k.dtype == torch.int32
            and cu_q.device == cu_k.device == q.device
            and cu_q.shape == cu_k.shape
        )
    return (
        batches_agree
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.dtype == k.dtype == v.dtype
        and q.device == k.device == v.device
        and k.shape == v.shape
        and 0 < q.shape[-1] == k.shape[-1] <= _LARGEST_HEAD_DIM
        and k.shape[-2] > 0
        and q.shape[-2] % k.shape[-2] == 0
        and max(q.shape[:-2].numel(), k.shape[:-2].numel()) <= MAX_ROWS
    )


def _options(
    causal: bool, scale: float | None, left: int | None, right: int | None
) -> dict[str, Any]:
    # Unlike public SDPA, these ops align bottom-right, which is our default.
    window = tuple(None if side is None or side < 0 else side for side in (left, right))
    return {"causal": causal, "scale": scale, "window": window}


def _mark_empty_rows(lse: Tensor, q: Tensor, k: Tensor, mark: float) -> Tensor:
    """A row with no key has LSE +inf in torch and -inf here. Either backward needs its own."""
    if q.ndim == 4 and k.shape[1] >= q.shape[1]:  # Every row sees its diagonal.
        return lse
    return lse.nan_to_num(math.nan, mark, mark)


def _laid_out_like(operand: Tensor, gradient: Tensor) -> Tensor:
    if gradient.stride() == torch.empty_like(operand, device="meta").stride():
        return gradient
    return torch.empty_like(operand).copy_(gradient)


def _swap_heads(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.transpose(1, 2) for tensor in tensors)
