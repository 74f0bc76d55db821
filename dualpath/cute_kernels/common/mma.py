"""The warp-wide matrix instruction, on operands kept as 32-bit words."""

from collections.abc import Sequence

import torch
from cutlass import Float32, Int32, cute
from cutlass._mlir.dialects import llvm

from dualpath.cute_kernels.common import ptx

_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


def multiply_add(
    a: Sequence[Int32],
    b: Sequence[Int32],
    c: Sequence[Float32],
    a_dtype: torch.dtype,
    b_dtype: torch.dtype,
) -> list[Float32]:
    """`a @ b + c` for 16 rows, 8 columns and a depth of 32 bytes."""
    shape = f"m16n8k{32 // a_dtype.itemsize}"
    instruction = (
        f"mma.sync.aligned.{shape}.row.col.f32.{_TYPES[a_dtype]}.{_TYPES[b_dtype]}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    real = Float32.mlir_type
    sums = llvm.inline_asm(
        llvm.StructType.get_literal([real] * 4),
        [operand.ir_value() for operand in (*a, *b, *c)],
        instruction,
        ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4),
        has_side_effects=True,
    )
    return [Float32(llvm.extractvalue(real, sums, [i])) for i in range(4)]


def join_pairs(low: Int32, high: Int32) -> list[Int32]:
    """Four adjacent results of a row, from this lane's pairs in two adjacent instructions.

    Neighbouring lanes swap a pair, so that a row's store fills a whole sector.
    """
    odd = (cute.arch.lane_idx() & 1) != 0
    swapped = cute.arch.shuffle_sync_bfly(ptx.select(odd, low, high), 1)
    return [ptx.select(odd, swapped, low), ptx.select(odd, high, swapped)]


def joined_column(lane: Int32) -> Int32:
    """The first of those four, among the 16."""
    return 8 * (lane & 1) + 2 * (lane & 2)


def clear(fragment: cute.Tensor) -> None:
    """After a `fill`, code for sm_12x keeps the values in pairs, and copies them at every use."""
    for i in range(cute.size(fragment)):
        fragment[i] = fragment.element_type(0)
