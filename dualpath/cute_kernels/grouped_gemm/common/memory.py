"""Parts of a matrix in global memory, and buffers in shared memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Int64


class Region(NamedTuple):
    """The part of a matrix that lies below and to the right of one of its elements."""

    address: Int64
    row_stride: Int64
    rows: Int32
    bytes: Int32

    def moved(self, rows: Any, bytes: Any) -> "Region":
        address = self.address + Int64(rows) * self.row_stride + Int64(bytes)
        return Region(address, self.row_stride, self.rows - rows, self.bytes - bytes)


@dataclass(frozen=True)
class Buffers:
    """An array of equal buffers in shared memory."""

    base: Int32
    bytes: int

    @staticmethod
    def allocate(shared: Any, count: int, size: int, alignment: int = 1024) -> "Buffers":
        base = shared.allocate(max(count * size, 16), byte_alignment=alignment)
        return Buffers(Int32(base.toint()), size)

    def address(self, index: Int32) -> Int32:
        return self.base + index * self.bytes
