"""The attention function that transformers' layers call."""

from typing import Any

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.integrations._transformers import fallback, loading, packing, paged
from dualpath.integrations._transformers.keys import Keys, Window, is_readable, visible
from dualpath.integrations._transformers.mask import Mask
from dualpath.ops.attention.api import DENSE, varlen_attention
from dualpath.ops.checks import HALVES
from dualpath.runtime import frontend
from dualpath.specs.attention import AttentionCall

# A configuration with one of these describes an image or audio tower, whatever its vocabulary.
_NOT_TEXT = ("patch_size", "num_mel_bins", "conv_dim")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Any = None,
    deterministic: bool | None = None,
    # Layers pass on every keyword of the model's forward. These are the others that matter.
    use_cache: bool | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    output_attentions: bool | None = None,
    head_mask: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `(B, H, S, D)` operands, and returns `(B, S, H, D)` and no attention weights."""
    if output_attentions:
        raise UnsupportedError('output_attentions needs attn_implementation="eager"')
    if head_mask is not None or indices is not None or block_indices is not None:
        name = "head_mask" if head_mask is not None else "indices of sparse keys"
        raise UnsupportedError(f"this model's attention uses {name}, which dualpath does not")
    if not (value.dtype in HALVES and query.dtype is key.dtype is value.dtype):
        query, key, value = _in_one_dtype(query, key, value)

    keys: Keys | str
    if type(attention_mask) is Mask:
        keys = _keys_of(attention_mask, module, query, key, position_ids, cu_seq_lens_q,
                        cu_seq_lens_k, use_cache)  # fmt: skip
    elif attention_mask is not None:
        keys = "its mask is a tensor, which may hold anything"
    elif "write_index" in others:  # This is `generate_batch`.
        window = _window(sliding_window or getattr(module, "sliding_window", None) or None)
        if others.get("block_table") is not None and position_bias is None and sinks is None:
            options = dict(window=window, scale=scaling, softcap=softcap, sinks=s_aux)
            prefixes = cu_seq_lens_q, cu_seq_lens_k
            return paged.decode(module, query, key, value, *prefixes, others, options), None
        key, value, cu_seq_lens_k = paged.gathered(module, key, value, cu_seq_lens_k, others)
        keys = Keys(True, window, cu_seqlens_q=cu_seq_lens_q, cu_seqlens_k=cu_seq_lens_k)
    else:
        causal = is_causal
        if causal is None:
            causal = getattr(module, "is_causal", True)
            causal = causal and not loading.is_for_eager_only(type(module).__module__)
        if not causal and sliding_window and loading.masks_its_window(type(module).__module__):
            sliding_window = None
        keys = Keys(bool(causal), _window(sliding_window))
        if cu_seq_lens_q is not None and (causal or _is_meant_for(module, query, key)):
            keys = keys.changed(cu_seqlens_q=cu_seq_lens_q, cu_seqlens_k=cu_seq_lens_k)
            keys = keys.to(query.device)

    lacking: str | None
    if position_bias is not None:
        lacking = "it adds a position bias"
    elif sinks is not None:
        lacking = "it has a sink for each query"
    elif isinstance(keys, str):
        lacking = keys
    elif (lacking := fallback.obstacle(query, value)) is None:
        is_exact = bool(deterministic)
        return _run(query, key, value, keys, dropout, scaling, softcap, s_aux, is_exact), None

    fallback.report("an attention layer", "sdpa", lacking)
    sinks = s_aux if sinks is None else sinks
    is_bare = position_bias is None and sinks is None and not softcap
    mask, causal = _dense(attention_mask, keys, query, key, is_bare)
    out = fallback.attend(
        query, key, value, mask, position_bias, is_causal=causal, dropout=dropout, scale=scaling,
        softcap=softcap, sinks=sinks,
    )  # fmt: skip
    return out, None


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Keys,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    deterministic: bool,
) -> Tensor:
    if keys.cu_seqlens_q is not None:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = varlen_attention(
            q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_q=keys.cu_seqlens_q,
            cu_seqlens_k=keys.cu_seqlens_k, rebase=False, causal=keys.causal, window=keys.window,
            dropout=dropout, scale=scale, softcap=softcap, sinks=sinks, deterministic=deterministic,
        )  # fmt: skip
        return out.unflatten(0, q.shape[:2])
    if keys.order is not None:
        k, v = (x.gather(2, keys.order[:, None, :, None].expand_as(x)) for x in (k, v))
    call = AttentionCall(
        q, k, v, seqlens_k=keys.lengths, key_ranges=keys.ranges, causal=keys.causal,
        window=keys.window, dropout=dropout, scale=scale, softcap=softcap, sinks=sinks,
        deterministic=deterministic,
    )  # fmt: skip
    return _attend_dense(call).out


def _tokens_first(call: AttentionCall) -> AttentionCall:
    q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    return call._replace(q=q, k=k, v=v)


# Making the three views would take a quarter of a decoding step's time in this module.
_attend_dense = frontend.on_views(DENSE, _tokens_first)


def _in_one_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotary embeddings and norms may leave q and k in FP32, and count on a matmul to cast them."""
    device_type, dtype = value.device.type, value.dtype
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _window(sliding_window: int | tuple[int, int] | None) -> Window:
    if sliding_window is None:
        return None, None
    if isinstance(sliding_window, (tuple, list)):
        left, right = sliding_window
        return None if left < 0 else left, None if right < 0 else right
    return sliding_window - 1, sliding_window - 1  # The window counts the query's own token.


