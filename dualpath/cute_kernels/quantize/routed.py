"""Makes a tile of an expert layer's rows, as `specs.routed` defines them, and quantizes it."""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import activations, elements, lanes, ptx
from dualpath.cute_kernels.common.control import either
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced
from dualpath.cute_kernels.quantize import groups
from dualpath.cute_kernels.quantize.arguments import Matrix, RoutedArguments
from dualpath.cute_kernels.quantize.config import RoutedConfig
from dualpath.cute_kernels.quantize.fused import SHARED_PERCENT
from dualpath.cute_kernels.quantize.source import Fragment, Row
from dualpath.cute_kernels.quantize.strips import StripWriter
from dualpath.cute_kernels.quantize.tile import Shared, TileWriter
from dualpath.specs.activations import first_operand_column
from dualpath.specs.groups import Entry
from dualpath.specs.routed import SAVED_BLOCK, TILE_COLUMNS

_BAND_BYTES = 16 << 20
_NARROWEST_BAND = 2  # In tiles. DRAM is slow on shorter pieces of a row.


class Saved(NamedTuple):
    """Adjacent elements of the preactivation, which share a scale."""

    words: list[Int32]
    scale: Float32 | None  # 16-bit elements have none.

    def decoded(self, dtype: torch.dtype) -> Row:
        if self.scale is None:
            return elements.widen(self.words, dtype)
        return [element * self.scale for element in elements.from_fp8(self.words, False)]


class Inputs(NamedTuple):
    """What a thread loads for one row, still packed."""

    saved: list[Saved]
    words: list[Int32]  # They are 16-bit pairs of `dhidden`, or of the token.
    weight: Float32 | None


def _address(matrix: Matrix, row: Int32, column: Int32, size: int) -> Int64:
    return matrix.address + (Int64(row) * matrix.row_stride + Int64(column)) * size


def _load_float(valid: Boolean, address: Int64) -> Float32:
    return ptx.reinterpret(ptx.load_if(valid, address, 4)[0], Float32)


