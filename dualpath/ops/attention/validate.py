"""Checks attention's arguments, without reading any tensor's values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.ops import rng
from dualpath.ops.attention import validate_serving
from dualpath.ops.checks import (
    FLOATS,
    HALVES,
    INTEGERS,
    check_choice,
    check_fixed_dtype,
    check_shape,
    check_tensor,
    check_writable,
    integer,
    number,
    refuse_gradients,
)
from dualpath.specs.attention import (
    LSE_LAYOUTS,
    MAX_HEAD_DIM,
    MAX_ROWS,
    PACKED_ONLY,
    UNBOUNDED,
    AttentionCall,
)
from dualpath.specs.attention_backward import BackwardCall

_OPERAND_DTYPES = (*HALVES, *FP8_DTYPES)
_ALIGNMENTS = ("top_left", "bottom_right")
_AXES = ("tokens", "heads", "head size")
_FLAGS = tuple(name for name, hint in AttentionCall.__annotations__.items() if hint is bool)
_DEFAULTS = AttentionCall._field_defaults


def packed(call: AttentionCall) -> AttentionCall:
    _check_operands(call, _AXES, _AXES if call.page_table is None else ("pages", *_AXES))
    for name in ("max_seqlen_q", "max_seqlen_k"):
        hint = getattr(call, name)
        if hint is not None and not isinstance(hint, Tensor):
            integer(name, hint)
    if call.has_equal_queries and call.page_table is None:
        raise ValueError("the queries have no lengths; give cu_seqlens_q, seqlens_q or both")
    check_lengths(call, ("cu_seqlens_q", "cu_seqlens_k"), ("seqlens_q", "seqlens_k"), "q")
    return _with_options_checked(call._replace(max_seqlen_q=None, max_seqlen_k=None))


def dense(call: AttentionCall) -> AttentionCall:
    for name in PACKED_ONLY:
        if getattr(call, name) is not _DEFAULTS[name]:
            raise TypeError(f"attention takes no {name}; that is an option of varlen_attention")
    _check_operands(call, ("batch", *_AXES), ("batch", *_AXES))
    (batch, rows), (key_batch, key_rows) = call.q.shape[:2], call.k.shape[:2]
    if key_batch != batch:
        raise ValueError(f"k and v have batch size {key_batch}; it must equal q's, {batch}")
    check_lengths(call, (), ("seqlens_q", "seqlens_k"), "q")
    if call.seqlens_k is None and call.seqlens_q is not None and key_rows != rows:
        raise ValueError(
            f"seqlens_q alone applies to the keys too, but q has {rows} rows an entry and k has "
            f"{key_rows}; give seqlens_k as well"
        )
    return _with_options_checked(call)


def over_cache(call: AttentionCall) -> None:
    """Checks all but the keys' lengths and pages, for dense or packed queries over a cache."""
    _check_operands(call, ("batch", *_AXES) if call.dense else _AXES, ("pages", *_AXES))
    check_lengths(call, ("cu_seqlens_q",), (), "q")
    _with_options_checked(call)


def backward(
    call: BackwardCall, validate_forward: Callable[[AttentionCall], AttentionCall]
) -> BackwardCall:
    forward = validate_forward(call.forward)
    if forward.k.itemsize == 1 or forward.page_table is not None:
        raise TypeError("FP8 and paged attention have no backward pass")
    if forward.dropout and forward.rng_state is None:
        raise ValueError("rng_state is missing; with dropout, backward needs the forward pass's")
    for name, tensor in (("dout", call.dout), ("out", call.out)):
        check_tensor(name, tensor, (forward.q.dtype,), forward.device, "q")
        check_shape(name, tensor, forward.out_shape, "q's, with v's head size")
    for name in ("lse",) if call.dlse is None else ("lse", "dlse"):
        tensor = getattr(call, name)
        check_fixed_dtype(name, tensor, torch.float32, forward.device, "q")
        check_shape(name, tensor, forward.lse_shape, f"lse_layout is {forward.lse_layout!r}")
    return call._replace(forward=forward._replace(return_lse=False))


def lower(call: AttentionCall) -> AttentionCall:
    """Gives the keys the queries' lengths if they have none, and tensors the kernels' types."""
    if call.rng_state is not None:
        call = call._replace(rng_state=call.rng_state.contiguous())
    if call.key_ranges is not None and call.key_ranges.dtype == torch.int64:
        call = call._replace(key_ranges=call.key_ranges.clamp(0, MAX_ROWS).int())
    if call.cu_seqlens_k is None and call.seqlens_k is None:
        call = call._replace(cu_seqlens_k=call.cu_seqlens_q, seqlens_k=call.seqlens_q)
    for name in validate_serving.DESCALES:
        scales = getattr(call, name)
        if scales is not None and scales.dtype == torch.float8_e8m0fnu:
            call = call._replace(**{name: scales.view(torch.uint8)})
    return call


def with_rng_state(call: AttentionCall) -> AttentionCall:
    if not call.dropout or call.rng_state is not None:
        return call
    return call._replace(rng_state=rng.draw_state(call.device))


