"""What the kernels that finish the sums share: a thread's place, and the store of a result."""

from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import Result
from dualpath.cute_kernels.grouped_gemm.streaming.config import FINISH_THREADS
from dualpath.cute_kernels.jit.target import traced

# Without a bound, ptxas saves registers by waiting for one load of a tail before the next.
_RESIDENT_BLOCKS = 9
_SHARED_PERCENT = 0  # These blocks overlap the GEMM's, whose L1 they must not take.


def launch(kernel: Any, rows: Int32, columns: Int32, block_columns: Any, stream: Any) -> None:
    kernel.launch(
        grid=[rows * divide_up(columns, block_columns), 1, 1],
        block=[FINISH_THREADS, 1, 1],
        min_blocks_per_mp=_RESIDENT_BLOCKS,
        preferred_smem_carveout=_SHARED_PERCENT,
        stream=stream,
        use_pdl=traced().overlaps_launches,
    )


def block_corner(columns: Int32, block_columns: Any) -> tuple[Int32, Int32]:
    """Returns this block's row and its first column."""
    block, across = cute.arch.block_idx()[0], divide_up(columns, block_columns)
    row = divide(block, across)
    return row, (block - row * across) * block_columns


def store(
    wanted: Boolean, out: Result, row: Int32, column: Int32, values: Sequence[Float32],
    dtype: torch.dtype,
) -> None:  # fmt: skip
    address = out.address + Int64(row) * out.row_stride + Int64(column) * out.column_stride
    size = 2 * len(values)
    whole = (out.column_stride == 2) & ((address & size - 1) == 0)
    words = elements.narrow([*values, *values[: len(values) % 2]], dtype)
    ptx.store_if(wanted & whole, address, size, words)
    for i in range(len(values)):
        half = words[i // 2] >> 16 * (i % 2)
        ptx.store_if(wanted & ~whole, address + i * out.column_stride, 2, [half])
