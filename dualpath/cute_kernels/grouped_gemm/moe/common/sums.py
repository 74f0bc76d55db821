"""The layer's sums that are no GEMM. Each adds in a fixed order, in FP32."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, lanes, ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.moe.common import tables
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Routing, Rows, Table
from dualpath.cute_kernels.grouped_gemm.moe.common.config import VECTOR
from dualpath.cute_kernels.grouped_gemm.moe.common.routing import expert_of, token_and_rank, word

_THREADS = 256
_LOADS_AHEAD = 4
_LINE_LANES = 8  # This many lanes read one 128-byte line.
_LINES = _THREADS // _LINE_LANES


def _load_vector(wanted: Any, rows: Rows, row: Int32, column: Int32) -> list[Int32]:
    return ptx.load_if(wanted, rows.address + Int64(row) * rows.stride + Int64(2 * column), 16)


def _load_weight(wanted: Any, routing: Routing, row: Int32) -> Float32:
    return elements.load_one(word(routing.weight_of_row, row), wanted, torch.float32)


def _zeros() -> cute.Tensor:
    sums = cute.make_rmem_tensor(VECTOR, Float32)
    sums.fill(0.0)
    return sums


def _add(sums: cute.Tensor, values: Sequence[Float32], weight: Float32) -> None:
    for i, value in enumerate(values):
        sums[i] = ptx.fma(value, weight, sums[i])


@dataclass(frozen=True)
class Combine:
    """Adds up each token's rows. A block takes one token."""

    dtype: torch.dtype
    weighted: bool
    threads: int = 128

    @cute.jit
    def launch(self, routing: Routing, rows: Rows, out: Rows, columns: Int32, stream: Any) -> None:
        self.moe_combine(routing, rows, out, columns).launch(
            grid=[routing.tokens, 1, 1], block=[self.threads, 1, 1], stream=stream
        )

    @cute.kernel
    def moe_combine(self, routing: Routing, rows: Rows, out: Rows, columns: Int32) -> None:
        token, start = cute.arch.block_idx()[0], VECTOR * cute.arch.thread_idx()[0]
        for column in cutlass.range(start, columns, VECTOR * self.threads, unroll=1):
            sums = _zeros()
            for first in cutlass.range(0, routing.top_k, _LOADS_AHEAD, unroll=1):
                self._add_rows(sums, routing, rows, token, first, column)
            target = out.address + Int64(token) * out.stride + Int64(2 * column)
            ptx.store_if(True, target, 16, self._rounded(sums))

    def _row(self, routing: Routing, token: Int32, rank: Int32) -> Int32:
        """It is negative for a choice that adds nothing."""
        address = word(routing.row_of_choice, token * routing.top_k + rank)
        (row,) = ptx.load_if(rank < routing.top_k, address, 4)
        return ptx.select(rank < routing.top_k, row, -1)

    def _rounded(self, sums: cute.Tensor) -> list[Int32]:
        return elements.narrow([sums[i] for i in range(VECTOR)], self.dtype)

    def _add_rows(
        self,
        sums: cute.Tensor,
        routing: Routing,
        rows: Rows,
        token: Int32,
        first: Int32,
        column: Int32,
    ) -> None:
        found, terms = [self._row(routing, token, first + i) for i in range(_LOADS_AHEAD)], []
        for row in found:
            weight = _load_weight(row >= 0, routing, row) if self.weighted else Float32(1)
            terms.append((_load_vector(row >= 0, rows, row, column), weight))
        for words, weight in terms:
            _add(sums, elements.widen(words, self.dtype), weight)


