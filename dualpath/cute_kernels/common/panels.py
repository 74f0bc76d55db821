"""Tiles in shared memory, as TMA writes them and tensor cores read them.

A *panel* is the part of a tile that is one swizzle atom wide and has all of its rows. A wider tile
is several panels, one after another.
"""

from typing import Any, NamedTuple

from cutlass import cute

from dualpath.cute_kernels.common import limits

ROW_BYTES, PANEL = limits.ROW_BYTES, limits.PANEL


class Descriptor(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor


def panel_columns(dtype: Any) -> int:
    return int(8 * ROW_BYTES // dtype.width)


def chunk_offset(row: Any, chunk: Any) -> Any:
    """Returns the byte offset of a row's 16-byte `chunk` in a swizzled panel."""
    return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4)


def swizzle(row_bytes: int = ROW_BYTES) -> Any:
    return cute.make_swizzle(row_bytes.bit_length() - 5, 4, 3)


def swizzled(pointer: cute.Pointer, row_bytes: int = ROW_BYTES) -> cute.Pointer:
    return cute.recast_ptr(pointer, swizzle(row_bytes), pointer.dtype)
