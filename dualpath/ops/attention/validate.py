"""Turns attention's public arguments into a validated call, and back. Reads no tensor's values."""

from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.ops.attention import validate_serving as attention_serving
from dualpath.ops.checks import check_shape, check_tensor, integer, number
from dualpath.ops.tensors import overlaps_itself
from dualpath.specs.attention import LSE_LAYOUTS, MAX_HEAD_DIM, MAX_ROWS, UNBOUNDED, AttentionCall
from dualpath.specs.attention_backward import BackwardCall

_OPERAND_DTYPES = (torch.bfloat16, torch.float16, *FP8_DTYPES)
_LENGTH_DTYPES = (torch.int32, torch.int64)
_SINK_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ALIGNMENTS = ("top_left", "bottom_right")
_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k")

Given = dict[str, Any]


def prepare_packed(given: Given) -> AttentionCall:
    axes, paged = ("tokens", "heads", "head size"), given["page_table"] is not None
    device, q_shape, v_shape = _check_operands(given, axes, ("pages", *axes) if paged else axes)
    for name in ("max_seqlen_q", "max_seqlen_k"):
        if given[name] is not None and not isinstance(given[name], (int, Tensor)):
            integer(name, given[name])
    cu_q, cu_k, seqlens_q, seqlens_k = [given[name] for name in _LENGTHS]
    if cu_q is None and seqlens_q is None:
        raise ValueError("the queries have no lengths; give cu_seqlens_q, seqlens_q or both")
    batch = check_lengths(given, _LENGTHS, device, None, "q")
    if cu_k is None and seqlens_k is None:
        cu_k, seqlens_k = cu_q, seqlens_q
    lengths = (cu_q, cu_k, seqlens_q, seqlens_k)
    return _call(given, lengths, batch, bool(given["rebase"]), device, q_shape, v_shape)


def prepare_dense(given: Given) -> AttentionCall:
    given["page_table"], axes = None, ("batch", "tokens", "heads", "head size")
    device, q_shape, v_shape = _check_operands(given, axes, axes)
    batch = q_shape[0]
    if v_shape[0] != batch:
        raise ValueError(f"k and v have batch size {v_shape[0]}; it must equal q's, {batch}")
    check_lengths(given, _LENGTHS[2:], device, (batch, "q's shape"), "q")
    seqlens_q, seqlens_k = given["seqlens_q"], given["seqlens_k"]
    if seqlens_k is None and seqlens_q is not None:
        if v_shape[1] != q_shape[1]:
            raise ValueError(
                f"seqlens_q alone applies to the keys too, but q has {q_shape[1]} rows an entry "
                f"and k has {v_shape[1]}; give seqlens_k as well"
            )
        seqlens_k = seqlens_q
    return _call(given, (None, None, seqlens_q, seqlens_k), batch, True, device, q_shape, v_shape)


def prepare_backward(given: Given, dense: bool) -> BackwardCall:
    unused = dict.fromkeys(("out", "max_seqlen_q", "max_seqlen_k")) | attention_serving.DEFAULTS
    forward = (prepare_dense if dense else prepare_packed)(given | unused | {"return_lse": True})
    out_shape, lse_shape = forward.out_shape, forward.lse_shape
    for name in ("dout", "out"):
        check_tensor(name, given[name], (forward.q.dtype,), forward.q.device, "q")
        check_shape(name, given[name], out_shape, "q's, with v's head size")
    for name in ("lse",) if given["dlse"] is None else ("lse", "dlse"):
        check_tensor(name, given[name], (torch.float32,), forward.q.device, "the forward's LSE")
        check_shape(name, given[name], lse_shape, f"lse_layout is {given['lse_layout']!r}")
    results = (given[name] for name in ("dout", "out", "lse", "dlse"))
    return BackwardCall._make((*results, forward, forward.deterministic))


def public_backward(call: BackwardCall) -> Given:
    given = public(call.forward) | call._asdict()
    del given["forward"], given["return_lse"]
    return {name: value for name, value in given.items() if value is not None}


def public(call: AttentionCall) -> Given:
    """Public arguments that give `call`, without those that are None."""
    given = {name: getattr(call, name) for name in ("q", "k", "v", *_LENGTHS, "sinks", "out")}
    given |= {
        "rebase": None if call.dense else call.rebase,
        "align": _ALIGNMENTS[call.bottom_right],
        "window": tuple(None if side == UNBOUNDED else side for side in (call.left, call.right)),
        "scale": call.scale,
        "softcap": call.softcap or None,
        "return_lse": call.return_lse,
        "lse_layout": LSE_LAYOUTS[call.lse_token_major],
        "deterministic": call.deterministic,
    }
    given |= call.serving._asdict() if call.serving else {}
    return {name: value for name, value in given.items() if value is not None}


