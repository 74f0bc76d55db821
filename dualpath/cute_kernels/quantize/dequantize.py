"""Decodes one direction. A thread takes 4 x 4 elements, so either data order loads by the word."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dualpath.cute_kernels import ptx
from dualpath.cute_kernels.placeholders import placeholder
from dualpath.cute_kernels.quantize import elements, scales
from dualpath.cute_kernels.quantize.config import DEQUANTIZE_TILE, DequantizeConfig
from dualpath.formats import scale_offset

_TILE_ROWS, _TILE_COLUMNS = DEQUANTIZE_TILE


class Arguments(NamedTuple):
    data: Int64
    scales: Int64
    values: Int64
    rows: Int32
    columns: Int32
    bands: Int32
    tiles_across: Int32


@dataclass(frozen=True)
class DequantizeKernel:
    config: DequantizeConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        self.dequantize(args).launch(
            grid=[args.bands * args.tiles_across, 1, 1],
            block=[_TILE_COLUMNS // 4, _TILE_ROWS // 4, 1],
            stream=stream,
        )

    @cute.kernel
    def dequantize(self, args: Arguments) -> None:
        tile, (x, y, _) = cute.arch.block_idx()[0], cute.arch.thread_idx()
        band = Int32(Uint32(tile) // Uint32(args.tiles_across))
        column = (tile - band * args.tiles_across) * _TILE_COLUMNS + 4 * x
        self._decode_square(args, band * _TILE_ROWS + 4 * y, column)

    def _decode_square(self, args: Arguments, row: Int32, column: Int32) -> None:
        config = self.config
        if config.columnwise and not config.encoding.microscaled:
            columns = [
                self._load(args.data, column + i, row, args.columns, args.rows) for i in range(4)
            ]
            square = [list(values) for values in zip(*columns, strict=True)]
        else:
            square = [
                self._load(args.data, row + i, column, args.rows, args.columns) for i in range(4)
            ]
        if config.columnwise:
            factors = [
                self._factor(args, column + i, row, args.columns, args.rows) for i in range(4)
            ]
        else:
            factors = [
                self._factor(args, row + i, column, args.rows, args.columns) for i in range(4)
            ]
        size = config.dtype.itemsize
        for i, values in enumerate(square):
            decoded = [
                value * factors[j if config.columnwise else i] for j, value in enumerate(values)
            ]
            room = ptx.select(row + i < args.rows, args.columns - column, 0)
            target = args.values + elements.matrix_offset(row + i, column, args.columns) * size
            elements.store_run(
                target, elements.narrow(decoded, config.dtype), size, room, config.vectorized
            )

    def _load(
        self, data: Int64, line: Int32, first: Int32, lines: Int32, depth: Int32
    ) -> list[Float32]:
        address = data + elements.matrix_offset(line, first, depth)
        if self.config.vectorized:
            word = ptx.load_if((line < lines) & (first < depth), address, 4)[0]
        else:
            word = Int32(0)
            for i in range(4):
                word |= ptx.load_if((line < lines) & (first + i < depth), address + i, 1)[0] << (
                    8 * i
                )
        return elements.from_fp8([word], self.config.encoding.e5m2)

    def _factor(
        self, args: Arguments, line: Int32, first: Int32, lines: Int32, depth: Int32
    ) -> Float32:
        encoding = self.config.encoding
        layout, size = encoding.scale_layout(self.config.columnwise), scales.scale_bytes(encoding)
        block = first >> (encoding.block.bit_length() - 1)
        address = args.scales + scale_offset(layout, Int64(line), Int64(block), lines, depth) * size
        return scales.decoding_factor(
            encoding, ptx.load_if((line < lines) & (first < depth), address, size)[0]
        )


def entry_point(config: DequantizeConfig) -> tuple[Any, ...]:
    return DequantizeKernel(config), placeholder(Arguments), cute.runtime.make_fake_stream()
