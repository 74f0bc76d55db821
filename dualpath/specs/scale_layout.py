"""Where each block's scale lies in its buffer.

A direction has `lines` rows (or columns) of `depth` elements, and `block` counts blocks along a
line. Both kernel languages compile these functions, so they use only what Python, Triton and CuTe
DSL all have. Annotations that Triton doesn't know are in quotes.
"""

from typing import NamedTuple

# Block-scaled GEMMs read scales in tiles of this many lines and blocks.
TILE_LINES, TILE_BLOCKS = 128, 4


class ScaleLayout(NamedTuple):
    """The layout of one direction's scales.

    Attributes:
        order: "rows" and "columns" are row-major and column-major, padded to whole tiles.
            "swizzled" holds tile after tile. "strips" is column-major with no padding. "squares"
            has one row of scales for every 128 lines.
        tile_shift: A tile spans `1 << tile_shift` elements of a line. In the last two orders, that
            is one block.
        per_group: With groups, the buffer is flat and holds one group's scales after another.
    """

    order: str
    tile_shift: int
    per_group: bool


def scale_offset(layout: "ScaleLayout", line: int, block: int, lines: int, depth: int) -> int:
    """The scale's offset, in elements. `line` and `block` must be 64-bit."""
    tiles = (depth + ((1 << layout.tile_shift) - 1)) >> layout.tile_shift
    if layout.order == "swizzled":
        tile = (line >> 7) * tiles + (block >> 2)
        offset = tile * 512 + (line & 31) * 16 + ((line >> 5) & 3) * 4 + (block & 3)
    elif layout.order == "rows":
        offset = line * (tiles * 4) + block
    elif layout.order == "columns":
        offset = block * ((lines + 127) & -128) + line
    elif layout.order == "strips":
        offset = block * lines + line
    else:
        offset = (line >> 7) * ((tiles + 3) & -4) + block
    return offset


def scale_exists(layout: "ScaleLayout", line: int, block: int, lines: int, depth: int) -> bool:
    """Whether the buffer has a place for this scale, if only as padding."""
    tiles = (depth + ((1 << layout.tile_shift) - 1)) >> layout.tile_shift
    if layout.order == "strips":
        exists = (line < lines) & (block < tiles)
    elif layout.order == "squares":
        exists = (line < lines) & (block < ((tiles + 3) & -4))
    else:
        exists = (line < ((lines + 127) & -128)) & (block < tiles * 4)
    return exists
