"""A quantization format as kernels see it: a record of plain fields.

Code asks about the field that matters to it, such as the element type, and never about which
format this is. So a new format is a new row in `formats.py`.
"""

from typing import NamedTuple

import torch

from dualpath.specs.scale_layout import TILE_BLOCKS, TILE_LINES, ScaleLayout


class NumberType(NamedTuple):
    bits: int
    largest: float
    dtype: torch.dtype  # A type that torch can't compute with is held in bytes.


NUMBER_TYPES = {
    "e2m1": NumberType(4, 6.0, torch.uint8),
    "e4m3": NumberType(8, 448.0, torch.float8_e4m3fn),
    "e5m2": NumberType(8, 57344.0, torch.float8_e5m2),
    "e8m0": NumberType(8, 2.0**127, torch.uint8),
    "fp32": NumberType(32, torch.finfo(torch.float32).max, torch.float32),
}


class Encoding(NamedTuple):
    """It is part of a kernel's compile key. Triton kernels can read only its fields."""

    element: str  # Both types are keys of `NUMBER_TYPES`.
    scale: str
    block: int  # This many neighbours along the quantized axis share a scale.
    scale_order: str  # `ScaleLayout` lists the orders.
    square: bool = False  # A block is as tall as it is long.
    tensor_scale: bool = False  # Block scales are relative to the amax of the whole tensor.
    transposes: bool = True  # The columnwise buffers are the rowwise buffers of the transpose.
    rowwise: bool = True
    columnwise: bool = False
    hadamard: bool = False
    stochastic: bool = False

    @property
    def element_type(self) -> NumberType:
        return NUMBER_TYPES[self.element]

    @property
    def per_byte(self) -> int:
        """The number of elements in a byte."""
        return 8 // self.element_type.bits

    @property
    def e5m2(self) -> bool:
        return self.element == "e5m2"

    @property
    def scale_bytes(self) -> int:
        return NUMBER_TYPES[self.scale].bits // 8

    @property
    def swizzle(self) -> bool:
        return self.scale_order == "swizzled"

    @property
    def unswizzled(self) -> "Encoding":
        return self._replace(scale_order="rows") if self.swizzle else self

    @property
    def tiled_scales(self) -> bool:
        """Whether the scale buffer is padded to whole tiles of 128 lines by 4 blocks."""
        return self.scale_order in ("rows", "swizzled")

    @property
    def tall_block(self) -> bool:
        """Whether a block spans 128 rows of the input in either direction that is wanted."""
        return self.block == TILE_LINES and (self.square or self.columnwise)

    @property
    def amax_only(self) -> "Encoding":
        """The encoding of a call that only finds the amax. It has no direction."""
        return self.unswizzled._replace(
            square=False, rowwise=False, columnwise=False, stochastic=False
        )

    @property
    def padding(self) -> int:
        """Scale buffers cover both extents rounded up to at most this."""
        if self.tiled_scales:
            return TILE_LINES
        return TILE_BLOCKS * self.block if self.square else 1

    @property
    def packing(self) -> int:
        """A line of a group's transposed data is padded to a multiple of this many elements."""
        own_tiles = self.scale_layout(columnwise=True).per_group
        return max(32 * self.per_byte, TILE_BLOCKS * self.block * own_tiles)

    def scale_layout(self, columnwise: bool) -> ScaleLayout:
        in_place = columnwise and not self.transposes
        order = "columns" if in_place and self.scale_order == "rows" else self.scale_order
        tile = TILE_BLOCKS * self.block if self.tiled_scales else self.block
        per_group = columnwise and self.transposes and self.tiled_scales
        return ScaleLayout(order, tile.bit_length() - 1, per_group)
