"""Activation and quantization in one pass, with one block per tile.

A *row tile* is all the tiles that share their rows.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.common.control import either
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced
from dualpath.cute_kernels.quantize import groups
from dualpath.cute_kernels.quantize.arguments import Arguments
from dualpath.cute_kernels.quantize.config import FusedConfig
from dualpath.cute_kernels.quantize.source import Source
from dualpath.cute_kernels.quantize.tile import Shared, TileWriter
from dualpath.specs.groups import Entry

_DBIAS_WARPS = 16
# This is 100 KiB of shared memory. The rest is L1, which holds the loads in flight.
SHARED_PERCENT = 43


@dataclass(frozen=True)
class FusedKernel:
    config: FusedConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        if cutlass.const_expr(self.config.grouped):
            self._place_groups(args, stream)
        self.fused_quantize(args).launch(
            grid=[args.row_tiles * args.tiles_across, 1, 1],
            block=[self.config.threads, 1, 1],
            min_blocks_per_mp=self.config.blocks_per_sm,
            # Without this, the DSL would ask a GPU for it while compiling.
            preferred_smem_carveout=SHARED_PERCENT,
            stream=stream,
            use_pdl=self.config.grouped and traced().overlaps_launches,
        )
        if cutlass.const_expr(self.config.dbias):
            self.launch_sums(args, stream)

    @cute.jit
    def launch_sums(self, args: Arguments, stream: CUstream) -> None:
        self.sum_row_tiles(args).launch(
            grid=[cute.ceil_div(args.columns, 32), 1, 1], block=[32, _DBIAS_WARPS, 1], stream=stream
        )

    def _place_groups(self, args: Arguments, stream: CUstream) -> None:
        assert self.config.encoding is not None
        groups.TableWriter(self.config.encoding.packing).launch(args.grouping, args.rows, stream)

    @cute.kernel
    def fused_quantize(self, args: Arguments) -> None:
        self._run_tile(args, Shared.allocate(self.config), cute.arch.block_idx()[0])

    def _run_tile(self, args: Arguments, shared: Shared, tile: Int32) -> None:
        config, thread = self.config, cute.arch.thread_idx()[0]
        x, y = thread & (config.across - 1), thread >> (config.across.bit_length() - 1)

        def source(tile: Int32) -> tuple[Int32, Entry, Source]:
            row_tile = divide(tile, args.tiles_across)
            column = (tile - row_tile * args.tiles_across) * config.tile_columns
            group, inputs = groups.whole_tensor(args.rows), args
            if config.grouped:
                # A tile to prefetch may be past the last.
                group = groups.find(
                    args.grouping, cutlass.min(row_tile, args.row_tiles - 1) * config.tile_rows
                )
                row_tile -= group.padded_first >> (config.tile_rows.bit_length() - 1)
                matrix = args.x.from_row(group.first, config.dtype)
                inputs = args._replace(x=matrix, rows=group.live_rows)
            first_row = row_tile * config.tile_rows + y * config.thread_rows
            return (
                row_tile,
                group,
                Source(config, inputs, first_row, column, column + x * config.width),
            )

        if config.grouped:
            ptx.griddepcontrol_wait()
        row_tile, group, own = source(tile)
        writer = TileWriter(config, args, shared, group, row_tile, thread, x, y)

        def quantize() -> None:
            fragments = own.fragments()
            if config.prefetch_rows:
                _, _, next_wave = source(tile + args.wave)
                next_wave.prefetch()
            for fragment in fragments:
                writer.write(fragment)

        if config.grouped:
            live = row_tile * config.tile_rows < group.live_rows
            either(live, quantize, lambda: writer.write_zeros(lambda at: own.tile_column + at))
        else:
            quantize()

    @cute.kernel
    def sum_row_tiles(self, args: Arguments) -> None:
        """Adds up the row tiles' column sums, in an order that depends only on the shape."""
        lane, warp, _ = cute.arch.thread_idx()
        column, dtype = cute.arch.block_idx()[0] * 32 + lane, self.config.dtype
        sums = cutlass.memory.SmemAllocator().allocate_tensor(
            Float32, cute.make_layout((32, _DBIAS_WARPS))
        )
        total = Float32(0)
        if column < args.columns:
            for row_tile in cutlass.range(warp, args.row_tiles, _DBIAS_WARPS, unroll=8):
                address = (
                    args.row_tile_sums + elements.matrix_offset(row_tile, column, args.columns) * 4
                )
                total += ptx.global_array(Float32, address)[0]
        sums[lane, warp] = total
        cute.arch.sync_threads()
        if (warp == 0) & (column < args.columns):
            for other in cutlass.range_constexpr(1, _DBIAS_WARPS):
                total += sums[lane, other]
            element = element_type(dtype)
            ptx.global_array(element, args.outputs.dbias)[column] = element(total)


def entry_point(config: FusedConfig) -> tuple[Any, ...]:
    return entry_point_of(FusedKernel(config), Arguments)
