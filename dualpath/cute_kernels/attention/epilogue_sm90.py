"""Normalises and stores a warp's 16 rows. Warps don't wait for each other here."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels import ptx
from dualpath.cute_kernels.attention import wgmma
from dualpath.cute_kernels.attention.arguments import element_address, load_float
from dualpath.cute_kernels.attention.block_sm90 import WARP_ROWS, Block
from dualpath.cute_kernels.attention.scheduler import Unit
from dualpath.cute_kernels.attention.softmax import Softmax
from dualpath.cute_kernels.attention.tma import PANEL


@dataclass(frozen=True)
class Epilogue:
    block: Block
    warp: Int32  # among the maths warps
    factors: cute.Tensor

    @cute.jit
    def finish_softmax(self, softmax: Softmax, unit: Unit) -> None:
        """Writes the LSE and keeps the factors for `store`, after which `softmax` is free."""
        args = self.block.args
        sinks = cute.make_rmem_tensor(2, Float32)
        sinks.fill(-Float32.inf)
        if args.sinks.address != 0:
            for row in cutlass.range_constexpr(2):
                sinks[row] = load_float(args.sinks, self._token_and_head(unit, row)[1])
        lse = cute.make_rmem_tensor(2, Float32)
        for row in cutlass.range_constexpr(2):
            self.factors[row], lse[row] = softmax.finish(row, sinks[row])
        if args.lse.address != 0:
            # The four lanes of a row agree, so two of them take one row each.
            row = cute.arch.lane_idx() % 4
            token, head = self._token_and_head(unit, row)
            if (row < 2) & (token < unit.tokens):
                address = element_address(args.lse, unit.entry, unit.q_row + token, head, 4)
                ptx.global_array(Float32, address)[0] = ptx.select(row == 0, lse[0], lse[1])

    @cute.jit
    def store(self, output: cute.Tensor, unit: Unit) -> None:
        if self.warp * self.block.out.box.tokens < unit.tokens:
            self._store_through_shared(output, unit)

    def drain(self) -> None:
        """Waits until TMA has read the staging buffer."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()

    def _token_and_head(self, unit: Unit, row: int | Int32) -> tuple[Int32, Int32]:
        packed_heads = self.block.config.packed_heads
        in_unit = cutlass.Uint32(self.warp * WARP_ROWS + cute.arch.lane_idx() // 4 + 8 * row)
        return Int32(in_unit // packed_heads), unit.head + Int32(in_unit % packed_heads)

    def _word(self, output: cute.Tensor, chunk: int, row: int) -> Int32:
        """This thread's two values in 8-column `chunk`."""
        first, factor = 4 * chunk + 2 * row, self.factors[row]
        dtype = self.block.out.box.dtype
        return ptx.pack_pair(output[first] * factor, output[first + 1] * factor, dtype)

    def _store_through_shared(self, output: cute.Tensor, unit: Unit) -> None:
        staging = self.block.out
        token = self.warp * staging.box.tokens
        place = (unit.entry, unit.q_row + token, unit.tokens - token, unit.head)
        panels = range(self.block.config.panels_v)
        for first in panels[:: staging.panels]:
            batch = panels[first : first + staging.panels]
            self.drain()
            for panel in batch:
                words = [self._word(output, 8 * panel + i // 2, i % 2) for i in range(PANEL // 4)]
                wgmma.stage_panel(staging.panel(self.warp, panel - first), words)
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            for panel in batch:
                pointer = staging.panel(self.warp, panel - first)
                shared, target = staging.box.locate(staging.descriptor, pointer, place, panel)
                cute.copy(staging.descriptor.atom, shared, target)
            cute.arch.cp_async_bulk_commit_group()
