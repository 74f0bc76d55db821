"""Warpgroup matrix products on tiles of swizzled panels."""

from typing import Any

from cutlass import Float8E4M3FN, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dualpath.cute_kernels.common import fp8, ptx
from dualpath.cute_kernels.common.panels import ROW_BYTES, swizzled

_ROWS = 64


def product(dtype: Any, columns: int, a: str = "rows", b: str = "rows") -> cute.TiledMma:
    """64 x `columns`. An operand lies in "registers", or in shared "rows" or "columns".

    FP8 operands can't lie in "columns", and in registers they are E4M3.
    """
    major = {"columns": OperandMajorMode.MN}
    source = warpgroup.OperandSource.RMEM if a == "registers" else warpgroup.OperandSource.SMEM
    modes = (major.get(operand, OperandMajorMode.K) for operand in (a, b))
    if dtype.width == 8:
        a_dtype = Float8E4M3FN if a == "registers" else dtype
        operation = warpgroup.MmaF8Op(a_dtype, dtype, Float32, (_ROWS, columns, 32), source, *modes)
    else:
        operation = warpgroup.MmaF16BF16Op(dtype, Float32, (_ROWS, columns, 16), source, *modes)
    return cute.make_tiled_mma(operation)


def matrices(
    base: cute.Pointer,
    rows: int,
    panels: tuple[int, int],
    choices: tuple[int, int],
    transposed: bool = False,
    row_bytes: int = ROW_BYTES,
) -> cute.Tensor:
    """(row, column, choice), or (column, row, choice). The pairs are (count, stride)."""
    width = row_bytes * 8 // base.dtype.width
    modes = [(rows, width), ((width, panels[0]), (1, panels[1]))]
    shape, stride = zip(*(modes[::-1] if transposed else modes), choices, strict=True)
    return cute.make_tensor(swizzled(base, row_bytes), cute.make_layout(shape, stride=stride))


def as_a(product: cute.TiledMma, matrices: cute.Tensor) -> cute.Tensor:
    return product.make_fragment_A(product.get_slice(0).partition_A(matrices))


def as_b(product: cute.TiledMma, matrices: cute.Tensor) -> cute.Tensor:
    return product.make_fragment_B(product.get_slice(0).partition_B(matrices))


def accumulator(product: cute.TiledMma, columns: int | None = None) -> cute.Tensor:
    shape = _ROWS, columns or product.op.shape_mnk[1]
    return cute.make_rmem_tensor(product.partition_shape_C(shape), Float32)


def register_operand(product: cute.TiledMma, depth: int) -> cute.Tensor:
    return cute.make_rmem_tensor(product.partition_shape_A((_ROWS, depth)), product.op.a_dtype)


def issue(
    product: cute.TiledMma,
    result: cute.Tensor,
    a: cute.Tensor,
    b: cute.Tensor,
    depth: int,
    add: Any,
    held: tuple[cute.TiledMma, cute.Tensor] | None = None,
) -> None:
    """`held` is (a product from registers, its A), which replaces the start of `a`."""
    warpgroup.fence()
    for step in range(depth // product.op.shape_mnk[2]):
        chosen, source = held if held and step < cute.size(held[1], mode=[2]) else (product, a)
        atom = cute.make_mma_atom(chosen.op)
        atom.set(warpgroup.Field.ACCUMULATE, step > 0 or add)
        cute.gemm(atom, result, source[None, None, step], b[None, None, step], result)
    warpgroup.commit_group()


def convert(values: cute.Tensor, operand: cute.Tensor) -> None:
    """Element for element, an accumulator's layout is also a 16-bit A operand's.

    In FP8, place `4 * t + i` of every 16 gets column `2 * t + i % 2 + 8 * (i // 2)`, and B's rows
    must be in that order too.
    """
    # Whole words, or LLVM carries the halves apart and joins them between the wgmmas.
    words = cute.recast_tensor(operand, Int32)
    for i in range(cute.size(words)):
        if operand.element_type.width == 8:
            first = i // 2 * 8 + i % 2 * 2
            words[i] = fp8.pack([values[first + step] for step in (0, 1, 4, 5)], e5m2=False)
        else:
            words[i] = ptx.pack_pair(values[2 * i], values[2 * i + 1], operand.element_type)


def stage_panel(first_row: cute.Pointer, words: list[Int32]) -> None:
    """Writes a warp's 16 rows of a panel, given as converted pairs in accumulator order."""
    lane = cute.arch.lane_idx()
    row_address = Int32(first_row.toint()) + lane % 16 * 128
    for chunk in range(0, len(words) // 2, 2):
        swizzled_chunk = (chunk + lane // 16) ^ (lane % 8)
        ptx.store_matrices(row_address + 16 * swizzled_chunk, words[2 * chunk : 2 * chunk + 4])