def _with_options_checked(call: AttentionCall) -> AttentionCall:
    call = call._replace(**{name: bool(getattr(call, name)) for name in _FLAGS})  # type: ignore[arg-type]
    if call.sinks is not None:
        check_tensor("sinks", call.sinks, FLOATS, call.device, "q")
        check_shape("sinks", call.sinks, (call.q.shape[-2],), "one logit per query head")
    if call.alibi_slopes is not None:
        _check_slopes(call, call.alibi_slopes)
    if call.key_ranges is not None:
        check_tensor("key_ranges", call.key_ranges, INTEGERS, call.device, "q")
        shape = (*call.q.shape[:-2], 2)
        check_shape("key_ranges", call.key_ranges, shape, "a start and an end for each query")
    if call.rng_state is not None:
        rng.check_state(call.rng_state, call.device, "q")
    validate_serving.check(call)
    if call.out is not None:
        _check_out(call, call.out)
    check_choice("align", call.align, _ALIGNMENTS)
    check_choice("lse_layout", call.lse_layout, LSE_LAYOUTS)
    positive = "be positive, or None or 0 for no cap"
    return call._replace(
        scale=None if call.scale is None else number("scale", call.scale),
        softcap=None if call.softcap is None else number("softcap", call.softcap, positive),
        window=_window(call.window, call.causal),
        dropout=_dropout(call),
    )


def _check_slopes(call: AttentionCall, slopes: Tensor) -> None:
    check_fixed_dtype("alibi_slopes", slopes, torch.float32, call.device, "q")
    per_sequence = call.batch, call.q.shape[-2]
    if slopes.shape != per_sequence[-slopes.ndim :]:
        raise ValueError(
            f"alibi_slopes has shape {tuple(slopes.shape)}; it must be {per_sequence[1:]} or "
            f"{per_sequence}: one per query head, or per sequence and query head"
        )
    if validate_serving.needs_gradient(slopes):
        raise ValueError("alibi_slopes requires grad, but it gets no gradient; detach it")


def _dropout(call: AttentionCall) -> float:
    dropout: float = number("dropout", call.dropout)
    if dropout == 0:
        return 0.0
    if not 0 < dropout <= 1:
        raise ValueError(f"dropout is {dropout}; it must be from 0 to 1")
    if call.k.itemsize == 1 or call.page_table is not None:
        raise ValueError(f"dropout is {dropout}, but FP8 and paged attention are not for training")
    return dropout


def _check_operands(call: AttentionCall, q_axes: tuple[str, ...], k_axes: tuple[str, ...]) -> None:
    q, k, v = call.q, call.k, call.v
    check_tensor("q", q, _OPERAND_DTYPES, None, "q")
    fp8_cache = q.itemsize == 2 and isinstance(k, Tensor) and k.dtype in FP8_DTYPES
    check_tensor("k", k, (k.dtype if fp8_cache else q.dtype,), q.device, "q")
    check_tensor("v", v, (k.dtype,), q.device, "k" if fp8_cache else "q")
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    for name, shape, axes in (
        ("q", q_shape, q_axes),
        ("k", k_shape, k_axes),
        ("v", v_shape, k_axes),
    ):
        if len(shape) != len(axes):
            raise ValueError(f"{name} has shape {tuple(shape)}; it must be ({', '.join(axes)})")
        if not 0 < shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head size {shape[-1]}; it must be 1 to {MAX_HEAD_DIM}")
        rows = shape[0] if len(shape) == 3 else shape[0] * shape[1]
        if rows > MAX_ROWS:
            raise ValueError(f"{name} has {rows} tokens; the most is {MAX_ROWS}")
    if k_shape[-1] != q_shape[-1]:
        raise ValueError(f"k has head size {k_shape[-1]}; it must equal q's, {q_shape[-1]}")
    if k_shape[:-1] != v_shape[:-1]:
        raise ValueError(
            f"v has shape {tuple(v_shape)}; all but its head size must match k's {tuple(k_shape)}"
        )
    if k_shape[-2] == 0 or q_shape[-2] % k_shape[-2]:
        raise ValueError(f"q has {q_shape[-2]} heads; that must be a multiple of k's {k_shape[-2]}")


def check_lengths(
    call: Any, prefixes: tuple[str, ...], lengths: tuple[str, ...], like: str
) -> None:
    """The named fields must agree on the batch size, with each other and with a dense `like`."""
    operand = getattr(call, like)
    batch, source = operand.shape[0] if operand.ndim == 4 else None, f"{like}'s shape"
    for name in (*prefixes, *lengths):
        tensor, extra = getattr(call, name), 1 if name in prefixes else 0
        if tensor is None:
            continue
        check_tensor(name, tensor, INTEGERS, operand.device, like)
        if tensor.ndim != 1 or (extra and tensor.shape[0] == 0):
            needed = "(B + 1,)" if extra else "(B,)"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {needed}")
        if batch is None:
            batch, source = tensor.shape[0] - extra, name
        elif tensor.shape[0] - extra != batch:
            raise ValueError(
                f"{name} has {tensor.shape[0]} entries; it must have {batch + extra}, because "
                f"{source} gives {batch} sequences"
            )


def _check_out(call: AttentionCall, out: Tensor) -> None:
    like = "q" if call.result_dtype == call.q.dtype else "out_dtype"
    check_tensor("out", out, (call.result_dtype,), call.device, like)
    check_shape("out", out, call.out_shape, "q's, with v's head size")
    check_writable("out", out)
    refuse_gradients(call, ("q", "k", "v", "sinks", "out"), "a call with out= records no gradient")


def _window(window: Any, causal: bool) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be a pair (left, right)")
    left, right = _bound("window[0]", window[0]), _bound("window[1]", window[1])
    # This also catches flash-attn's -1 for an open side, wherever that would hide every key.
    if left is not None and ((causal and left < 0) or (right is not None and left + right < 0)):
        raise ValueError(
            f"window is {(left, right)}, which holds no key{' under a causal mask' * causal}; use "
            "None for a side with no bound"
        )
    return left, right


def _bound(name: str, value: Any) -> int | None:
    if value is None:
        return None
    keys: int = integer(name, value)
    if keys <= -UNBOUNDED:
        raise ValueError(f"{name} is {keys}; it must be above -{UNBOUNDED}, or None for no bound")
    return keys if keys < UNBOUNDED else None
