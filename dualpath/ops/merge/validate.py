"""Turns the merge's public arguments into a validated call, and back. Reads no tensor's values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.ops.checks import check_shape, check_tensor
from dualpath.specs.attention import LSE_LAYOUTS
from dualpath.specs.merge import MergeBackwardCall, MergeCall

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def forward(outs: Any, lses: Any, lse_layout: Any) -> MergeCall:
    if lse_layout not in LSE_LAYOUTS:
        raise ValueError(f"lse_layout is {lse_layout!r}; it must be 'head_major' or 'token_major'")
    token_major = lse_layout == "token_major"
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses has {len(lses)}; they must pair up")
    first = outs[0]
    check_tensor("outs[0]", first, DTYPES, None, "outs[0]")
    if first.ndim not in (3, 4):
        raise ValueError(
            f"outs[0] has shape {tuple(first.shape)}; a part must be (tokens, heads, head size) or "
            "(batch, tokens, heads, head size)"
        )
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        _check_part(f"outs[{i}]", out, f"lses[{i}]", lse, first, token_major)
    return MergeCall(first, outs, lses, token_major)


def backward(dout: Any, dlse: Any, outs: Any, lses: Any, lse_layout: Any) -> MergeBackwardCall:
    call = forward(outs, lses, lse_layout)
    _check_part("dout", dout, "dlse", dlse, call.first, call.lse_token_major)
    return MergeBackwardCall(dout, dlse, call.outs, call.lses, call.lse_token_major)


def public(call: MergeCall | MergeBackwardCall) -> dict[str, Any]:
    given = {"outs": call.outs, "lses": call.lses, "lse_layout": LSE_LAYOUTS[call.lse_token_major]}
    return given if isinstance(call, MergeCall) else {"dout": call.dout, "dlse": call.dlse, **given}


def _parts(name: str, value: Any) -> tuple[Tensor, ...]:
    if isinstance(value, Tensor):
        parts = value.unbind() if value.ndim else ()
    elif isinstance(value, Sequence):
        parts = tuple(value)
    else:
        raise TypeError(
            f"{name} is a {type(value).__name__}; it must be a sequence of tensors, or one tensor "
            "with the parts along its first axis"
        )
    if len(parts) == 0:
        raise ValueError(f"{name} has no parts; it must have at least one")
    return parts


def _check_part(
    out_name: str, out: Any, lse_name: str, lse: Any, first: Tensor, token_major: bool
) -> None:
    check_tensor(out_name, out, (first.dtype,), first.device, "outs[0]")
    check_shape(out_name, out, tuple(first.shape), "that of outs[0]")
    if isinstance(lse, Tensor) and lse.dtype != torch.float32:
        raise TypeError(f"{lse_name} has dtype {lse.dtype}; it must be torch.float32")
    check_tensor(lse_name, lse, (torch.float32,), first.device, "outs[0]")
    *batch, tokens, heads, _ = first.shape
    if token_major:
        check_shape(lse_name, lse, (*batch, tokens, heads), "lse_layout is 'token_major'")
    else:
        check_shape(lse_name, lse, (*batch, heads, tokens), "lse_layout is 'head_major'")
