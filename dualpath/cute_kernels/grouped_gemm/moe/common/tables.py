"""Reads and writes the elements of a `Table`. No load moves ahead of a wait for another kernel."""

import torch
from cutlass import Boolean, Float32, Int32, Int64

from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import KINDS, Table


def _address(table: Table, row: Int32, column: Int32) -> Int64:
    return table.address + Int64(row) * table.row_stride + Int64(column) * table.column_stride


def _has(table: Table, dtype: torch.dtype) -> Boolean:
    return table.kind == KINDS.index(dtype)


def load_index(wanted: Boolean, table: Table, row: Int32, column: Int32, end: Int32) -> Int32:
    """Returns `end` in place of any integer that is negative or larger, or is not wanted."""
    address = _address(table, row, column)
    (low,), (high,) = (
        ptx.load_cached_if(wanted, address, 4),
        ptx.load_cached_if(wanted & _has(table, torch.int64), address + 4, 4),
    )
    return ptx.select(wanted & (high == 0) & (low >= 0) & (low < end), low, end)


def load_float(wanted: Boolean, table: Table, row: Int32, column: Int32) -> Float32:
    """Returns 0 if it is not wanted."""
    address, is_wide = _address(table, row, column), _has(table, torch.float32)
    (wide,) = elements.widen(ptx.load_cached_if(wanted & is_wide, address, 4), torch.float32)
    word = ptx.load_cached_if(wanted & ~is_wide, address, 2)
    bfloat, half = (elements.widen(word, dtype)[0] for dtype in (torch.bfloat16, torch.float16))
    return ptx.select(is_wide, wide, ptx.select(_has(table, torch.bfloat16), bfloat, half))


def store_float(wanted: Boolean, table: Table, row: Int32, column: Int32, value: Float32) -> None:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        word = elements.narrow([value, value], dtype)[:1]
        ptx.store_if(
            wanted & _has(table, dtype), _address(table, row, column), dtype.itemsize, word
        )
