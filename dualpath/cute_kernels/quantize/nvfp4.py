"""NVFP4's three kernels: a setup, a pass that finds the amax, and a pass that quantizes.

From sm_90 on they use programmatic dependent launch: each starts before the previous one has ended,
and waits only when it needs that one's results.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced
from dualpath.cute_kernels.quantize import e2m1, groups
from dualpath.cute_kernels.quantize.arguments import NVFP4Arguments
from dualpath.cute_kernels.quantize.config import NVFP4_TILE, NVFP4Config
from dualpath.cute_kernels.quantize.nvfp4_tile import InputTile, TileQuantizer

_ROWS, _COLUMNS = NVFP4_TILE
_WARPS = _ROWS // 16


def warp_max(magnitude: Float32) -> Int32:
    """Returns the bits of the warp's largest. Non-negative floats order as their bits do."""
    return cute.arch.warp_redux_sync(ptx.reinterpret(magnitude, Int32), "max")


@dataclass(frozen=True)
class NVFP4Kernel:
    config: NVFP4Config

    @cute.jit
    def __call__(self, args: NVFP4Arguments, stream: CUstream) -> None:
        config, overlapped = self.config, traced().overlaps_launches
        self.nvfp4_setup(args).launch(
            grid=[groups.BLOCKS if config.grouped else 1, 1, 1],
            block=[groups.THREADS, 1, 1],
            stream=stream,
        )
        across = cute.ceil_div(args.columns, _COLUMNS)
        tiles = args.padded_rows // _ROWS * across
        if (args.given_amax.address == 0) & (tiles > 0):
            self.nvfp4_amax(args, across).launch(
                grid=[tiles, 1, 1], block=[32 * _WARPS, 1, 1], stream=stream, use_pdl=overlapped
            )
        if cutlass.const_expr(config.encoding.rowwise or config.encoding.columnwise):  # noqa: SIM102
            if tiles > 0:
                self.nvfp4_quantize(args, across).launch(
                    grid=[tiles, 1, 1],
                    block=[32 * _WARPS, 1, 1],
                    min_blocks_per_mp=config.blocks_per_sm,
                    preferred_smem_carveout=100,
                    stream=stream,
                    use_pdl=overlapped,
                )

    @cute.kernel
    def nvfp4_setup(self, args: NVFP4Arguments) -> None:
        """Starts each amax at 0, or at what was given."""
        ptx.griddepcontrol_launch_dependents()
        if cutlass.const_expr(self.config.grouped):
            groups.TableWriter(self.config.encoding.packing).write(args.grouping, args.rows)
        thread = cute.arch.block_idx()[0] * groups.THREADS + cute.arch.thread_idx()[0]
        threads, given = cute.arch.grid_dim()[0] * groups.THREADS, args.given_amax
        for group in cutlass.range(thread, args.groups, threads, unroll=1):
            for direction in cutlass.range_constexpr(2):
                offset = direction * given.row_stride + Int64(group) * given.column_stride
                value = ptx.load_if(given.address != 0, given.address + offset * 4, 4)
                target = args.outputs.amax + Int64(direction * args.groups + group) * 4
                ptx.store_if(True, target, 4, value)

    @cute.kernel
    def nvfp4_amax(self, args: NVFP4Arguments, tiles_across: Int32) -> None:
        """Runs from the last tile back, so that it leaves in L2 what the next pass reads first."""
        thread = cute.arch.thread_idx()[0]
        maxima = cutlass.memory.SmemAllocator().allocate_tensor(
            Int32, cute.make_layout((_WARPS, 2))
        )
        self.find_amax(args, tiles_across, thread, maxima, self.warp_maxima)

    @cute.jit
    def find_amax(
        self,
        args: NVFP4Arguments,
        tiles_across: Int32,
        thread: Int32,
        maxima: cute.Tensor,
        measure: cutlass.Constexpr,
    ) -> None:
        """`measure` takes a live tile and the thread, and returns what `warp_maxima` does."""
        if cutlass.const_expr(self.config.grouped):
            ptx.griddepcontrol_wait()
        # From here on the table is complete, for the next kernel too.
        ptx.griddepcontrol_launch_dependents()
        tile = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
        source = self._input_tile(args, tile, tiles_across)
        if source.row < source.group.live_rows:
            found = measure(source, thread)
            for direction in cutlass.range_constexpr(2):
                maxima[thread >> 5, direction] = found[direction]
            cute.arch.sync_threads()
            if thread < 2:
                bits = maxima[0, thread]
                for warp in cutlass.range_constexpr(1, _WARPS):
                    bits = cutlass.max(bits, maxima[warp, thread])
                target = ptx.global_array(Int32, args.outputs.amax).iterator
                target += thread * args.groups + source.group.group
                ptx.griddepcontrol_wait()
                cute.arch.atomic_max(target, bits, sem="relaxed", scope="gpu")

    def warp_maxima(self, source: InputTile, thread: Int32, load: Any = None) -> list[Int32]:
        """Returns the bits of the warp's rowwise and columnwise amax.

        `load` stands in for `source.load`, if the tile is not in global memory.
        """
        config, dtype, load = self.config, self.config.dtype, load or source.load
        row, column = 16 * (thread >> 5), 4 * (thread & 31)
        rows = [load(row + i, column, 4) for i in range(16)]
        plain = e2m1.largest(e2m1.largest_of_each([word for row in rows for word in row], dtype))
        if not config.encoding.hadamard:
            return [warp_max(plain)] * 2
        blocks = zip(*(elements.widen(words, dtype) for words in rows), strict=True)
        exact = e2m1.largest([Float32(0), *map(e2m1.hadamard_amax, blocks)])
        rounded = elements.widen(elements.narrow([exact, exact], dtype), dtype)[0]
        transformed = ptx.select(source.has_block(row), rounded, plain)
        return [warp_max(plain), warp_max(transformed)]

    @cute.kernel
    def nvfp4_quantize(self, args: NVFP4Arguments, tiles_across: Int32) -> None:
        config = self.config
        if cutlass.const_expr(config.grouped):  # noqa: SIM102
            if args.given_amax.address != 0:  # The previous kernel is then the table's writer.
                ptx.griddepcontrol_wait()
        source = self._input_tile(args, cute.arch.block_idx()[0], tiles_across)
        TileQuantizer.allocate(config, args, source).run()

    def _input_tile(self, args: NVFP4Arguments, tile: Int32, across: Int32) -> InputTile:
        row_tile = divide(tile, across)
        row, column = row_tile * _ROWS, (tile - row_tile * across) * _COLUMNS
        group = groups.whole_tensor(args.rows)
        if self.config.grouped:
            group = groups.find(args.grouping, row)
        x = args.x.from_row(group.first, self.config.dtype)
        return InputTile(self.config, x, group, args.columns, row - group.padded_first, column)


def entry_point(config: NVFP4Config) -> tuple[Any, ...]:
    return entry_point_of(NVFP4Kernel(config), NVFP4Arguments)
