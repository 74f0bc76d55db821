"""Checks the arguments of `flash_attn_with_kvcache`, so that a refused call changes nothing.

`append_kv` checks its own before it writes. Those of the attention that follows are checked here.
"""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.integrations._flash import absorbed, arguments, masks, rows
from dualpath.ops.attention import validate
from dualpath.ops.checks import HALVES, check_tensor
from dualpath.ops.latent_attention.validate import checked_scale
from dualpath.runtime import plans, torch_private
from dualpath.runtime.schema import Schema
from dualpath.specs.attention import AttentionCall
from dualpath.specs.fields import Runtime

_DTYPES = (*HALVES, *FP8_DTYPES)


class Step(NamedTuple):
    """The fields from `leftpad` on are the options of `absorbed.attend`."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    cu_seqlens_k_new: Tensor | None
    cache_seqlens: Tensor | None
    has_lengths: bool  # They may be one integer, which `cache_seqlens` doesn't hold.
    cache_batch_idx: Tensor | None
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None
    qv: Tensor | None
    invariant_by: str | None
    leftpad: Tensor | None = None
    chunk: int = 0
    scale: Annotated[float | None, Runtime] = None
    causal: bool = False
    window: arguments.Bounds = (None, None)
    softcap: Annotated[float | None, Runtime] = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    return_lse: bool = False
    out: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


_ATTENTION_OPTIONS = tuple(name for name in Step._field_defaults if name in AttentionCall._fields)


class _Subject:
    name, schema = "flash_attn_with_kvcache", Schema(Step)


_SUBJECT = _Subject()


def check(step: Step) -> int:
    """Returns the batch size. To save host time, a warm call runs only a plan's guards."""
    if torch.compiler.is_compiling() or torch_private.is_watching():
        return _check(_SUBJECT, step)
    return plans.run(_check, _SUBJECT, step)


def _check(_: _Subject, step: Step) -> int:
    _check_operands(step)
    for name in ("cache_batch_idx", "cache_seqlens"):
        if (values := getattr(step, name)) is not None:
            rows.check_per_sequence(name, values, step.q, step.cu_seqlens_q)
    if step.k is not None:
        _check_attention(step)
    return rows.batch_size(step.q, step.cu_seqlens_q)


def _check_operands(step: Step) -> None:
    q = step.q
    rows.check_side("q", q, "cu_seqlens_q", step.cu_seqlens_q)
    check_tensor("q", q, _DTYPES, None, "q")
    dtypes, device = (q.dtype,), q.device
    for name, cache in (("k_cache", step.k_cache), ("v_cache", step.v_cache)):
        is_narrower = q.itemsize == 2 and isinstance(cache, Tensor) and cache.dtype in FP8_DTYPES
        check_tensor(name, cache, FP8_DTYPES if is_narrower else dtypes, device, "q")
        if cache.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(cache.shape)}; it must have four axes")
    if (step.k is None) != (step.v is None) or (step.k is not None and not step.has_lengths):
        raise ValueError("to add to the caches, give all of k, v and cache_seqlens")
    if (step.cos is None) != (step.sin is None) or (step.cos is not None and step.k is None):
        raise ValueError("for rotary embeddings, give all of rotary_cos, rotary_sin, k and v")
    for name, tokens in (("k", step.k), ("v", step.v)):
        if tokens is not None:
            rows.check_side(name, tokens, "cu_seqlens_k_new", step.cu_seqlens_k_new)
            check_tensor(name, tokens, dtypes, device, "q")


def _check_attention(step: Step) -> None:
    q, k, v, cu_seqlens_q = step.q, step.k_cache, step.v_cache, step.cu_seqlens_q
    options: dict[str, Any] = {name: getattr(step, name) for name in _ATTENTION_OPTIONS}
    masks.check_chunk(step.chunk)
    if step.leftpad is not None:
        rows.check_per_sequence("cache_leftpad", step.leftpad, q, cu_seqlens_q)
    if step.qv is not None:
        paging = {
            "page_table": step.cache_batch_idx if step.page_table is None else step.page_table
        }
        given = step.qv, cu_seqlens_q, None, step.invariant_by, options | paging
        if not absorbed.check(q, k, v, *given) and step.scale is not None:
            checked_scale(step.scale)
        q, k = step.qv, v  # `absorbed.check` has dealt with the other halves.
    elif k.dtype in FP8_DTYPES:
        options |= arguments.missing_descales(q, options)
    validate.over_cache(AttentionCall(q, k, v, cu_seqlens_q, **options))
