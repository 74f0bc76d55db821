"""The gated activation and its gradient, on a vector of one row's hidden features.

Their operands fill two vectors of the preactivation, in the order that they have in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64

from dualpath.cute_kernels.common import activations, elements, ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.scheduler import clear_tail
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Hidden
from dualpath.cute_kernels.grouped_gemm.moe.common.config import VECTOR
from dualpath.specs.activations import Activation, first_operand_column

Words = Sequence[Int32]


class Gradients(NamedTuple):
    dpreactivation: tuple[Words, Words]
    weighted_hidden: Words
    dot: Float32  # This is the vector's part of `dhidden . hidden`.


@dataclass(frozen=True)
class Gate:
    activation: Activation
    dtype: torch.dtype

    def operand_columns(self, column: Int32, half: Any) -> tuple[Int32, Int32]:
        """Returns where the two vectors start, in a preactivation of `2 * half` columns."""
        if not self.activation.interleave:
            return column, column + half
        run = max(self.activation.interleave, VECTOR)
        first = column + divide(column, run) * run
        return first, first + run

    def operand_offsets(self, hidden: Hidden, row: Int32, feature: Int32) -> list[Int64]:
        """Returns the byte offsets of the two vectors in the preactivation, or in its gradient."""
        columns = self.operand_columns(feature, hidden.inner)
        return [2 * elements.matrix_offset(row, column, 2 * hidden.inner) for column in columns]

    def forward(self, first: Words, second: Words) -> list[Int32]:
        values = self._values(first, second)
        hidden = [
            activations.gated(self.activation, Float32, values[gate], values[linear])
            for gate, linear in self._operands()
        ]
        return elements.narrow(hidden, self.dtype)

    def backward(self, first: Words, second: Words, dhidden: Words, weight: Float32) -> Gradients:
        values, upstream = self._values(first, second), elements.widen(dhidden, self.dtype)
        hidden = elements.widen(self.forward(first, second), self.dtype)
        gradients, dot = list(values), Float32(0)
        for (gate, linear), dy, y in zip(self._operands(), upstream, hidden, strict=True):
            gradients[gate], gradients[linear] = activations.gated_gradients(
                self.activation, Float32, values[gate], values[linear], dy * weight
            )
            dot = ptx.fma(dy, y, dot)
        words = elements.narrow(gradients, self.dtype)
        weighted = elements.narrow([y * weight for y in hidden], self.dtype)
        return Gradients((words[: len(first)], words[len(first) :]), weighted, dot)

    def _values(self, first: Words, second: Words) -> list[Float32]:
        return elements.widen([*first, *second], self.dtype)

    def _operands(self) -> list[tuple[int, int]]:
        """Returns the places of each feature's gate and linear operand among the values."""
        run = min(self.activation.interleave or VECTOR, VECTOR)
        gates = (first_operand_column(column, run) for column in range(VECTOR))
        return [(gate, gate + run) for gate in gates]


def hidden_address(hidden: Hidden, row: Int32, feature: Int32) -> Int64:
    return hidden.hidden + 2 * elements.matrix_offset(row, feature, hidden.inner)


def clear_spare_rows(
    args: Arguments, hidden: Hidden, backward: bool, end: Int32, thread: Int32, threads: int
) -> None:
    """Zeroes what will be read of the rows from `end` on. `threads` of every block take part."""

    def clear(address: Int64, columns: Int32, rows: Int32) -> None:
        problem = args.problem._replace(rows=ptx.select(address != 0, rows, 0), features=columns)
        clear_tail(args._replace(problem=problem, out=address), end, thread, threads)

    read = cutlass.min(end + hidden.spare_rows, args.problem.rows)
    if backward:
        clear(hidden.dpreactivation, 2 * hidden.inner, read)
    else:
        clear(hidden.hidden, hidden.inner, read)
        clear(hidden.preactivation, 2 * hidden.inner, args.problem.rows)
