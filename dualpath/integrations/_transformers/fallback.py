"""For a layer that needs what dualpath lacks: the warning, and attention in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from dualpath.errors import FallbackWarning, UnsupportedError
from dualpath.ops.checks import HALVES
from dualpath.runtime import notices, settings
from dualpath.specs.attention import MAX_HEAD_DIM


def obstacle(query: Tensor, value: Tensor) -> str | None:
    """Why the kernels can't take these operands of attention, or None if they can."""
    if value.dtype not in HALVES:
        return (
            f"it computes in {value.dtype}; load the model with dtype=torch.bfloat16 or "
            "torch.float16, or run it under torch.autocast"
        )
    if query.shape[-1] > MAX_HEAD_DIM or value.shape[-1] > MAX_HEAD_DIM:
        return f"its heads are larger than {MAX_HEAD_DIM}"
    return None


@torch.compiler.assume_constant_result  # It then runs while a graph is traced.
def report(subject: str, substitute: str, reason: str) -> None:
    action = settings.on_fallback()
    if action == "error":
        raise UnsupportedError(
            f"{subject} can't run on dualpath, and DUALPATH_ON_FALLBACK is error: {reason}"
        )
    if action == "warn":
        notices.warn_once(
            f"{subject} falls back to {substitute} (DUALPATH_ON_FALLBACK=ignore hides this): "
            f"{reason}",
            FallbackWarning,
        )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    is_causal: bool,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Takes `(B, H, S, D)` operands, and returns `(B, S, H, D)`. `is_causal` excludes the rest."""
    query, key = query.to(value.dtype), key.to(value.dtype)
    if query.shape[-3] != key.shape[-3]:  # With a mask, only sdpa's slowest backend groups heads.
        group = query.shape[-3] // key.shape[-3]
        key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    if mask is not None and not mask.is_floating_point():
        mask = mask.bool()
    if not softcap and sinks is None:
        if bias is not None:
            mask = _masked(bias, mask)
        if mask is not None and mask.is_floating_point():
            mask = mask.to(query.dtype).clamp(min=torch.finfo(query.dtype).min)
        out = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=scale
        )
        return out.transpose(-3, -2).contiguous()

    # sdpa has neither a softcap nor sinks.
    logits = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logits = _masked(logits if bias is None else logits + bias, mask)
    if sinks is not None:
        sinks = sinks.view(-1, 1, 1) if sinks.ndim == 1 else sinks
        logits = torch.cat([logits, sinks.float().expand(*logits.shape[:-1], 1)], -1)
    probabilities = logits.softmax(-1)[..., : key.shape[-2]].to(value.dtype)
    return (functional.dropout(probabilities, dropout) @ value).transpose(-3, -2).contiguous()


def _masked(logits: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return logits
    if mask.is_floating_point():
        return logits + mask
    return torch.where(mask, logits, torch.finfo(logits.dtype).min)