def _keys_of(
    mask: Mask,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    positions: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    use_cache: bool | None,
) -> Keys | str:
    """The mask's keys, within the sequences that only the layer is told of."""
    keys, (batch, _, tokens, slots) = mask.keys, mask.shape
    if slots != key.shape[-2] or tokens != query.shape[-2] or batch != query.shape[0]:
        return _broadcast(mask, query, key)
    if isinstance(keys, str) or (cu_q is None and tokens == 1):
        return keys
    source = positions if cu_q is None else cu_q
    if source is None:
        return keys
    if mask.packed is not None and mask.packed[0] is source:
        return mask.packed[1]
    is_decoder = keys.causal or getattr(module, "is_causal", False)
    if cu_q is not None:
        if not (_counts_text(module) if is_decoder else _is_meant_for(module, query, key)):
            return keys
        keys = _within_prefix(keys, cu_q.to(query.device), cu_k, batch, tokens, slots)
    elif is_decoder and tokens == slots and keys.cu_seqlens_q is None and _fit(source, mask):
        if loading.passes_temporal_positions(type(module).__module__):
            return keys
        # transformers leaves packing out of the mask if there is padding, or a cache, even the
        # empty one that models make by default. With neither, it has read the positions.
        may_read, (seen, copy) = mask.was_read or use_cache is False, mask.positions
        keys = packing.by_positions(keys, source, batch, may_read, copy if seen is source else None)
    mask.packed = source, keys
    return keys


def _broadcast(mask: Mask, query: Tensor, key: Tensor) -> Keys | str:
    """Some models make a mask for one query, and use it for all."""
    keys, (_, _, tokens, slots) = mask.keys, mask.shape
    if isinstance(keys, str):
        return keys
    if tokens > 1 or slots != key.shape[-2] or keys.causal or keys.window != (None, None):
        return "its mask was made for another shape"
    if keys.ranges is None:
        return keys
    return keys.changed(ranges=keys.ranges.expand(len(query), query.shape[-2], 2))


def _fit(positions: Tensor, mask: Mask) -> bool:
    batch, _, tokens, _ = mask.shape
    return positions.ndim == 2 and positions.shape[1] == tokens and len(positions) in (1, batch)


def _within_prefix(
    keys: Keys, cu_q: Tensor, cu_k: Tensor | None, batch: int, tokens: int, slots: int
) -> Keys:
    if keys.ranges is None and keys.lengths is None:
        return keys.changed(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k).to(cu_q.device)
    is_padded = keys.real is not None and is_readable(keys.real) and not keys.real.all()
    if is_padded or tokens != slots:
        raise UnsupportedError(
            "cu_seq_lens_q was given beside padding or a static cache; a padding-free batch must "
            "have neither"
        )
    return packing.by_prefix(keys, cu_q, batch, tokens)


def _counts_text(module: torch.nn.Module) -> bool:
    """BLT hands the boundaries of its bytes to a decoder of patches too."""
    return getattr(getattr(module, "config", None), "model_type", "") != "blt_global_transformer"


def _is_meant_for(module: torch.nn.Module, query: Tensor, key: Tensor) -> bool:
    """Whether `cu_seq_lens_q` describes this bidirectional layer's tokens.

    A model hands the text's boundaries to all of its layers, its towers' too.
    """
    config = getattr(module, "config", None)
    if config is None or loading.packs_its_own_tokens(type(module).__module__):
        return True
    is_text = hasattr(config, "vocab_size") and not any(hasattr(config, x) for x in _NOT_TEXT)
    return is_text and query.shape[-2] == key.shape[-2]


def _dense(
    given: Mask | Tensor | None, keys: Keys | str, query: Tensor, key: Tensor, is_bare: bool
) -> tuple[Tensor | None, bool]:
    """A mask for the fallback, or else whether sdpa's causal flag says it all."""
    if isinstance(keys, str):
        return given.dense() if isinstance(given, Mask) else given, False
    tokens, slots = query.shape[-2], key.shape[-2]
    if keys.window == (None, None) and not any(isinstance(x, Tensor) for x in keys):
        if not keys.causal or tokens == 1:
            return None, False
        if is_bare and tokens == slots:
            return None, True
    return visible(keys, query.shape[0], tokens, slots, query.device), False
