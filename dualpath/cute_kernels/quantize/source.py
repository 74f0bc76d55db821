"""Loads a thread's share of a tile and applies the activation, all in registers."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32

from dualpath.cute_kernels.common import activations, elements, ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.quantize.arguments import Arguments, Matrix
from dualpath.cute_kernels.quantize.config import FusedConfig
from dualpath.specs.activations import first_operand_column

Row = list[Float32]

_NOWHERE = 0x7FFF0000  # A column past every buffer and its padding.


class Fragment(NamedTuple):
    """A thread's results, not yet rounded. Those outside the tensor are 0."""

    rows: list[Row]
    to_column: Callable[[Int32], Int32]  # Maps a column of the tile to the result's column.


@dataclass(frozen=True)
class Source:
    """Inputs outside the tensor read as 0, which every activation maps to 0."""

    config: FusedConfig
    args: Arguments
    first_row: Int32  # This thread's first row.
    tile_column: Int32
    column: Int32  # This thread's first column.
    prefetch_only: bool = False

    def prefetch(self) -> None:
        """Prefetches the inputs into L2."""
        config, row, step = self.config, self.first_row, 1
        if config.dtype == torch.float32:
            # Issue slots are scarce here, so the two threads of a sector divide its rows.
            row, step = row + (divide(self.column, config.width) & 1), 2
        for i in range(0, config.prefetch_rows, step):
            dataclasses.replace(self, prefetch_only=True)._inputs(row + i)

    def fragments(self) -> list[Fragment]:
        config = self.config
        # Every load is issued before the first result is computed.
        inputs = [self._inputs(self.first_row + i) for i in range(config.thread_rows)]
        results = [self._results(*operands) for operands in inputs]
        if not config.paired:
            return [Fragment([row for (row,) in results], lambda local: self.tile_column + local)]
        da, db = map(list, zip(*results, strict=True))
        return [
            Fragment(da, lambda local: self._gradient_column(local, False)),
            Fragment(db, lambda local: self._gradient_column(local, True)),
        ]

    def _inputs(self, row: Int32) -> list[Row]:
        """Returns the operands of this thread's results in a row: x or a and b, then any dy."""
        config, args, column = self.config, self.args, self.column
        gated, backward = config.activation.gated, config.backward
        if not gated:
            matrices = (args.x, args.dy) if backward else (args.x,)
            return [self._load_vector(matrix, row, column, args.columns) for matrix in matrices]
        if not config.vectorized:
            return self._gather_gated(row)
        input_columns = args.columns if backward else 2 * args.columns
        if config.activation.interleave == 1 and backward:
            pairs = self._load_vector(args.x, row, column, input_columns)
            dy = self._load_vector(args.dy, row, column >> 1, input_columns >> 1, config.width // 2)
            return [pairs[::2], pairs[1::2], dy]
        if config.activation.interleave == 1:
            pairs = self._load_vector(args.x, row, 2 * column, input_columns)
            pairs += self._load_vector(args.x, row, 2 * column + config.width, input_columns)
            return [pairs[::2], pairs[1::2]]
        if backward and not config.paired:
            column = self._pair_of(column)
        first = self._first_operand(column)
        operands = [
            self._load_vector(args.x, row, first + shift, input_columns) for shift in (0, args.run)
        ]
        return (
            [*operands, self._load_vector(args.dy, row, column, input_columns >> 1)]
            if backward
            else operands
        )

    def _gather_gated(self, row: Int32) -> list[Row]:
        args, operands = self.args, []
        for i in range(self.config.width):
            column = self.column + i
            valid = (row < args.rows) & (column < args.columns)
            if self.config.backward:
                # Both gradients of a pair need the same three inputs.
                column = self._pair_of(column)
            first = self._first_operand(column)
            sources = [(args.x, first), (args.x, first + args.run), (args.dy, column)]
            operands.append(
                [
                    elements.load_one(self._address(matrix, row, at), valid, self.config.dtype)
                    for matrix, at in sources[: 2 + self.config.backward]
                ]
            )
        return [list(operand) for operand in zip(*operands, strict=True)]

    def _results(self, *operands: Row) -> list[Row]:
        """Returns one row of each tile that this thread holds."""
        config, activation = self.config, self.config.activation
        if activation.function == "identity":
            return [operands[0]]
        # FP32 arithmetic can't get within one ulp of an FP32 result.
        real = Float64 if config.dtype == torch.float32 else Float32
        inputs = [(activation, real, *values) for values in zip(*operands, strict=True)]
        if not activation.gated:
            return [[activations.plain(*values) for values in inputs]]
        if not config.backward:
            return [[activations.gated(*values) for values in inputs]]
        pairs = [activations.gated_gradients(*values) for values in inputs]
        if config.paired:
            return [[da for da, _ in pairs], [db for _, db in pairs]]
        if config.vectorized and activation.interleave == 1:
            return [[gradient for pair in pairs for gradient in pair]]
        if config.vectorized:
            is_first = self._is_first(self.column)
            return [[ptx.select(is_first, *pair) for pair in pairs]]
        return [
            [ptx.select(self._is_first(self.column + i), *pair) for i, pair in enumerate(pairs)]
        ]

    def _first_operand(self, column: Int32) -> Int32:
        """Returns a pair's first input column. Past the last pair, that is past the input."""
        return Int32(first_operand_column(Uint32(column), Uint32(self.args.run)))

    def _pair_of(self, column: Int32) -> Int32:
        """Returns the pair that has a gradient in this column."""
        run = self.args.run
        runs, within = Int32(Uint32(column) // (2 * run)), Int32(Uint32(column) % Uint32(run))
        return runs * run + within

    def _is_first(self, column: Int32) -> Boolean:
        return (Uint32(column) // Uint32(self.args.run)) & 1 == 0

    def _gradient_column(self, local: Int32, second: bool) -> Int32:
        """Past the last pair, the first tile goes on into the scales' padding."""
        column, pairs = self.tile_column + local, self.args.columns >> 1
        inside = self._first_operand(column) + (self.args.run if second else 0)
        return ptx.select(column < pairs, inside, _NOWHERE if second else column + pairs)

    def _address(self, matrix: Matrix, row: Int32, column: Any) -> Int64:
        step = 1 if self.config.vectorized else matrix.column_stride
        offset = Int64(row) * matrix.row_stride + Int64(column) * step
        return matrix.address + offset * self.config.dtype.itemsize

    def _load_vector(
        self, matrix: Matrix, row: Int32, column: Int32, columns: Int32, count: int = 0
    ) -> Row:
        """Loads `count` adjacent elements, by default a thread's width."""
        dtype, count = self.config.dtype, count or self.config.width

        def valid(at: Int32) -> Boolean:
            return (row < self.args.rows) & (Uint32(at) < Uint32(columns))

        if self.prefetch_only:
            ptx.prefetch_l2_if(valid(column), self._address(matrix, row, column))
            return []
        if self.config.vectorized:
            words = ptx.load_if(
                valid(column), self._address(matrix, row, column), count * dtype.itemsize
            )
            return elements.widen(words, dtype)
        return [
            elements.load_one(self._address(matrix, row, column + i), valid(column + i), dtype)
            for i in range(count)
        ]
