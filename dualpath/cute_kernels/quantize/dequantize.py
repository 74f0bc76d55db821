"""Decodes one direction, in squares of 4 x 4 so that either data order loads by the word."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, ptx, scales
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.quantize import e2m1, groups
from dualpath.cute_kernels.quantize.arguments import Grouping
from dualpath.cute_kernels.quantize.config import DequantizeConfig
from dualpath.specs.groups import Entry, scale_place
from dualpath.specs.scale_layout import scale_offset


class Arguments(NamedTuple):
    data: Int64
    scales: Int64
    amax: Int64
    values: Int64
    rows: Int32
    columns: Int32
    row_tiles: Int32
    tiles_across: Int32
    grouping: Grouping


@dataclass(frozen=True)
class DequantizeKernel:
    config: DequantizeConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        if cutlass.const_expr(self.config.grouped):
            groups.TableWriter(self.config.encoding.packing).launch(
                args.grouping, args.rows, stream
            )
        rows, columns = self.config.tile
        self.dequantize(args).launch(
            grid=[args.row_tiles * args.tiles_across, 1, 1],
            block=[32, rows * columns // (128 * self.config.thread_rows), 1],
            stream=stream,
        )

    @cute.kernel
    def dequantize(self, args: Arguments) -> None:
        config, tile = self.config, cute.arch.block_idx()[0]
        (lane, warp, _), (rows, columns) = cute.arch.thread_idx(), config.tile
        across = 32 // config.down
        warps_across = columns // (4 * across)
        x = (lane & across - 1) + across * (warp & warps_across - 1)
        y = divide(lane, across) + config.down * divide(warp, warps_across)
        row_tile = divide(tile, args.tiles_across)
        column = (tile - row_tile * args.tiles_across) * columns + 4 * x
        self._decode(args, row_tile * rows + config.thread_rows * y, column)

    def _decode(self, args: Arguments, row: Int32, column: Int32) -> None:
        config, group = self.config, groups.whole_tensor(args.rows)
        if config.grouped:
            group = groups.find(args.grouping, row)
            row -= group.padded_first
        firsts = range(0, config.thread_rows, 4)
        rows = [values for i in firsts for values in self._square(args, group, row + i, column)]
        amax = None
        if config.encoding.tensor_scale:
            address = args.amax + Int64(group.group) * 4
            amax = ptx.reinterpret(ptx.load_if(group.live_rows > 0, address, 4)[0], Float32)
        coordinates = [
            (row, column + i) if config.columnwise else (row + i, column) for i in range(4)
        ]
        factors = [self._factor(args, group, amax, *at) for at in coordinates]
        size = config.dtype.itemsize
        for i, values in enumerate(rows):
            decoded = [
                value * factors[j if config.columnwise else i] for j, value in enumerate(values)
            ]
            room = ptx.select(row + i < group.rows, args.columns - column, 0)
            offset = elements.matrix_offset(group.first + row + i, column, args.columns)
            words = elements.narrow(decoded, config.dtype)
            elements.store_vector(args.values + offset * size, words, size, room, config.vectorized)

    def _square(
        self, args: Arguments, group: Entry, row: Int32, column: Int32
    ) -> list[list[Float32]]:
        if self.config.transposed:
            data = args.data + self._bytes(Int64(group.packed_first)) * args.columns
            extents = (args.columns, group.live_rows, group.packed_rows)
            columns = [self._load(data, column + i, row, *extents) for i in range(4)]
            return [list(values) for values in zip(*columns, strict=True)]
        data = args.data + Int64(group.first) * self._bytes(args.columns)
        extents = (group.live_rows, args.columns, args.columns)
        return [self._load(data, row + i, column, *extents) for i in range(4)]

    def _bytes(self, count: Any) -> Any:
        return (count + 1) >> 1 if self.config.encoding.per_byte == 2 else count

    def _load(
        self, data: Int64, line: Int32, first: Int32, lines: Int32, length: Int32, pitch: Int32
    ) -> list[Float32]:
        encoding, size = self.config.encoding, self._bytes(4)
        address = data + elements.matrix_offset(line, self._bytes(first), self._bytes(pitch))
        if self.config.vectorized:
            word = ptx.load_if((line < lines) & (first < length), address, size)[0]
        else:
            word = Int32(0)
            for i in range(size):
                valid = (line < lines) & (first + i * 4 // size < length)
                word |= ptx.load_if(valid, address + i, 1)[0] << (8 * i)
        return (
            e2m1.decode(word, 4)
            if encoding.element == "e2m1"
            else elements.from_fp8([word], encoding.e5m2)
        )

    def _factor(
        self, args: Arguments, group: Entry, amax: Float32 | None, row: Int32, column: Int32
    ) -> Float32:
        encoding, columnwise = self.config.encoding, self.config.columnwise
        layout, size = encoding.scale_layout(columnwise), encoding.scale_bytes
        start, rows = 0, args.rows
        if self.config.grouped:
            whole = (args.rows, args.grouping.padded_capacity, Int64(args.columns))
            start, rows, _ = scale_place(layout, columnwise, group, *whole)
        line, first = (column, row) if columnwise else (row, column)
        extents = (args.columns, rows) if columnwise else (rows, args.columns)
        block = first >> (encoding.block.bit_length() - 1)
        offset = start + scale_offset(layout, Int64(line), Int64(block), *extents)
        valid = (row < group.live_rows) & (column < args.columns)
        scale = ptx.load_if(valid, args.scales + offset * size, size)[0]
        if amax is not None:
            return e2m1.decoding_factor(scale, amax)
        return scales.decoding_factor(encoding, scale)


def entry_point(config: DequantizeConfig) -> tuple[Any, ...]:
    return entry_point_of(DequantizeKernel(config), Arguments)
