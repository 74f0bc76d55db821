"""The grouped GEMM as one matmul per group. It reads the offsets on the host."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dualpath.reference import numbers, widest_dtype
from dualpath.runtime.architectures import Architecture
from dualpath.specs.grouped_gemm import NVFP4_RANGE, GemmCall, GemmOutputs, WeightGradientCall
from dualpath.specs.scale_layout import scale_offset


@torch.no_grad()
def run(arch: Architecture, call: GemmCall | WeightGradientCall, outputs: GemmOutputs) -> None:
    outputs.out.zero_()
    for place, left, right in products(call, widest_dtype(outputs.out.device)):
        outputs.out[place] = left @ right


def products(
    call: GemmCall | WeightGradientCall, dtype: torch.dtype
) -> Iterator[tuple[slice | int, Tensor, Tensor]]:
    """For each group with rows: its place in the result, and the two matrices that give it."""
    start = 0
    for group, given in enumerate(call.offsets.tolist()):
        rows = slice(start, min(max(given, start), call.operands[0].shape[0]))
        start = rows.stop
        if rows.start == rows.stop:
            continue
        if isinstance(call, WeightGradientCall):
            yield group, call.left[rows].T.to(dtype), call.right[rows].to(dtype)
        else:
            yield rows, _activations(call, rows, dtype), _weights(call, group, dtype).T


def _activations(call: GemmCall, rows: slice, dtype: torch.dtype) -> Tensor:
    if call.a_scales is None:
        return call.a[rows].to(dtype)
    elements = call.a[rows].view(call.storage.activations.element_type.dtype).to(dtype)
    return elements * call.a_scales[rows].repeat_interleave(128, 1)[:, : elements.shape[1]]


def _weights(call: GemmCall, group: int, dtype: torch.dtype) -> Tensor:
    data, (groups, _, features, depth) = call.weights[group], call.extents
    if call.weight_scales is None:
        return data.to(dtype)
    encoding, stored = call.storage.weights, call.weight_scales
    line = group * call.scale_lines + torch.arange(features, device=data.device)
    block = torch.arange(-(-depth // encoding.block), device=data.device)
    layout = encoding.scale_layout(False)
    places = scale_offset(layout, line[:, None], block, groups * call.scale_lines, depth)  # type: ignore[arg-type]
    scales = (stored.T if layout.order == "strips" else stored).flatten()[places]
    scales = numbers.decode_scales(scales, encoding).repeat_interleave(encoding.block, 1)[:, :depth]
    decoded = numbers.decode_elements(data, encoding, depth).to(dtype) * scales.to(dtype)
    if call.amax is not None:
        return decoded * (call.amax.expand(groups)[group].to(dtype) / NVFP4_RANGE)
    # Kernels that decode these weights round them to the activations' type.
    return decoded.to(call.dtype).to(dtype) if call.storage.decoded else decoded
