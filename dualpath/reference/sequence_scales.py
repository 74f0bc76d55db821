"""MXFP8 attention operands, one sequence at a time. It reads the lengths on the host."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.reference import quantize
from dualpath.reference.spans import spans
from dualpath.runtime.architectures import Architecture
from dualpath.specs.sequence_scales import BLOCK, TILE, SequencesCall, SequencesOutputs


@torch.no_grad()
def run(arch: Architecture, call: SequencesCall, outputs: SequencesOutputs) -> None:
    data, scales = outputs.data.view(torch.uint8).zero_(), outputs.scales.zero_()
    found, tile = spans(call, call.cu_seqlens, call.seqlens, call.x.shape[-3]), 0
    for sequence, (start, length) in enumerate(found):
        source, target = (x[sequence] if call.dense else x for x in (call.x, data))
        rows = slice(start, start + length)
        if source[rows].numel():
            lines = _lines(source[rows].float(), call.along_tokens)
            elements, by_line = quantize.encode(lines.flatten(0, 1), call.encoding)
            _lines(target[rows], call.along_tokens).copy_(elements.reshape(lines.shape))
            stored = _by_line(scales, tile, length, call.along_tokens)
            by_line = by_line.unflatten(0, lines.shape[:2])
            height, width = stored.shape[1:4].numel(), stored.shape[4:].numel()
            padding = (0, width - by_line.shape[2], 0, height - by_line.shape[1])
            stored.copy_(pad(by_line, padding).reshape(stored.shape))
        tile += tiles_of(length)


def tiles_of(length: int) -> int:
    return -(-length // TILE)


def decode(data: Tensor, scales: Tensor, tile: int, along_tokens: bool) -> Tensor:
    """One sequence's `(tokens, heads, size)` elements in FP32. Its scales start at `tile`."""
    values = data.float()
    lines = _lines(values, along_tokens)
    by_line = _by_line(scales, tile, len(data), along_tokens).flatten(4).flatten(1, 3)
    factors = by_line.view(torch.float8_e8m0fnu).float().repeat_interleave(BLOCK, 2)
    lines *= factors[:, : lines.shape[1], : lines.shape[2]]
    return values


def _lines(sequence: Tensor, along_tokens: bool) -> Tensor:
    """A view whose axes are head, line and the axis that blocks run along."""
    return sequence.permute(1, 2, 0) if along_tokens else sequence.permute(1, 0, 2)


def _by_line(scales: Tensor, tile: int, length: int, along_tokens: bool) -> Tensor:
    """A view of a sequence's scales: the head, three axes of lines and two of blocks."""
    atoms = scales[:, tile : tile + tiles_of(length)].unflatten(2, (-1, 32, 4, 4))
    return atoms.permute(0, 2, 4, 3, 1, 5) if along_tokens else atoms.permute(0, 1, 4, 3, 2, 5)
