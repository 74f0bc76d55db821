"""A decode's four kernels: the up GEMM, the activation, the down GEMM, and the combine.

Where the GPU allows it, each starts while the one before it runs. The first lets the others start
only once the layer's inputs are final, so they may read those before they wait.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import activations, elements, mma, ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.moe.common import tables
from dualpath.cute_kernels.grouped_gemm.moe.decode.choices import ByExpert, Choices, expert_of
from dualpath.cute_kernels.grouped_gemm.moe.decode.config import DecodeConfig
from dualpath.cute_kernels.grouped_gemm.streaming import blocks, finishing
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import Result, StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import (
    FINISH_FEATURES,
    FINISH_THREADS,
    StreamConfig,
)
from dualpath.cute_kernels.grouped_gemm.streaming.sums import Sums
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.specs.activations import first_operand_column


@cute.kernel
def moe_decode_gemm(
    config: cutlass.Constexpr, choices: Choices, args: StreamArguments, boxes: Any, is_up: Boolean
) -> None:
    shared = cutlass.memory.SmemAllocator()
    own = blocks.of(config).allocate(shared, config, args, boxes)
    grouping = ByExpert.create(own.spare, choices, ptx.select(is_up, choices.top_k, 1))
    if is_up:
        ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    own.run(grouping, Boolean(False))


def _launch_gemm(
    config: StreamConfig, choices: Choices, args: StreamArguments, is_up: Boolean, stream: CUstream
) -> None:
    boxes = blocks.of(config).describe(args)
    blocks.launch(config, moe_decode_gemm(config, choices, args, boxes, is_up), args, stream)


@dataclass(frozen=True)
class DecodeKernel:
    config: DecodeConfig

    @cute.jit
    def __call__(
        self, choices: Choices, up: StreamArguments, down: StreamArguments, out: Result,
        stream: CUstream,
    ) -> None:  # fmt: skip
        config = self.config
        if cutlass.const_expr(config.up.unfinished == config.down.unfinished):
            # One kernel then serves both, which halves the time to compile them.
            for index in cutlass.range(2, unroll=1):
                args, is_up = down, index == 0
                if is_up:
                    args = up
                _launch_gemm(config.up, choices, args, is_up, stream)
                if is_up:
                    self._launch_activate(choices, up, down, stream)
        else:
            _launch_gemm(config.up, choices, up, Boolean(True), stream)
            self._launch_activate(choices, up, down, stream)
            _launch_gemm(config.down, choices, down, Boolean(False), stream)
        combine = self.moe_decode_combine(choices, down, out)
        finishing.launch(combine, out.rows, down.features, _combined_columns(choices), stream)

    def _launch_activate(
        self, choices: Choices, up: StreamArguments, down: StreamArguments, stream: CUstream
    ) -> None:
        hidden = Result(down.tokens.address, down.tokens.stride, Int64(2), choices.total)
        activate = self.moe_decode_activate(choices, up, hidden)
        finishing.launch(activate, hidden.rows, down.columns, self._width * FINISH_THREADS, stream)

    @property
    def _width(self) -> int:
        """The hidden values of a thread, whose operands must fill two vectors of that width."""
        run = self.config.activation.interleave
        fits = run % FINISH_FEATURES == 0 or FINISH_FEATURES % run == 0
        return FINISH_FEATURES if fits else 1

    @cute.kernel
    def moe_decode_activate(self, choices: Choices, args: StreamArguments, hidden: Result) -> None:
        ptx.griddepcontrol_launch_dependents()
        self._activate(choices, args, hidden)

    def _activate(self, choices: Choices, args: StreamArguments, hidden: Result) -> None:
        config, width, inner = self.config, self._width, args.features >> 1
        choice, column = finishing.block_corner(inner, width * FINISH_THREADS)
        column += width * cute.arch.thread_idx()[0]
        expert, run = expert_of(choices, choice), config.activation.interleave
        wanted = (expert < choices.experts) & (column < inner)
        apart = max(run, width) if run else inner
        first = column + divide(column, apart) * apart if run else column
        sums = Sums(config.up, args).finish(wanted, expert, choice, [first, first + apart], width)
        values = elements.widen(elements.narrow(sums, config.up.dtype), config.up.dtype)
        run = min(run or width, width)
        gates = (first_operand_column(i, run) for i in range(width))
        results = [
            activations.gated(config.activation, Float32, values[i], values[i + run]) for i in gates
        ]
        finishing.store(wanted, hidden, choice, column, results, config.up.dtype)

    @cute.kernel
    def moe_decode_combine(self, choices: Choices, args: StreamArguments, out: Result) -> None:
        """A lane's upper bits pick among a token's choices, and its lower bits among columns."""
        ptx.griddepcontrol_launch_dependents()
        thread, column_bits = cute.arch.thread_idx()[0], 5 - choices.lane_bits
        token, column = finishing.block_corner(args.features, _combined_columns(choices))
        column += FINISH_FEATURES * (thread >> 5 << column_bits | thread & (1 << column_bits) - 1)
        own_rank, exists = (thread & 31) >> column_bits, column < args.features
        totals = cute.make_rmem_tensor(FINISH_FEATURES, Float32)
        mma.clear(totals)
        for first in cutlass.range(0, choices.top_k, 1 << choices.lane_bits, unroll=1):
            self._add_choice(totals, choices, args, exists, token, first + own_rank, column)
        for bit in cutlass.range(column_bits, 5, unroll=1):
            for i in cutlass.range_constexpr(FINISH_FEATURES):
                totals[i] += cute.arch.shuffle_sync_bfly(totals[i], 1 << bit)
        values = [totals[i] for i in range(FINISH_FEATURES)]
        finishing.store(
            exists & (own_rank == 0), out, token, column, values, self.config.down.dtype
        )

    def _add_choice(
        self, totals: cute.Tensor, choices: Choices, args: StreamArguments, exists: Boolean,
        token: Int32, rank: Int32, column: Int32,
    ) -> None:  # fmt: skip
        exists &= rank < choices.top_k
        expert = tables.load_index(exists, choices.ids, token, rank, choices.experts)
        wanted, row = expert < choices.experts, token * choices.top_k + rank
        weight = tables.load_float(wanted, choices.weights, token, rank)
        sums = Sums(self.config.down, args).finish(wanted, expert, row, [column], FINISH_FEATURES)
        for i, value in enumerate(sums):
            totals[i] = ptx.fma(value, weight, totals[i])


def _combined_columns(choices: Choices) -> Int32:
    return Int32(FINISH_FEATURES * FINISH_THREADS) >> choices.lane_bits


def entry_point(config: DecodeConfig) -> tuple[Any, ...]:
    return entry_point_of(DecodeKernel(config), Choices, StreamArguments, StreamArguments, Result)
