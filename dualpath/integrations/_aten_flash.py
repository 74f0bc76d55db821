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

from dualpath.errors import UnsupportedError
from dualpath.integrations._flash import arguments
from dualpath.integrations._flash.attend import attend, differentiate
from dualpath.ops import rng
from dualpath.ops.attention.validate_serving import needs_gradient
from dualpath.ops.checks import HALVES
from dualpath.specs.attention import MAX_ROWS

_LARGEST_HEAD_DIM = 256  # This is torch's limit, so larger heads get torch's own error.


def forward(q: Tensor, *args: Any, **kwargs: Any) -> Any:
    # Our own output is contiguous. Any other layout has to be given, with its spare rows zeroed.
    out = None
    if not torch.empty_like(q, device="meta").is_contiguous():
        out = torch.zeros_like(q) if q.ndim == 3 else torch.empty_like(q)
    return _attend(out, q, *args, **kwargs)


def forward_into(*args: Any, **kwargs: Any) -> Any:
    result = _attend(*args, **kwargs)
    return NotImplemented if result is NotImplemented else result[1]


def forward_with_gradient(q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch's backward op takes no slopes and no `seqused_k`, so such a call records ours."""
    if kwargs.get("alibi_slopes") is None and kwargs.get("seqused_k") is None:
        return NotImplemented
    if not any(map(needs_gradient, (q, *args[:2]))):
        return NotImplemented
    result = _attend(None, q, *args, **kwargs)
    if result is NotImplemented:
        return NotImplemented
    out, lse, *rest = result
    return laid_out_like(q, out), lse.detach(), *rest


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
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **others: Any,
) -> Any:
    if not can_serve(q, k, v, cu_q, cu_k, block_table):
        return NotImplemented
    unknown = [*others, *["return_debug_mask"] * return_debug_mask]
    if unknown:
        return _decline(unknown, dropout_p)
    state = rng.draw_state(q.device) if dropout_p else q.new_empty(2, dtype=torch.int64)
    out, lse = attend(
        q, k, v, cu_q, cu_k, None, seqused_k, page_table=block_table, alibi_slopes=alibi_slopes,
        deterministic=num_splits == 1, return_lse=True, out=out,
        **_options(causal, scale, window_size_left, window_size_right, dropout_p, state),
    )  # fmt: skip
    assert lse is not None
    unused = q.new_empty((), dtype=torch.uint64)
    lse = _mark_empty_rows(lse, q, k, math.inf, seqused_k)
    return out, lse, state.view(torch.uint64), unused, q.new_empty(0)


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
    grad_logsumexp: Tensor | None = None,
    **others: Any,
) -> Any:
    if not can_serve(q, k, v, cu_q, cu_k):
        return NotImplemented
    if others:
        return _decline(list(others), dropout_p)
    state = rng_state.view(torch.int64) if dropout_p else None
    *gradients, _ = differentiate(
        dout, q, k, v, out, _mark_empty_rows(lse, q, k, -math.inf), cu_q, cu_k,
        into=(None, None, None), dlse=grad_logsumexp,
        **_options(causal, scale, window_size_left, window_size_right, dropout_p, state),
    )  # fmt: skip
    return tuple(map(laid_out_like, (q, k, v), gradients))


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
AUTOGRAD_ADAPTERS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": forward_with_gradient
}


def can_serve(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    table: Tensor | None = None,
) -> bool:
    """Malformed calls are declined too, so that they raise what they always did."""
    if table is not None:
        batches_agree = cu_q is not None and (q.ndim, k.ndim) == (3, 4)
    elif cu_q is None or cu_k is None:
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
        and q.dtype in HALVES
        and q.dtype == k.dtype == v.dtype
        and q.device == k.device == v.device
        and k.shape == v.shape
        and 0 < q.shape[-1] == k.shape[-1] <= _LARGEST_HEAD_DIM
        and k.shape[-2] > 0
        and q.shape[-2] % k.shape[-2] == 0
        and max(q.shape[:-2].numel(), k.shape[:-2].numel()) <= MAX_ROWS
    )


def _decline(unknown: list[str], dropout_p: float) -> Any:
    if dropout_p:  # The other pass could run here, and would then drop other probabilities.
        raise UnsupportedError(
            f"dualpath can't take {', '.join(unknown)}, and with dropout it can't leave one pass "
            "to torch's kernel; call torch.nn.attention.restore_flash_attention_impl() first"
        )
    return NotImplemented


def _options(
    causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    dropout_p: float,
    rng_state: Tensor | None,
) -> dict[str, Any]:
    # Unlike public SDPA, these ops align bottom-right, which is our default.
    options = {"causal": causal, "scale": scale, "window": arguments.bounds((left, right))}
    return options | {"dropout": dropout_p, "rng_state": rng_state} if dropout_p else options


def _mark_empty_rows(
    lse: Tensor, q: Tensor, k: Tensor, mark: float, used_k: Tensor | None = None
) -> Tensor:
    """A row with no key has LSE +inf in torch and -inf here. Either backward needs its own."""
    if q.ndim == 4 and k.shape[1] >= q.shape[1] and used_k is None:  # Every row sees its diagonal.
        return lse
    return lse.nan_to_num(math.nan, mark, mark)


def laid_out_like(operand: Tensor, result: Any) -> Tensor:
    if result.stride() == torch.empty_like(operand, device="meta").stride():
        return result
    return torch.empty_like(operand).copy_(result)


def _swap_heads(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.transpose(1, 2) for tensor in tensors)
