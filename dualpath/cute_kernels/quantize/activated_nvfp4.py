"""NVFP4's two passes over an activation's result. Each computes it anew from the inputs."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced
from dualpath.cute_kernels.quantize import e2m1, groups
from dualpath.cute_kernels.quantize.arguments import Arguments, NVFP4Arguments
from dualpath.cute_kernels.quantize.config import NVFP4_TILE, ActivatedNVFP4Config
from dualpath.cute_kernels.quantize.fused import FusedKernel
from dualpath.cute_kernels.quantize.nvfp4 import NVFP4Kernel, warp_max
from dualpath.cute_kernels.quantize.nvfp4_tile import InputTile, TileQuantizer
from dualpath.cute_kernels.quantize.source import Fragment, Row, Source
from dualpath.specs.activations import first_operand_column

_ROWS, _COLUMNS = NVFP4_TILE
_WARPS = _ROWS // 16
_THREADS = 32 * _WARPS
_RESERVED_BYTES = 1024  # The driver takes this much shared memory for each block.


@dataclass(frozen=True)
class StagedQuantizer(TileQuantizer):
    """It quantizes a tile that is in shared memory already."""

    def _start_loads(self) -> None:
        pass


@dataclass(frozen=True)
class ResultTiles:
    """A block's tile of the result, or its two tiles if they are paired gradients.

    A warp computes 16 rows, which its lanes divide into runs of adjacent rows.
    """

    config: ActivatedNVFP4Config
    args: NVFP4Arguments
    inputs: Arguments
    place: InputTile  # If the tiles are paired, its column counts pairs.
    thread: Int32

    @property
    def _thread_rows(self) -> int:
        return _ROWS * self.config.source.across // _THREADS

    def quantizer(self, shared: Int32, index: Any) -> StagedQuantizer:
        config, tile = self.config, self.place
        if config.source.paired:
            run = self.inputs.run
            first = Int32(first_operand_column(tile.column, run))
            tile = dataclasses.replace(tile, column=first + index * run)
        shared += index * config.tile_bytes
        warp, lane = self.thread >> 5, self.thread & 31
        return StagedQuantizer(config.blocks, self.args, tile, shared, warp, lane)

    @cute.jit
    def largest(self) -> Float32:
        """Returns the largest magnitude among this thread's results."""
        found = Float32(0)
        for step in cutlass.range(0, self._thread_rows, self.config.source.thread_rows, unroll=1):
            found = self._larger(found, step)
        return found

    def _larger(self, found: Float32, step: Int32) -> Float32:
        dtype = self.config.blocks.dtype
        rows = [row for fragment in self._fragments(step) for row in fragment.rows]
        words = [word for row in rows for word in elements.narrow(row, dtype)]
        return e2m1.largest([found, *e2m1.largest_of_each(words, dtype)])

    @cute.jit
    def stage(self, shared: Int32) -> Row:
        """Writes the rounded results to shared memory, and returns this thread's column sums."""
        sums = [Float32(0)] * self.config.source.width
        for step in cutlass.range(0, self._thread_rows, self.config.source.thread_rows, unroll=1):
            sums = self._stage_rows(shared, step, sums)
        return sums

    def _stage_rows(self, shared: Int32, step: Int32, sums: Row) -> Row:
        first, column = self._corner(step)
        for index, fragment in enumerate(self._fragments(step)):
            quantizer = self.quantizer(shared, index)
            for i, row in enumerate(fragment.rows):
                if self.config.source.dbias:
                    sums = list(map(ptx.add, sums, row))
                row = self._with_zero_padding(row, first + i, column)
                words = elements.narrow(row, self.config.blocks.dtype)
                quantizer.store_staged(first + i, column, words)
        return sums

    def _with_zero_padding(self, values: Row, row: Int32, column: Int32) -> Row:
        """An odd line ends in half a byte of padding, where an activation may have put -0."""
        blocks = self.config.blocks
        if blocks.vectorized and (blocks.whole_columns or not blocks.encoding.columnwise):
            return values
        step = 0 if blocks.vectorized else 1
        return [
            ptx.select(self.place.has(row, column + i * step), value, 0.0)
            for i, value in enumerate(values)
        ]

    def write_column_sums(self, sums: Row, shared: Int32) -> None:
        """Adds up the threads' sums. Each thread then finishes one column of the row tile."""
        width, down = self.config.source.width, _THREADS // self.config.source.across
        words = [ptx.reinterpret(value, Int32) for value in sums]
        for i in range(0, width, 4):
            ptx.store_shared(shared + 4 * (width * self.thread + i), words[i : i + 4])
        cute.arch.sync_threads()
        total = Float32(0)
        for y in range(down):
            (part,) = ptx.load_shared_floats(shared + 4 * (_COLUMNS * y + self.thread), 1)
            total = ptx.add(total, part)
        column, columns = self.place.column + self.thread, self.inputs.columns
        offset = elements.matrix_offset(self.place.row // _ROWS, column, columns)
        target = self.inputs.row_tile_sums + offset * 4
        ptx.store_if(column < columns, target, 4, [ptx.reinterpret(total, Int32)])

    def _corner(self, step: Int32) -> tuple[Int32, Int32]:
        """Returns this thread's first row and column of a step, within the tile."""
        source = self.config.source
        x, y = self.thread & (source.across - 1), self.thread >> (source.across.bit_length() - 1)
        return y * self._thread_rows + step, x * source.width

    def _fragments(self, step: Int32) -> list[Fragment]:
        (row, column), place = self._corner(step), self.place
        where = place.row + row, place.column, place.column + column
        return Source(self.config.source, self.inputs, *where).fragments()


@dataclass(frozen=True)
class ActivatedNVFP4Kernel(NVFP4Kernel):
    activated: ActivatedNVFP4Config

    @cute.jit
    def __call__(self, args: NVFP4Arguments, inputs: Arguments, stream: CUstream) -> None:
        self.nvfp4_setup(args).launch(grid=[1, 1, 1], block=[groups.THREADS, 1, 1], stream=stream)
        encoding, overlapped = self.config.encoding, traced().overlaps_launches
        if args.given_amax.address == 0:
            self.activated_amax(args, inputs).launch(
                grid=[inputs.row_tiles * inputs.tiles_across, 1, 1],
                block=[_THREADS, 1, 1],
                min_blocks_per_mp=self.config.blocks_per_sm,
                preferred_smem_carveout=self._carveout(self._amax_bytes),
                stream=stream,
                use_pdl=overlapped,
            )
        if cutlass.const_expr(encoding.rowwise or encoding.columnwise):
            self.activated_nvfp4(args, inputs).launch(
                grid=[args.padded_rows // _ROWS * inputs.tiles_across, 1, 1],
                block=[_THREADS, 1, 1],
                min_blocks_per_mp=self.config.blocks_per_sm,
                preferred_smem_carveout=self._carveout(self._staged_bytes + self._sum_bytes),
                stream=stream,
                use_pdl=overlapped,
            )
        if cutlass.const_expr(self.activated.source.dbias):
            FusedKernel(self.activated.source).launch_sums(inputs, stream)

    @property
    def _staged_bytes(self) -> int:
        return self.activated.tiles * self.activated.tile_bytes

    @property
    def _sum_bytes(self) -> int:
        source = self.activated.source
        return source.dbias * _THREADS * source.width * torch.float32.itemsize

    @property
    def _amax_bytes(self) -> int:
        """Only the transform needs whole columns, and so a tile in shared memory."""
        return self._staged_bytes * self.config.encoding.hadamard + 8 * _WARPS

    def _carveout(self, block_bytes: int) -> int:
        """Asks for no more than the blocks need. The rest is L1, which holds loads in flight."""
        needed = self.config.blocks_per_sm * (block_bytes + _RESERVED_BYTES)
        return min(100, -(-100 * needed // (traced().family.shared_bytes + _RESERVED_BYTES)))

    @cute.kernel
    def activated_amax(self, args: NVFP4Arguments, inputs: Arguments) -> None:
        self._find_activated_amax(args, inputs)

    def _find_activated_amax(self, args: NVFP4Arguments, inputs: Arguments) -> None:
        allocator, thread = cutlass.memory.SmemAllocator(), cute.arch.thread_idx()[0]
        hadamard = self.config.encoding.hadamard
        shared = _allocate(allocator, self._staged_bytes) if hadamard else Int32(0)
        maxima = allocator.allocate_tensor(Int32, cute.make_layout((_WARPS, 2)))

        def measure(place: InputTile, thread: Int32) -> list[Int32]:
            tiles = ResultTiles(self.activated, args, inputs, place, thread)
            if not hadamard:
                return [warp_max(tiles.largest())] * 2
            tiles.stage(shared)
            cute.arch.sync_warp()
            return self._staged_maxima(tiles, shared)

        self.find_amax(args, inputs.tiles_across, thread, maxima, measure)

    @cute.jit
    def _staged_maxima(self, tiles: cutlass.Constexpr, shared: Int32) -> list[Int32]:
        found = [Int32(0)] * 2
        for index in cutlass.range(self.activated.tiles, unroll=1):
            found = self._raised(found, tiles.quantizer(shared, index), tiles.thread)
        return found

    def _raised(self, found: list[Int32], tile: StagedQuantizer, thread: Int32) -> list[Int32]:
        own = self.warp_maxima(tile.source, thread, tile.load_staged)
        return list(map(cutlass.max, found, own))

    @cute.kernel
    def activated_nvfp4(self, args: NVFP4Arguments, inputs: Arguments) -> None:
        place = self._input_tile(args, cute.arch.block_idx()[0], inputs.tiles_across)
        tiles = ResultTiles(self.activated, args, inputs, place, cute.arch.thread_idx()[0])
        size = self._staged_bytes + self._sum_bytes
        self._quantize_tiles(tiles, _allocate(cutlass.memory.SmemAllocator(), size))

    @cute.jit
    def _quantize_tiles(self, tiles: cutlass.Constexpr, shared: Int32) -> None:
        if tiles.place.row < tiles.place.group.live_rows:
            self._stage(tiles, shared)
        for index in cutlass.range(self.activated.tiles, unroll=1):
            self._quantize_tile(tiles, shared, index)

    def _stage(self, tiles: ResultTiles, shared: Int32) -> None:
        sums = tiles.stage(shared)
        if self.activated.source.dbias:
            tiles.write_column_sums(sums, shared + self._staged_bytes)

    def _quantize_tile(self, tiles: ResultTiles, shared: Int32, index: Int32) -> None:
        tiles.quantizer(shared, index).run()


def _allocate(allocator: Any, size: int) -> Int32:
    return Int32(allocator.allocate(size, byte_alignment=128).toint())


def entry_point(config: ActivatedNVFP4Config) -> tuple[Any, ...]:
    return entry_point_of(ActivatedNVFP4Kernel(config.blocks, config), NVFP4Arguments, Arguments)