@dataclass(frozen=True)
class Source:
    """A thread's share of a tile: eight columns of a few rows."""

    config: RoutedConfig
    args: RoutedArguments
    group: Entry
    first_row: Int32  # It counts within the group.
    part: Int32  # The tile's place along the row.
    x: Int32  # The thread's place along the tile.

    @property
    def column(self) -> Int32:
        return self.part * self.config.tile.tile_columns + self.x * self.config.tile.width

    def words(self, with_dots: bool = True) -> list[list[Int32]]:
        """Each row's results as 16-bit pairs, with 0 outside the group.

        If `paired`, the gates' gradients come first, and then the linear operands'.
        """
        indices = range(self.config.tile.thread_rows)
        # Every load is issued before the first result is computed.
        if self.config.mode == "gathered":
            tokens = [self._load_token(i) for i in indices]
            inputs = [self._gather(i, token) for i, token in enumerate(tokens)]
        else:
            inputs = [self._load_operands(i) for i in indices]
        results = [self._result(i, given) for i, given in enumerate(inputs)]
        if self.config.mode == "hidden" and with_dots:
            distances, own = lanes.neighbours(self.config.tile.across), Float32(0)
            for i, (_, dot) in enumerate(results):
                own = ptx.select(self.x == i, lanes.reduce(dot, ptx.add, distances), own)
            self.store_dots(own)
        return [row for row, _ in results]

    def store_dots(self, dot: Float32) -> None:
        """The first few threads along the tile store one row's each."""
        offset = elements.matrix_offset(self._row(self.x), self.part, self.args.tile.tiles_across)
        writes = (self.first_row + self.x < self.group.rows) & (
            self.x < self.config.tile.thread_rows
        )
        ptx.store_if(writes, self.args.dots + offset * 4, 4, [ptx.reinterpret(dot, Int32)])

    def _row(self, i: int | Int32) -> Int32:
        return self.group.first + self.first_row + i

    def _is_live(self, i: int) -> Boolean:
        return (self.first_row + i < self.group.rows) & (self.column < self.args.tile.columns)

    def _load_token(self, i: int) -> Int32:
        return ptx.load_if(self._is_live(i), self.args.tokens + Int64(self._row(i)) * 4, 4)[0]

    def _load_weight(self, i: int) -> Float32 | None:
        if not self.config.weighted:
            return None
        return _load_float(self._is_live(i), self.args.row_weights + Int64(self._row(i)) * 4)

    def _gather(self, i: int, token: Int32) -> Inputs:
        valid = self._is_live(i) & (Uint32(token) < Uint32(self.args.x_rows))
        words = ptx.load_if(valid, _address(self.args.tile.x, token, self.column, 2), 16)
        return Inputs([], words, self._load_weight(i))

    @property
    def _places(self) -> tuple[Int32, int, list[Int32]]:
        """The first pair, the number of pairs, and the columns of the preactivation to load."""
        column, run = Uint32(self.column), Uint32(self.args.tile.run)
        is_gradient = self.config.mode == "gradient"
        if self.config.activation.interleave == 1:
            if is_gradient:
                return self.column >> 1, 4, [self.column]
            vectors = (0, 8) if self.config.mode == "activated" else (0,)
            return self.column, 8, [2 * self.column + first for first in vectors]
        # Unless paired, each of a pair's two gradients loads all three inputs.
        is_mixed = is_gradient and not self.config.paired
        pair = column // (2 * run) * run + column % run if is_mixed else column
        first = Int32(first_operand_column(Uint32(pair), run))
        return Int32(pair), 8, [first, first + self.args.tile.run]

    def _load_operands(self, i: int) -> Inputs:
        args, row, live = self.args, self._row(i), self._is_live(i)
        (pair, count, columns), saved, scales = self._places, [], args.x_scales
        if self.config.mode == "activated":
            loads = [ptx.load_if(live, _address(args.tile.x, row, at, 2), 16) for at in columns]
            return Inputs([Saved(words, None) for words in loads], [], None)
        for column in columns:
            block = Int64(column >> (SAVED_BLOCK.bit_length() - 1))
            words = ptx.load_if(
                live, _address(args.tile.x, row, column, 1), 2 * count // len(columns)
            )
            scale = _load_float(live, _address(scales, row, block * scales.column_stride, 4))
            saved.append(Saved(words, scale))
        words = ptx.load_if(live, _address(args.tile.dy, row, pair, 2), 2 * count)
        return Inputs(saved, words, self._load_weight(i))

    def _result(self, i: int, inputs: Inputs) -> tuple[list[Int32], Float32]:
        """Returns this thread's share of a row, and of its dot product."""
        config, dtype, dot = self.config, self.config.tile.dtype, Float32(0)
        if config.mode == "gathered" and inputs.weight is None:
            return inputs.words, dot
        values = loaded = elements.widen(inputs.words, dtype)
        if config.mode in ("activated", "hidden"):
            values = [
                activations.gated(config.activation, Float32, *x) for x in self._pairs(inputs)
            ]
        if config.mode == "hidden":
            for value, gradient in zip(values, loaded, strict=True):
                dot = ptx.fma(value, gradient, dot)
        if inputs.weight is not None:
            values = [value * inputs.weight for value in values]
        if config.mode == "gradient":
            values = self._gradients(inputs, values)
        # An activation may make -0 of zeros, and padding must be +0.
        return [ptx.select(self._is_live(i), x, 0) for x in elements.narrow(values, dtype)], dot

    def _pairs(self, inputs: Inputs) -> list[tuple[Float32, Float32]]:
        runs = [saved.decoded(self.config.tile.dtype) for saved in inputs.saved]
        if self.config.activation.interleave == 1:
            both = [value for run in runs for value in run]
            runs = [both[::2], both[1::2]]
        return list(zip(*runs, strict=True))

    def _gradients(self, inputs: Inputs, upstream: Row) -> Row:
        activation = self.config.activation
        both = [
            activations.gated_gradients(activation, Float32, *pair, dy)
            for pair, dy in zip(self._pairs(inputs), upstream, strict=True)
        ]
        if activation.interleave == 1:
            return [gradient for pair in both for gradient in pair]
        if self.config.paired:
            return [pair[operand] for operand in range(2) for pair in both]
        is_first = self._places[2][0] == self.column
        return [ptx.select(is_first, *pair) for pair in both]


