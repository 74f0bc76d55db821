"""The grouped GEMM as one matmul per group. It reads the offsets on the host."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dualpath.reference import numbers, quantize, widest_dtype
from dualpath.runtime import architectures
from dualpath.runtime.architectures import Architecture
from dualpath.specs.encoding import Encoding
from dualpath.specs.grouped_gemm import (
    AnyCall,
    GemmCall,
    GemmOutputs,
    QuantizedGradientCall,
    WeightGradientCall,
)
from dualpath.specs.nvfp4 import LARGEST_PRODUCT
from dualpath.specs.quantize import DequantizeCall, DequantizeOutputs
from dualpath.specs.scale_layout import scale_offset


@torch.no_grad()
def run(arch: Architecture, call: AnyCall, outputs: GemmOutputs) -> None:
    outputs.out.zero_()
    for place, left, right in products(call, widest_dtype(outputs.out.device)):
        outputs.out[place] = left @ right


def products(call: AnyCall, dtype: torch.dtype) -> Iterator[tuple[slice | int, Tensor, Tensor]]:
    """For each group with rows: its place in the result, and the two matrices that give it.

    A bias is one more row of the right matrix, which meets a column of ones.
    """
    if isinstance(call, QuantizedGradientCall):
        call = _dequantized_gradient(call)
    a = _activations(call) if isinstance(call, GemmCall) else call.left
    start = 0
    for group, given in enumerate(call.offsets.tolist()):
        rows = slice(start, min(max(given, start), a.shape[0]))
        start = rows.stop
        if rows.start == rows.stop:
            continue
        left = a[rows].to(dtype)
        if isinstance(call, WeightGradientCall):
            yield group, left.T, call.right[rows].to(dtype)
            continue
        right = matrix_of(call, group, dtype).T
        if call.bias is not None:
            left = torch.nn.functional.pad(left, (0, 1), value=1.0)
            right = torch.cat([right, call.bias[group, None].to(dtype)])
        yield rows, left, right


def _dequantized(
    data: Tensor,
    scales: Tensor,
    encoding: Encoding,
    shape: tuple[int, int],
    amax: Tensor | None,
    sizes: Tensor | None,
) -> Tensor:
    """In FP32. A Hadamard transform stays in."""
    call = DequantizeCall(
        data, scales, encoding, encoding.columnwise, torch.float32, *shape, amax, sizes
    )
    values = data.new_empty(shape, dtype=torch.float32)
    quantize.run_dequantize(architectures.real(data.device), call, DequantizeOutputs(values))
    return values


def _dequantized_gradient(call: QuantizedGradientCall) -> WeightGradientCall:
    a, b, rows, sizes = call.storage.activations, call.storage.weights, call.rows, call.group_sizes
    left = _dequantized(call.left, call.left_scales, a, (rows, call.height), call.left_amax, sizes)
    right = _dequantized(
        call.right, call.right_scales, b, (rows, call.width), call.right_amax, sizes
    )
    ends = torch.tensor([rows], device="cpu") if sizes is None else sizes.clamp(0, rows).cumsum(0)
    return WeightGradientCall(left, right, ends)


def _activations(call: GemmCall) -> Tensor:
    if call.a_scales is None:
        return call.a
    (_, rows, _, depth), encoding = call.extents, call.storage.activations
    return _dequantized(call.a, call.a_scales, encoding, (rows, depth), call.a_amax, call.a_sizes)


def matrix_of(call: GemmCall, group: int, dtype: torch.dtype) -> Tensor:
    data, (groups, _, features, depth) = call.weights[group], call.extents
    if call.weight_scales is None:
        return data.to(dtype)
    encoding, stored, grid = call.storage.weights, call.weight_scales, call.scale_grid
    line = group * grid.lines_apart + torch.arange(features, device=data.device)
    block = group * grid.blocks_apart + torch.arange(
        -(-depth // encoding.block), device=data.device
    )
    layout = encoding.scale_layout(encoding.columnwise)
    places = scale_offset(layout, line[:, None], block, grid.lines, grid.depth)  # type: ignore[arg-type]
    scales = (stored.T if layout.order == "strips" else stored).flatten()[places]
    scales = numbers.decode_scales(scales, encoding).repeat_interleave(encoding.block, 1)[:, :depth]
    decoded = numbers.decode_elements(data, encoding, depth).to(dtype) * scales.to(dtype)
    if call.amax is not None:
        runs = (call.amax if call.storage.split_amax else call.amax.expand(groups)[:, None])[group]
        amax = runs.repeat_interleave(features // len(runs)).to(dtype)
        return decoded * (amax[:, None] / LARGEST_PRODUCT)
    # Kernels that decode these weights round them to the activations' type, by way of FP32.
    return decoded.float().to(call.dtype).to(dtype) if call.storage.decoded else decoded
