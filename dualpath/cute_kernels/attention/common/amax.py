"""The largest magnitude in an output, before its scale."""

import functools

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.mask import row_elements
from dualpath.cute_kernels.common import ptx


def _largest_magnitude(output: cute.Tensor, row: int) -> Float32:
    """Skips NaN."""
    magnitudes = (ptx.magnitude(output[i]) for i in row_elements(output, row))
    return functools.reduce(cute.arch.fmax, magnitudes)


@cute.jit
def raise_amax(
    amax: Int64, output: cute.Tensor, factors: cute.Tensor, is_live: cutlass.Constexpr
) -> None:
    """For one warp. `factors` normalise a thread's two rows, and address 0 means none is wanted."""
    if amax != 0:
        largest = Float32(0)
        for row in cutlass.range_constexpr(2):
            in_row = _largest_magnitude(output, row) * ptx.magnitude(factors[row])
            largest = cute.arch.fmax(largest, ptx.select(is_live(row), in_row, 0.0))
        # Non-negative floats order as their bits do.
        bits = cute.arch.warp_redux_sync(ptx.reinterpret(largest, Int32), "max")
        if cute.arch.lane_idx() == 0:
            word = ptx.global_array(Int32, amax).iterator
            cute.arch.atomic_max(word, bits, sem="relaxed", scope="gpu")
