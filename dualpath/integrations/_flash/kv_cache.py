"""`flash_attn_with_kvcache` of versions 2 and 3. It copies no cache, and makes no host read."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.integrations._flash import absorbed, arguments, kv_cache_checks
from dualpath.integrations._flash.attend import attend
from dualpath.ops.rotary.api import append_kv


class NewTokens(NamedTuple):
    """What to append. `positions` are those of each sequence's first new token."""

    k: Tensor | None
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    cu_seqlens: Tensor | None = None
    positions: Tensor | None = None


def append_and_attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    new: NewTokens,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    table: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    *,
    qv: Tensor | None = None,
    num_splits: int = 0,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    invariant_by = "num_splits" if num_splits > 0 else None
    lengths = cache_seqlens if isinstance(cache_seqlens, Tensor) else None
    step = kv_cache_checks.Step(
        q, k_cache, v_cache, new.k, new.v, new.cos, new.sin, new.cu_seqlens, lengths,
        cache_seqlens is not None, cache_batch_idx, table, cu_seqlens_q, qv, invariant_by,
        **options,
    )  # fmt: skip
    with torch.set_grad_enabled(False):
        batch = kv_cache_checks.check(step)
        if cache_batch_idx is not None:
            table = _table_of(cache_batch_idx, table)
        elif table is None and k_cache.shape[0] > batch:  # A cache may have spare entries.
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        if lengths is None and cache_seqlens is not None:
            length = cast(int, cache_seqlens)
            lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
        if new.k is not None and new.v is not None:
            descales = {}
            if k_cache.dtype != q.dtype:
                options |= arguments.missing_descales(q, options)
                descales = {name: options[name] for name in ("k_descale", "v_descale")}
            # Without a mask, flash-attn puts every query at the first new position.
            masked = step.causal or step.window != (None, None) or step.chunk
            q, lengths = _append(
                q, k_cache, v_cache, new.k, new.v, new, cu_seqlens_q, bool(masked),
                seqlens=lengths, page_table=table, **descales,
            )  # fmt: skip
        options["page_table"] = table
        if qv is None and invariant_by is None:  # Each layer of keywords costs a microsecond.
            return attend(q, k_cache, v_cache, cu_seqlens_q, None, None, lengths, **options)
        return absorbed.attend(
            q, k_cache, v_cache, cu_seqlens_q, seqused_k=lengths, qv=qv, invariant_by=invariant_by,
            **options,
        )  # fmt: skip


def _table_of(entries: Tensor, table: Tensor | None) -> Tensor:
    """A dense cache is a paged one, with one page for each sequence."""
    if table is None:
        return entries[:, None]
    # An index outside the table would end the CUDA context. It gets pages that don't exist.
    inside = entries.clamp(0, table.shape[0] - 1)
    return table[inside].where((inside == entries)[:, None], -1)


def _append(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    new: NewTokens,
    cu_seqlens_q: Tensor | None,
    advance_q: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The rotated queries, and the lengths with the new tokens counted in."""
    is_fp8 = q.dtype in FP8_DTYPES
    if is_fp8:  # New tokens come quantized, and BF16 holds their values exactly.
        k, v = k.bfloat16(), v.bfloat16()
        options |= dict.fromkeys(("k_descale", "v_descale"), torch.ones((), device=q.device))
    if new.cos is not None and new.sin is not None:
        cos, sin = (x.bfloat16() if x.dtype in FP8_DTYPES else x for x in (new.cos, new.sin))
        options |= dict(
            cos=cos, sin=sin, positions=new.positions, interleaved=new.interleaved,
            q=q.bfloat16() if is_fp8 else q, cu_seqlens_q=cu_seqlens_q, advance_q=advance_q,
        )  # fmt: skip
    rotated, lengths = append_kv(k_cache, v_cache, k, v, cu_seqlens=new.cu_seqlens, **options)
    if rotated is not None and is_fp8:
        largest = torch.finfo(q.dtype).max
        rotated = rotated.clamp_(-largest, largest).to(q.dtype)
    return q if rotated is None else rotated, lengths
