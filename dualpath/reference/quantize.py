"""Quantization by reshaping. Columnwise is the rowwise procedure on the transpose."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.architectures import Architecture
from dualpath.formats import Encoding, round_up
from dualpath.reference import activations, widest_dtype
from dualpath.specs.quantize import (
    LARGEST_BLOCK_SCALE,
    SMALLEST_BLOCK_SCALE,
    DequantizeCall,
    DequantizeOutputs,
    FusedCall,
    FusedOutputs,
    largest_element,
)

_NAN_BYTE = 0x7F


@torch.no_grad()
def run_fused(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    wide = widest_dtype(call.x.device)
    exact = activations.apply(
        call.activation, call.x.to(wide), None if call.dy is None else call.dy.to(wide)
    )
    if outputs.dbias is not None:
        outputs.dbias.copy_(exact.sum(0))
    values, encoding = exact.to(call.x.dtype).float(), call.encoding
    if outputs.amax is not None:
        outputs.amax.copy_(pad(_magnitude(values).flatten(), (0, 1)).max())
    if outputs.values is not None:
        if encoding is not None:
            lines = values.T if encoding.columnwise else values
            lines = _decode(*_encode(lines, encoding), encoding)
            values = lines.T if encoding.columnwise else lines
        outputs.values.copy_(values)
        return
    assert encoding is not None
    for columnwise, data, scales in ((False, *outputs[1:3]), (True, *outputs[3:5])):
        if data is not None and scales is not None:
            elements, block_scales = _encode(values.T if columnwise else values, encoding)
            data.view(torch.uint8).copy_(
                elements.T if columnwise and encoding.microscaled else elements
            )
            stored = _by_line(scales.zero_(), encoding, columnwise)
            height, width = stored.shape[:3].numel(), stored.shape[3:].numel()
            padding = (0, width - block_scales.shape[1], 0, height - block_scales.shape[0])
            stored.copy_(pad(block_scales, padding).reshape(stored.shape))


def run_dequantize(arch: Architecture, call: DequantizeCall, outputs: DequantizeOutputs) -> None:
    elements = call.data.view(torch.uint8)
    elements = elements.T if call.columnwise and not call.transposed else elements
    scales = _by_line(call.scales, call.encoding, call.columnwise).flatten(3).flatten(0, 2)
    lines = _decode(elements, scales, call.encoding)
    outputs.values.copy_(lines.T if call.columnwise else lines)


def _by_line(scales: Tensor, encoding: Encoding, columnwise: bool) -> Tensor:
    """A view of a scale buffer whose first three axes count lines, and the last two blocks."""
    scales_by_line = scales.T if columnwise and encoding.microscaled else scales
    if not encoding.swizzle:
        return scales_by_line[None, None, :, None]
    lines, blocks = scales_by_line.shape
    return scales.view(lines // 128, blocks // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)


def _magnitude(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0.0, math.inf)


def _per_element(per_block: Tensor, encoding: Encoding, shape: torch.Size) -> Tensor:
    per_line = per_block.repeat_interleave(128 if encoding.square else 1, 0)[: shape[0]]
    return per_line.repeat_interleave(encoding.block, 1)[:, : shape[1]]


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    """2^(e - 127) from its bits, since pow is not exact on every device."""
    return (biased_exponent.int() << 23).clamp(min=1 << 22).view(torch.float32)


def _encode(values: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """(element bytes, one scale per block) of FP32 rows."""
    height, length = 128 if encoding.square else 1, encoding.block
    rows, columns = round_up(values.shape[0], height), round_up(values.shape[1], length)
    padded = pad(_magnitude(values), (0, columns - values.shape[1], 0, rows - values.shape[0]))
    amax = padded.reshape(rows // height, height, columns // length, length).amax((1, 3))
    largest = largest_element(encoding)
    ideal = amax * (1 / largest)
    if encoding.microscaled:
        exponent = ((ideal.view(torch.int32) + 0x7FFFFF) >> 23).clamp(max=254)
        scales = exponent.masked_fill(ideal <= 2.0**-127, 0).to(torch.uint8)
        multiplier = _power_of_two(254 - scales)
    else:
        scales = ideal.clamp(SMALLEST_BLOCK_SCALE, LARGEST_BLOCK_SCALE)
        multiplier = 1 / scales
    scaled = values * _per_element(multiplier, encoding, values.shape)
    elements = scaled.clamp(-largest, largest).to(encoding.dtype).view(torch.uint8)
    return elements.masked_fill(scaled.isnan(), _NAN_BYTE), scales


def _decode(elements: Tensor, scales: Tensor, encoding: Encoding) -> Tensor:
    if encoding.microscaled:
        scales = _power_of_two(scales).masked_fill(scales == 255, math.nan)
    return elements.view(encoding.dtype).float() * _per_element(scales, encoding, elements.shape)
