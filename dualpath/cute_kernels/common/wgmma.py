"""Warpgroup MMAs (wgmma) on tiles of swizzled panels."""

from typing import Any, NamedTuple

from cutlass import Float8E4M3FN, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dualpath.cute_kernels.common import fp8, ptx
from dualpath.cute_kernels.common.panels import ROW_BYTES, swizzled

_ROWS = 64


class RegisterA(NamedTuple):
    """The leading columns of an A operand, kept in registers, and the MMA that reads them there."""

    mma: cute.TiledMma
    fragment: cute.Tensor


def tiled_mma(
    dtype: Any, columns: int, a: str = "rows", b: str = "rows", a_dtype: Any = None
) -> cute.TiledMma:
    """Describes an MMA of 64 x `columns`.

    An operand is in "registers", or in shared memory as "rows" (K-major) or "columns" (MN-major).
    FP8 operands can't be "columns", and in registers they are E4M3. With `a_dtype`, A is of
    another FP8 type than B.
    """
    major = {"columns": OperandMajorMode.MN}
    source = warpgroup.OperandSource.RMEM if a == "registers" else warpgroup.OperandSource.SMEM
    modes = (major.get(operand, OperandMajorMode.K) for operand in (a, b))
    if dtype.width == 8:
        a_dtype = a_dtype or (Float8E4M3FN if a == "registers" else dtype)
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
    """Views shared memory as (row, column, choice), or if transposed as (column, row, choice).

    `panels` and `choices` are each a count and a stride. A choice is usually a pipeline stage.
    """
    width = row_bytes * 8 // base.dtype.width
    panel_count, panel_stride = panels
    modes = [(rows, width), ((width, panel_count), (1, panel_stride))]
    shape, stride = zip(*(modes[::-1] if transposed else modes), choices, strict=True)
    return cute.make_tensor(swizzled(base, row_bytes), cute.make_layout(shape, stride=stride))


def fragment_a(mma: cute.TiledMma, matrices: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_A(mma.get_slice(0).partition_A(matrices))


def fragment_b(mma: cute.TiledMma, matrices: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_B(mma.get_slice(0).partition_B(matrices))


def accumulator(mma: cute.TiledMma, columns: int | None = None) -> cute.Tensor:
    shape = _ROWS, columns or mma.op.shape_mnk[1]
    return cute.make_rmem_tensor(mma.partition_shape_C(shape), Float32)


def register_operand(mma: cute.TiledMma, k: int) -> cute.Tensor:
    return cute.make_rmem_tensor(mma.partition_shape_A((_ROWS, k)), mma.op.a_dtype)


def gemm(
    mma: cute.TiledMma,
    acc: cute.Tensor,
    a: cute.Tensor,
    b: cute.Tensor,
    k: int,
    accumulate: Any,
    register_a: RegisterA | None = None,
) -> None:
    """Issues and commits one GEMM, without waiting. `register_a` replaces the start of `a`."""
    warpgroup.fence()
    for step in range(k // mma.op.shape_mnk[2]):
        chosen, source = mma, a
        if register_a and step < cute.size(register_a.fragment, mode=[2]):
            chosen, source = register_a.mma, register_a.fragment
        atom = cute.make_mma_atom(chosen.op)
        atom.set(warpgroup.Field.ACCUMULATE, step > 0 or accumulate)
        cute.gemm(atom, acc, source[None, None, step], b[None, None, step], acc)
    warpgroup.commit_group()


def acc_to_operand(acc: cute.Tensor, operand: cute.Tensor) -> None:
    """Rounds an accumulator into an A operand. In 16 bits the two have the same layout.

    In FP8, position `4 * t + i` of every 16 gets column `2 * t + i % 2 + 8 * (i // 2)`, and B's
    rows must be in that order too.
    """
    # This writes whole words, or LLVM would keep the halves apart and join them between the wgmmas.
    words = cute.recast_tensor(operand, Int32)
    for i in range(cute.size(words)):
        if operand.element_type.width == 8:
            first = i // 2 * 8 + i % 2 * 2
            words[i] = fp8.pack([acc[first + step] for step in (0, 1, 4, 5)], e5m2=False)
        else:
            words[i] = ptx.pack_pair(acc[2 * i], acc[2 * i + 1], operand.element_type)


def stmatrix_panel(first_row: cute.Pointer, words: list[Int32], lane: Int32 | None = None) -> None:
    """Writes a warp's 16 rows of a panel, given as converted pairs in accumulator order."""
    lane = cute.arch.lane_idx() if lane is None else lane
    row_address = Int32(first_row.toint()) + lane % 16 * 128
    for chunk in range(0, len(words) // 2, 2):
        swizzled_chunk = (chunk + lane // 16) ^ (lane % 8)
        ptx.stmatrix(row_address + 16 * swizzled_chunk, words[2 * chunk : 2 * chunk + 4])
