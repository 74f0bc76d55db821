"""NVFP4's two passes over an expert layer's rows. Each makes its tile anew, in shared memory."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced
from dualpath.cute_kernels.quantize import groups
from dualpath.cute_kernels.quantize.arguments import NVFP4Arguments, RoutedArguments
from dualpath.cute_kernels.quantize.config import NVFP4_TILE, RoutedNVFP4Config
from dualpath.cute_kernels.quantize.nvfp4 import NVFP4Kernel
from dualpath.cute_kernels.quantize.nvfp4_tile import InputTile, TileQuantizer
from dualpath.cute_kernels.quantize.routed_source import Source

_ROWS, _COLUMNS = NVFP4_TILE
_WARPS = _ROWS // 16
_HALF_WARP_ROWS = 8


@dataclass(frozen=True)
class RowQuantizer(TileQuantizer):
    """Each half of a warp makes eight of the warp's 16 rows."""

    routed: RoutedNVFP4Config
    inputs: RoutedArguments

    @cute.jit
    def stage(self, with_dots: cutlass.Constexpr) -> None:
        for step in cutlass.range(0, _HALF_WARP_ROWS, self.routed.rows.tile.thread_rows, unroll=1):
            self._stage_rows(step, with_dots)

    def _stage_rows(self, step: Int32, with_dots: bool) -> None:
        first = _HALF_WARP_ROWS * (self.lane >> 4) + step
        for i, words in enumerate(self._source(first).words(with_dots)):
            ptx.store_shared(
                self._shared_address(self.warp, first + i, 8 * (self.lane & 15)), words
            )

    def _source(self, first: Int32) -> Source:
        tile = self.source
        row, part = tile.row + 16 * self.warp + first, divide(tile.column, _COLUMNS)
        return Source(self.routed.rows, self.inputs, tile.group, row, part, self.lane & 15)

    def _start_loads(self) -> None:
        self.stage(True)

    def _write_zeros(self) -> None:
        if self.routed.rows.mode == "hidden":
            for step in range(0, _HALF_WARP_ROWS, self.routed.rows.tile.thread_rows):
                self._source(_HALF_WARP_ROWS * (self.lane >> 4) + step).store_dots(Float32(0))
        super()._write_zeros()


@dataclass(frozen=True)
class RoutedNVFP4Kernel(NVFP4Kernel):
    routed: RoutedNVFP4Config

    @cute.jit
    def __call__(self, args: NVFP4Arguments, inputs: RoutedArguments, stream: CUstream) -> None:
        self.nvfp4_setup(args).launch(
            grid=[groups.BLOCKS, 1, 1], block=[groups.THREADS, 1, 1], stream=stream
        )
        grid = [inputs.tile.row_tiles * inputs.tile.tiles_across, 1, 1]
        overlapped = traced().overlaps_launches
        self.routed_amax(args, inputs).launch(
            grid=grid, block=[32 * _WARPS, 1, 1], stream=stream, use_pdl=overlapped
        )
        self.routed_nvfp4(args, inputs).launch(
            grid=grid,
            block=[32 * _WARPS, 1, 1],
            min_blocks_per_mp=self.config.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=overlapped,
        )

    @cute.kernel
    def routed_amax(self, args: NVFP4Arguments, inputs: RoutedArguments) -> None:
        self._find_routed_amax(args, inputs)

    def _find_routed_amax(self, args: NVFP4Arguments, inputs: RoutedArguments) -> None:
        allocator = cutlass.memory.SmemAllocator()
        shared = Int32(allocator.allocate(2 * _ROWS * _COLUMNS, byte_alignment=128).toint())
        maxima = allocator.allocate_tensor(Int32, cute.make_layout((_WARPS, 2)))

        def staged(source: InputTile, thread: Int32) -> list[Int32]:
            place = self.config, args, source, shared, thread >> 5, thread & 31
            quantizer = RowQuantizer(*place, self.routed, inputs)
            quantizer.stage(False)
            cute.arch.sync_warp()
            return self.warp_maxima(source, thread, quantizer.load_staged)

        self.find_amax(args, inputs.tile.tiles_across, cute.arch.thread_idx()[0], maxima, staged)

    @cute.kernel
    def routed_nvfp4(self, args: NVFP4Arguments, inputs: RoutedArguments) -> None:
        source = self._input_tile(args, cute.arch.block_idx()[0], inputs.tile.tiles_across)
        RowQuantizer.allocate(self.config, args, source, self.routed, inputs).run()


def entry_point(config: RoutedNVFP4Config) -> tuple[Any, ...]:
    return entry_point_of(RoutedNVFP4Kernel(config.blocks, config), NVFP4Arguments, RoutedArguments)
