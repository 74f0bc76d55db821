"""Single instructions that the DSL lacks, or wraps with more than we want."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

_REGISTER_CLASS = {Float32: "f", Int32: "r", Int64: "l"}


def _pure(result: Any, instruction: str, *operands: Any, in_order: bool = False) -> Any:
    """`in_order` stops LLVM from sinking it to its use, past a wait that it is meant to hide."""
    classes = [_REGISTER_CLASS[type(operand)] for operand in operands]
    return result(
        llvm.inline_asm(
            result.mlir_type,
            [operand.ir_value() for operand in operands],
            instruction,
            ",".join([f"={_REGISTER_CLASS[result]}", *classes]),
            has_side_effects=in_order,
        )
    )


def _store(instruction: str, address: Int32 | Int64, words: Sequence[Int32]) -> None:
    registers = ", ".join(f"${i + 1}" for i in range(len(words)))
    llvm.inline_asm(
        None,
        [operand.ir_value() for operand in (address, *words)],
        f"{instruction} [$0], {{{registers}}};",
        ",".join([_REGISTER_CLASS[type(address)], *"r" * len(words), "~{memory}"]),
        has_side_effects=True,
    )


def exp2(x: Float32) -> Float32:
    return _pure(Float32, "ex2.approx.ftz.f32 $0, $1;", x, in_order=True)


def log2(x: Float32) -> Float32:
    return _pure(Float32, "lg2.approx.ftz.f32 $0, $1;", x)


def tanh(x: Float32) -> Float32:
    return _pure(Float32, "tanh.approx.f32 $0, $1;", x)


def reciprocal(x: Float32) -> Float32:
    return _pure(Float32, "rcp.approx.ftz.f32 $0, $1;", x)


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return _pure(Float32, "fma.rn.f32 $0, $1, $2, $3;", a, b, c)


def float_bits(x: Float32) -> Int32:
    return _pure(Int32, "mov.b32 $0, $1;", x)


def bits_from(position: Int32) -> Int32:
    """Bits `position` and up. Unlike a shift in LLVM, it is defined (as 0) from 32 on."""
    return _pure(Int32, "shl.b32 $0, 0xFFFFFFFF, $1;", position)


def pack_pair(low: Float32, high: Float32, dtype: Any) -> Int32:
    """Two floats rounded to a 16-bit type, in one register."""
    kind = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    return _pure(Int32, f"cvt.rn.{kind}.f32 $0, $2, $1;", low, high)


def store_matrices(shared_address: Int32, words: Sequence[Int32]) -> None:
    """Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i // 8."""
    _store("stmatrix.sync.aligned.m8n8.x4.shared.b16", shared_address, words)


def store_16_bytes(address: Int64, words: Sequence[Int32]) -> None:
    _store("st.global.v4.b32", address, words)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A branch-free choice, of the type of `if_true`."""
    kind = type(if_true)
    return kind(cutlass.select_(condition, if_true, kind(if_false)))


def global_array(dtype: Any, address: Int64, alignment: int | None = None) -> cute.Tensor:
    """Global memory from `address` on, to be indexed by element."""
    pointer = cute.make_ptr(
        dtype, address, cute.AddressSpace.gmem, assumed_align=alignment or dtype.width // 8
    )
    return cute.make_tensor(pointer, cute.make_layout(1 << 30))
