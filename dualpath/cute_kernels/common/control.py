"""Run-time branches and loops for code that is traced as plain Python."""

import cutlass
from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.common import ptx


@cute.jit
def either(condition: Boolean, first: cutlass.Constexpr, second: cutlass.Constexpr) -> None:
    if condition:
        first()
    else:
        second()


@cute.jit
def when(condition: Boolean, action: cutlass.Constexpr) -> None:
    if condition:
        action()


@cute.jit
def rarely(condition: Boolean, action: cutlass.Constexpr) -> None:
    """Runs `action` in the whole warp if `condition` holds in any of its lanes."""
    if cute.arch.vote_any_sync(condition):
        # Without this, ptxas replaces the branch with predicated instructions, which all issue.
        cute.arch.sync_warp()
        action()


@cute.jit
def branch(condition: Boolean, action: cutlass.Constexpr) -> None:
    """As `rarely`, for a condition that is the same in the whole warp.

    ptxas predicates hundreds of instructions on such a condition, unless they include a loop.
    """
    if condition:
        for _ in cutlass.range(ptx.lane_idx_volatile() >> 5, unroll=1):
            cute.arch.sync_warp()
        action()


@cute.jit
def repeat(start: Int32, end: Int32, step: Int32, action: cutlass.Constexpr) -> None:
    for index in cutlass.range(start, end, step, unroll=1):
        action(index)


def unhoisted(value: Int32, count: Int32) -> Int32:
    """Makes `value` seem to depend on a loop's `count`, or ptxas hoists and spills addresses."""
    return value + (count >> 31)
