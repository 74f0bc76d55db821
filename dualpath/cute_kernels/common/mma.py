"""The warp-level `mma.sync`, on operands kept as 32-bit words.

Its accumulator layout is also that of each warp in a wgmma. Of 16 rows, a thread has `lane // 4`
and the row 8 below it, and in each the columns `8 * j + 2 * (lane % 4) + (0, 1)`.
"""

from collections.abc import Sequence

import torch
from cutlass import Float32, Int32, cute
from cutlass._mlir.dialects import llvm

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.dtypes import element_type

MMA_ROWS = 16
_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


def mma_sync(
    a: Sequence[Int32],
    b: Sequence[Int32],
    c: Sequence[Float32],
    a_dtype: torch.dtype,
    b_dtype: torch.dtype,
) -> list[Float32]:
    """Returns `a @ b + c` for M = 16, N = 8 and 32 bytes of K."""
    shape = f"m16n8k{32 // a_dtype.itemsize}"
    instruction = (
        f"mma.sync.aligned.{shape}.row.col.f32.{_TYPES[a_dtype]}.{_TYPES[b_dtype]}.f32 {_OPERANDS};"
    )
    return _issue(instruction, [*a, *b, *c])


def mma_block_scaled(
    a: Sequence[Int32],
    b: Sequence[Int32],
    c: Sequence[Float32],
    scales: Sequence[Int32],
    a_element: str,
    b_element: str,
) -> list[Float32]:
    """As `mma_sync`, for MXFP8 or NVFP4 on sm_12x. `scales` is a word for each of A and B.

    Lane 4g gives the scales of A's row g and B's column g, and the next lane those of row g + 8.
    """
    kind, scale = "mxf8f6f4.block_scale.scale_vec::1X.m16n8k32", "ue8m0"
    if a_element == "e2m1":
        kind, scale = "mxf4nvf4.block_scale.scale_vec::4X.m16n8k64", "ue4m3"
    instruction = (
        f"mma.sync.aligned.kind::{kind}.row.col.f32.{a_element}.{b_element}.f32.{scale} "
        f"{_OPERANDS}, {{$14}}, {{0, 0}}, {{$15}}, {{0, 0}};"
    )
    return _issue(instruction, [*a, *b, *c, *scales])


def _issue(instruction: str, operands: Sequence[Int32 | Float32]) -> list[Float32]:
    real = Float32.mlir_type
    results = llvm.inline_asm(
        llvm.StructType.get_literal([real] * 4),
        [operand.ir_value() for operand in operands],
        instruction,
        ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4 + ["r"] * (len(operands) - 10)),
        has_side_effects=True,
    )
    return [Float32(llvm.extractvalue(real, results, [i])) for i in range(4)]


def accumulate_pair(
    acc: cute.Tensor, n_tile: int, a: Sequence[Int32], b: Sequence[Int32], dtype: torch.dtype
) -> None:
    """Adds to two neighbouring N tiles of a fragment. `b` has both of their operands."""
    for half in range(2):
        elements = range(4 * (n_tile + half), 4 * (n_tile + half + 1))
        sums = mma_sync(a, b[2 * half : 2 * half + 2], [acc[i] for i in elements], dtype, dtype)
        for i, value in zip(elements, sums, strict=True):
            acc[i] = value


def zeros(size: int) -> cute.Tensor:
    fragment = cute.make_rmem_tensor(size, Float32)
    clear(fragment)
    return fragment


def add(acc: cute.Tensor, term: cute.Tensor) -> None:
    for i in range(cute.size(acc)):
        acc[i] += term[i]


def as_operands(acc: cute.Tensor, dtype: torch.dtype) -> list[list[Int32]]:
    """Rounds a fragment to 16-bit A operands, one for every 16 of its columns."""
    pairs = range(0, cute.size(acc), 2)
    words = [ptx.pack_pair(acc[i], acc[i + 1], element_type(dtype)) for i in pairs]
    return [words[i : i + 4] for i in range(0, len(words), 4)]


def row_elements(acc: cute.Tensor, row: int) -> list[int]:
    """Returns the flat indices of one of a thread's two rows, in column order."""
    return [i for i in range(cute.size(acc)) if i // 2 % 2 == row]


def join_pairs(low: Int32, high: Int32, distance: int = 1) -> list[Int32]:
    """Returns four adjacent results of a row, given this lane's pairs from two adjacent MMAs.

    Lanes that are `distance` apart swap a pair, so that a row's store fills a whole sector.
    """
    odd = (cute.arch.lane_idx() & distance) != 0
    swapped = cute.arch.shuffle_sync_bfly(ptx.select(odd, low, high), distance)
    return [ptx.select(odd, swapped, low), ptx.select(odd, high, swapped)]


def joined_column(lane: Int32) -> Int32:
    """Returns the first column that `join_pairs` gives this lane, among the two MMAs' 16."""
    return 8 * (lane & 1) + 2 * (lane & 2)


def clear(fragment: cute.Tensor) -> None:
    """Zeroes a fragment. After `fill`, sm_12x code would pair values and copy them at each use."""
    for i in range(cute.size(fragment)):
        fragment[i] = fragment.element_type(0)
