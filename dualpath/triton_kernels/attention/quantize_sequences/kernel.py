"""One kernel: every program scans the lengths itself, and quantizes its units as it passes them.

Bands and units are described in `specs.sequence_scales`.
"""

import triton
import triton.language as tl

from dualpath.triton_kernels.attention.metadata import place
from dualpath.triton_kernels.attention.microscaling import ATOM_BYTES, BLOCK, TILE, line_offset
from dualpath.triton_kernels.attention.operands import make_operand, row_pointers, stride_names
from dualpath.triton_kernels.common import encoding


@triton.jit
def _encode(tile: tl.tensor, ENCODING: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """(elements, scales). The scales are (token, block) or, along tokens, (block, feature)."""
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH: tl.constexpr = SHAPE.width
    AXIS: tl.constexpr = 1 if SHAPE.along_tokens else 2
    if SHAPE.along_tokens:
        blocks = tile.reshape(ROWS // BLOCK, BLOCK, WIDTH).to(tl.float32)
    else:
        blocks = tile.reshape(ROWS, WIDTH // BLOCK, BLOCK).to(tl.float32)
    magnitude = tl.abs(blocks)
    amax = tl.max(tl.where(magnitude > 0, magnitude, 0.0), AXIS)  # skips NaN
    scales = encoding.scale_from_amax(amax, ENCODING)
    scaled = blocks * tl.expand_dims(encoding.encoding_factor(scales, False), AXIS)
    elements = encoding.to_fp8(scaled, ENCODING.element == "e5m2", SHAPE.fp8_conversion)
    return elements.reshape(ROWS, WIDTH), scales


@triton.jit
def _store_scales(
    atom: tl.tensor, scales: tl.tensor, first: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Of the band's rows from `first` on."""
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH: tl.constexpr = SHAPE.width
    if SHAPE.along_tokens:
        block = first // 32 + tl.arange(0, ROWS // BLOCK)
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
def _quantize_unit(
    tensors: tl.tuple,
    band: tl.tuple,
    head: tl.tensor,
    panel: tl.tensor,
    ENCODING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """`band` is (first row, rows to write, those of them in a sequence, scale tile)."""
    x, data, scales, rows, heads, tiles = tensors
    first_row, written, used, scale_tile = band
    SIZE: tl.constexpr = SHAPE.size
    feature = panel * TILE + tl.arange(0, SHAPE.width)
    entry = first_row // rows if SHAPE.dense else first_row * 0
    for first in range(0, TILE, SHAPE.rows):
        row = first + tl.arange(0, SHAPE.rows)
        source = row_pointers(x, entry, first_row - entry * rows + row, head)
        tile = tl.load(
            source[:, None] + feature.to(tl.int64)[None, :] * x[4],
            (row[:, None] < used) & (feature[None, :] < SIZE),
            other=0.0,
        )
        elements, found = _encode(tile, ENCODING, SHAPE)
        target = data + ((first_row + row).to(tl.int64) * heads + head) * SIZE
        mask = (row[:, None] < written) & (feature[None, :] < SIZE)
        tl.store(target[:, None] + feature[None, :], elements, mask)
        if used > 0:
            _store_scales(_atom(scales, tiles, head, scale_tile, panel, SIZE), found, first, SHAPE)


@triton.jit
def _atom(
    scales: tl.tensor,
    tiles: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    panel: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    PANELS: tl.constexpr = (SIZE + TILE - 1) // TILE
    return scales + ((head.to(tl.int64) * tiles + tile) * PANELS + panel) * ATOM_BYTES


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
    tiles, per_band = all_rows // TILE + batch, heads * PANELS
    tensors = (x, data, scales, rows, heads, tiles)
    unit, carry, used_tiles = tl.program_id(0), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, batch, SCANNED):
        sequence = first + tl.arange(0, SCANNED)
        live = sequence < batch
        start, length, end = place(
            prefix, prefix_stride, lengths, lengths_stride, rows, rebase, sequence, live, carry,
            DENSE,
        )  # fmt: skip
        carry = tl.max(end)
        counts = tl.cdiv(length, TILE)
        through = used_tiles + tl.cumsum(counts)
        used_tiles += tl.sum(counts)
        end = tl.where(sequence == batch - 1, all_rows, end)
        first_band = start // TILE + sequence + 1
        next_band = tl.where(live, end // TILE + sequence + 2, 0)
        after = tl.minimum(first + SCANNED, batch)
        bands = tl.where(after == batch, all_rows, carry) // TILE + after + 1
        while unit // per_band < bands:
            band = unit // per_band
            # The first sequence also stands for the rows before it.
            before = band < first_band
            found = (band < next_band) & ((band >= first_band) | (sequence == 0))
            step = tl.where(before, band, band - first_band)
            row = tl.where(before, 0, start) + step * TILE
            written = tl.minimum(tl.maximum(tl.where(before, start, end) - row, 0), TILE)
            used = tl.minimum(tl.maximum(tl.where(before, 0, length) - step * TILE, 0), TILE)
            # One sum brings three numbers from the one sequence that was found.
            packed = tl.sum(tl.where(found, (row.to(tl.int64) << 16) + (written << 8) + used, 0))
            scale_tile = tl.sum(tl.where(found, through - counts + step, 0))
            extents = (packed & 0xFFFF).to(tl.int32)
            if extents != 0:
                where = ((packed >> 16).to(tl.int32), extents >> 8, extents & 0xFF, scale_tile)
                head, panel = unit % per_band // PANELS, unit % PANELS
                _quantize_unit(tensors, where, head, panel, ENCODING, SHAPE)
            unit += tl.num_programs(0)

    for spare in range(
        used_tiles * per_band + tl.program_id(0), tiles * per_band, tl.num_programs(0)
    ):
        index = tl.zeros([], tl.int32) + spare
        head, panel = index % per_band // PANELS, index % PANELS
        atom = _atom(scales, tiles, head, index // per_band, panel, SIZE)
        tl.store(atom + tl.arange(0, ATOM_BYTES), 0)
