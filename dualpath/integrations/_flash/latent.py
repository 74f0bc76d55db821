"""`latent_attention` over flash-attn's layouts and masks, with no host read."""

from typing import Any

import torch
from torch import Tensor

from dualpath.integrations._flash import masks, rows
from dualpath.integrations._flash.arguments import Bounds
from dualpath.ops.checks import INTEGERS, check_shape, check_tensor
from dualpath.ops.latent_attention.api import latent_attention

# This bounds the memory of the page tables that list each query's keys.
_MOST_LISTED_KEYS = 1 << 24


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    used_q: Tensor | None,
    used_k: Tensor | None,
    *,
    scale: float,
    causal: bool,
    window: Bounds,
    return_lse: bool,
    page_table: Tensor | None = None,
    leftpad: Tensor | None = None,
    chunk: int = 0,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    if out is not None:
        check_tensor("out", out, (q.dtype,), q.device, "q")
        check_shape("out", out, tuple(qv.shape), "that of qv")
    batch = _check_sequences(q, k, cu_q, cu_k, used_k, page_table)
    most = k.shape[-3] * (1 if page_table is None else page_table.shape[1])  # Keys of a sequence.
    if page_table is not None and used_k is None and cu_k is None:
        used_k = page_table.new_full((batch,), most)
    elif page_table is not None:
        used_k, cu_k = rows.lengths(k, cu_k, used_k), None
    elif cu_k is None and (most == 0 or all(rows.packs_without_copy(x) for x in (k, v))):
        cu_k, k, v = rows.even_prefix(k), k.flatten(0, 1), v.flatten(0, 1)
    elif cu_k is None:  # Dense keys are also pages, one for each sequence.
        used_k = rows.lengths(k, None, used_k)
        page_table = torch.arange(batch, dtype=torch.int32, device=k.device)[:, None]

    operands = qv.flatten(0, -3), q.flatten(0, -3), v, k
    options: dict[str, Any] = dict(scale=scale, return_lse=return_lse)
    has_ranges = leftpad is not None or chunk or window not in ((None, None), (None, 0))
    written = False
    if has_ranges and q.numel() and k.numel() and batch and most:
        keys = rows.lengths(k, cu_k, used_k)
        window = window[0], 0 if causal else window[1]
        ranges = masks.visible_keys(q, cu_q, used_q, keys, leftpad, chunk, window)
        if chunk:
            most = min(most, chunk)
        if window[0] is not None and window[1] is not None:
            most = min(most, window[0] + window[1] + 1)
        packed, lse = _in_ranges(operands, ranges, max(most, 1), cu_k, page_table, options)
    else:
        has_spare_rows = cu_q is None and used_q is not None
        options["cu_seqlens_q"] = rows.even_prefix(q) if has_spare_rows else cu_q
        if out is not None and k.shape[-2] == 1 and (out.ndim == 3 or rows.packs_without_copy(out)):
            options["out"], written = out.flatten(0, -3), True
        packed, lse = _each_kv_head(
            *operands, seqlens_q=used_q, cu_seqlens_k=cu_k, seqlens_k=used_k, rebase=False,
            page_table=page_table, causal=causal or window[1] == 0, **options,
        )  # fmt: skip

    if lse is not None and cu_q is None:
        lse = lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    if out is None:
        return packed.view(qv.shape), lse
    return out if written else out.copy_(packed.view(qv.shape)), lse


def _check_sequences(
    q: Tensor,
    k: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    used_k: Tensor | None,
    page_table: Tensor | None,
) -> int:
    """Returns their number. These tensors are indexed here, before any op has checked them."""
    batch = rows.batch_size(q, cu_q)
    if used_k is not None:
        rows.check_per_sequence("seqused_k", used_k, q, cu_q)
    if cu_k is not None:
        check_tensor("cu_seqlens_k", cu_k, INTEGERS, q.device, "q")
        check_shape("cu_seqlens_k", cu_k, (batch + 1,), "q gives the number of sequences")
    if page_table is not None:
        check_tensor("page_table", page_table, INTEGERS, q.device, "q")
        shape = batch, page_table.shape[-1]
        check_shape("page_table", page_table, shape, "one row for each sequence")
    elif cu_k is None:
        check_shape("k", k, (batch, *k.shape[1:]), "q gives the number of sequences")
    return batch


def _each_kv_head(
    qv: Tensor, q: Tensor, v: Tensor, k: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    group, results = q.shape[1] // k.shape[-2], []
    for head in range(k.shape[-2]):
        heads = slice(head * group, (head + 1) * group)
        found = latent_attention(
            qv[:, heads], q[:, heads], v[..., head, :], k[..., head, :], **options
        )
        results.append(found if isinstance(found, tuple) else (found, None))
    return _joined(results, out_axis=1, lse_axis=0)


def _in_ranges(
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    ranges: tuple[Tensor, Tensor, Tensor],
    most_keys: int,
    cu_k: Tensor | None,
    page_table: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Makes each query a sequence, whose pages are the single keys that it sees."""
    (qv, q, v, k), (sequence, start, end) = operands, ranges
    page_size, results = k.shape[1], []
    v, k = v.flatten(0, -3)[:, None], k.flatten(0, -3)[:, None]
    offsets = torch.arange(most_keys, dtype=torch.int32, device=q.device)
    step = max(_MOST_LISTED_KEYS // most_keys, 1)
    for first in range(0, q.shape[0], step):
        part = slice(first, first + step)
        owner, keys = sequence[part, None], start[part, None] + offsets
        if page_table is not None:
            pages = page_table[owner, (keys // page_size).clamp(0, page_table.shape[1] - 1)]
            keys = pages * page_size + keys % page_size
        elif cu_k is not None:
            keys = cu_k[owner] + keys
        counts = (end[part] - start[part]).clamp(0, most_keys)
        results.append(
            _each_kv_head(qv[part], q[part], v, k, page_table=keys, seqlens_k=counts, **options)
        )
    return _joined(results, out_axis=0, lse_axis=1)


def _joined(
    results: list[tuple[Tensor, Any]], out_axis: int, lse_axis: int
) -> tuple[Tensor, Tensor | None]:
    if len(results) == 1:
        return results[0]
    outs, lses = [out for out, _ in results], [lse for _, lse in results]
    return torch.cat(outs, out_axis), None if lses[0] is None else torch.cat(lses, lse_axis)
