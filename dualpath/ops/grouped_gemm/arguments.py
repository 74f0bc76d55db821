"""The records of the grouped GEMM and its quantized weight gradient, and the calls for them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.formats import QuantizedTensor, encoding_of
from dualpath.specs.buffers import Buffer, buffers, ceil_div, laid_out, round_up
from dualpath.specs.encoding import Encoding
from dualpath.specs.grouped_gemm import GemmCall, QuantizedGradientCall, Storage, as_operand


class GemmArguments(NamedTuple):
    """The fields are the arguments of `dualpath.grouped_gemm`, which describes them."""

    a: Tensor | QuantizedTensor
    b: Tensor | QuantizedTensor
    offsets: Tensor
    out_dtype: torch.dtype | None = None
    bias: Tensor | None = None
    columnwise: bool = False
    out: Tensor | None = None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """(G, N, K), if `b` is valid. With `columnwise`, N is the depth and K the features."""
        if isinstance(self.b, Tensor):
            return self.b.shape[0], self.b.shape[2], self.b.shape[1]
        return stacked_shape(self.b)

    @property
    def dtype(self) -> torch.dtype:
        """The result's type."""
        return self.out_dtype or (self.a.dtype if isinstance(self.a, Tensor) else torch.bfloat16)


class QuantizedGradientArguments(NamedTuple):
    left: QuantizedTensor
    right: QuantizedTensor
    out_dtype: torch.dtype | None = None


def stacked_shape(weights: QuantizedTensor) -> tuple[int, ...]:
    """(G, N, K), if they are valid. They may be G equal groups of (G * N, K), or one matrix."""
    shape = tuple(weights.shape)
    groups = 1 if weights.group_sizes is None else weights.group_sizes.shape[0]
    if len(shape) == 2 and groups > 0 and shape[0] % groups == 0:
        return groups, shape[0] // groups, shape[1]
    return shape


def buffers_of(qt: QuantizedTensor, columnwise: bool = False) -> tuple[Buffer, Buffer]:
    groups = None if qt.group_sizes is None else qt.group_sizes.shape[0]
    rows, columns = math.prod(qt.shape[:-1]), qt.shape[-1]
    return buffers(encoding_of(qt.format), rows, columns, columnwise, groups)


def lower(args: GemmArguments) -> GemmCall:
    a, b, bias = args.a, args.b, args.bias
    storage = Storage(bias=None if bias is None else bias.dtype)
    if isinstance(b, Tensor):
        assert isinstance(a, Tensor)
        return GemmCall(a, b.mT, args.offsets, args.dtype, storage, bias=bias, out=args.out)
    data, scales, amax = _direction(b, args.columnwise)
    encoding, grouped = encoding_of(b.format), b.group_sizes is not None
    # The transposed buffers of a single matrix are rowwise ones to a kernel.
    alone = encoding.transposes and not grouped and args.weight_shape[0] == 1
    storage = storage._replace(
        b=as_operand(encoding, args.columnwise and not alone),
        split_amax=amax is not None and amax.ndim == 2,
    )
    a_scales = a_amax = a_sizes = None
    odd_depth = False
    if isinstance(a, QuantizedTensor):
        a_encoding = as_operand(encoding_of(a.format))
        a_sizes = a.group_sizes if a_encoding.tiled_scales else None
        storage = storage._replace(a=a_encoding, grouped_a=a_sizes is not None)
        odd_depth = bool(a.shape[1] % a_encoding.per_byte)
        a, a_scales, a_amax = _direction(a, False)
    return GemmCall(
        a=a,
        weights=as_matrices(data, encoding, args.weight_shape, grouped, args.columnwise),
        offsets=args.offsets,
        dtype=args.dtype,
        storage=storage,
        a_scales=a_scales,
        weight_scales=scales,
        amax=amax,
        group_sizes=b.group_sizes,
        bias=bias,
        out=args.out,
        a_amax=a_amax,
        a_sizes=a_sizes,
        odd_depth=odd_depth,
    )


def lower_gradient(args: QuantizedGradientArguments) -> QuantizedGradientCall:
    left, right = args.left, args.right
    (left_data, left_scales, left_amax), (right_data, right_scales, right_amax) = (
        _direction(qt, True) for qt in (left, right)
    )
    a, b = (as_operand(encoding_of(qt.format), True) for qt in (left, right))
    return QuantizedGradientCall(
        left=laid_out(left_data, buffers_of(left, True)[0]),
        right=laid_out(right_data, buffers_of(right, True)[0]),
        left_scales=left_scales,
        right_scales=right_scales,
        storage=Storage(a, b, grouped_a=left.group_sizes is not None),
        dtype=args.out_dtype or torch.bfloat16,
        rows=math.prod(left.shape[:-1]),
        height=left.shape[-1],
        width=right.shape[-1],
        left_amax=left_amax,
        right_amax=right_amax,
        group_sizes=left.group_sizes,
        right_sizes=right.group_sizes,
    )


def _direction(qt: QuantizedTensor, columnwise: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The data with any strides, the scales dense, and the amax if decoding needs it."""
    name = "columnwise" if columnwise else "rowwise"
    scales = laid_out(getattr(qt, f"{name}_scales"), buffers_of(qt, columnwise)[1])
    amax = getattr(qt, f"{name}_amax") if encoding_of(qt.format).tensor_scale else None
    return getattr(qt, f"{name}_data"), scales, amax


def as_matrices(
    data: Tensor, encoding: Encoding, shape: tuple[int, ...], grouped: bool, columnwise: bool
) -> Tensor:
    """One direction's data of (G, N, K) weights, as (group, feature, byte of the depth)."""
    groups, rows, columns = shape
    if not (columnwise and encoding.transposes):
        down, along = data.stride()
        matrices = data.as_strided((groups, rows, data.shape[1]), (rows * down, down, along))
        return matrices.mT if columnwise else matrices
    live = ceil_div(rows, encoding.per_byte)
    if not grouped:
        down, along = data.stride()
        return data.as_strided((groups, columns, live), (live * along, down, along))
    packed = round_up(rows, encoding.packing) // encoding.per_byte
    matrices = data.narrow(0, 0, groups * columns * packed).view(groups, columns, packed)
    return matrices.narrow(2, 0, live)
