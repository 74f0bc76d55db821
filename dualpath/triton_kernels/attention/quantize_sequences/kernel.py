"""One kernel, in which every program scans the lengths and quantizes its work tiles on the way.

`specs.sequence_scales` describes row tiles, panels and work tiles. An *atom* is the 512 bytes of
scales of one tile and panel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.triton_kernels.attention.metadata import clamp_spans
from dualpath.triton_kernels.attention.microscaling import ATOM_BYTES, BLOCK, TILE, line_offset
from dualpath.triton_kernels.attention.operands import (
    Operand,
    make_operand,
    row_pointers,
    stride_names,
)
from dualpath.triton_kernels.common import encoding


class Tensors(NamedTuple):
    x: Operand
    data: tl.tensor
    scales: tl.tensor
    rows: tl.tensor  # The extent of `x`'s token axis.
    heads: tl.tensor
    scale_tiles: tl.tensor  # Tiles of scales per head.


class RowTile(NamedTuple):
    first_row: tl.tensor
    written: tl.tensor  # How many rows to write.
    used: tl.tensor  # How many of those are in a sequence.
    scale_tile: tl.tensor


@triton.jit
def _encode(tile: tl.tensor, ENCODING: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """Returns elements and scales. Scales are (token, block), or (block, feature) along tokens."""
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH: tl.constexpr = SHAPE.width
    AXIS: tl.constexpr = 1 if SHAPE.along_tokens else 2
    if SHAPE.along_tokens:
        blocks = tile.reshape(ROWS // BLOCK, BLOCK, WIDTH).to(tl.float32)
    else:
        blocks = tile.reshape(ROWS, WIDTH // BLOCK, BLOCK).to(tl.float32)
    magnitude = tl.abs(blocks)
    amax = tl.max(tl.where(magnitude > 0, magnitude, 0.0), AXIS)  # This skips NaN.
    scales = encoding.scale_from_amax(amax, ENCODING)
    scaled = blocks * tl.expand_dims(encoding.encoding_factor(scales, False), AXIS)
    elements = encoding.to_fp8(scaled, ENCODING.element == "e5m2", SHAPE.fp8_conversion)
    return elements.reshape(ROWS, WIDTH), scales


@triton.jit
def _store_scales(
    atom: tl.tensor, scales: tl.tensor, first: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Stores the scales of a row tile's rows from `first` on, and 0 for absent features."""
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH: tl.constexpr = SHAPE.width
    if SHAPE.along_tokens:
        block = first // BLOCK + tl.arange(0, ROWS // BLOCK)
        offsets = line_offset(tl.arange(0, WIDTH))[None, :] + block[:, None]
        rest = 4 * (WIDTH // 32)
    else:
        line = first + tl.arange(0, ROWS)
        offsets = line_offset(line)[:, None] + tl.arange(0, WIDTH // BLOCK)[None, :]
        rest = WIDTH // BLOCK
    tl.store(atom + offsets, scales)
    if WIDTH < TILE:
        tl.store(atom + offsets + rest, 0)


@triton.jit
def _quantize_work_tile(
    tensors: Tensors,
    row_tile: RowTile,
    head: tl.tensor,
    panel: tl.tensor,
    ENCODING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    x, rows, first_row = tensors.x, tensors.rows, row_tile.first_row
    SIZE: tl.constexpr = SHAPE.size
    feature = panel * TILE + tl.arange(0, SHAPE.width)
    entry = first_row // rows if SHAPE.dense else first_row * 0
    for first in range(0, TILE, SHAPE.rows):
        row = first + tl.arange(0, SHAPE.rows)
        source = row_pointers(x, entry, first_row - entry * rows + row, head)
        tile = tl.load(
            source[:, None] + feature.to(tl.int64)[None, :] * x.feature_stride,
            (row[:, None] < row_tile.used) & (feature[None, :] < SIZE),
            other=0.0,
        )
        elements, scales = _encode(tile, ENCODING, SHAPE)
        target = tensors.data + ((first_row + row).to(tl.int64) * tensors.heads + head) * SIZE
        mask = (row[:, None] < row_tile.written) & (feature[None, :] < SIZE)
        tl.store(target[:, None] + feature[None, :], elements, mask)
        if row_tile.used > 0:
            atom = _atom(tensors, head, row_tile.scale_tile, panel, SIZE)
            _store_scales(atom, scales, first, SHAPE)


@triton.jit
def _atom(
    tensors: Tensors, head: tl.tensor, scale_tile: tl.tensor, panel: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    PANELS: tl.constexpr = (SIZE + TILE - 1) // TILE
    index = (head.to(tl.int64) * tensors.scale_tiles + scale_tile) * PANELS + panel
    return tensors.scales + index * ATOM_BYTES


@triton.jit(
    do_not_specialize=[
        *stride_names("x"),
        *("prefix_stride", "lengths_stride", "batch", "rows", "all_rows", "heads", "rebase"),
    ],
    do_not_specialize_on_alignment=["prefix", "lengths"],
)
def quantize_sequences(
    x_data: tl.tensor, x_entry: tl.int64, x_token: tl.int64, x_head: tl.int64, x_feature: tl.tensor,
    data: tl.tensor, scales: tl.tensor,
    prefix: tl.tensor, lengths: tl.tensor, prefix_stride: tl.int64, lengths_stride: tl.int64,
    batch: tl.int32, rows: tl.int32, all_rows: tl.int32, heads: tl.int32, rebase: tl.int32,
    ENCODING: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = SHAPE.size
    PANELS: tl.constexpr = (SIZE + TILE - 1) // TILE
    SCANNED: tl.constexpr = SHAPE.scanned
    DENSE: tl.constexpr = SHAPE.dense
    x = make_operand(x_data, x_entry, x_token, x_head, x_feature, SHAPE.stride_unit)
    scale_tiles, per_row_tile = all_rows // TILE + batch, heads * PANELS
    tensors = Tensors(x, data, scales, rows, heads, scale_tiles)
    work_tile, carry, used_tiles = tl.program_id(0), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, batch, SCANNED):
        sequence = first + tl.arange(0, SCANNED)
        live = sequence < batch
        start, length, end = clamp_spans(
            prefix, prefix_stride, lengths, lengths_stride, rows, rebase, sequence, live, carry,
            DENSE,
        )  # fmt: skip
        carry = tl.max(end)
        own_tiles = tl.cdiv(length, TILE)
        tile_ends = used_tiles + tl.cumsum(own_tiles)
        used_tiles += tl.sum(own_tiles)
        end = tl.where(sequence == batch - 1, all_rows, end)
        first_row_tile = start // TILE + sequence + 1
        end_row_tile = tl.where(live, end // TILE + sequence + 2, 0)
        scanned = tl.minimum(first + SCANNED, batch)
        scanned_row_tiles = tl.where(scanned == batch, all_rows, carry) // TILE + scanned + 1
        while work_tile // per_row_tile < scanned_row_tiles:
            number = work_tile // per_row_tile
            # The first sequence also stands for the rows before it.
            before = number < first_row_tile
            found = (number < end_row_tile) & ((number >= first_row_tile) | (sequence == 0))
            step = tl.where(before, number, number - first_row_tile)
            row = tl.where(before, 0, start) + step * TILE
            written = tl.minimum(tl.maximum(tl.where(before, start, end) - row, 0), TILE)
            used = tl.minimum(tl.maximum(tl.where(before, 0, length) - step * TILE, 0), TILE)
            # One reduction fetches three numbers from the one sequence that was found.
            packed = tl.sum(tl.where(found, (row.to(tl.int64) << 16) + (written << 8) + used, 0))
            scale_tile = tl.sum(tl.where(found, tile_ends - own_tiles + step, 0))
            extents = (packed & 0xFFFF).to(tl.int32)
            if extents != 0:
                first_row = (packed >> 16).to(tl.int32)
                row_tile = RowTile(first_row, extents >> 8, extents & 0xFF, scale_tile)
                head, panel = work_tile % per_row_tile // PANELS, work_tile % PANELS
                _quantize_work_tile(tensors, row_tile, head, panel, ENCODING, SHAPE)
            work_tile += tl.num_programs(0)

    # The scale tiles that no sequence uses are zeroed.
    first_spare = used_tiles * per_row_tile + tl.program_id(0)
    for spare in range(first_spare, scale_tiles * per_row_tile, tl.num_programs(0)):
        index = tl.zeros([], tl.int32) + spare
        head, panel = index % per_row_tile // PANELS, index % PANELS
        atom = _atom(tensors, head, index // per_row_tile, panel, SIZE)
        tl.store(atom + tl.arange(0, ATOM_BYTES), 0)
