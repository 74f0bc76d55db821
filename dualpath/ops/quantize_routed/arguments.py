"""The op's record, its checks, and the call that kernels get for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.formats import MXFP8, BlockFP8, Format, encoding_of
from dualpath.ops.checks import check_shape, check_tensor
from dualpath.ops.quantize import validate as quantizers
from dualpath.ops.quantize.arguments import GatedArguments, GatedParameters
from dualpath.ops.quantize.lower import gated
from dualpath.specs.buffers import ceil_div
from dualpath.specs.routed import SAVED_BLOCK, RoutedCall

HALVES = (torch.bfloat16, torch.float16)


class RoutedArguments(NamedTuple):
    """`specs.routed` describes the fields. Those from `kind` on are `gated_activation`'s."""

    x: Tensor
    fmt: Format | None = None
    group_sizes: Tensor | None = None
    tokens: Tensor | None = None
    row_weights: Tensor | None = None
    x_scales: Tensor | None = None
    dhidden: Tensor | None = None
    gradient: bool = False
    kind: str = "swiglu"
    interleave: int | None = None
    limit: float | None = None
    alpha: float | None = None
    offset: float | None = None
    beta1: float | None = None
    beta2: float | None = None

    @property
    def gated(self) -> GatedArguments:
        parameters = {name: getattr(self, name) for name in GatedParameters.__annotations__}
        return GatedArguments(self.x, self.kind, **parameters)


def validate(args: RoutedArguments) -> RoutedArguments:
    x, tokens, fmt = args.x, args.tokens, args.fmt
    check_tensor("x", x, (torch.float8_e4m3fn,) if tokens is None else HALVES, None, "its role")
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be a matrix with columns")
    quantizers.check_extents("x", *x.shape)
    if tokens is None:
        args, rows = _with_activation(args), x.shape[0]
    else:
        check_tensor("tokens", tokens, (torch.int32,), x.device, "x")
        check_shape("tokens", tokens, (rows := tokens.numel(),), "one for each row")
        quantizers.check_extents("the result", rows, x.shape[1])
        if args.x_scales is not None or args.dhidden is not None or args.gradient:
            raise ValueError("tokens was given, so x_scales, dhidden and gradient can't be")
    if tokens is None or args.row_weights is not None:
        _check("row_weights", args.row_weights, (torch.float32,), (rows,), x)
    if (fmt is None) != (args.group_sizes is None):
        raise ValueError("only one of fmt and group_sizes was given; give both or neither")
    if fmt is not None:
        if not isinstance(fmt, (MXFP8, BlockFP8)) or encoding_of(fmt).square:
            raise TypeError(f"fmt is {fmt!r}; it must be MXFP8, or BlockFP8 with (1, 128) blocks")
        quantizers.check_group_sizes("group_sizes", args.group_sizes, rows, x.device, "x")
    return args._replace(gradient=bool(args.gradient))


def _with_activation(args: RoutedArguments) -> RoutedArguments:
    x, (rows, width) = args.x, args.x.shape
    _check("x_scales", args.x_scales, (torch.float32,), (rows, ceil_div(width, SAVED_BLOCK)), x)
    _check("dhidden", args.dhidden, HALVES, (rows, width // 2), x)
    if width % 2:
        raise ValueError(f"x has {width} columns; a gated activation needs an even number")
    return args._replace(**quantizers.gated_parameters(args.gated, width, "half of x's columns"))


def _check(
    name: str,
    tensor: Tensor | None,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int, ...],
    x: Tensor,
) -> None:
    check_tensor(name, tensor, dtypes, x.device, "x")
    assert tensor is not None
    check_shape(name, tensor, shape, "one entry for each row of the result")


def lower(args: RoutedArguments) -> RoutedCall:
    call = RoutedCall(
        x=args.x,
        tokens=None if args.tokens is None else _dense(args.tokens),
        row_weights=None if args.row_weights is None else _dense(args.row_weights),
        x_scales=args.x_scales,
        dhidden=args.dhidden,
        gradient=args.gradient,
        encoding=None if args.fmt is None else encoding_of(args.fmt),
        group_sizes=args.group_sizes,
    )
    return call if args.tokens is not None else call._replace(activation=gated(args.gated))


def _dense(vector: Tensor) -> Tensor:
    return vector if vector.stride(0) == 1 else vector.contiguous()
