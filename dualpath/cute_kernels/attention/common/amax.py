"""Tracks the largest magnitude in the output, before the output's scale is applied."""

import functools

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.row_layout import QUADS, RowLayout
from dualpath.cute_kernels.common import ptx


def _largest_magnitude(acc_o: cute.Tensor, layout: RowLayout, row: int) -> Float32:
    """Returns the largest magnitude in one of this thread's rows, skipping NaN."""
    magnitudes = (ptx.magnitude(acc_o[i]) for i in layout.elements(acc_o, row))
    return functools.reduce(cute.arch.fmax, magnitudes)


@cute.jit
def update_amax(
    amax: Int64,
    acc_o: cute.Tensor,
    factors: cute.Tensor,
    is_live: cutlass.Constexpr,
    layout: cutlass.Constexpr = QUADS,
) -> None:
    """Raises the amax at address `amax` to cover one warp's rows. Address 0 means no amax.

    `factors` normalise this thread's rows.
    """
    if amax != 0:
        largest = Float32(0)
        for row in cutlass.range_constexpr(layout.rows):
            in_row = _largest_magnitude(acc_o, layout, row) * ptx.magnitude(factors[row])
            largest = cute.arch.fmax(largest, ptx.select(is_live(row), in_row, 0.0))
        # Non-negative floats order as their bits do.
        bits = cute.arch.warp_redux_sync(ptx.reinterpret(largest, Int32), "max")
        if cute.arch.lane_idx() == 0:
            word = ptx.global_array(Int32, amax).iterator
            cute.arch.atomic_max(word, bits, sem="relaxed", scope="gpu")
