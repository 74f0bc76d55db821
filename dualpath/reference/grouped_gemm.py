"""The grouped GEMM as one product per group. It reads the offsets on the host."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.formats import Encoding, scale_offset
from dualpath.reference import widest_dtype
from dualpath.specs.grouped_gemm import NVFP4_RANGE, GemmCall, GemmOutputs, WeightGradientCall

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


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
        rows = slice(start, min(max(given, start), call[0].shape[0]))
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
    elements = call.a[rows].view(call.storage.a_encoding.dtype).to(dtype)
    return elements * call.a_scales[rows].repeat_interleave(128, 1)[:, : elements.shape[1]]


def _weights(call: GemmCall, group: int, dtype: torch.dtype) -> Tensor:
    data, (groups, _, features, depth) = call.weights[group], call.extents
    if call.weight_scales is None:
        return data.to(dtype)
    encoding, stored = call.storage.encoding, call.weight_scales
    line = group * call.scale_lines + torch.arange(features, device=data.device)
    block = torch.arange(-(-depth // encoding.block), device=data.device)
    layout = encoding.scale_layout(False)
    places = scale_offset(layout, line[:, None], block, groups * call.scale_lines, depth)  # type: ignore[arg-type]
    scales = _factors((stored.T if layout == "strips" else stored).flatten()[places], encoding)
    scales = scales.repeat_interleave(encoding.block, 1)[:, :depth].to(dtype)
    if call.amax is None:
        decoded = data.view(encoding.dtype).to(dtype) * scales
        return decoded.to(call.dtype).to(dtype) if encoding.microscaled else decoded
    values = scales.new_tensor([sign * x for sign in (1, -1) for x in _FP4_MAGNITUDES])
    codes = torch.stack([data & 15, data >> 4], 2).flatten(1)[:, :depth]
    return values[codes.long()] * scales * (call.amax.expand(groups)[group].to(dtype) / NVFP4_RANGE)


def _factors(scales: Tensor, encoding: Encoding) -> Tensor:
    if encoding.fp4:
        return scales.view(torch.float8_e4m3fn).float()
    if encoding.microscaled:
        powers = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
        return powers.masked_fill(scales == 255, math.nan)
    return scales
