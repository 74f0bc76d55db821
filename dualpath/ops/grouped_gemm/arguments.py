"""The grouped GEMM's record, and the call that kernels get for it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.formats import QuantizedTensor, encoding_of
from dualpath.specs.buffers import Buffer, buffers, laid_out
from dualpath.specs.grouped_gemm import GemmCall, Storage, as_operand


class GemmArguments(NamedTuple):
    """The fields are the arguments of `dualpath.grouped_gemm`, which describes them."""

    a: Tensor | QuantizedTensor
    b: Tensor | QuantizedTensor
    offsets: Tensor
    out_dtype: torch.dtype | None = None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """(G, N, K), if `b` is valid. Quantized weights may be G equal groups of (G * N, K)."""
        shape = tuple(self.b.shape)
        if isinstance(self.b, Tensor):
            return shape[0], shape[2], shape[1]
        groups = 0 if self.b.group_sizes is None else self.b.group_sizes.shape[0]
        if len(shape) == 2 and groups > 0 and shape[0] % groups == 0:
            return groups, shape[0] // groups, shape[1]
        return shape


def rowwise_buffers(qt: QuantizedTensor) -> tuple[Buffer, Buffer]:
    groups = None if qt.group_sizes is None else qt.group_sizes.shape[0]
    return buffers(encoding_of(qt.format), math.prod(qt.shape[:-1]), qt.shape[-1], False, groups)


def lower(args: GemmArguments) -> GemmCall:
    a, b, offsets, out_dtype = args
    a_encoding, a_scales = None, None
    if isinstance(a, QuantizedTensor):
        a_encoding, (a, a_scales) = as_operand(encoding_of(a.format)), _rowwise(a)
    dtype = out_dtype or (torch.bfloat16 if a_encoding else a.dtype)
    if isinstance(b, Tensor):
        return GemmCall(a, b.mT, offsets, dtype)
    encoding, (data, scales) = as_operand(encoding_of(b.format)), _rowwise(b)
    groups, features, _ = args.weight_shape
    return GemmCall(
        a=a,
        weights=data.view(groups, features, data.shape[1]),
        offsets=offsets,
        dtype=dtype,
        storage=Storage(a_encoding, encoding),
        a_scales=a_scales,
        weight_scales=scales,
        amax=b.rowwise_amax if encoding.tensor_scale else None,
        group_sizes=b.group_sizes,
    )


def _rowwise(qt: QuantizedTensor) -> tuple[Tensor, Tensor]:
    """The data with any strides, and the scales dense."""
    assert qt.rowwise_data is not None and qt.rowwise_scales is not None
    return qt.rowwise_data, laid_out(qt.rowwise_scales, rowwise_buffers(qt)[1])
