"""The tile quantizer, which writes every output from a block's results in registers."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, ptx, scales
from dualpath.cute_kernels.common.lanes import neighbours, reduce
from dualpath.cute_kernels.quantize import e2m1
from dualpath.cute_kernels.quantize.arguments import Arguments
from dualpath.cute_kernels.quantize.config import FusedConfig
from dualpath.cute_kernels.quantize.source import Fragment, Row
from dualpath.specs.encoding import Encoding
from dualpath.specs.groups import Entry, scale_place
from dualpath.specs.scale_layout import scale_exists, scale_offset

ColumnMap = Callable[[Int32], Int32]
Grid = list[list[Any]]  # A grid has one entry per result of a thread.


def _amax(values: Sequence[Float32]) -> Float32:
    """Skips NaN, as fmax does."""
    return functools.reduce(cute.arch.fmax, map(ptx.magnitude, values), Float32(0))


def _max_over_lanes(value: Float32, count: int) -> Float32:
    return reduce(value, cute.arch.fmax, neighbours(count))


def _columns_of(rows: Grid) -> Grid:
    return [list(column) for column in zip(*rows, strict=True)]


def _to_fp4(lines: Grid) -> list[Int32]:
    """Returns each line's codes in the low bits of a word. A line has 2, 4 or 8 values."""
    words = e2m1.encode_scaled([value for line in lines for value in line], None)
    bits = 4 * len(lines[0])
    if bits == 32:
        return words
    return [(word >> shift) & ((1 << bits) - 1) for word in words for shift in range(0, 32, bits)]


