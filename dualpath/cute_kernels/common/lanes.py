"""Reductions and prefix scans over the lanes of a warp, and the threads of a block."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx

Combine = Callable[[Any, Any], Any]


class Scan(NamedTuple):
    exclusive: Int32
    inclusive: Int32
    total: Int32


def reduce(value: Any, combine: Combine, distances: Iterable[int]) -> Any:
    """Reduces over the lanes whose indices differ only in the bits `distances`.

    It uses butterfly shuffles, so every lane gets the result.
    """
    for distance in distances:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def neighbours(count: int) -> list[int]:
    """Returns the `distances` that reduce over `count` adjacent lanes, a power of two."""
    return [1 << bit for bit in range(count.bit_length() - 1)]


def warp_scan(value: Int32, combine: Combine) -> Int32:
    for step in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync_up(value, step, mask_and_clamp=0)
        value = ptx.select(cute.arch.lane_idx() >= step, combine(earlier, value), value)
    return value


def whole_warp_scan(value: Int32, carry: Int32, combine: Combine) -> Scan:
    """As `block_scan`, over one warp."""
    inclusive = combine(carry, warp_scan(value, combine))
    previous = cute.arch.shuffle_sync_up(inclusive, 1, mask_and_clamp=0)
    exclusive = ptx.select(cute.arch.lane_idx() > 0, previous, carry)
    return Scan(exclusive, inclusive, cute.arch.shuffle_sync(inclusive, 31))


@cute.jit
def block_scan(
    value: Int32, carry: Int32, combine: cutlass.Constexpr, warp_totals: cute.Tensor
) -> Scan:
    """Scans over the block's threads, starting from `carry`. 0 must be neutral for `combine`.

    `warp_totals` is shared memory with one word per warp.
    """
    lane, warp, warps = cute.arch.lane_idx(), cute.arch.warp_idx(), cute.size(warp_totals)
    in_warp = warp_scan(value, combine)
    cute.arch.sync_threads()
    if lane == 31:
        warp_totals[warp] = in_warp
    cute.arch.sync_threads()
    through_warp = combine(carry, warp_scan(warp_totals[lane % warps], combine))
    before_warp = ptx.select(warp > 0, cute.arch.shuffle_sync(through_warp, warp - 1), carry)
    inclusive = combine(before_warp, in_warp)
    previous = cute.arch.shuffle_sync_up(inclusive, 1, mask_and_clamp=0)
    exclusive = ptx.select(lane > 0, previous, before_warp)
    return Scan(exclusive, inclusive, cute.arch.shuffle_sync(through_warp, warps - 1))
