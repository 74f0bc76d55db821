"""Attention over flash-attn's layouts: each side is dense or packed, and keys may be paged."""

from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.integrations._flash import arguments, forward_only, masks, rows
from dualpath.ops.attention.api import attention, varlen_attention
from dualpath.ops.attention.backward import attention_backward, varlen_attention_backward
from dualpath.ops.attention.validate_serving import DESCALES, needs_gradient
from dualpath.ops.checks import check_shape, check_tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    leftpad: Tensor | None = None,
    chunk: int = 0,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The keys' lengths count in the `leftpad` rows that come before a sequence's first key."""
    rows.check_side("q", q, "cu_seqlens_q", cu_seqlens_q)
    if page_table is None:
        rows.check_side("k", k, "cu_seqlens_k", cu_seqlens_k)
        rows.check_side("v", v, "cu_seqlens_k", cu_seqlens_k)
    elif seqused_k is None and cu_seqlens_k is not None:
        seqused_k = cu_seqlens_k.diff()
    elif seqused_k is None:
        seqused_k = page_table.new_full(page_table.shape[:1], page_table.shape[-1] * k.shape[1])
    slopes = options.get("alibi_slopes")
    if isinstance(slopes, Tensor) and slopes.requires_grad:  # flash-attn gives them no gradient.
        options["alibi_slopes"] = slopes.detach()
    is_fp8 = isinstance(k, Tensor) and k.dtype in FP8_DTYPES
    if is_fp8:
        options |= arguments.missing_descales(q, options)
    sources: list[Any] = []
    if (is_fp8 or page_table is not None) and torch.is_grad_enabled():
        optional = {name: options.get(name) for name in ("sinks", *DESCALES)}
        sources = [x for x in (q, k, v, *optional.values()) if needs_gradient(x)]
        if sources:
            q, k, v = q.detach(), k.detach(), v.detach()
            options |= {name: x.detach() for name, x in optional.items() if x is not None}

    is_dense = cu_seqlens_q is None and cu_seqlens_k is None and leftpad is None
    if page_table is None and cu_seqlens_k is None and not is_dense:
        page_table = _pages_instead_of_a_copy(q, k, v, options)
        if page_table is not None:
            seqused_k = rows.lengths(k, None, seqused_k)
    if leftpad is not None:
        rows.check_per_sequence("cache_leftpad", leftpad, q, cu_seqlens_q)
        if page_table is None:
            # The padding is left out of the sequences, so that it may hold anything.
            seqused_k = rows.lengths(k, cu_seqlens_k, seqused_k) - leftpad
            if cu_seqlens_k is None:
                cu_seqlens_k, k, v = rows.even_prefix(k), k.flatten(0, 1), v.flatten(0, 1)
            cu_seqlens_k, leftpad = cu_seqlens_k + torch.nn.functional.pad(leftpad, (0, 1)), None
    if leftpad is not None or chunk:
        keys = rows.lengths(k, cu_seqlens_k, seqused_k)
        options["key_ranges"] = masks.key_ranges(q, cu_seqlens_q, seqused_q, keys, leftpad, chunk)

    if is_dense and page_table is None:
        used_k = _dense_key_lengths(k, seqused_q, seqused_k)
        result = _pair(attention(q, k, v, seqlens_q=seqused_q, seqlens_k=used_k, **options))
    else:
        options["seqlens_q"], options["seqlens_k"] = seqused_q, seqused_k
        result = _attend_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, page_table, options)
    if sources:
        forward_only.tie(result, sources)
    return result


def differentiate(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    into: tuple[Tensor | None, Tensor | None, Tensor | None],
    dlse: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and any sinks. Those of the three go to their buffers, if given."""
    rows.check_side("q", q, "cu_seqlens_q", cu_seqlens_q)
    rows.check_side("k", k, "cu_seqlens_k", cu_seqlens_k)
    shapes = q.shape, k.shape, v.shape
    for name, buffer, shape in zip("qkv", into, shapes, strict=True):
        if buffer is not None:
            check_tensor(f"d{name}", buffer, (q.dtype,), q.device, "q")
            check_shape(f"d{name}", buffer, tuple(shape), f"that of {name}")
    if cu_seqlens_q is None and cu_seqlens_k is None:
        used_k = _dense_key_lengths(k, seqused_q, seqused_k)
        *found, dsinks = attention_backward(
            dout, q, k, v, out, lse, dlse=dlse, seqlens_q=seqused_q, seqlens_k=used_k, **options
        )
    else:
        if cu_seqlens_q is None:
            cu_seqlens_q = rows.even_prefix(q)
            dout, q, out = (x.flatten(0, 1) for x in (dout, q, out))
            lse = lse.transpose(0, 1).flatten(1)
            dlse = None if dlse is None else dlse.transpose(0, 1).flatten(1)
        if cu_seqlens_k is None:
            cu_seqlens_k, k, v = rows.even_prefix(k), k.flatten(0, 1), v.flatten(0, 1)
        *found, dsinks = varlen_attention_backward(
            dout, q, k, v, out, lse, dlse=dlse, cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k, seqlens_q=seqused_q, seqlens_k=seqused_k, rebase=False,
            **options,
        )  # fmt: skip
    gradients = [x.view(shape) for x, shape in zip(found, shapes, strict=True)]
    pairs = zip(gradients, into, strict=True)
    return *(x if buffer is None else buffer.copy_(x) for x, buffer in pairs), dsinks


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    page_table: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    if page_table is not None:
        cu_k = None
    elif cu_k is None:
        cu_k, k, v = rows.even_prefix(k), k.flatten(0, 1), v.flatten(0, 1)
    options.update(cu_seqlens_k=cu_k, page_table=page_table, rebase=False)
    if cu_q is not None:
        return _pair(varlen_attention(q, k, v, cu_seqlens_q=cu_q, **options))

    if "key_ranges" in options:
        options["key_ranges"] = options["key_ranges"].flatten(0, 1)
    out = options.get("out")
    if out is not None:
        check_shape("out", out, (*q.shape[:-1], v.shape[-1]), "q's, with v's head size")
        options["out"] = out.flatten(0, 1)
    if page_table is None or options["seqlens_q"] is not None:
        options["cu_seqlens_q"] = rows.even_prefix(q)
    elif page_table.shape[:1] != q.shape[:1]:
        check_shape("the page table", page_table, (len(q), *page_table.shape[1:]), "q's batch")
    packed, lse = _pair(varlen_attention(q.flatten(0, 1), k, v, **options))
    dense = packed.unflatten(0, q.shape[:2])
    if out is not None:
        dense = out if rows.packs_without_copy(out) else out.copy_(dense)
    return dense, lse if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def _pair(result: Any) -> tuple[Tensor, Tensor | None]:
    return result if isinstance(result, tuple) else (result, None)


def _dense_key_lengths(k: Tensor, used_q: Tensor | None, used_k: Tensor | None) -> Tensor | None:
    """Given alone, the queries' lengths would apply to the keys too."""
    return used_k if used_q is None else rows.lengths(k, None, used_k)


def _pages_instead_of_a_copy(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Tensor | None:
    """Dense keys are also pages, one for each sequence, but pages have no gradients."""
    if rows.packs_without_copy(k) and rows.packs_without_copy(v):
        return None
    if any(needs_gradient(x) for x in (q, k, v, options.get("sinks"))):
        return None
    return torch.arange(k.shape[0], dtype=torch.int32, device=k.device)[:, None]