@dataclass(frozen=True)
class Shared:
    """Shared memory for what crosses warps. A buffer is None if the config has no use for it."""

    maxima: cute.Tensor | None  # Indexed by (column, thread row).
    column_scales: cute.Tensor | None
    sums: cute.Tensor | None  # Indexed by (column, thread row).
    transposed: cute.Tensor | None  # Indexed by (word of four FP8 rows, column).
    column_codes: cute.Tensor | None  # FP4 codes, indexed by (column, thread row).

    @staticmethod
    def allocate(config: FusedConfig) -> "Shared":
        allocator, encoding = cutlass.memory.SmemAllocator(), config.encoding

        def buffer(needed: bool, dtype: Any, *shape: int) -> cute.Tensor | None:
            layout = cute.make_layout(shape)
            return allocator.allocate_tensor(dtype, layout, byte_alignment=16) if needed else None

        reduces = encoding is not None and (encoding.columnwise or encoding.square)
        transposes = encoding is not None and encoding.columnwise and encoding.transposes
        stages = transposes and not config.fake
        fp4 = encoding is not None and encoding.per_byte == 2
        return Shared(
            buffer(reduces, Float32, config.tile_columns, config.down),
            buffer(reduces, Int32, config.tile_columns, 1),
            buffer(config.dbias, Float32, config.tile_columns, config.down),
            buffer(stages and not fp4, Int32, config.tile_rows // 4, config.tile_columns),
            buffer(stages and fp4, Int32, config.tile_columns, config.down),
        )


@dataclass(frozen=True)
class TileWriter:
    config: FusedConfig
    args: Arguments
    shared: Shared
    group: Entry
    row_tile: Int32  # The index within the group.
    thread: Int32
    x: Int32  # This thread's coordinates in the block.
    y: Int32

    def write(self, fragment: Fragment) -> None:
        config, to_column = self.config, fragment.to_column
        if config.dbias:
            self._write_column_sums(fragment)
        if config.encoding is None:
            self._store_values(fragment.rows, to_column)
            return
        # Quantize the rounded result, so that fusing changes no byte.
        rows = fragment.rows
        if config.activation.function != "identity":
            rows = [
                elements.widen(elements.narrow(row, config.dtype), config.dtype) for row in rows
            ]
        self._quantize(config.encoding, rows, to_column)

    def write_zeros(self, to_column: ColumnMap) -> None:
        """Writes a tile that lies past its group's rows. Here even a BlockFP8 scale is 0."""
        config, encoding, outputs = self.config, self.config.encoding, self.args.outputs
        assert encoding is not None
        zero, row, blocks = Int32(0), self.row_tile * config.tile_rows, 128 // encoding.block
        rows = [[zero] * (config.width // 4)] * config.thread_rows
        if encoding.rowwise:
            if encoding.per_byte == 2:
                self._store_fp4_rows([zero] * config.thread_rows, to_column)
            else:
                self._store_rows(outputs.rowwise_data, rows, 1, to_column)
            line, column = self.thread // blocks, to_column(self.thread % blocks * encoding.block)
            writes = line < (1 if encoding.square else config.tile_rows)
            self._store_scale(encoding, zero, row + line, column, False, writes)
        if encoding.columnwise:
            if not encoding.transposes:
                self._store_rows(outputs.columnwise_data, rows, 1, to_column)
            elif encoding.per_byte == 2:
                self._store_fp4_columns(lambda *_: zero, to_column)
            else:
                self._store_columns(lambda _: zero, to_column)
            writes = self.thread < (1 if encoding.square else config.tile_columns)
            self._store_scale(encoding, zero, row, to_column(self.thread), True, writes)

    def _quantize(self, encoding: Encoding, rows: list[Row], to_column: ColumnMap) -> None:
        config = self.config
        by_column = None
        if encoding.columnwise or encoding.square:
            maxima = [_amax(column) for column in _columns_of(rows)]
            if encoding.square:
                maxima = [_max_over_lanes(_amax(maxima), config.across)] * config.width
            self._write_shared(self.shared.maxima, maxima)
        # The rows need no other warp, so they overlap the exchange of the column maxima.
        if encoding.rowwise and not encoding.square:
            maxima = [_amax(row) for row in rows]
            by_row = self._row_scales(encoding, maxima, to_column)
            self._store_elements(
                encoding, rows, [[s] * config.width for s in by_row], to_column, False
            )
        if not config.fake:
            self._merge_amax(maxima)
        if encoding.columnwise or encoding.square:
            cute.arch.sync_threads()
            self._reduce_columns(encoding, to_column)
            cute.arch.sync_threads()
            by_column = [self._read_shared(self.shared.column_scales)] * config.thread_rows
            if encoding.square and encoding.rowwise:
                self._store_elements(encoding, rows, by_column, to_column, False)
            if encoding.columnwise:
                self._store_elements(encoding, rows, by_column, to_column, True)

    def _row_scales(
        self, encoding: Encoding, maxima: list[Float32], to_column: ColumnMap
    ) -> list[Int32]:
        lanes = encoding.block // self.config.width
        found = [scales.from_amax(encoding, _max_over_lanes(amax, lanes)) for amax in maxima]
        # The lanes of a block all know its rows' scales. Each stores a different one.
        lane = self.x & (lanes - 1)
        for first in range(0, len(found), lanes):
            group, mine = found[first : first + lanes], found[first]
            for i, scale in enumerate(group[1:], 1):
                mine = ptx.select(lane == i, scale, mine)
            row = self._first_row() + first + lane
            self._store_scale(
                encoding, mine, row, self._first_column(to_column), False, lane < len(group)
            )
        return found

    @cute.jit
    def _reduce_columns(self, encoding: cutlass.Constexpr, to_column: cutlass.Constexpr) -> None:
        """A thread finishes one column's amax, and writes that column's scale."""
        for first in cutlass.range_constexpr(0, self.config.tile_columns, self.config.threads):
            if first + self.thread < self.config.tile_columns:
                self._reduce_column(encoding, first + self.thread, to_column)

    def _reduce_column(self, encoding: Encoding, local: Int32, to_column: ColumnMap) -> None:
        maxima, column_scales = self.shared.maxima, self.shared.column_scales
        assert maxima is not None and column_scales is not None
        if encoding.swizzle:
            # In this order a warp's 32 scales fall into 4 sectors, not 16.
            local = (local & -128) + (local & 3) * 32 + ((local & 127) >> 2)
        scale = scales.from_amax(
            encoding, _amax([maxima[local, y] for y in range(self.config.down)])
        )
        column_scales[local, 0] = scale
        row, column = self.row_tile * self.config.tile_rows, to_column(local)
        writes = local == 0 if encoding.square else Boolean(True)
        if encoding.columnwise:
            self._store_scale(encoding, scale, row, column, True, writes)
        if encoding.square and encoding.rowwise:
            self._store_scale(encoding, scale, row, column, False, writes)

    def _store_scale(
        self,
        encoding: Encoding,
        scale: Int32,
        row: Int32,
        column: Int32,
        columnwise: bool,
        writes: Boolean,
    ) -> None:
        if self.config.fake:
            return
        args, layout = self.args, encoding.scale_layout(columnwise)
        line, along = (column, row) if columnwise else (row, column)
        start, pitch, rows = 0, args.rows, args.rows
        if self.config.grouped:
            whole = (args.rows, args.grouping.padded_capacity, Int64(args.columns))
            start, pitch, rows = scale_place(layout, columnwise, self.group, *whole)
        lines, length = (args.columns, rows) if columnwise else (rows, args.columns)
        strides = (args.columns, pitch) if columnwise else (pitch, args.columns)
        block = along >> (encoding.block.bit_length() - 1)
        if encoding.square:
            # Padding gets 0, which an E8M0 scale is already.
            scale = ptx.select(along < length, scale, 0)
        size = encoding.scale_bytes
        address = args.outputs.columnwise_scales if columnwise else args.outputs.rowwise_scales
        address += (start + scale_offset(layout, Int64(line), Int64(block), *strides)) * size
        ptx.store_if(
            writes & scale_exists(layout, line, block, lines, length), address, size, [scale]
        )

    def _store_elements(
        self,
        encoding: Encoding,
        rows: list[Row],
        block_scales: Grid,
        to_column: ColumnMap,
        columnwise: bool,
    ) -> None:
        def times(values: Grid, factor: Callable[[Encoding, Int32], Float32]) -> Grid:
            # Scales repeat along one axis, and each needs its factor only once.
            factors = {id(s): s for row in block_scales for s in row}
            factors = {key: factor(encoding, scale) for key, scale in factors.items()}
            return [
                [value * factors[id(scale)] for value, scale in zip(*pair, strict=True)]
                for pair in zip(values, block_scales, strict=True)
            ]

        scaled, outputs = times(rows, scales.encoding_factor), self.args.outputs
        if columnwise and self.shared.transposed is not None:
            self._store_transposed(encoding, scaled, to_column)
            return
        if encoding.per_byte == 2:
            if self.config.fake:
                decoded = [e2m1.decode(codes, self.config.width) for codes in _to_fp4(scaled)]
                self._store_values(times(decoded, scales.decoding_factor), to_column)
            elif columnwise:
                self._store_fp4_transposed(scaled, to_column)
            else:
                self._store_fp4_rows(_to_fp4(scaled), to_column)
            return
        words = [elements.to_fp8(row, encoding.e5m2) for row in scaled]
        if self.config.fake:
            decoded = [elements.from_fp8(row, encoding.e5m2) for row in words]
            self._store_values(times(decoded, scales.decoding_factor), to_column)
        else:
            self._store_rows(
                outputs.columnwise_data if columnwise else outputs.rowwise_data, words, 1, to_column
            )

    def _store_values(self, rows: list[Row], to_column: ColumnMap) -> None:
        dtype = self.config.dtype
        words = [elements.narrow(row, dtype) for row in rows]
        self._store_rows(self.args.outputs.values, words, dtype.itemsize, to_column)

    def _store_rows(
        self, address: Int64, rows: Grid, element_bytes: int, to_column: ColumnMap
    ) -> None:
        args, column = self.args, self._first_column(to_column)
        for i, words in enumerate(rows):
            row = self._first_row() + i
            room = ptx.select(row < self.group.rows, args.columns - column, 0)
            offset = elements.matrix_offset(self.group.first + row, column, args.columns)
            target = address + offset * element_bytes
            elements.store_vector(
                target, words, element_bytes, room, self.config.vectorized, self.config.streams
            )

    def _store_transposed(self, encoding: Encoding, scaled: Grid, to_column: ColumnMap) -> None:
        """Transposes in shared memory, so that a warp writes one column's 128 bytes at once."""
        config, staged = self.config, self.shared.transposed
        assert staged is not None
        rotation = 32 // config.across  # This spreads a warp's writes over the banks.
        for i, column in enumerate(_columns_of(scaled)):
            for j, word in enumerate(elements.to_fp8(column, encoding.e5m2)):
                word_row = (self.y * (config.thread_rows // 4) + j + self.x * rotation) & 31
                staged[word_row, self.x * config.width + i] = word
        cute.arch.sync_threads()
        lane, shift = self.thread & 31, config.width.bit_length() - 1
        self._store_columns(
            lambda local: staged[(lane + (local >> shift) * rotation) & 31, local], to_column
        )

    def _store_columns(self, word_of: Callable[[Int32], Int32], to_column: ColumnMap) -> None:
        """`word_of` gives this lane's four rows of a column of the tile."""
        config, args = self.config, self.args
        lane, warps = self.thread & 31, config.threads // 32
        row = self.row_tile * config.tile_rows + 4 * lane
        first_column = to_column(Int32(0))  # A tile is one block wide, so its columns are adjacent.
        data = args.outputs.columnwise_data + Int64(self.group.packed_first) * args.columns
        pitch = self.group.packed_rows
        for first in range(0, config.tile_columns, warps):
            local = first + (self.thread >> 5)
            word, column = word_of(local), first_column + local
            room = ptx.select(column < args.columns, pitch - row, 0)
            target = data + elements.matrix_offset(column, row, pitch)
            elements.store_vector(target, [word], 1, room, config.vectorized)

    def _store_fp4_rows(self, rows: list[Int32], to_column: ColumnMap) -> None:
        args, column = self.args, self._first_column(to_column)
        for i, codes in enumerate(rows):
            row = self._first_row() + i
            room = ptx.select(row < self.group.rows, args.columns - column, 0)
            pitch = (args.columns + 1) >> 1
            offset = elements.matrix_offset(self.group.first + row, column >> 1, pitch)
            self._store_fp4(args.outputs.rowwise_data + offset, codes, self.config.width, room)

    def _store_fp4_transposed(self, scaled: Grid, to_column: ColumnMap) -> None:
        """A thread has only a few codes of each column, so words are joined in shared memory."""
        staged, height = self.shared.column_codes, self.config.thread_rows
        assert staged is not None
        self._write_shared(staged, _to_fp4(_columns_of(scaled)))
        cute.arch.sync_threads()

        def word_of(local: Int32, word: Int32) -> Int32:
            parts = 8 // height
            codes = (staged[local, word * parts + i] << (4 * height * i) for i in range(parts))
            return functools.reduce(operator.or_, codes)

        self._store_fp4_columns(word_of, to_column)

    def _store_fp4_columns(
        self, word_of: Callable[[Int32, Int32], Int32], to_column: ColumnMap
    ) -> None:
        """`word_of` gives eight rows of a column of the tile. Adjacent lanes share a column."""
        config, args = self.config, self.args
        words = config.tile_rows // 8
        word, length = self.thread & (words - 1), self.group.packed_rows
        row = self.row_tile * config.tile_rows + 8 * word
        data = args.outputs.columnwise_data + Int64(self.group.packed_first >> 1) * args.columns
        for first in range(0, config.tile_columns, config.threads // words):
            local = first + (self.thread >> (words.bit_length() - 1))
            column = to_column(local)
            room = ptx.select(column < args.columns, length - row, 0)
            target = data + elements.matrix_offset(column, row >> 1, (length + 1) >> 1)
            self._store_fp4(target, word_of(local, word), 8, room)

    def _store_fp4(self, address: Int64, codes: Int32, count: int, room: Int32) -> None:
        """Stores the first `room` of `count` codes. If vectorized, `room` covers all or none."""
        if self.config.vectorized:
            ptx.store_if(room > 0, address, count // 2, [codes])
            return
        for i in range(0, count, 2):
            # An odd line ends in half a byte of padding, where an activation may have put -0.
            byte = (codes >> (4 * i)) & ptx.select(room > i + 1, Int32(0xFF), 0x0F)
            ptx.store_if(room > i, address + i // 2, 1, [byte])

    @cute.jit
    def _merge_amax(self, maxima: cutlass.Constexpr) -> None:
        if self.args.outputs.amax != 0:
            # Non-negative floats order as their bits do.
            bits = ptx.reinterpret(_max_over_lanes(_amax(maxima), 32), Int32)
            target = ptx.global_array(Int32, self.args.outputs.amax).iterator + self.group.group
            # Most warps see that they can't raise it, and spare the one address an atomic.
            if ((self.thread & 31) == 0) & (
                bits > cute.arch.load(target, Int32, sem="relaxed", scope="gpu")
            ):
                cute.arch.atomic_max(target, bits, sem="relaxed", scope="gpu")

    @cute.jit
    def _write_column_sums(self, fragment: cutlass.Constexpr) -> None:
        self._write_shared(
            self.shared.sums, [_sum(column) for column in _columns_of(fragment.rows)]
        )
        cute.arch.sync_threads()
        for first in cutlass.range_constexpr(0, self.config.tile_columns, self.config.threads):
            if first + self.thread < self.config.tile_columns:
                self._write_column_sum(first + self.thread, fragment)

    def _write_column_sum(self, local: Int32, fragment: Fragment) -> None:
        args, sums, column = self.args, self.shared.sums, fragment.to_column(local)
        assert sums is not None
        total = ptx.reinterpret(_sum([sums[local, y] for y in range(self.config.down)]), Int32)
        target = (
            args.row_tile_sums + elements.matrix_offset(self.row_tile, column, args.columns) * 4
        )
        ptx.store_if(column < args.columns, target, 4, [total])

    def _own_columns(self, buffer: Any, y: Any) -> cute.Tensor:
        return cute.local_tile(buffer[None, y], (self.config.width,), (self.x,))

    def _write_shared(self, buffer: Any, values: list[Any]) -> None:
        registers = cute.make_rmem_tensor(len(values), buffer.element_type)
        for i, value in enumerate(values):
            registers[i] = value
        cute.autovec_copy(registers, self._own_columns(buffer, self.y))

    def _read_shared(self, buffer: Any) -> list[Int32]:
        registers = cute.make_rmem_tensor(self.config.width, Int32)
        cute.autovec_copy(self._own_columns(buffer, 0), registers)
        return [registers[i] for i in range(self.config.width)]

    def _first_row(self) -> Int32:
        return self.row_tile * self.config.tile_rows + self.y * self.config.thread_rows

    def _first_column(self, to_column: ColumnMap) -> Int32:
        return to_column(self.x * self.config.width)


def _sum(values: Sequence[Float32]) -> Float32:
    return functools.reduce(ptx.add, values)
