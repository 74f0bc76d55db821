"""Tiles in shared memory as TMA writes them and wgmma reads them: swizzled panels."""

from typing import Any, NamedTuple

from cutlass import cute

ROW_BYTES = 128  # of one swizzle atom; a tile is a row of such panels
PANEL = 64  # 16-bit columns in a panel


class Descriptor(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor


def panel_columns(dtype: Any) -> int:
    return int(8 * ROW_BYTES // dtype.width)


def chunk_offset(row: Any, chunk: Any) -> Any:
    """Where 16-byte `chunk` of `row` lies in a swizzled panel."""
    return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4)


def swizzle(row_bytes: int = ROW_BYTES) -> Any:
    return cute.make_swizzle(row_bytes.bit_length() - 5, 4, 3)


def swizzled(pointer: cute.Pointer, row_bytes: int = ROW_BYTES) -> cute.Pointer:
    return cute.recast_ptr(pointer, swizzle(row_bytes), pointer.dtype)
