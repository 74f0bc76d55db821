"""NVFP4's quantizer. A tile goes to shared memory, from where a thread reads whole blocks.

Along rows, a warp takes 16 rows of 128, four at a time. Along columns it takes 64 rows of 32, with
a thread on two neighbouring columns. Either way a thread ends with four scales, and four lanes swap
theirs so that each has a word to store.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, lanes, ptx
from dualpath.cute_kernels.common.philox import Philox
from dualpath.cute_kernels.quantize import e2m1
from dualpath.cute_kernels.quantize.arguments import Matrix, NVFP4Arguments
from dualpath.cute_kernels.quantize.config import NVFP4_TILE, NVFP4Config
from dualpath.specs.groups import Entry, scale_place
from dualpath.specs.scale_layout import scale_exists, scale_offset

_ROWS, _COLUMNS = NVFP4_TILE
_ROWWISE, _COLUMNWISE = range(2)  # The order of the two amaxes.


@dataclass(frozen=True)
class InputTile:
    """A tile of the input. Its methods count rows and columns from the tile's corner."""

    config: NVFP4Config
    x: Matrix  # It starts at the group's first row.
    group: Entry
    columns: Int32
    row: Int32  # The tile's first row within the group.
    column: Int32

    def has(self, row: Int32, column: Int32) -> Boolean:
        return (row < self.group.live_rows - self.row) & (column < self.columns - self.column)

    def has_block(self, row: Int32) -> Boolean:
        return self.row + row + 16 <= self.group.live_rows

    def address(self, row: Int32, column: Int32) -> Int64:
        step = 1 if self.config.vectorized else self.x.column_stride
        offset = Int64(self.row + row) * self.x.row_stride + Int64(self.column + column) * step
        return self.x.address + offset * self.config.dtype.itemsize

    def load(self, row: Int32, column: Int32, count: int) -> list[Int32]:
        """Loads `count` adjacent elements as words. Those outside the group are 0."""
        size = self.config.dtype.itemsize
        if self.config.vectorized:
            return ptx.load_if(self.has(row, column), self.address(row, column), count * size)
        values = [
            ptx.load_if(self.has(row, column + i), self.address(row, column + i), size)[0]
            for i in range(count)
        ]
        if size == 4:
            return values
        return [values[i] | values[i + 1] << 16 for i in range(0, count, 2)]


class EncodedBlock(NamedTuple):
    """The 16 E2M1 codes of a block, in two words, and its E4M3 scale."""

    codes: Sequence[Int32]
    scale: Int32

    @staticmethod
    def zeros() -> "EncodedBlock":
        return EncodedBlock([Int32(0)] * 2, Int32(0))


def _swap_bytes(word: Int32, lane: Int32) -> Int32:
    """Transposes bytes among four neighbouring lanes, so that lane i gets byte i of each."""
    for distance, (lower, upper) in ((1, (0x6240, 0x3715)), (2, (0x5410, 0x3276))):
        other = cute.arch.shuffle_sync_bfly(word, distance)
        word = ptx.prmt(word, other, ptx.select(lane & distance == 0, Int32(lower), upper))
    return word


