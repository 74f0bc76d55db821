"""The setup kernel, which zeroes the tile counter and reorders tokens for decoded weights."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Operand
from dualpath.specs.grouped_gemm import Storage

_THREADS = 128
_THREAD_ELEMENTS = 32


@dataclass(frozen=True)
class SetupKernel:
    storage: Storage
    tile_k: int  # Elements are reordered within each K tile, and rows are padded to whole ones.

    def padded_columns(self, args: Arguments) -> Int32:
        return divide_up(args.problem.columns, self.tile_k) * self.tile_k

    def reordered(self, args: Arguments) -> Operand:
        return Operand(args.reordered, Int64(self.padded_columns(args)) * 2, Int64(0))

    @cute.jit
    def launch(self, args: Arguments, stream: Any) -> None:
        blocks = Int32(1)
        if cutlass.const_expr(self.storage.decoded):
            threads = Int64(args.problem.rows) * Int64(
                self.padded_columns(args) // _THREAD_ELEMENTS
            )
            blocks = Int32((threads + (_THREADS - 1)) // _THREADS)
        self.grouped_gemm_setup(args).launch(
            grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream
        )

    @cute.kernel
    def grouped_gemm_setup(self, args: Arguments) -> None:
        # The main kernel may start now. It waits for this one before it uses what is written here.
        ptx.griddepcontrol_launch_dependents()
        thread = Int64(cute.arch.block_idx()[0]) * _THREADS + Int64(cute.arch.thread_idx()[0])
        ptx.store_if(thread == 0, args.counter, 4, [Int32(0)])
        if cutlass.const_expr(self.storage.decoded):
            self._reorder(args, thread)

    def _reorder(self, args: Arguments, thread: Int64) -> None:
        """Takes eight elements from each quarter of a K tile, and interleaves their pairs."""
        problem, row_threads = args.problem, Int64(self.padded_columns(args) // _THREAD_ELEMENTS)
        row = thread // row_threads
        in_row, exists = Int32(thread - row * row_threads), row < Int64(problem.rows)
        k_tile = divide(in_row, self.tile_k // _THREAD_ELEMENTS)
        first = k_tile * self.tile_k + 8 * (in_row - k_tile * (self.tile_k // _THREAD_ELEMENTS))
        quarters = []
        for column in (first + quarter * self.tile_k // 4 for quarter in range(4)):
            source = args.tokens.address + row * args.tokens.row_stride + Int64(2 * column)
            words = ptx.load_if(exists & (column < problem.columns), source, 16)
            quarters.append(decoding.reorder(words, self.storage.weights))
        for i, pairs in enumerate(zip(*quarters, strict=True)):
            ptx.store_if(
                exists, args.reordered + thread * (2 * _THREAD_ELEMENTS) + 16 * i, 16, pairs
            )
