"""Passes FP32 fragments between warps through shared memory, in the order of their registers."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import mma, ptx


def write(slot: Int32, fragments: Sequence[cute.Tensor]) -> None:
    words = [ptx.reinterpret(x[i], Int32) for x in fragments for i in range(cute.size(x))]
    for i in range(0, len(words), 4):
        ptx.store_shared(slot + 16 * cute.arch.lane_idx() + 128 * i, words[i : i + 4])


def read(slot: Int32, index: int, size: int) -> cute.Tensor:
    """Loads one of a slot's fragments, which have `size` values each."""
    fragment = cute.make_rmem_tensor(size, Float32)
    for first in range(0, size, 4):
        address = slot + 16 * cute.arch.lane_idx() + 128 * (index * size + first)
        for i, value in enumerate(ptx.load_shared_floats(address, 4), first):
            fragment[i] = value
    return fragment


def add(slot: Int32, fragments: Sequence[cute.Tensor]) -> None:
    """Adds another warp's partial sums. Addition commutes, so both warps get the same bits."""
    for index, fragment in enumerate(fragments):
        mma.add(fragment, read(slot, index, cute.size(fragment)))
