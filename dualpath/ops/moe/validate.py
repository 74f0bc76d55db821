"""Checks an expert layer's arguments. Only `check_values` reads any tensor's values."""

import torch
from torch import Tensor

from dualpath.formats import QuantizedTensor
from dualpath.ops.checks import (
    FLOATS,
    HALVES,
    INTEGERS,
    check_out_like,
    check_shape,
    check_tensor,
    refuse_gradients,
)
from dualpath.ops.grouped_gemm.validate import check_quantized_weights
from dualpath.ops.moe.arguments import MoeArguments, MoeBackwardArguments, Weights
from dualpath.ops.quantize.validate import gated_parameters
from dualpath.specs.activations import GATED_KINDS
from dualpath.specs.buffers import GROUP_PADDING, round_up
from dualpath.specs.grouped_gemm import MAX_EXTENT
from dualpath.specs.moe import MoeCall, Wanted

_FLOAT_FIELDS = ("x", "up", "down", "expert_weights", "up_bias", "down_bias", "out")


def forward(args: MoeArguments, has_recipe: bool = False) -> MoeArguments:
    """A recipe quantizes the weights, so they needn't have the dtype of `x`."""
    x = args.x
    check_tensor("x", x, HALVES, None, "x")
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (tokens, hidden size)")
    _check_routing(args)
    experts, width, hidden = _check_both_weights(args, FLOATS if has_recipe else (x.dtype,))
    for name, bias, size in (("up", args.up_bias, width), ("down", args.down_bias, hidden)):
        if bias is not None:
            check_tensor(f"{name}_bias", bias, FLOATS, x.device, "x")
            check_shape(f"{name}_bias", bias, (experts, size), f"one for each row of {name}")
    if args.out is not None:
        check_out_like(args.out, "x", x)
        refuse_gradients(args, _FLOAT_FIELDS, "a call with out= records no gradient")
    if not isinstance(args.activation, str) or args.activation not in GATED_KINDS:
        raise ValueError(
            f"activation is {args.activation!r}; it must be one of {', '.join(GATED_KINDS)}"
        )
    parameters = gated_parameters(args.gated, width, "half of up's rows")
    return args._replace(keeps_preactivation=bool(args.keeps_preactivation), **parameters)


def backward(args: MoeBackwardArguments) -> MoeBackwardArguments:
    layer = forward(args.forward)
    x, rows = layer.x, layer.expert_ids.numel()
    for name in ("up", "down"):
        check_tensor(name, getattr(layer, name), (x.dtype,), x.device, "x")
    for name, shape in (("dout", tuple(x.shape)), ("preactivation", (rows, layer.up.shape[1]))):
        check_tensor(name, getattr(args, name), (x.dtype,), x.device, "x")
        check_shape(name, getattr(args, name), shape, "that of the forward pass")
    wanted = (bool(getattr(args, name)) for name in Wanted._fields)
    return MoeBackwardArguments(args.dout, args.preactivation, layer, *wanted)


def check_values(call: MoeCall) -> None:
    for name, projection in (("up", call.up), ("down", call.down)):
        sizes, rows = projection.group_sizes, projection.weights.shape[1]
        if sizes is not None and set(sizes.tolist()) - {rows}:
            raise ValueError(f"{name}.group_sizes is {sizes.tolist()}; each must be {rows}")


def _check_routing(args: MoeArguments) -> None:
    x, ids = args.x, args.expert_ids
    check_tensor("expert_ids", ids, INTEGERS, x.device, "x")
    if ids.ndim != 2 or ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"expert_ids has shape {tuple(ids.shape)}; it must be ({x.shape[0]}, top k), with a "
            "row for each token of x"
        )
    check_tensor("expert_weights", args.expert_weights, FLOATS, x.device, "x")
    check_shape("expert_weights", args.expert_weights, tuple(ids.shape), "that of expert_ids")
    for count in (x.shape[0], ids.numel()):
        if count > MAX_EXTENT:
            raise ValueError(f"expert_ids has shape {tuple(ids.shape)}; the most is {MAX_EXTENT}")


def _check_both_weights(
    args: MoeArguments, dtypes: tuple[torch.dtype, ...]
) -> tuple[int, int, int]:
    """Returns E, 2I and H."""
    up, down = (_check_weights(x, getattr(args, x), dtypes, args.x) for x in ("up", "down"))
    (experts, width, _), hidden = up, args.x.shape[1]
    if up[2] != hidden or width % 2 or not width or not hidden:
        raise ValueError(
            f"up has shape {up}; it must be (E, 2I, H), where H = {hidden} is x's number of "
            "columns, and neither I nor H is 0. For weights of shape (E, H, 2I), pass up.mT"
        )
    if down != (experts, hidden, width // 2):
        raise ValueError(
            f"down has shape {down}; it must be (E, H, I) = {(experts, hidden, width // 2)}, "
            "going by up. For weights of shape (E, I, H), pass down.mT"
        )
    for name, rows in (("up", width), ("down", hidden)):
        if experts * round_up(rows, GROUP_PADDING) > MAX_EXTENT:
            raise ValueError(f"{name} has {experts} x {rows} rows; the most is {MAX_EXTENT}")
    return experts, width, hidden


def _check_weights(
    name: str, weights: Weights, dtypes: tuple[torch.dtype, ...], x: Tensor
) -> tuple[int, ...]:
    if isinstance(weights, QuantizedTensor):
        return check_quantized_weights(name, weights, x.device, "x")
    check_tensor(name, weights, dtypes, x.device, "x")
    if weights.ndim != 3:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}; it must have a matrix for each expert"
        )
    return tuple(weights.shape)
