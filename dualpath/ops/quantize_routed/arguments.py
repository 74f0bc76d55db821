"""The op's record, its checks, and the call that kernels get for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.formats import MXFP8, NVFP4, BlockFP8, Format, encoding_of
from dualpath.ops import rng
from dualpath.ops.checks import HALVES, check_fixed_dtype, check_shape, check_tensor
from dualpath.ops.quantize import validate as quantizers
from dualpath.ops.quantize.arguments import GatedArguments, GatedParameters
from dualpath.ops.quantize.lower import gated
from dualpath.specs.buffers import ceil_div
from dualpath.specs.routed import SAVED_BLOCK, RoutedCall

_STRIPS = BlockFP8(), BlockFP8(columnwise=True), BlockFP8(rowwise=False, columnwise=True)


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
    rng_state: Tensor | None = None
    companion: bool = False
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
    x, tokens, dhidden = args.x, args.tokens, args.dhidden
    if dhidden is None:
        check_tensor("x", x, HALVES, None, "x")
    else:
        check_fixed_dtype("x", x, torch.float8_e4m3fn, None, "x")
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be a matrix with columns")
    rows, width = x.shape
    quantizers.check_extents("x", rows, width)
    if dhidden is None and (args.x_scales is not None or args.gradient):
        raise ValueError("x_scales and gradient need dhidden")
    if tokens is not None:
        check_fixed_dtype("tokens", tokens, torch.int32, x.device, "x")
        check_shape("tokens", tokens, (rows := tokens.numel(),), "one for each row")
        quantizers.check_extents("the result", rows, width)
        if dhidden is not None:
            raise ValueError("tokens and dhidden were both given; give one at most")
    elif width % 2:
        raise ValueError(f"x has {width} columns; a gated activation needs an even number")
    else:
        args = args._replace(
            **quantizers.gated_parameters(args.gated, width, "half of x's columns")
        )
    if dhidden is not None:
        _check_factors("x_scales", args.x_scales, (rows, ceil_div(width, SAVED_BLOCK)), x)
        check_tensor("dhidden", dhidden, HALVES, x.device, "x")
        check_shape("dhidden", dhidden, (rows, width // 2), "x's, with half its columns")
    elif tokens is None and args.row_weights is not None:
        raise ValueError("row_weights needs tokens or dhidden")
    if dhidden is not None or args.row_weights is not None:
        _check_factors("row_weights", args.row_weights, (rows,), x)
    _check_format(args, rows, (x if dhidden is None else dhidden).dtype)
    if args.companion and not has_companion(args):
        raise ValueError("companion needs activated rows or a gradient, in BlockFP8")
    return args._replace(gradient=bool(args.gradient), companion=bool(args.companion))


def has_companion(args: RoutedArguments) -> bool:
    """Whether the call may ask for one."""
    is_gated = args.tokens is None and (args.gradient or args.dhidden is None)
    return bool(is_gated and args.fmt in _STRIPS)


def _check_format(args: RoutedArguments, rows: int, dtype: torch.dtype) -> None:
    fmt, device = args.fmt, args.x.device
    if (fmt is None) != (args.group_sizes is None):
        raise ValueError("only one of fmt and group_sizes was given; give both or neither")
    if fmt is not None:
        if not isinstance(fmt, (MXFP8, BlockFP8, NVFP4)) or encoding_of(fmt).square:
            raise TypeError(f"fmt is {fmt!r}; it must be MXFP8, BlockFP8 or NVFP4, without squares")
        if isinstance(fmt, NVFP4) and dtype != torch.bfloat16:
            raise TypeError(f"the rows have dtype {dtype}; NVFP4 needs {torch.bfloat16} here")
        quantizers.check_group_sizes("group_sizes", args.group_sizes, rows, device, "x")
    if args.rng_state is not None:
        if fmt is None or not encoding_of(fmt).stochastic:
            raise ValueError(f"rng_state was given, but {fmt} does not round stochastically")
        rng.check_state(args.rng_state, device, "x")


def _check_factors(name: str, tensor: Tensor | None, shape: tuple[int, ...], x: Tensor) -> None:
    check_fixed_dtype(name, tensor, torch.float32, x.device, "x")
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
        rng_state=None if args.rng_state is None else _dense(args.rng_state),
        companion=args.companion,
    )
    return call if args.tokens is not None else call._replace(activation=gated(args.gated))


def _dense(vector: Tensor) -> Tensor:
    return vector if vector.stride(0) == 1 else vector.contiguous()
