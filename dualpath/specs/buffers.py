"""The shapes of a quantized tensor's buffers, and each group's share of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs.encoding import NUMBER_TYPES, Encoding
from dualpath.specs.scale_layout import TILE_BLOCKS, TILE_LINES

# For its scales, each group is padded to a multiple of this many rows.
GROUP_PADDING = 128


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    column_major: bool = False


def ceil_div(value: int, divisor: int) -> int:
    return (value + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def buffers(
    encoding: Encoding, rows: int, columns: int, columnwise: bool, groups: int | None = None
) -> tuple[Buffer, Buffer]:
    """The data and scales of one direction, with room for any sizes of that many groups."""
    if groups is not None:
        return _grouped_buffers(encoding, rows, columns, columnwise, groups)
    lines, depth = (columns, rows) if columnwise else (rows, columns)
    blocks = ceil_div(depth, encoding.block)
    if encoding.tiled_scales:
        # Block-scaled GEMMs take both buffers as plain bytes.
        data = Buffer((lines, ceil_div(depth, encoding.per_byte)), torch.uint8)
        scales = Buffer((round_up(lines, TILE_LINES), round_up(blocks, TILE_BLOCKS)), torch.uint8)
    else:
        data = Buffer((lines, depth), encoding.element_type.dtype)
        scales = Buffer((lines, blocks), NUMBER_TYPES[encoding.scale].dtype, column_major=True)
        if encoding.square:
            shape = ceil_div(lines, encoding.block), round_up(blocks, TILE_BLOCKS)
            scales = Buffer(shape, scales.dtype)
    if columnwise and not encoding.transposes:
        return Buffer(data.shape[::-1], data.dtype), Buffer(scales.shape[::-1], scales.dtype)
    return data, scales


def laid_out(tensor: Tensor, buffer: Buffer) -> Tensor:
    """`tensor`, dense and in the buffer's order, with zeros for any padding that it lacks."""
    if tensor.shape != buffer.shape:
        rows, columns = (buffer.shape[axis] - tensor.shape[axis] for axis in (0, 1))
        tensor = torch.nn.functional.pad(tensor, (0, columns, 0, rows))
    if buffer.column_major:
        return tensor if tensor.stride() == (1, tensor.shape[0]) else tensor.T.contiguous().T
    return tensor if tensor.is_contiguous() else tensor.contiguous()


class Group(NamedTuple):
    """Where a group lies, in three ways of counting rows. Groups follow each other in each.

    Padded rows round every group up to `GROUP_PADDING`, and packed rows to `Encoding.packing`. All
    three counts are the same if every size is a multiple of 128.
    """

    first: int
    rows: int
    padded_first: int
    padded_rows: int
    packed_first: int
    packed_rows: int


def place_groups(encoding: Encoding, sizes: Sequence[int]) -> Iterator[Group]:
    first = padded_first = packed_first = 0
    for rows in sizes:
        padded, packed = round_up(rows, GROUP_PADDING), round_up(rows, encoding.packing)
        yield Group(first, rows, padded_first, padded, packed_first, packed)
        first += rows
        padded_first += padded
        packed_first += packed


def group_capacity(encoding: Encoding, rows: int, groups: int) -> tuple[int, int]:
    """The numbers of padded rows and packed rows that no group sizes can exceed."""
    padded = round_up(rows + (GROUP_PADDING - 1) * groups, max(GROUP_PADDING, encoding.padding))
    return padded, round_up(rows + (encoding.packing - 1) * groups, encoding.packing)


def _grouped_buffers(
    encoding: Encoding, rows: int, columns: int, columnwise: bool, groups: int
) -> tuple[Buffer, Buffer]:
    padded, packed = group_capacity(encoding, rows, groups)
    data, tall_scales = buffers(encoding, rows, columns, columnwise)
    scales = buffers(encoding, padded, columns, columnwise)[1]
    if not (columnwise and encoding.transposes):
        return data, tall_scales if scales.column_major else scales
    if encoding.scale_layout(columnwise).per_group:
        scales = Buffer((round_up(columns, TILE_LINES) * (packed // encoding.block),), scales.dtype)
    return Buffer((columns * (packed // encoding.per_byte),), data.dtype), scales


def group_views(
    encoding: Encoding, group: Group, columns: int, columnwise: bool, data: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """One group's share of a direction's buffers.

    Data that is not transposed, and rowwise strips of scales, are those of one tall tensor. Other
    scales start at the group's padded row. Transposed data, and tiled scales for it, are flat: one
    matrix after another, each as long as its group's packed rows.
    """

    def padded(axis: int, rows_per_entry: int) -> Tensor:
        first, count = group.padded_first // rows_per_entry, group.padded_rows // rows_per_entry
        return scales.narrow(axis, first, count)

    def packed(flat: Tensor, lines: int, rows_per_entry: int) -> Tensor:
        first, count = group.packed_first // rows_per_entry, group.packed_rows // rows_per_entry
        return flat.narrow(0, lines * first, lines * count).view(lines, count)

    if columnwise and encoding.transposes:
        live_bytes = ceil_div(group.rows, encoding.per_byte)
        elements = packed(data, columns, encoding.per_byte)[:, :live_bytes]
        if encoding.scale_layout(columnwise).per_group:
            return elements, packed(scales, round_up(columns, TILE_LINES), encoding.block)
        return elements, padded(1, encoding.block)
    elements = data.narrow(0, group.first, group.rows)
    if columnwise or encoding.scale_order == "squares":
        return elements, padded(0, encoding.block)
    if encoding.tiled_scales:
        return elements, padded(0, 1)
    return elements, scales.narrow(0, group.first, group.rows)
