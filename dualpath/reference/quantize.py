"""Quantization by reshaping. Columnwise is the rowwise procedure on the transpose."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.reference import activations, numbers, nvfp4, widest_dtype
from dualpath.runtime.architectures import Architecture
from dualpath.specs.buffers import group_views, place_groups, round_up
from dualpath.specs.encoding import Encoding
from dualpath.specs.nvfp4 import LARGEST_PRODUCT
from dualpath.specs.quantize import (
    LARGEST_BLOCK_SCALE,
    SMALLEST_BLOCK_SCALE,
    DequantizeCall,
    DequantizeOutputs,
    FusedCall,
    FusedOutputs,
)


@torch.no_grad()
def run_fused(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    if call.group_sizes is not None:
        _run_groups(call, outputs)
        return
    wide = widest_dtype(call.x.device)
    exact = activations.apply(
        call.activation, call.x.to(wide), None if call.dy is None else call.dy.to(wide)
    )
    if outputs.dbias is not None:
        outputs.dbias.copy_(exact.sum(0))
    _write(exact.to(call.x.dtype).to(call.rounded_dtype).float(), call, outputs, 0)


def _write(values: Tensor, call: FusedCall, outputs: FusedOutputs, group: int) -> None:
    encoding, by_direction = call.encoding, [values, values.T]
    if encoding is None:
        assert outputs.values is not None
        outputs.values.view(values.shape).copy_(values)
        return
    if encoding.hadamard:
        by_direction[1] = nvfp4.hadamard(values.T).to(call.rounded_dtype).float()
    if outputs.amax is not None:
        found = torch.stack([pad(_magnitude(x).flatten(), (0, 1)).max() for x in by_direction])
        found = found if call.given_amax is None else call.given_amax
        outputs.amax.copy_(found if encoding.tensor_scale else found[0])
    for columnwise, data, scales in outputs.directions:
        if not (encoding.columnwise if columnwise else encoding.rowwise):
            continue
        lines, amax = (
            by_direction[columnwise],
            found[int(columnwise)] if encoding.tensor_scale else None,
        )
        if amax is None:
            elements, block_scales = encode(lines, encoding)
        else:
            noise, blocks = None, -(-lines.shape[1] // encoding.block)
            if call.rng_state is not None:
                noise = nvfp4.random_bytes(call.rng_state, group, columnwise, len(lines), blocks)
            elements, block_scales = nvfp4.encode(lines, encoding, amax, noise)
        if outputs.values is not None:
            lines = _decode(elements, block_scales, encoding, amax, lines.shape[1])
            outputs.values.view(values.shape).copy_(lines.T if columnwise else lines)
            continue
        assert data is not None and scales is not None
        data.view(torch.uint8).copy_(
            elements.T if columnwise and not encoding.transposes else elements
        )
        stored = _by_line(scales.zero_(), encoding, columnwise)
        height, width = stored.shape[:3].numel(), stored.shape[3:].numel()
        padding = (0, width - block_scales.shape[1], 0, height - block_scales.shape[0])
        stored.copy_(pad(block_scales, padding).reshape(stored.shape))


def _clamped(group_sizes: Tensor, rows: int) -> Tensor:
    ends = group_sizes.clamp(0, rows).cumsum(0).clamp(max=rows)
    return pad(ends, (1, 0)).diff()


def _run_groups(call: FusedCall, outputs: FusedOutputs) -> None:
    encoding, (rows, columns) = call.encoding, call.x.shape
    assert encoding and call.group_sizes is not None and outputs.group_sizes is not None
    for output in outputs:
        if output is not None:
            output.zero_()
    outputs.group_sizes.copy_(_clamped(call.group_sizes, rows))
    for index, group in enumerate(place_groups(encoding, outputs.group_sizes.tolist())):
        views: list[Tensor | None] = []
        for columnwise, data, scales in outputs.directions:
            if data is None or scales is None:
                views += None, None
            else:
                views += group_views(encoding, group, columns, columnwise, data, scales)
        amax, given = (x if x is None else x[..., index] for x in (outputs.amax, call.given_amax))
        values = call.x.narrow(0, group.first, group.rows).float()
        own = FusedOutputs._make((None, *views, amax, None, None))
        _write(values, call._replace(given_amax=given), own, index)


@torch.no_grad()
def run_dequantize(arch: Architecture, call: DequantizeCall, outputs: DequantizeOutputs) -> None:
    encoding, columnwise, (rows, columns) = call.encoding, call.columnwise, call.shape
    if call.group_sizes is not None:
        outputs.values.zero_()
        sizes = _clamped(call.group_sizes, rows).tolist()
        for index, group in enumerate(place_groups(encoding, sizes)):
            views = group_views(encoding, group, columns, columnwise, call.data, call.scales)
            amax = None if call.amax is None else call.amax[index]
            alone = DequantizeCall(
                *views, encoding, columnwise, call.dtype, group.rows, columns, amax
            )
            values = outputs.values.view(rows, columns).narrow(0, group.first, group.rows)
            run_dequantize(arch, alone, DequantizeOutputs(values))
        return
    elements = call.data.view(torch.uint8)
    elements = elements.T if columnwise and not encoding.transposes else elements
    scales = _by_line(call.scales, encoding, columnwise).flatten(3).flatten(0, 2)
    lines = _decode(elements, scales, encoding, call.amax, rows if columnwise else columns)
    outputs.values.view(rows, columns).copy_(lines.T if columnwise else lines)


def _by_line(scales: Tensor, encoding: Encoding, columnwise: bool) -> Tensor:
    """A view of a scale buffer whose first three axes count lines, and the last two blocks."""
    scales_by_line = scales.T if columnwise and not encoding.transposes else scales
    if not encoding.swizzle:
        return scales_by_line[None, None, :, None]
    lines, blocks = scales_by_line.shape
    return scales.view(lines // 128, blocks // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)


def _magnitude(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0.0, math.inf)


def _per_element(per_block: Tensor, encoding: Encoding, shape: torch.Size) -> Tensor:
    height = encoding.block if encoding.scale_order == "squares" else 1
    per_line = per_block.repeat_interleave(height, 0)[: shape[0]]
    return per_line.repeat_interleave(encoding.block, 1)[:, : shape[1]]


def encode(values: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """Returns the elements' bytes of FP32 rows, and one scale for each block."""
    height, length = 128 if encoding.square else 1, encoding.block
    rows, columns = round_up(values.shape[0], height), round_up(values.shape[1], length)
    padded = pad(_magnitude(values), (0, columns - values.shape[1], 0, rows - values.shape[0]))
    amax = padded.reshape(rows // height, height, columns // length, length).amax((1, 3))
    ideal = amax * (1 / encoding.element_type.largest)
    if encoding.scale == "e8m0":
        exponent = ((ideal.view(torch.int32) + 0x7FFFFF) >> 23).clamp(max=254)
        scales = exponent.masked_fill(ideal <= 2.0**-127, 0).to(torch.uint8)
        multiplier = numbers.power_of_two(254 - scales)
    else:
        scales = ideal.clamp(SMALLEST_BLOCK_SCALE, LARGEST_BLOCK_SCALE)
        multiplier = 1 / scales
    scaled = values * _per_element(multiplier, encoding, values.shape)
    return numbers.encode_elements(scaled, encoding), scales


def _decode(
    elements: Tensor, scales: Tensor, encoding: Encoding, amax: Tensor | None, depth: int
) -> Tensor:
    values, factors = (
        numbers.decode_elements(elements, encoding, depth),
        numbers.decode_scales(scales, encoding),
    )
    if amax is not None:
        factors = factors * amax * (1 / LARGEST_PRODUCT)
    return values * _per_element(factors, encoding, values.shape)