@dataclass(frozen=True)
class RoutedKernel:
    config: RoutedConfig

    @cute.jit
    def __call__(self, args: RoutedArguments, stream: CUstream) -> None:
        tile = self.config.tile
        if cutlass.const_expr(tile.grouped):
            self._place_groups(args, stream)
        self.quantize_routed(args).launch(
            grid=[args.tile.row_tiles * args.tile.tiles_across, 1, 1],
            block=[tile.threads, 1, 1],
            min_blocks_per_mp=tile.blocks_per_sm,
            preferred_smem_carveout=SHARED_PERCENT,
            stream=stream,
            use_pdl=tile.grouped and traced().overlaps_launches,
        )

    def _place_groups(self, args: RoutedArguments, stream: CUstream) -> None:
        encoding = self.config.tile.encoding
        assert encoding is not None
        groups.TableWriter(encoding.packing).launch(args.tile.grouping, args.tile.rows, stream)

    @cute.kernel
    def quantize_routed(self, args: RoutedArguments) -> None:
        self._run_tile(args, Shared.allocate(self.config.tile), cute.arch.block_idx()[0])

    def _place(self, args: RoutedArguments, index: Int32) -> tuple[Int32, Int32]:
        """Several rows gather each token. So tiles go down one band of columns, which fits L2."""
        down, across = args.tile.row_tiles, args.tile.tiles_across
        first = Int32(0)
        if self.config.mode == "gathered":
            band = divide(Int32(_BAND_BYTES // (2 * TILE_COLUMNS)), cutlass.max(args.x_rows, 1))
            band = cutlass.min(cutlass.max(band, _NARROWEST_BAND), across)
            first = divide(index, band * down) * band
            index, across = index - first * down, cutlass.min(band, across - first)
        row_tile = divide(index, across)
        return row_tile, first + index - row_tile * across

    def _run_tile(self, args: RoutedArguments, shared: Shared, index: Int32) -> None:
        tile, thread = self.config.tile, cute.arch.thread_idx()[0]
        x, y = thread & (tile.across - 1), thread >> (tile.across.bit_length() - 1)
        (row_tile, part), group = self._place(args, index), groups.whole_tensor(args.tile.rows)
        if tile.grouped:
            ptx.griddepcontrol_wait()
            group = groups.find(args.tile.grouping, row_tile * tile.tile_rows)
            row_tile -= group.padded_first >> (tile.tile_rows.bit_length() - 1)
        first_row = row_tile * tile.tile_rows + y * tile.thread_rows
        source = Source(self.config, args, group, first_row, part, x)
        kind = StripWriter if self.config.strips else TileWriter
        writer = kind(tile, args.tile, shared, group, row_tile, thread, x, y)
        firsts = [part * tile.tile_columns]
        if self.config.paired:
            gate = Int32(first_operand_column(Uint32(*firsts), Uint32(args.tile.run)))
            firsts = [gate, gate + args.tile.run]
        column_maps = [functools.partial(operator.add, first) for first in firsts]

        def write() -> None:
            rows, words = source.words(), tile.width // 2
            for i, to_column in enumerate(column_maps):
                own = [row[i * words : (i + 1) * words] for row in rows]
                if isinstance(writer, StripWriter):
                    writer.write_pairs(own, to_column)
                else:
                    writer.write(Fragment([elements.widen(x, tile.dtype) for x in own], to_column))

        def write_zeros() -> None:
            for to_column in column_maps:
                writer.write_zeros(to_column)
            if self.config.mode == "hidden":
                source.store_dots(Float32(0))

        if tile.grouped:
            either(row_tile * tile.tile_rows < group.live_rows, write, write_zeros)
        else:
            write()


def entry_point(config: RoutedConfig) -> tuple[Any, ...]:
    return entry_point_of(RoutedKernel(config), RoutedArguments)
