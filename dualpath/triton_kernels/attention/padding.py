"""Writes 0, and an LSE of -inf, to the rows that are in no sequence."""

import triton
import triton.language as tl

from dualpath.triton_kernels.attention.metadata import LIVE_ROWS, Q_LENGTH, Q_START, span_of
from dualpath.triton_kernels.attention.operands import Operand, row_pointers, store_rows

_ROWS = tl.constexpr(32)


@triton.jit
def _is_padding(workspace: tl.tensor, batch: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Finds the last sequence that starts at or before each row, and tests its length."""
    low = tl.zeros_like(row)
    remaining = batch
    while remaining > 1:
        half = remaining // 2
        low += tl.where(tl.load(span_of(workspace, low + half) + Q_START) <= row, half, 0)
        remaining -= half
    span = span_of(workspace, low)
    start = tl.load(span + Q_START, low < batch, other=0)
    return (row < start) | (row >= start + tl.load(span + Q_LENGTH, low < batch, other=0))


@triton.jit
def clear_padding(
    workspace: tl.tensor,
    batch: tl.tensor,
    out: Operand,
    lse: Operand,
    rows: tl.tensor,
    rows_per_entry: tl.tensor,
    heads: tl.tensor,
    clear_out: tl.tensor,
    write_lse: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = triton.next_power_of_2(SIZE)
    if ((clear_out | write_lse) != 0) & (tl.load(workspace + LIVE_ROWS) < rows):
        for first in range(tl.program_id(0) * _ROWS, rows, tl.num_programs(0) * _ROWS):
            row = first + tl.arange(0, _ROWS)
            padding = (row < rows) & _is_padding(workspace, batch, row)
            entry, token = row // rows_per_entry, row % rows_per_entry
            zeros = tl.zeros([_ROWS, WIDTH], tl.float32)
            if tl.max(padding.to(tl.int32)) > 0:
                for index in range(heads):
                    head = tl.zeros([], tl.int32) + index
                    if clear_out != 0:
                        store_rows(
                            out, row_pointers(out, entry, token, head), padding, zeros, WIDTH, SIZE
                        )
                    if write_lse != 0:
                        tl.store(row_pointers(lse, entry, token, head), float("-inf"), padding)