@dataclass(frozen=True)
class TileQuantizer:
    config: NVFP4Config
    args: NVFP4Arguments
    source: InputTile
    shared: Int32
    warp: Int32
    lane: Int32

    @classmethod
    def allocate(
        cls, config: NVFP4Config, args: NVFP4Arguments, source: InputTile, *more: Any
    ) -> "TileQuantizer":
        """`more` is the fields that a subclass adds."""
        size = _ROWS * _COLUMNS * config.dtype.itemsize
        shared = cutlass.memory.SmemAllocator().allocate(size, byte_alignment=128)
        thread = cute.arch.thread_idx()[0]
        return cls(config, args, source, Int32(shared.toint()), thread >> 5, thread & 31, *more)

    @cute.jit
    def run(self) -> None:
        if self.source.row < self.source.group.live_rows:
            self._quantize()
        else:
            self._write_zeros()

    def _write_zeros(self) -> None:
        """Writes a tile that is all padding."""
        if self.config.encoding.rowwise:
            self._zero_rows()
        if self.config.encoding.columnwise and not self.config.fake:
            for step in (0, 16):
                self._store_columns(step, [EncodedBlock.zeros()] * 2, None)
            self._store_column_scales(Int32(0))
        # Later kernels rely on this one ending after those before it.
        ptx.griddepcontrol_wait()

    def _zero_rows(self) -> None:
        if not self.config.fake:
            for step in range(0, 16, 4):
                self._store_row(step, EncodedBlock.zeros(), None)
            self._store_row_scales(Int32(0))

    def _quantize(self) -> None:
        encoding = self.config.encoding
        self._start_loads()
        philox = None
        if encoding.stochastic:
            philox = Philox.load(self.args.rng_state, self.source.group.group)
        ptx.griddepcontrol_wait()
        wanted = (encoding.rowwise, encoding.columnwise)
        amaxes = {direction: self._amax(direction) for direction in range(2) if wanted[direction]}
        tensor_scales = {direction: e2m1.TensorScale.of(x) for direction, x in amaxes.items()}
        ptx.cp_async_wait_all()
        if encoding.columnwise:
            cute.arch.sync_threads()
        else:
            cute.arch.sync_warp()
        if encoding.rowwise:
            self._quantize_rows(tensor_scales[_ROWWISE], philox)
        if encoding.columnwise:
            self._quantize_columns(tensor_scales[_COLUMNWISE], philox)

    def _amax(self, direction: int) -> Float32:
        index = direction * self.args.groups + self.source.group.group
        address = self.args.outputs.amax + Int64(index) * 4
        return ptx.reinterpret(ptx.load_cached(address, 4)[0], Float32)

    def _shared_address(self, row_block: Int32, row: Any, column: Int32) -> Int32:
        """`row` counts within a block of 16. Chunks of 16 bytes are swizzled against conflicts."""
        size = self.config.dtype.itemsize
        byte = column * size
        byte ^= ((byte >> 3) & 48) ^ ((row_block & 3) << 5)
        return self.shared + byte + (16 * row_block + row) * (_COLUMNS * size)

    def load_staged(self, row: Int32, column: Int32, count: int) -> list[Int32]:
        """As `InputTile.load`, for one of this warp's rows in shared memory."""
        address = self._shared_address(self.warp, row & 15, column)
        return ptx.load_shared(address, count * self.config.dtype.itemsize)

    def store_staged(self, row: Int32, column: Int32, words: Sequence[Int32]) -> None:
        ptx.store_shared(self._shared_address(self.warp, row & 15, column), words)

    def _start_loads(self) -> None:
        """Starts loading this warp's 16 rows."""
        if not self.config.vectorized:
            self._gather()
            return
        width, source = 16 // self.config.dtype.itemsize, self.source
        step = 32 * width // _COLUMNS
        row, column = (self.lane * width) >> 7, (self.lane * width) & (_COLUMNS - 1)
        address = source.address(16 * self.warp + row, column)
        for i in range(0, 16, step):
            valid = source.has(16 * self.warp + row + i, column)
            ptx.cp_async_if(valid, self._shared_address(self.warp, row + i, column), address)
            address += source.x.row_stride * (step * self.config.dtype.itemsize)

    @cute.jit
    def _gather(self) -> None:
        for first in cutlass.range(0, 16, 4, unroll=1):
            self._gather_rows(first)

    def _gather_rows(self, first: Int32) -> None:
        column = 4 * self.lane
        rows = [self.source.load(16 * self.warp + first + i, column, 4) for i in range(4)]
        for i, words in enumerate(rows):
            ptx.store_shared(self._shared_address(self.warp, first + i, column), words)

    @cute.jit
    def _quantize_rows(self, tensor_scale: cutlass.Constexpr, philox: cutlass.Constexpr) -> None:
        if self.source.row + 16 * self.warp < self.source.group.live_rows:
            square, scales = self._square_amax(), Int32(0)
            for step in cutlass.range(0, 16, 4, unroll=1):
                encoded = self._encode_row(step + (self.lane >> 3), square, tensor_scale, philox)
                self._store_row(step, encoded, tensor_scale)
                scales = ptx.prmt(scales, encoded.scale, 0x4321)
            self._store_row_scales(scales)
        else:
            self._zero_rows()

    def _store_row_scales(self, scales: Int32) -> None:
        row = self.source.row + 16 * self.warp + 4 * (self.lane & 3) + (self.lane >> 3)
        self._store_scales(scales, row, (self.source.column >> 4) + (self.lane & 4), False)

    def _row_words(self, row: Int32) -> list[Int32]:
        width = 16 // self.config.dtype.itemsize
        return [
            word
            for column in range(0, 16, width)
            for word in ptx.load_shared(
                self._shared_address(self.warp, row, 16 * (self.lane & 7) + column), 16
            )
        ]

    def _square_amax(self) -> Float32:
        if not self.config.encoding.square:
            return Float32(0)
        words = [w for i in range(0, 16, 4) for w in self._row_words(i + (self.lane >> 3))]
        return lanes.reduce(
            e2m1.largest(e2m1.largest_of_each(words, self.config.dtype)), cute.arch.fmax, (8, 16)
        )

    def _encode_row(
        self,
        row: Int32,
        square: Float32,
        tensor_scale: e2m1.TensorScale,
        philox: Philox | None,
    ) -> EncodedBlock:
        source, dtype, words = self.source, self.config.dtype, self._row_words(row)
        line, block = source.row + 16 * self.warp + row, (source.column >> 4) + (self.lane & 7)
        if self.config.encoding.square:
            amax = ptx.select(line < source.group.live_rows, square, 0.0)
        else:
            amax = e2m1.largest(e2m1.largest_of_each(words, dtype))
        random_bits = philox and philox.words(line, 2 * block)
        return self._encode(elements.widen(words, dtype), amax, tensor_scale, random_bits)

    def _encode(
        self,
        values: Sequence[Float32],
        amax: Float32,
        tensor_scale: e2m1.TensorScale,
        random_bits: Any,
    ) -> EncodedBlock:
        scale = tensor_scale.scale(amax)
        factor = tensor_scale.encoding_factor(scale)
        return EncodedBlock(e2m1.encode(values, factor, random_bits), scale)

    def _decode(self, encoded: EncodedBlock, tensor_scale: Any) -> list[Float32]:
        factor = e2m1.decoding_factor(encoded.scale, tensor_scale.amax)
        return [value * factor for word in encoded.codes for value in e2m1.decode(word)]

    def _store_row(
        self, step: Any, encoded: EncodedBlock, tensor_scale: e2m1.TensorScale | None
    ) -> None:
        config, args, group = self.config, self.args, self.source.group
        row = self.source.row + 16 * self.warp + step + (self.lane >> 3)
        column = self.source.column + 16 * (self.lane & 7)
        room = ptx.select(row < group.rows, args.columns - column, 0)
        if not config.fake:
            offset = elements.matrix_offset(group.first + row, column >> 1, (args.columns + 1) >> 1)
            room = room if config.vectorized else (room + 1) >> 1
            elements.store_vector(
                args.outputs.rowwise_data + offset, encoded.codes, 1, room, config.vectorized
            )
            return
        size = config.dtype.itemsize
        words = elements.narrow(self._decode(encoded, tensor_scale), config.dtype)
        target = args.outputs.values + elements.matrix_offset(row, column, args.columns) * size
        for i in range(0, len(words), 4):
            left = room - 4 * i // size
            elements.store_vector(target + 4 * i, words[i : i + 4], size, left, config.vectorized)

    @cute.jit
    def _quantize_columns(self, tensor_scale: cutlass.Constexpr, philox: cutlass.Constexpr) -> None:
        scales = Int32(0)
        for step in cutlass.range(0, 32, 16, unroll=1):
            left, right = self._encode_columns(self._first_column(step), tensor_scale, philox)
            self._store_columns(step, (left, right), tensor_scale)
            scales = ptx.prmt(scales, ptx.prmt(left.scale, right.scale, 0x40), 0x5432)
        self._store_column_scales(scales)

    def _first_column(self, step: Any) -> Int32:
        return 32 * self.warp + step + 2 * (self.lane >> 2)

    def _store_column_scales(self, scales: Int32) -> None:
        column = self.source.column + self._first_column(8 * (self.lane & 2)) + (self.lane & 1)
        self._store_scales(scales, column, self.source.row >> 4, True)

    def _column_words(self, column: Int32) -> list[list[Int32]]:
        size = 2 * self.config.dtype.itemsize
        return [
            ptx.load_shared(self._shared_address(self.lane & 3, i, column), size) for i in range(16)
        ]

    def _encode_columns(
        self, column: Int32, tensor_scale: e2m1.TensorScale, philox: Philox | None
    ) -> list[EncodedBlock]:
        """Encodes a block of each of two adjacent columns."""
        source, encoding, dtype = self.source, self.config.encoding, self.config.dtype
        row_block = self.lane & 3
        rows = self._transformed_words(column) if encoding.hadamard else self._column_words(column)
        maxima = [
            ptx.magnitude(value)
            for words in zip(*rows, strict=True)
            for value in e2m1.largest_of_each(words, dtype)
        ]
        line, block = source.column + column, (source.row >> 4) + row_block
        if encoding.square:
            square = lanes.reduce(e2m1.largest(maxima), cute.arch.fmax, (4, 8, 16))
            maxima = [ptx.select(line + i < source.columns, square, 0.0) for i in range(2)]
        encoded = []
        for i, values in enumerate(zip(*(elements.widen(row, dtype) for row in rows), strict=True)):
            random_bits = philox and philox.words(line + i, 2 * block + 1)
            encoded.append(self._encode(values, maxima[i], tensor_scale, random_bits))
        return encoded

    @cute.jit
    def _transformed_words(self, column: Int32) -> list[list[Int32]]:
        rows = self._transform(self._column_words(column))
        if not self.source.has_block(16 * (self.lane & 3)):
            rows = self._untransformed(column)
        return rows

    def _untransformed(self, column: Int32) -> list[list[Int32]]:
        return [
            [ptx.load_shared_volatile(self._shared_address(self.lane & 3, i, column))]
            for i in range(16)
        ]

    def _transform(self, rows: list[list[Int32]]) -> list[list[Int32]]:
        blocks = zip(*(elements.widen(row, self.config.dtype) for row in rows), strict=True)
        pairs = zip(*map(e2m1.hadamard, blocks), strict=True)
        return [elements.narrow(pair, self.config.dtype) for pair in pairs]

    def _store_columns(
        self, step: Any, encoded: Sequence[EncodedBlock], tensor_scale: e2m1.TensorScale | None
    ) -> None:
        config, args, group = self.config, self.args, self.source.group
        row = self.source.row + 16 * (self.lane & 3)
        column = self.source.column + self._first_column(step)
        if config.fake:
            size = config.dtype.itemsize
            decoded = (self._decode(block, tensor_scale) for block in encoded)
            for i, pair in enumerate(zip(*decoded, strict=True)):
                room = ptx.select(row + i < args.rows, args.columns - column, 0)
                target = elements.matrix_offset(row + i, column, args.columns) * size
                words = elements.narrow(pair, config.dtype)
                elements.store_vector(
                    args.outputs.values + target, words, size, room, config.vectorized
                )
            return
        data = args.outputs.columnwise_data + Int64(group.packed_first >> 1) * args.columns
        pitch = (group.packed_rows + 1) >> 1
        for i in range(2):
            room = ptx.select(column + i < args.columns, pitch - (row >> 1), 0)
            target = data + elements.matrix_offset(column + i, row >> 1, pitch)
            elements.store_vector(target, encoded[i].codes, 1, room, config.whole_columns)

    def _store_scales(self, scales: Int32, line: Int32, block: Int32, columnwise: bool) -> None:
        """`line` and `block` are those of the word that this lane has after the swap."""
        if self.config.fake:
            return
        args, layout = self.args, self.config.encoding.scale_layout(columnwise)
        start, rows, _ = scale_place(
            layout, columnwise, self.source.group, 0, 0, Int64(args.columns)
        )
        extents = (args.columns, rows) if columnwise else (rows, args.columns)
        address = args.outputs.columnwise_scales if columnwise else args.outputs.rowwise_scales
        address += start + scale_offset(layout, Int64(line), Int64(block), *extents)
        word = _swap_bytes(scales, self.lane)
        ptx.store_if(scale_exists(layout, line, block, *extents), address, 4, [word])
