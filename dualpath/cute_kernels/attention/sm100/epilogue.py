"""Normalises and stores a warp's 32 rows, one slice of features at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.amax import update_amax
from dualpath.cute_kernels.attention.common.arguments import element_address, load_float
from dualpath.cute_kernels.attention.common.packing import Query
from dualpath.cute_kernels.attention.common.row_layout import WHOLE_ROWS
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.attention.common.split_kv import KVSplits
from dualpath.cute_kernels.attention.common.tma import Place, Tiles
from dualpath.cute_kernels.attention.sm100.block import REGION_COLUMNS, Block
from dualpath.cute_kernels.attention.sm100.config import SPLIT_WARPS, WARP_ROWS
from dualpath.cute_kernels.common import elements, ptx, tcgen05
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.panels import ROW_BYTES, chunk_offset

_MERGED_AT_ONCE = 32  # SliceFeatures. More would spill.


class SliceFeatures(NamedTuple):
    """A slice holds the features from `held` on, and stores those from `first` up to `end`."""

    held: Int32
    first: Int32
    end: Int32

    def includes(self, column: int) -> Boolean:
        return (self.held + column >= self.first) & (self.held + column < self.end)


def pack_row(values: Sequence[Float32], dtype: torch.dtype) -> list[Int32]:
    if dtype.itemsize == 1:
        return elements.to_fp8(values, dtype == torch.float8_e5m2)
    return elements.narrow(values, dtype)


@dataclass(frozen=True)
class Epilogue:
    block: Block
    warp: Int32  # The index among the softmax warps.
    output: Int32  # The address of the warp's output in tensor memory.
    softmax: Softmax

    @cute.jit
    def finish_pass(self, work: WorkTile, value_pass: Int32) -> None:
        config, softmax = self.block.config, self.softmax
        has_rows = self.block.packing.token(self.warp * WARP_ROWS, work.heads) < work.tokens
        # A warp without rows takes part too, since that is what frees its slot.
        merges = (work.splits > 1) & (self.warp < SPLIT_WARPS)
        if has_rows | merges:
            row_max, row_sum = softmax.row_max[0], softmax.row_sum[0]
            for index in cutlass.range(config.slices_per_pass, unroll=1):
                value_slice = value_pass * config.slices_per_pass + index
                acc_o = cute.make_rmem_tensor(config.slice_features, Float32)
                if work.keys > 0:
                    tcgen05.load(self.output + index * REGION_COLUMNS, acc_o)
                else:
                    acc_o.fill(0.0)
                softmax.row_max[0], softmax.row_sum[0] = row_max, row_sum
                wanted = has_rows
                if merges:
                    wanted &= self._splits(value_slice, acc_o).merge(work, self._is_live(work))
                if wanted:
                    self._store(work, value_slice, acc_o)

    def drain(self) -> None:
        """Waits until TMA has read the staging buffer."""
        if self.block.out is not None:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()

    def _splits(self, value_slice: Int32, acc_o: cute.Tensor) -> KVSplits:
        config, splitting = self.block.config, self.block.serving.splitting
        index, passes = value_slice * SPLIT_WARPS + self.warp, cute.size(acc_o) // _MERGED_AT_ONCE
        return KVSplits(splitting, config.split_warps, index, self.softmax, acc_o, passes)

    def _query(self, work: WorkTile) -> Query:
        row = self.warp * WARP_ROWS + ptx.lane_idx_volatile()
        token, head = self.block.packing.token_and_head(row, work.heads)
        return Query(token, work.head + head)

    def _is_live(self, work: WorkTile) -> Boolean:
        return self._query(work).token < work.tokens

    @cute.jit
    def _finish_softmax(self, work: WorkTile, value_slice: Int32) -> Float32:
        """Writes the LSE, and returns the factor that normalises the output."""
        args, (token, head) = self.block.args, self._query(work)
        sink = Float32(-Float32.inf)
        if args.sinks.address != 0:
            sink = load_float(args.sinks, head)
        factor, lse = self.softmax.finalize(0, sink)
        if (args.lse.address != 0) & (value_slice == 0) & (token < work.tokens):
            address = element_address(args.lse, work.entry, work.q_row + token, head, 4)
            ptx.global_array(Float32, address)[0] = lse
        return factor

    def _store(self, work: WorkTile, value_slice: Int32, acc_o: cute.Tensor) -> None:
        block, config, scaling = self.block, self.block.config, self.block.serving.scaling
        factors = cute.make_rmem_tensor(1, Float32)
        factors[0] = self._finish_softmax(work, value_slice)
        if config.fp8:
            factors[0] *= ptx.reinterpret(work.value_descale, Float32)
        if config.dtype.itemsize == 1:
            update_amax(scaling.amax, acc_o, factors, lambda _: self._is_live(work), WHOLE_ROWS)
        if config.out_dtype.itemsize == 1:
            factors[0] *= ptx.global_array(Float32, scaling.out_scale)[0]
        WHOLE_ROWS.scale(acc_o, 0, factors[0])
        words = pack_row(WHOLE_ROWS.values(acc_o, 0), config.out_dtype)
        features = SliceFeatures(
            held=block.first_panel_v(value_slice) * config.panel_features,
            first=value_slice * config.slice_features,
            end=block.args.problem.head_dim_v,
        )
        by_rows = partial(self._store_by_rows, work, features, words)
        if block.out is None:
            by_rows()
        else:
            # In a wide pack a warp's rows don't form a TMA box.
            by_tma = partial(self._store_by_tma, block.out, work, features, words)
            block.packing.branch(work.heads, by_tma, by_rows)

    def _store_by_rows(self, work: WorkTile, features: SliceFeatures, words: list[Int32]) -> None:
        args, size = self.block.args, self.block.config.out_dtype.itemsize
        token, head = self._query(work)
        target = element_address(args.out, work.entry, work.q_row + token, head, size)
        target += Int64(features.held * size)
        for i in range(0, len(words), 4):
            wanted = (token < work.tokens) & features.includes(4 * i // size)
            ptx.store_if(wanted, target + 4 * i, 16, words[i : i + 4])

    def _store_by_tma(
        self, staging: Tiles, work: WorkTile, features: SliceFeatures, words: list[Int32]
    ) -> None:
        token = self.block.packing.token(self.warp * WARP_ROWS, staging.box.heads)
        place = Place(work.entry, work.q_row + token, work.tokens - token, work.head)
        row = staging.address(self.warp) + chunk_offset(ptx.lane_idx_volatile(), 0)
        columns, panel_words = staging.box.columns, ROW_BYTES // 4

        def copy_out(pointer: cute.Pointer, panel: Int32) -> None:
            operands = staging.box.locate(staging.descriptor, pointer, place, panel)
            cute.copy(staging.descriptor.atom, *operands)

        for index in range(len(words) // panel_words):
            stage, own = index % staging.panels, words[index * panel_words :]
            if stage == 0:
                self.drain()
            for chunk in range(panel_words // 4):
                address = (row ^ chunk << 4) + stage * staging.panel_bytes
                ptx.store_shared(address, own[4 * chunk : 4 * chunk + 4])
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            pointer, panel = staging.panel(self.warp, stage), divide(features.held, columns) + index
            when(features.includes(index * columns), partial(copy_out, pointer, panel))
            cute.arch.cp_async_bulk_commit_group()