@dataclass(frozen=True)
class RoutingGradient:
    """Adds up each choice's parts of `dhidden . hidden`, and `dout . down_bias`."""

    dtype: torch.dtype

    @cute.jit
    def launch(
        self, routing: Routing, dots: Int64, parts: Int32, dout: Rows, columns: Int32, bias: Table,
        out: Table, stream: Any,
    ) -> None:  # fmt: skip
        self.moe_routing_gradient(routing, dots, parts, dout, columns, bias, out).launch(
            grid=[divide_up(routing.choices, _LINES), 1, 1], block=[_THREADS, 1, 1], stream=stream
        )

    @cute.kernel
    def moe_routing_gradient(
        self, routing: Routing, dots: Int64, parts: Int32, dout: Rows, columns: Int32, bias: Table,
        out: Table,
    ) -> None:  # fmt: skip
        thread = cute.arch.thread_idx()[0]
        choice = cute.arch.block_idx()[0] * _LINES + divide(thread, _LINE_LANES)
        expert, lane = expert_of(routing, choice, routing.choices), thread & _LINE_LANES - 1
        (token, rank), is_real = token_and_rank(routing, choice), expert < routing.experts
        (row,) = ptx.load_if(is_real, word(routing.row_of_choice, choice), 4)
        total, own_dots = Float32(0), dots + 4 * elements.matrix_offset(row, 0, parts)
        for part in cutlass.range(lane, parts, _LINE_LANES):
            total += elements.load_one(word(own_dots, part), is_real, torch.float32)
        if is_real & (bias.address != 0):
            for column in cutlass.range(VECTOR * lane, columns, VECTOR * _LINE_LANES, unroll=1):
                values = elements.widen(_load_vector(True, dout, token, column), self.dtype)
                for i in cutlass.range_constexpr(VECTOR):
                    total += values[i] * tables.load_float(is_real, bias, expert, column + i)
        total = lanes.reduce(total, operator.add, lanes.neighbours(_LINE_LANES))
        tables.store_float((choice < routing.choices) & (lane == 0), out, token, rank, total)


@dataclass(frozen=True)
class BiasGradient:
    """Adds up each expert's rows. A block takes a line's width of one expert."""

    dtype: torch.dtype
    gathered: bool  # The source has a row for each token, which gets the routing weight.

    @cute.jit
    def launch(self, routing: Routing, rows: Rows, columns: Int32, out: Table, stream: Any) -> None:
        blocks = routing.experts * divide_up(columns, VECTOR * _LINE_LANES)
        self.moe_bias_gradient(routing, rows, columns, out).launch(
            grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream
        )

    @cute.kernel
    def moe_bias_gradient(self, routing: Routing, rows: Rows, columns: Int32, out: Table) -> None:
        thread, width = cute.arch.thread_idx()[0], VECTOR * _LINE_LANES
        shared = cutlass.memory.SmemAllocator().allocate_tensor(Float32, VECTOR * _THREADS)
        across = divide_up(columns, width)
        expert = divide(cute.arch.block_idx()[0], across)
        left = (cute.arch.block_idx()[0] - expert * across) * width
        (start,) = ptx.load_if(expert > 0, word(routing.offsets, expert - 1), 4)
        (end,) = ptx.load_if(True, word(routing.offsets, expert), 4)
        sums, column = _zeros(), left + VECTOR * (thread & _LINE_LANES - 1)
        start, end = start + divide(thread, _LINE_LANES), ptx.select(column < columns, end, 0)
        for first in cutlass.range(start, end, _LINES * _LOADS_AHEAD, unroll=1):
            self._add_rows(sums, routing, rows, first, end, column)
        for i in cutlass.range_constexpr(VECTOR):
            shared[VECTOR * thread + i] = sums[i]
        cute.arch.sync_threads()
        if thread < width:
            total = Float32(0)
            for line in cutlass.range_constexpr(_LINES):
                total += shared[line * width + thread]
            tables.store_float(left + thread < columns, out, expert, left + thread, total)

    def _add_rows(
        self,
        sums: cute.Tensor,
        routing: Routing,
        rows: Rows,
        first: Int32,
        end: Int32,
        column: Int32,
    ) -> None:
        own = [first + _LINES * i for i in range(_LOADS_AHEAD)]
        sources, weights = own, [Float32(1)] * len(own)
        if self.gathered:
            sources = [ptx.load_if(x < end, word(routing.token_of_row, x), 4)[0] for x in own]
            weights = [_load_weight(row < end, routing, row) for row in own]
        vectors = [
            _load_vector(x < end, rows, y, column) for x, y in zip(own, sources, strict=True)
        ]
        for words, weight in zip(vectors, weights, strict=True):
            _add(sums, elements.widen(words, self.dtype), weight)
