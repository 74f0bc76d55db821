"""The attention function that transformers' layers call."""

from typing import Any

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.integrations._transformers_mask import Mask, Rows, prefix_of
from dualpath.ops.attention.api import attention, varlen_attention

# Layers pass on every keyword of the model's forward, so only those known to matter are refused.
_NOT_SUPPORTED = ("position_bias", "head_mask", "sinks", "indices", "block_indices")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `(B, H, S, D)` operands, and returns `(B, S, H, D)` and no attention weights."""
    _refuse(dropout, others)
    q, k, v = _operands(query, key, value)
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = Mask(causal, _window(sliding_window), k.shape[1])
    else:
        mask = _checked(attention_mask, k)
    options: dict[str, Any] = dict(
        causal=mask.causal, window=mask.window, scale=scaling, softcap=softcap, sinks=s_aux,
        deterministic=bool(deterministic),
    )  # fmt: skip

    if mask.keys is not None:
        if cu_seq_lens_q is not None:
            raise UnsupportedError(
                "cu_seq_lens_q was given beside an attention_mask or a static cache; a "
                "padding-free batch must have neither"
            )
        return _padded(q, k, v, mask.queries, mask.keys, options), None
    if cu_seq_lens_q is None:
        cu_seq_lens_q, cu_seq_lens_k = _boundaries(mask, position_ids, q), None
    if cu_seq_lens_q is None:
        return attention(q, k, v, **options), None
    out = varlen_attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_q=cu_seq_lens_q.to(q.device),
        cu_seqlens_k=None if cu_seq_lens_k is None else cu_seq_lens_k.to(q.device), rebase=False,
        **options,
    )  # fmt: skip
    return out.unflatten(0, q.shape[:2]), None


def _refuse(dropout: float, others: dict[str, Any]) -> None:
    if dropout:
        raise UnsupportedError(
            f"attention dropout is {dropout}, but dualpath does not implement dropout; set it to 0 "
            "in the model's configuration"
        )
    if others.get("output_attentions"):
        raise UnsupportedError('output_attentions needs attn_implementation="eager"')
    for name in _NOT_SUPPORTED:
        if others.get(name) is not None:
            raise UnsupportedError(f"this model's attention uses {name}, which dualpath does not")


def _operands(*tensors: Tensor) -> list[Tensor]:
    device_type = tensors[0].device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        # Rotary embeddings and norms leave q and k in FP32, and count on a matmul to cast them.
        tensors = tuple(x.to(torch.get_autocast_dtype(device_type)) for x in tensors)
    if tensors[0].dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(
            f"the model's queries are {tensors[0].dtype}; load it with dtype=torch.bfloat16 or "
            "torch.float16, or run it under torch.autocast"
        )
    return [x.transpose(1, 2) for x in tensors]


def _window(sliding_window: int | tuple[int, int] | None) -> tuple[int | None, int | None]:
    if sliding_window is None:
        return None, None
    if isinstance(sliding_window, tuple):
        left, right = sliding_window
        return None if left < 0 else left, None if right < 0 else right
    return sliding_window - 1, sliding_window - 1  # The window counts the query's own token.


def _checked(mask: Any, k: Tensor) -> Mask:
    if not isinstance(mask, Mask):
        raise UnsupportedError(
            "attention_mask reached the layers ready-made, but dualpath takes no arbitrary masks; "
            "give a (batch, tokens) padding mask or position_ids, or use another implementation"
        )
    if mask.key_slots != k.shape[1]:
        raise ValueError(f"the mask covers {mask.key_slots} keys, but the layer has {k.shape[1]}")
    return mask


def _boundaries(mask: Mask, position_ids: Tensor | None, q: Tensor) -> Tensor | None:
    if mask.cu_seqlens is not None:
        return mask.cu_seqlens
    # transformers keeps packing out of the mask if there is a cache, even the empty one that
    # models make by default.
    batch, tokens = q.shape[:2]
    if position_ids is None or position_ids.ndim != 2 or not mask.causal:
        return None
    if tokens == 1 or tokens != mask.key_slots or tokens != position_ids.shape[1]:
        return None
    return prefix_of((position_ids.diff() == 1).expand(batch, -1))


def _padded(
    q: Tensor, k: Tensor, v: Tensor, queries: Rows | None, keys: Rows, options: dict[str, Any]
) -> Tensor:
    """The host doesn't know where the padding is, so real tokens always move to the front."""
    k, v = _reorder(k, keys.order), _reorder(v, keys.order)
    if queries is None:
        out: Tensor = attention(q, k, v, seqlens_k=keys.lengths, **options)
        return out
    q = _reorder(q, queries.order)
    out = attention(q, k, v, seqlens_q=queries.lengths, seqlens_k=keys.lengths, **options)
    return _reorder(out, queries.places)


def _reorder(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.gather(1, order[:, :, None, None].expand_as(x))
