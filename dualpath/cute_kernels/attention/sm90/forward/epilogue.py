"""Normalises and stores a warp's 16 rows. Warps don't wait for each other here."""

from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.amax import update_amax
from dualpath.cute_kernels.attention.common.arguments import element_address, load_float
from dualpath.cute_kernels.attention.common.packing import Query
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.attention.common.tma import Place
from dualpath.cute_kernels.attention.sm90.forward.block import Block
from dualpath.cute_kernels.common import fp8, ptx, wgmma
from dualpath.cute_kernels.common.panels import ROW_BYTES, chunk_offset


@dataclass(frozen=True)
class Epilogue:
    block: Block
    warp: Int32  # The index among the consumer warps.
    first_row: Int32  # The warp's first row within the work tile.
    factors: cute.Tensor

    @cute.jit
    def finish_softmax(self, softmax: Softmax, work: WorkTile) -> None:
        """Writes the LSE and keeps the factors for `store`, after which `softmax` is free."""
        args = self.block.args
        sinks = cute.make_rmem_tensor(2, Float32)
        sinks.fill(-Float32.inf)
        if args.sinks.address != 0:
            for row in cutlass.range_constexpr(2):
                sinks[row] = load_float(args.sinks, self._token_and_head(work, row).head)
        lse = cute.make_rmem_tensor(2, Float32)
        for row in cutlass.range_constexpr(2):
            self.factors[row], lse[row] = softmax.finalize(row, sinks[row])
            if cutlass.const_expr(self.block.config.fp8):
                self.factors[row] *= ptx.reinterpret(work.value_descale, Float32)
        if (args.lse.address != 0) & (self.block.feature_split(self.warp >> 2) == 0):
            # The four lanes of a row agree, so two of them take one row each.
            row = cute.arch.lane_idx() % 4
            token, head = self._token_and_head(work, row)
            if (row < 2) & (token < work.tokens):
                address = element_address(args.lse, work.entry, work.q_row + token, head, 4)
                ptx.global_array(Float32, address)[0] = ptx.select(row == 0, lse[0], lse[1])

    @cute.jit
    def store(self, acc_o: cute.Tensor, work: WorkTile) -> None:
        if self.block.packing.token(self.first_row, work.heads) < work.tokens:
            self._scale(acc_o, work)
            self._store_through_shared(acc_o, work)

    def drain(self) -> None:
        """Waits until TMA has read the staging buffer."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()

    def is_live(self, work: WorkTile, row: int) -> Boolean:
        return self._token_and_head(work, row).token < work.tokens

    def _scale(self, acc_o: cute.Tensor, work: WorkTile) -> None:
        config, scaling = self.block.config, self.block.serving.scaling
        if config.dtype.itemsize == 1:
            update_amax(scaling.amax, acc_o, self.factors, lambda row: self.is_live(work, row))
        if config.out_dtype.itemsize == 1:
            for row in range(2):
                self.factors[row] *= ptx.global_array(Float32, scaling.out_scale)[0]

    def _token_and_head(self, work: WorkTile, row: int | Int32) -> Query:
        in_tile = self.first_row + cute.arch.lane_idx() // 4 + 8 * row
        token, head = self.block.packing.token_and_head(in_tile, work.heads)
        return Query(token, work.head + head)

    def _word(self, acc_o: cute.Tensor, chunk: int, row: int) -> Int32:
        """Returns this thread's two values in the 8-column `chunk`, normalised and rounded."""
        first, factor = 4 * chunk + 2 * row, self.factors[row]
        dtype = self.block.out.box.dtype
        return ptx.pack_pair(acc_o[first] * factor, acc_o[first + 1] * factor, dtype)

    def _write_staging(self, acc_o: cute.Tensor, panel: int, pointer: cute.Pointer) -> None:
        dtype, lane = self.block.out.box.dtype, cute.arch.lane_idx()
        if dtype.width == 16:
            chunks = range(cute.size(acc_o) // 4)[8 * panel : 8 * panel + 8]
            words = [self._word(acc_o, chunk, row) for chunk in chunks for row in range(2)]
            wgmma.stmatrix_panel(pointer, words)
            return
        first = Int32(pointer.toint()) + chunk_offset(lane // 4, 0) + lane % 4 * 2
        for chunk in range(cute.size(acc_o) // 4)[16 * panel : 16 * panel + 16]:
            values = [acc_o[4 * chunk + i] * self.factors[i // 2] for i in range(4)]
            word = fp8.pack(values, dtype is cutlass.Float8E5M2)
            address = first ^ (chunk % 16 * 8)
            ptx.store_shared_half(address, word)
            ptx.store_shared_half(address + 8 * ROW_BYTES, word >> 16)

    def _store_through_shared(self, acc_o: cute.Tensor, work: WorkTile) -> None:
        staging, config = self.block.out, self.block.config
        panels = range(config.panels_out)
        offset = self.block.feature_split(self.warp >> 2) * config.panels_out
        for first in panels[:: staging.panels]:
            batch = panels[first : first + staging.panels]
            self.drain()
            for panel in batch:
                self._write_staging(acc_o, panel, staging.panel(self.warp, panel - first))
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            staged = (work, offset + first, len(batch))
            self.block.packing.branch(
                work.heads,
                partial(self._store_by_tma, *staged),
                partial(self._store_by_rows, *staged),
            )

    def _store_by_tma(self, work: WorkTile, first_panel: Int32, panels: int) -> None:
        staging = self.block.out
        token = self.block.packing.token(self.first_row, staging.box.heads)
        place = Place(work.entry, work.q_row + token, work.tokens - token, work.head)
        for panel in range(panels):
            pointer = staging.panel(self.warp, panel)
            operands = staging.box.locate(staging.descriptor, pointer, place, first_panel + panel)
            cute.copy(staging.descriptor.atom, *operands)
        cute.arch.cp_async_bulk_commit_group()

    def _store_by_rows(self, work: WorkTile, first_panel: Int32, panels: int) -> None:
        """In a wide pack a warp's rows don't form a TMA box, so two lanes store each row."""
        block, lane = self.block, ptx.lane_idx_volatile()
        args, size = block.args, block.config.out_dtype.itemsize
        row, chunk = lane >> 1, lane & 1
        token, head = block.packing.token_and_head(self.first_row + row, block.packing.wide)
        first = first_panel * ROW_BYTES + 16 * chunk
        room = ptx.select(token < work.tokens, args.problem.head_dim_v * size - first, 0)
        target = element_address(args.out, work.entry, work.q_row + token, work.head + head, size)
        source = block.out.address(self.warp) + chunk_offset(row, chunk)
        for byte in range(0, panels * ROW_BYTES, 32):
            address = (source ^ byte % ROW_BYTES) + byte // ROW_BYTES * block.out.panel_bytes
            words = ptx.load_shared(address, 16)
            ptx.store_if(byte < room, target + Int64(first) + byte, 16, words)
