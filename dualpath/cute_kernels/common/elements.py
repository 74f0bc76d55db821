"""Moves vectors of elements between global memory and FP32 registers, and converts them."""

from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Boolean, Float32, Int32, Int64

from dualpath.cute_kernels.common import fp8, ptx
from dualpath.cute_kernels.common.dtypes import element_type


def widen(words: Sequence[Int32], dtype: torch.dtype) -> list[Float32]:
    if dtype == torch.float32:
        return [ptx.reinterpret(word, Float32) for word in words]
    return [value for word in words for value in ptx.unpack_pair(word, element_type(dtype))]


def narrow(values: Sequence[Float32], dtype: torch.dtype) -> list[Int32]:
    if dtype == torch.float32:
        return [ptx.reinterpret(value, Int32) for value in values]
    return [
        ptx.pack_pair(values[i], values[i + 1], element_type(dtype))
        for i in range(0, len(values), 2)
    ]


def load_one(address: Int64, valid: Boolean, dtype: torch.dtype) -> Float32:
    return widen(ptx.load_if(valid, address, dtype.itemsize), dtype)[0]


def store_vector(
    address: Int64,
    words: Sequence[Int32],
    element_bytes: int,
    room: Int32,
    whole: bool,
    streaming: bool = False,
) -> None:
    """Stores the first `room` elements of `words`. If `whole`, `room` covers all or none."""
    if whole:
        ptx.store_if(room > 0, address, 4 * len(words), words, streaming)
        return
    for i, offset in enumerate(range(0, 4 * len(words), element_bytes)):
        element = words[offset // 4] >> (8 * (offset % 4))
        ptx.store_if(room > i, address + offset, element_bytes, [element])


def matrix_offset(row: Any, column: Any, row_length: Any) -> Int64:
    return Int64(row) * Int64(row_length) + Int64(column)


def to_fp8(values: Sequence[Float32], e5m2: bool) -> list[Int32]:
    return [fp8.pack(values[i : i + 4], e5m2) for i in range(0, len(values), 4)]


def from_fp8(words: Sequence[Int32], e5m2: bool) -> list[Float32]:
    halves = [fp8.pair_to_halves(word >> shift, e5m2) for word in words for shift in (0, 16)]
    return widen(halves, torch.float16)
