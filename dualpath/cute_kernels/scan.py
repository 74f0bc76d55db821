"""A prefix scan over the threads of a block."""

from collections.abc import Callable

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels import ptx

Combine = Callable[[Int32, Int32], Int32]


def _warp_scan(value: Int32, combine: Combine) -> Int32:
    for step in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync_up(value, step, mask_and_clamp=0)
        value = ptx.select(cute.arch.lane_idx() >= step, combine(earlier, value), value)
    return value


@cute.jit
def block_scan(
    value: Int32, carry: Int32, combine: cutlass.Constexpr, warp_totals: cute.Tensor
) -> tuple[Int32, Int32, Int32]:
    """(exclusive, inclusive, total) of a scan that starts from `carry`. 0 must be neutral.

    `warp_totals` is shared memory with one word per warp.
    """
    lane, warp, warps = cute.arch.lane_idx(), cute.arch.warp_idx(), cute.size(warp_totals)
    in_warp = _warp_scan(value, combine)
    cute.arch.sync_threads()
    if lane == 31:
        warp_totals[warp] = in_warp
    cute.arch.sync_threads()
    through_warp = combine(carry, _warp_scan(warp_totals[lane % warps], combine))
    before_warp = ptx.select(warp > 0, cute.arch.shuffle_sync(through_warp, warp - 1), carry)
    inclusive = combine(before_warp, in_warp)
    previous = cute.arch.shuffle_sync_up(inclusive, 1, mask_and_clamp=0)
    exclusive = ptx.select(lane > 0, previous, before_warp)
    return exclusive, inclusive, cute.arch.shuffle_sync(through_warp, warps - 1)
