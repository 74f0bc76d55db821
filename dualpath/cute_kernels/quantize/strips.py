"""Quantizes a tile of 16-bit values in strips of 128, with few instructions for each value.

A thread holds 8 x 8 values as pairs. Maxima are taken on the pairs, and each scale is worked out by
one thread, where `TileWriter` has every thread work out all that it needs.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, ptx, scales
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.quantize.tile import ColumnMap, TileWriter
from dualpath.specs.encoding import Encoding

Rows = list[list[Int32]]

_SIDE, _OWN = 128, 8  # These are the sides of a tile, and of a thread's share.
_WARPS = 8


@dataclass(frozen=True)
class StripWriter(TileWriter):
    def write_pairs(self, rows: Rows, to_column: ColumnMap) -> None:
        encoding = self.config.encoding
        assert encoding is not None
        if encoding.columnwise:
            self._share_column_maxima(rows)
        if encoding.rowwise:
            self._write_rows(encoding, rows, to_column)
        if encoding.columnwise:
            cute.arch.sync_threads()
            when(self.thread < _SIDE, lambda: self._scale_column(encoding, to_column))
            cute.arch.sync_threads()
            self._stage_columns(encoding, unshared(rows) if encoding.rowwise else rows)
            cute.arch.sync_threads()
            self._write_staged(to_column)

    def _largest(self, pairs: Iterable[Int32]) -> Int32:
        larger = functools.partial(ptx.larger_magnitudes, dtype=element_type(self.config.dtype))
        return functools.reduce(larger, pairs)

    def _scale_of(self, encoding: Encoding, maxima: Int32) -> Int32:
        """Even threads take the pair's first value, and odd threads its second."""
        own = elements.widen([maxima >> 16 * (self.thread & 1)], self.config.dtype)[0]
        return scales.from_amax(encoding, cute.arch.fmax(ptx.magnitude(own), Float32(0)))

    def _write_rows(self, encoding: Encoding, rows: Rows, to_column: ColumnMap) -> None:
        maxima = [self._largest(row) for row in rows]
        pairs = [
            self._largest(ptx.prmt(even, odd, halves) for halves in (0x5410, 0x7632))
            for even, odd in zip(maxima[::2], maxima[1::2], strict=True)
        ]
        # While it has several pairs of rows, a lane trades half of them for the other half.
        for distance in (8, 4, 2, 1):
            is_upper, half = (self.x & distance) != 0, len(pairs) // 2
            both = list(zip(pairs[: half or 1], pairs[half:], strict=True))
            kept = [ptx.select(is_upper, upper, lower) for lower, upper in both]
            sent = [ptx.select(is_upper, lower, upper) for lower, upper in both]
            received = (cute.arch.shuffle_sync_bfly(pair, distance) for pair in sent)
            pairs = [self._largest(each) for each in zip(kept, received, strict=True)]
        scale, row = self._scale_of(encoding, *pairs), self.x >> 2 << 1 | self.x & 1
        place = self._first_row() + row, to_column(Int32(0))
        self._store_scale(encoding, scale, *place, False, (self.x & 2) == 0)
        own, words = scales.encoding_factor(encoding, scale), []
        for i, pairs in enumerate(rows):
            factor = cute.arch.shuffle_sync(own, self.thread & 16 | i // 2 * 4 | i % 2)
            values = elements.widen(pairs, self.config.dtype)
            words.append(elements.to_fp8([value * factor for value in values], encoding.e5m2))
        self._store_rows(self.args.outputs.rowwise_data, words, 1, to_column)

    def _share_column_maxima(self, rows: Rows) -> None:
        own = [self._largest(column) for column in zip(*rows, strict=True)]
        maxima = [self._largest((x, cute.arch.shuffle_sync_bfly(x, 16))) for x in own]
        address = _address(self.shared.maxima) + 2 * (_SIDE * (self.y >> 1) + _OWN * self.x)
        when((self.y & 1) == 0, lambda: ptx.store_shared(address, maxima))

    def _scale_column(self, encoding: Encoding, to_column: ColumnMap) -> None:
        address = _address(self.shared.maxima) + 4 * (self.thread >> 1)
        maxima = (ptx.load_shared(address + 2 * _SIDE * warp, 4)[0] for warp in range(_WARPS))
        scale = self._scale_of(encoding, self._largest(maxima))
        factor = ptx.reinterpret(scales.encoding_factor(encoding, scale), Int32)
        ptx.store_shared(_address(self.shared.column_scales) + 4 * self.thread, [factor])
        self._store_scale(
            encoding, scale, self.row_tile * _SIDE, to_column(self.thread), True, True
        )

    def _stage_columns(self, encoding: Encoding, rows: Rows) -> None:
        """A column has a slot of 8 bytes for each thread row. Swizzled, they share no bank."""
        target = _address(self.shared.transposed) + _OWN * (_SIDE * self.x + (self.y ^ self.x))
        first = _address(self.shared.column_scales) + 4 * _OWN * self.x
        factors = [x for at in (0, 16) for x in ptx.load_shared_floats(first + at, 4)]
        for i, factor in enumerate(factors):
            values = [elements.widen([row[i // 2]], self.config.dtype)[i % 2] for row in rows]
            words = elements.to_fp8([value * factor for value in values], encoding.e5m2)
            ptx.store_shared(target + _SIDE * i, words)

    def _write_staged(self, to_column: ColumnMap) -> None:
        """Eight lanes write a column's 128 bytes."""
        args, pitch, chunk = self.args, self.group.packed_rows, self.thread & 7
        first = self.thread >> 6 << 5 | self.thread >> 3 & 7
        row = self.row_tile * _SIDE + 16 * chunk
        column = to_column(Int32(0)) + first
        data = args.outputs.columnwise_data + Int64(self.group.packed_first) * args.columns
        data += elements.matrix_offset(column, row, pitch)
        for i in range(4):
            local = first + _OWN * i
            place = _SIDE * local + 16 * (chunk ^ local >> 4)
            words = ptx.load_shared(_address(self.shared.transposed) + place, 16)
            exists = (column + _OWN * i < args.columns) & (row < pitch)
            swapped = 2 * (i % 2)
            target = data + _OWN * i * Int64(pitch)
            ptx.store_if(exists, target, 16, words[swapped:] + words[:swapped], self.config.streams)


def unshared(rows: Rows) -> Rows:
    """The same pairs, where the compiler can't see that.

    It would otherwise keep their FP32 values from an earlier use, and run out of registers.
    """
    zero = ptx.lane_idx_volatile() >> 5
    return [[pair ^ zero for pair in row] for row in rows]


def _address(buffer: cute.Tensor | None) -> Int32:
    assert buffer is not None
    return Int32(buffer.iterator.toint())
