"""The warp-level `mma.sync`, on operands kept as 32-bit words.

Its accumulator layout is also that of each warp in a wgmma. Of 16 rows, a thread has `lane // 4`
and the row 8 below it, and in each the columns `8 * j + 2 * (lane % 4) + (0, 1)`.
"""

from collections.abc import Sequence

import torch
from cutlass import Float32, Int32, cute
from cutlass._mlir.dialects import llvm

from dualpath.cute_kernels.common import ptx

MMA_ROWS = 16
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
        f"mma.sync.aligned.{shape}.row.col.f32.{_TYPES[a_dtype]}.{_TYPES[b_dtype]}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    real = Float32.mlir_type
    results = llvm.inline_asm(
        llvm.StructType.get_literal([real] * 4),
        [operand.ir_value() for operand in (*a, *b, *c)],
        instruction,
        ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4),
        has_side_effects=True,
    )
    return [Float32(llvm.extractvalue(real, results, [i])) for i in range(4)]


def row_elements(acc: cute.Tensor, row: int) -> list[int]:
    """Returns the flat indices of one of a thread's two rows, in column order."""
    return [i for i in range(cute.size(acc)) if i // 2 % 2 == row]


def join_pairs(low: Int32, high: Int32) -> list[Int32]:
    """Returns four adjacent results of a row, given this lane's pairs from two adjacent MMAs.

    Neighbouring lanes swap a pair, so that a row's store fills a whole sector.
    """
    odd = (cute.arch.lane_idx() & 1) != 0
    swapped = cute.arch.shuffle_sync_bfly(ptx.select(odd, low, high), 1)
    return [ptx.select(odd, swapped, low), ptx.select(odd, high, swapped)]


def joined_column(lane: Int32) -> Int32:
    """Returns the first column that `join_pairs` gives this lane, among the two MMAs' 16."""
    return 8 * (lane & 1) + 2 * (lane & 2)


def clear(fragment: cute.Tensor) -> None:
    """Zeroes a fragment. After `fill`, sm_12x code would pair values and copy them at each use."""
    for i in range(cute.size(fragment)):
        fragment[i] = fragment.element_type(0)
