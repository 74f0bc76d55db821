"""Checks latent attention's arguments, without reading any tensor's values."""

from typing import Any

from torch import Tensor

from dualpath.ops.attention.validate import check_lengths
from dualpath.ops.checks import (
    HALVES,
    check_out_like,
    check_page_table,
    check_shape,
    check_tensor,
    number,
    refuse_gradients,
)
from dualpath.runtime.schema import SymbolicFloat
from dualpath.specs.attention import MAX_ROWS
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE, LatentCall

_LEAST_SCALE = 1e-30


def check(call: LatentCall) -> LatentCall:
    _check_operands(call)
    if call.cu_seqlens_k is None and call.seqlens_k is None:
        raise ValueError("the keys have no lengths; give cu_seqlens_k, seqlens_k or both")
    check_lengths(call, ("cu_seqlens_k", "cu_seqlens_q"), ("seqlens_k", "seqlens_q"), "q_latent")
    tokens = call.q_latent.shape[0]
    has_lengths = call.cu_seqlens_q is not None or call.seqlens_q is not None
    if not has_lengths and call.equal_queries * call.batch != tokens:
        raise ValueError(
            f"q_latent has {tokens} tokens, which {call.batch} sequences can't share equally; give "
            "cu_seqlens_q or seqlens_q"
        )
    if call.page_table is not None:
        _check_pages(call, call.page_table)
    if call.out is not None:
        check_out_like(call.out, "q_latent", call.q_latent)
    floats = "q_latent", "q_rope", "latent", "k_rope", "out"
    refuse_gradients(call, floats, "latent attention has no gradients")
    return call._replace(
        scale=checked_scale(call.scale),
        rebase=bool(call.rebase),
        causal=bool(call.causal),
        return_lse=bool(call.return_lse),
    )


def _check_operands(call: LatentCall) -> None:
    q_latent, q_rope, latent, k_rope = call.q_latent, call.q_rope, call.latent, call.k_rope
    check_tensor("q_latent", q_latent, HALVES, None, "q_latent")
    for name, x in (("q_rope", q_rope), ("latent", latent), ("k_rope", k_rope)):
        check_tensor(name, x, (q_latent.dtype,), q_latent.device, "q_latent")
    for name, x, largest in (("q_latent", q_latent, LATENT_SIZE), ("q_rope", q_rope, ROPE_SIZE)):
        if x.ndim != 3 or not 0 < x.shape[2] <= largest:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; it must be (tokens, heads, 1 to {largest})"
            )
    (tokens, heads, size), rope_size = q_latent.shape, q_rope.shape[2]
    check_shape("q_rope", q_rope, (tokens, heads, rope_size), "it has q_latent's tokens and heads")
    axes = ["tokens"] if call.page_table is None else ["pages", "page size"]
    if latent.ndim != len(axes) + 1 or latent.shape[-1] != size:
        raise ValueError(
            f"latent has shape {tuple(latent.shape)}; {'with' if axes[1:] else 'without'} "
            f"page_table it must be ({', '.join(axes)}, {size}), with q_latent's size"
        )
    check_shape("k_rope", k_rope, (*latent.shape[:-1], rope_size), "latent's, with q_rope's size")
    if tokens * heads > MAX_ROWS:
        raise ValueError(f"q_latent has {tokens * heads} tokens x heads; the most is {MAX_ROWS}")
    if latent.shape[0] > MAX_ROWS:
        raise ValueError(f"latent has {latent.shape[0]} {axes[0]}; the most is {MAX_ROWS}")


def _check_pages(call: LatentCall, table: Tensor) -> None:
    if call.seqlens_k is None or call.cu_seqlens_k is not None:
        raise ValueError("with page_table, give the keys' lengths as seqlens_k, not cu_seqlens_k")
    check_page_table(table, call.batch, call.device, "q_latent")
    if call.latent.shape[1] == 0:
        raise ValueError("latent has 0 tokens a page; it must have at least 1")
    if call.key_rows > MAX_ROWS:
        raise ValueError(
            f"page_table has room for {call.key_rows} keys a sequence; the most is {MAX_ROWS}"
        )


def checked_scale(given: Any) -> Any:
    scale = number("scale", given)
    if not isinstance(scale, SymbolicFloat) and scale < _LEAST_SCALE:
        raise ValueError(f"scale is {scale}; it must be at least {_LEAST_SCALE}")
    return scale
