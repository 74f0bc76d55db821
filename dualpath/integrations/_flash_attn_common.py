"""What the three versions of flash-attn's interface have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.formats import FP8_DTYPES
from dualpath.ops.attention.api import attention, varlen_attention
from dualpath.ops.attention.validate_serving import DESCALES

Window = Sequence[int | None]
# The output alone, or followed by what a flag asked for.
Results = Tensor | tuple[Tensor | None, ...]


def refuse(**requested: bool) -> None:
    """Raises if any of these arguments asks for something."""
    names = [name for name, asked in requested.items() if asked]
    if names:
        raise UnsupportedError(
            f"dualpath does not implement flash-attn's {', '.join(names)}; leave "
            f"{'it' if len(names) == 1 else 'them'} at the default"
        )


def bounds(window_size: Window) -> tuple[int | None, int | None]:
    """Versions 2 and 3 write an open side as a negative number."""
    left, right = (None if side is None or side < 0 else side for side in pair(window_size))
    return left, right


def pair(window_size: Window) -> Window:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right)")
    return window_size


def unstack(name: str, stacked: Tensor, axes: tuple[str, ...], count: int) -> tuple[Tensor, ...]:
    """Views of the operands in a tensor of shape `(*axes, count, heads, head size)`."""
    if stacked.ndim != len(axes) + 3 or stacked.shape[-3] != count:
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}; it must be "
            f"({', '.join(axes)}, {count}, heads, head size)"
        )
    return stacked.unbind(-3)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    return_lse: bool,
    page_table: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Each side is packed if it has a prefix, and dense if it has none. Keys may be paged."""
    _check_side("q", q, "cu_seqlens_q", cu_seqlens_q)
    if page_table is None:
        _check_side("k", k, "cu_seqlens_k", cu_seqlens_k)
        _check_side("v", v, "cu_seqlens_k", cu_seqlens_k)
    elif seqused_k is None and cu_seqlens_k is not None:
        seqused_k = cu_seqlens_k.diff()
    elif seqused_k is None:
        seqused_k = page_table.new_full(page_table.shape[:1], page_table.shape[-1] * k.shape[1])
    if q.dtype in FP8_DTYPES:
        one = torch.ones((), device=q.device)  # In flash-attn, a missing descale is 1.
        options |= {name: one for name in DESCALES if options.get(name) is None}
    if cu_seqlens_q is None and cu_seqlens_k is None and page_table is None:
        if seqused_q is not None and seqused_k is None:
            # Alone, dualpath would apply the queries' lengths to the keys too.
            seqused_k = torch.full_like(seqused_q, k.shape[1])
        result: Any = attention(
            q, k, v, seqlens_q=seqused_q, seqlens_k=seqused_k, return_lse=return_lse, **options
        )
        return result if return_lse else (result, None)

    dense_q = q.shape[:2] if cu_seqlens_q is None else None
    if cu_seqlens_q is None:
        cu_seqlens_q, q = _even_prefix(q), q.flatten(0, 1)
    if page_table is not None:
        cu_seqlens_k = None
    elif cu_seqlens_k is None:
        cu_seqlens_k, k, v = _even_prefix(k), k.flatten(0, 1), v.flatten(0, 1)
    result = varlen_attention(
        q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqlens_q=seqused_q,
        seqlens_k=seqused_k, rebase=False, return_lse=return_lse, page_table=page_table, **options,
    )  # fmt: skip
    out, lse = result if return_lse else (result, None)
    if dense_q is not None:
        out = out.unflatten(0, dense_q)
        lse = None if lse is None else lse.unflatten(1, dense_q).transpose(0, 1).contiguous()
    return out, lse


def _check_side(name: str, operand: Tensor, prefix_name: str, prefix: Tensor | None) -> None:
    if not isinstance(operand, Tensor):
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a tensor")
    if operand.ndim != (4 if prefix is None else 3):
        needed = (
            f"without {prefix_name} it must be (batch, tokens, heads, head size)"
            if prefix is None
            else f"with {prefix_name} it must be (tokens, heads, head size)"
        )
        raise ValueError(f"{name} has shape {tuple(operand.shape)}; {needed}")


def _even_prefix(dense: Tensor) -> Tensor:
    return torch.arange(dense.shape[0] + 1, device=dense.device) * dense.shape[1]
