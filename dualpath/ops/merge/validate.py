"""Checks the merge's arguments, without reading any tensor's values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.ops.checks import FLOATS, check_choice, check_fixed_dtype, check_shape, check_tensor
from dualpath.specs.attention import LSE_LAYOUTS
from dualpath.specs.merge import MergeBackwardCall, MergeCall


def forward(call: MergeCall) -> MergeCall:
    check_choice("lse_layout", call.lse_layout, LSE_LAYOUTS)
    call = unstacked(call)
    outs, lses, token_major = call.outs, call.lses, call.lse_token_major
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses has {len(lses)}; they must pair up")
    first = outs[0]
    check_tensor("outs[0]", first, FLOATS, None, "outs[0]")
    if first.ndim not in (3, 4):
        raise ValueError(
            f"outs[0] has shape {tuple(first.shape)}; a part must be (tokens, heads, head size) or "
            "(batch, tokens, heads, head size)"
        )
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        _check_part(f"outs[{i}]", out, f"lses[{i}]", lse, first, token_major)
    return call


def backward(call: MergeBackwardCall) -> MergeBackwardCall:
    merge = forward(call.forward)
    _check_part("dout", call.dout, "dlse", call.dlse, merge.outs[0], merge.lse_token_major)
    return call._replace(forward=merge)


def unstacked(call: MergeCall) -> MergeCall:
    return call._replace(outs=_parts("outs", call.outs), lses=_parts("lses", call.lses))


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
    check_fixed_dtype(lse_name, lse, torch.float32, first.device, "outs[0]")
    *batch, tokens, heads, _ = first.shape
    if token_major:
        check_shape(lse_name, lse, (*batch, tokens, heads), "lse_layout is 'token_major'")
    else:
        check_shape(lse_name, lse, (*batch, heads, tokens), "lse_layout is 'head_major'")
