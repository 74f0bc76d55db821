"""TMA copies of row tiles that stop at the end of a sequence.

TMA clips only at a tensor's edge, but a tile must not touch the next sequence or a gap: a NaN there
survives a probability of 0, and a store would overwrite it. So the descriptor gets two token axes
with the same stride. `back` has a fixed extent and its edge does the clipping; `end` slides that
edge to any row. A coordinate pair means row `end - MAX_BOX_ROWS + back`.

That puts the descriptor's base before the tensor. A load of a box that is wholly out of bounds
reads near the base, where nothing may be mapped. So every loaded box must hold a live element.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention.common.arguments import Operand
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import (
    ROW_BYTES,
    Descriptor,
    panel_columns,
    swizzle,
    swizzled,
)
from dualpath.cute_kernels.common.pipeline import Pipeline

MAX_BOX_ROWS = 256  # This is TMA's own limit.


class Place(NamedTuple):
    """Where a box starts in global memory."""

    entry: Int32
    row: Int32
    rows_left: Int32  # The box is clipped after this many tokens.
    head: Int32


@dataclass(frozen=True)
class Box:
    """What one TMA copy moves: a panel of `tokens` x `heads` rows, with heads varying fastest."""

    dtype: Any
    heads: int
    tokens: int

    @property
    def columns(self) -> int:
        return panel_columns(self.dtype)

    @property
    def elements(self) -> int:
        return self.columns * self.heads * self.tokens

    @property
    def bytes(self) -> int:
        return ROW_BYTES * self.heads * self.tokens

    def describe(
        self, operation: Any, operand: Operand, shape: tuple[Int32, Int32, Int32, Int32]
    ) -> Descriptor:
        entries, rows, heads, columns = shape
        address = operand.address - operand.token_stride * (MAX_BOX_ROWS * self.dtype.width // 8)
        strides = (operand.head_stride, *[operand.token_stride] * 2, operand.batch_stride)
        tensor = cute.make_tensor(
            cute.make_ptr(self.dtype, address, cutlass.AddressSpace.gmem, assumed_align=16),
            cute.make_layout(
                (columns, heads, MAX_BOX_ROWS, rows + 1, entries),
                stride=(1, *(cute.assume(stride, self.columns // 8) for stride in strides)),
            ),
        )
        shared = cute.make_composed_layout(swizzle(), 0, cute.make_layout(self._shape))
        atom, coordinates = cpasync.make_tiled_tma_atom(operation, tensor, shared, self._shape)
        return Descriptor(atom, coordinates)

    def locate(
        self,
        descriptor: Descriptor,
        shared: cute.Pointer,
        place: Place,
        panel: int | Int32,
    ) -> tuple[cute.Tensor, cute.Tensor]:
        """Returns the shared and the global operand of a copy."""
        entry, row, rows_left, head = place
        tokens = cutlass.min(rows_left, self.tokens)
        window = cute.domain_offset(
            (panel * self.columns, head, MAX_BOX_ROWS - tokens),
            descriptor.coordinates[None, None, None, row + tokens, entry],
        )
        in_global = cute.local_tile(window, self._shape, (0, 0, 0))
        in_shared = cute.make_tensor(swizzled(shared), cute.make_layout(self._shape))
        return cpasync.tma_partition(
            descriptor.atom,
            0,
            cute.make_layout(1),
            cute.group_modes(in_shared, 0, 3),
            cute.group_modes(in_global, 0, 3),
        )

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.columns, self.heads, self.tokens


@dataclass(frozen=True)
class Tiles:
    """An array of tiles in shared memory, and the descriptor that moves them."""

    descriptor: Any  # This is None for tiles that the block writes itself.
    box: Box
    panels: int
    count: int
    base: cute.Pointer
    stack: int = 1  # A panel has room for this many boxes, one below the other.
    partial_box: Box | None = None  # If given, a copy moves this in place of a whole box.

    @staticmethod
    def allocate(
        shared: Any, descriptor: Any, box: Box, panels: int, count: int, stack: int = 1
    ) -> "Tiles":
        base = shared.allocate(count * panels * stack * box.bytes, byte_alignment=1024)
        return Tiles(descriptor, box, panels, count, cute.recast_ptr(base, dtype=box.dtype), stack)

    @property
    def bytes(self) -> int:
        """Bytes in one box of each panel."""
        return self.panels * self.box.bytes

    @property
    def copy_box(self) -> Box:
        return self.partial_box or self.box

    @property
    def panel_bytes(self) -> int:
        return self.stack * self.box.bytes

    def panel(self, tile: Int32, panel: int = 0, box_index: int = 0) -> cute.Pointer:
        offset = ((tile * self.panels + panel) * self.stack + box_index) * self.box.elements
        return self.base + cute.assume(offset, self.box.elements)

    def address(self, tile: Int32) -> Int32:
        return Int32(self.base.toint()) + tile * (self.panels * self.panel_bytes)

    @cute.jit
    def clear(self) -> None:
        """Zeroes every tile. All the block's threads call this."""
        first, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        end = self.address(self.count)
        for address in cutlass.range(self.address(0) + 16 * first, end, 16 * threads):
            ptx.store_shared(address, [Int32(0)] * 4)
        cute.arch.fence_view_async_shared()

    def load(self, pipeline: Pipeline, count: Int32, tile: Int32, place: Place) -> None:
        pipeline.producer_acquire(count)
        pipeline.producer_expect_tx(count, self.bytes)
        self.copy_in(pipeline.full_barrier(count), tile, place)

    def copy_in(
        self,
        barrier: cute.Pointer,
        tile: Int32,
        place: Place,
        box_index: int = 0,
        panels: Sequence[int | Int32] | None = None,
    ) -> None:
        """Starts the copies of the source's `panels`, which fill the tile from its start."""
        for index, panel in enumerate(range(self.panels) if panels is None else panels):
            pointer = self.panel(tile, index, box_index)
            shared, source = self.copy_box.locate(self.descriptor, pointer, place, panel)
            cute.copy(self.descriptor.atom, source, shared, tma_bar_ptr=barrier)

    def prefetch(self, place: Place, panels: range | None = None) -> None:
        for panel in range(self.panels) if panels is None else panels:
            _, source = self.copy_box.locate(self.descriptor, self.base, place, panel)
            cute.prefetch(self.descriptor.atom, source)
