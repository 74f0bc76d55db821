"""TMA copies of boxes of bytes, from a stack of matrices or from one group's rows.

A group's rows are clipped with extra row axes, as `attention/common/tma.py` clips a sequence's.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint8, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.panels import Descriptor, swizzle, swizzled
from dualpath.cute_kernels.grouped_gemm.common.arguments import Operand
from dualpath.cute_kernels.grouped_gemm.common.config import PANEL_BYTES

# A place is (byte in the row, row, matrix), or what `Box.clipped` returns.
Place = tuple[Int32, ...]

FAR = 1 << 30
WRAP_BYTES = (1 << 64) // FAR


@dataclass(frozen=True)
class Box:
    """In shared memory, rows of a full panel are swizzled and shorter ones are not."""

    rows: int
    row_bytes: int = PANEL_BYTES

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes

    def describe(self, operation: Any, operand: tuple[Int64, ...], extents: Place) -> Descriptor:
        address, *strides = operand
        tensor = cute.make_tensor(
            cute.make_ptr(Uint8, address, cutlass.AddressSpace.gmem, assumed_align=16),
            cute.make_layout(extents, stride=(1, *(cute.assume(stride, 16) for stride in strides))),
        )
        shared = cute.make_layout(self._shape)
        if self.row_bytes == PANEL_BYTES:
            shared = cute.make_composed_layout(swizzle(), 0, shared)
        atom, coordinates = cpasync.make_tiled_tma_atom(operation, tensor, shared, self._shape)
        return Descriptor(atom, coordinates)

    def describe_clipped(
        self, operation: Any, operand: Operand, row_bytes: Int32, rows: Int32
    ) -> Descriptor:
        stride = operand.row_stride
        sliding = operand.address, stride, WRAP_BYTES - stride, stride
        return self.describe(operation, sliding, (row_bytes, FAR, FAR + 1, rows + 1))

    def clipped(self, byte: Int32, row: Int32, rows_left: Int32) -> Place:
        rows = cutlass.min(cutlass.max(rows_left, 0), self.rows)
        return byte, FAR - rows, FAR, row + rows

    def load(
        self, descriptor: Descriptor, place: Place, target: Int32, barrier: Any, **options: Any
    ) -> None:
        shared, source = self._operands(descriptor, place, target)
        cute.copy(descriptor.atom, source, shared, tma_bar_ptr=barrier, **options)

    def prefetch(self, descriptor: Descriptor, place: Place) -> None:
        cute.prefetch(descriptor.atom, self._operands(descriptor, place, Int32(0))[1])

    def store(self, descriptor: Descriptor, place: Place, source: Int32) -> None:
        cute.copy(descriptor.atom, *self._operands(descriptor, place, source))

    def _operands(self, descriptor: Descriptor, place: Place, address: Int32) -> tuple[Any, Any]:
        rank = len(self._shape)
        matrix = descriptor.coordinates[(*[None] * rank, *place[rank:])]
        window = cute.domain_offset(place[:rank], matrix)
        pointer = shared_pointer(Uint8, address)
        in_shared = cute.make_tensor(
            swizzled(pointer) if self.row_bytes == PANEL_BYTES else pointer,
            cute.make_layout(self._shape),
        )
        operands: tuple[Any, Any] = cpasync.tma_partition(
            descriptor.atom,
            0,
            cute.make_layout(1),
            cute.group_modes(in_shared, 0, rank),
            cute.group_modes(cute.local_tile(window, self._shape, (0,) * rank), 0, rank),
        )
        return operands

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.row_bytes, self.rows


class DealtBox(Box):
    """Deals its rows out so that, as an MMA's columns, each lane of a quad gets adjacent ones.

    A lane's share is a quarter of the box. The matrices must have a whole number of shares.
    """

    @property
    def share(self) -> int:
        return self.rows // 4

    def describe_stack(self, operation: Any, operand: Operand, extents: Place) -> Descriptor:
        (address, row, matrix), (length, rows, matrices) = operand, extents
        dealt = address, row, self.share * row, 2 * row, matrix
        shares = divide(rows, self.share)
        return self.describe(operation, dealt, (length, 2, shares, self.share // 2, matrices))

    def place(self, byte: Int32, row: Int32, matrix: Int32) -> Place:
        return byte, Int32(0), divide(row, self.share), Int32(0), matrix

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.row_bytes, 2, 4, self.share // 2


def shared_pointer(dtype: Any, address: Int32) -> cute.Pointer:
    """Returns a pointer to the start of a box, which is aligned to 1 KiB."""
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=1024)


def write_transposed(panel: Int32, warp: Int32, lane: Int32, words: list[Int32]) -> None:
    """Writes a warp's rounded pairs to a panel that has a row for each token."""
    chunk = (2 * warp + (lane >> 3 & 1)) ^ (lane & 7)
    address = panel + ((lane >> 4) * 8 + (lane & 7)) * PANEL_BYTES + 16 * chunk
    for token in range(0, 4 * len(words), 16):
        ptx.stmatrix_trans(address + token * PANEL_BYTES, words[token // 4 : token // 4 + 4])