def _call(
    given: Given,
    lengths: tuple[Tensor | None, ...],
    batch: int,
    rebase: bool,
    device: torch.device,
    q_shape: torch.Size,
    v_shape: torch.Size,
) -> AttentionCall:
    sinks, scale, softcap, out = given["sinks"], given["scale"], given["softcap"], given["out"]
    if sinks is not None:
        check_tensor("sinks", sinks, _SINK_DTYPES, device, "q")
        check_shape("sinks", sinks, (q_shape[-2],), "one logit per query head")
    serving = attention_serving.prepare(given, batch)
    if out is not None:
        _check_out(
            given, serving.out_dtype if serving else given["q"].dtype, (*q_shape[:-1], v_shape[-1])
        )
    scale = q_shape[-1] ** -0.5 if scale is None else number("scale", scale)
    softcap = 0.0 if softcap is None else number("softcap", softcap)
    if softcap < 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None or 0 for no cap")
    left, right = _window(given["window"])
    return AttentionCall._make(
        (
            given["q"],
            given["k"],
            given["v"],
            *lengths,
            sinks,
            batch,
            rebase,
            _is_second("align", given["align"], _ALIGNMENTS),
            left,
            0 if given["causal"] else right,
            scale,
            softcap,
            bool(given["return_lse"]),
            _is_second("lse_layout", given["lse_layout"], LSE_LAYOUTS),
            bool(given["deterministic"]),
            out,
            serving,
        )
    )


def _check_operands(
    given: Given, q_axes: tuple[str, ...], k_axes: tuple[str, ...]
) -> tuple[torch.device, torch.Size, torch.Size]:
    q, k, v = given["q"], given["k"], given["v"]
    check_tensor("q", q, _OPERAND_DTYPES, None, "q")
    device, dtypes = q.device, (q.dtype,)
    check_tensor("k", k, dtypes, device, "q")
    check_tensor("v", v, dtypes, device, "q")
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
    if k_shape != v_shape and k_shape[:-1] != v_shape[:-1]:
        raise ValueError(
            f"v has shape {tuple(v_shape)}; all but its head size must match k's {tuple(k_shape)}"
        )
    if k_shape[-2] == 0 or q_shape[-2] % k_shape[-2]:
        raise ValueError(f"q has {q_shape[-2]} heads; that must be a multiple of k's {k_shape[-2]}")
    return device, q_shape, v_shape


def check_lengths(
    given: Given,
    names: tuple[str, ...],
    device: torch.device,
    known: tuple[int, str] | None,
    like: str,
) -> int:
    """The batch size, which `known` or else the first tensor decides."""
    for name in names:
        tensor = given[name]
        if tensor is None:
            continue
        check_tensor(name, tensor, _LENGTH_DTYPES, device, like)
        shape, extra = tensor.shape, 1 if name[0] == "c" else 0
        if len(shape) != 1 or shape[0] < extra:
            needed = "(B + 1,)" if extra else "(B,)"
            raise ValueError(f"{name} has shape {tuple(shape)}; it must be {needed}")
        if known is None:
            known = shape[0] - extra, name
        elif shape[0] - extra != known[0]:
            raise ValueError(
                f"{name} has {shape[0]} entries; it must have {known[0] + extra}, because "
                f"{known[1]} gives {known[0]} sequences"
            )
    assert known is not None
    return known[0]


def _check_out(given: Given, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    out = given["out"]
    like = "q" if dtype == given["q"].dtype else "out_dtype"
    check_tensor("out", out, (dtype,), given["q"].device, like)
    check_shape("out", out, shape, "q's, with v's head size")
    if overlaps_itself(out):
        raise ValueError(f"out has strides {out.stride()}; its elements must not share memory")
    if torch.is_grad_enabled():
        for name in ("q", "k", "v", "sinks", "out"):
            if given[name] is not None and given[name].requires_grad:
                raise ValueError(f"{name} requires grad, which a call with out= can't record")


def _window(window: Any) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be a pair (left, right)")
    left, right = window
    return (
        UNBOUNDED if left is None else _bound("window[0]", left),
        UNBOUNDED if right is None else _bound("window[1]", right),
    )


def _bound(name: str, value: Any) -> int:
    keys = integer(name, value)
    if keys < 0:
        raise ValueError(f"{name} is {keys}; it must be at least 0, or None for no bound")
    return min(keys, UNBOUNDED)


def _is_second(name: str, value: Any, choices: tuple[str, str]) -> bool:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be {choices[0]!r} or {choices[1]!r}")
    return bool(value == choices[1])
