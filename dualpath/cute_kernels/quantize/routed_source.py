"""Makes a thread's share of a tile of an expert layer's rows, as `specs.routed` defines them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import activations, elements, lanes, ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.quantize.arguments import Matrix, RoutedArguments
from dualpath.cute_kernels.quantize.config import RoutedConfig
from dualpath.cute_kernels.quantize.source import Row
from dualpath.specs.activations import first_operand_column
from dualpath.specs.groups import Entry
from dualpath.specs.routed import SAVED_BLOCK

Keep = Callable[[int, list[Int32]], None]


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


class Result(NamedTuple):
    """A thread's share of a row."""

    words: list[Int32]
    hidden: list[Int32]  # A gradient has these as its companion.
    dot: Float32


def _address(matrix: Matrix, row: Int32, column: Int32, size: int) -> Int64:
    return matrix.address + (Int64(row) * matrix.row_stride + Int64(column)) * size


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

    def words(self, with_dots: bool = True, keep: Keep | None = None) -> list[list[Int32]]:
        """Each row's results as 16-bit pairs, with 0 outside the group.

        If `paired`, the gates' gradients come first, and then the linear operands'. `keep`
        gets each row's index and its words of the companion.
        """
        indices = range(self.config.tile.thread_rows)
        # Every load is issued before the first result is computed.
        if self.config.copies:
            tokens = [self._load_token(i) for i in indices]
            inputs = [self._gather(i, token) for i, token in enumerate(tokens)]
        else:
            inputs = [self._load_operands(i) for i in indices]
        if self.config.strips:
            cute.arch.sync_warp()  # ptxas would move each load down to its use, but not past this.
        results = []
        for i, given in enumerate(inputs):
            results.append(self._result_or_zeros(i, given))
            if keep is not None:
                saved = [word for each in given.saved for word in each.words]
                keep(i, results[i].hidden if self.config.paired else saved)
        if self.config.has_dots and with_dots:
            distances, own = lanes.neighbours(self.config.tile.across), Float32(0)
            for i, (_, _, dot) in enumerate(results):
                own = ptx.select(self.x == i, lanes.reduce(dot, ptx.add, distances), own)
            self.store_dots(own)
        return [result.words for result in results]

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

    def _load(self, valid: Boolean, address: Int64, size: int) -> list[Int32]:
        """Only a coherent load stays on its side of a warp's barrier."""
        load = ptx.load_cached_if if self.config.strips else ptx.load_if
        return load(valid, address, size)

    def _load_float(self, valid: Boolean, address: Int64) -> Float32:
        return ptx.reinterpret(self._load(valid, address, 4)[0], Float32)

    def _load_token(self, i: int) -> Int32:
        if self.config.mode == "copied":
            return self._row(i)
        return self._load(self._is_live(i), self.args.tokens + Int64(self._row(i)) * 4, 4)[0]

    def _load_weight(self, i: int) -> Float32 | None:
        if not self.config.weighted:
            return None
        return self._load_float(self._is_live(i), self.args.row_weights + Int64(self._row(i)) * 4)

    def _gather(self, i: int, token: Int32) -> Inputs:
        valid = self._is_live(i) & (Uint32(token) < Uint32(self.args.x_rows))
        words = self._load(valid, _address(self.args.tile.x, token, self.column, 2), 16)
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
            loads = [self._load(live, _address(args.tile.x, row, at, 2), 16) for at in columns]
            return Inputs([Saved(words, None) for words in loads], [], None)
        for column in columns:
            block = Int64(column >> (SAVED_BLOCK.bit_length() - 1))
            words = self._load(
                live, _address(args.tile.x, row, column, 1), 2 * count // len(columns)
            )
            scale = self._load_float(live, _address(scales, row, block * scales.column_stride, 4))
            saved.append(Saved(words, scale))
        words = self._load(live, _address(args.tile.dy, row, pair, 2), 2 * count)
        return Inputs(saved, words, self._load_weight(i))

    def _result_or_zeros(self, i: int, inputs: Inputs) -> Result:
        """An activation may make -0 of zeros, and padding must be +0."""
        config = self.config
        if config.copies and inputs.weight is None:
            return Result(inputs.words, [], Float32(0))
        if not config.strips:
            words, hidden, dot = self._result(inputs)
            return Result([ptx.select(self._is_live(i), word, 0) for word in words], hidden, dot)
        # Without a branch for each of so many rows, ptxas would mix them, delay loads, and spill.
        count = config.tile.width // 2
        own = count * (1 + config.paired)
        found = cute.make_rmem_tensor(own + count * (config.paired and config.companion) + 1, Int32)
        found.fill(0)

        def compute() -> None:
            words, hidden, dot = self._result(inputs)
            for at, word in enumerate([*words, *hidden, ptx.reinterpret(dot, Int32)]):
                found[at] = word

        when(self._is_live(i), compute)
        *words, dot = (found[at] for at in range(cute.size(found)))
        return Result(words[:own], words[own:], ptx.reinterpret(dot, Float32))

    def _result(self, inputs: Inputs) -> Result:
        config, dtype, dot = self.config, self.config.tile.dtype, Float32(0)

        def weighted(values: Row) -> Row:
            return values if inputs.weight is None else [x * inputs.weight for x in values]

        values = loaded = elements.widen(inputs.words, dtype)
        if config.mode == "activated" or config.has_dots:
            pairs = self._pairs(inputs)
            values = [activations.gated(config.activation, Float32, *pair) for pair in pairs]
        if config.has_dots:
            for value, gradient in zip(values, loaded, strict=True):
                dot = ptx.fma(value, gradient, dot)
        if config.mode != "gradient":
            return Result(elements.narrow(weighted(values), dtype), [], dot)
        hidden = elements.narrow(weighted(values), dtype) if config.companion else []
        return Result(
            elements.narrow(self._gradients(inputs, weighted(loaded)), dtype), hidden, dot
        )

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
