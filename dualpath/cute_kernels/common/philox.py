"""Philox4x32-10, and the narrow Philox2x32-7."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.specs import philox as spec


class Philox(NamedTuple):
    """The key, and the half of the counter that a whole warp shares."""

    seed: Sequence[Int32]
    offset: Sequence[Int32]

    @staticmethod
    def load(state: Int64, added_to_offset: Any = 0) -> "Philox":
        seed, offset = (ptx.global_array(Int64, state)[i] for i in range(2))
        # Marking them as warp-uniform keeps the 20 round keys out of each thread's registers.
        return Philox._make(
            [cute.arch.make_warp_uniform(Int32(value >> shift)) for shift in (0, 32)]
            for value in (seed, offset + added_to_offset)
        )

    def words(self, third: Int32, fourth: Int32) -> list[Int32]:
        a, b, c, d = *self.offset, third, fourth
        for step in range(spec.ROUNDS):
            keys = [self.seed[i] + spec.signed(step * spec.KEY_STEPS[i]) for i in range(2)]
            (low_a, high_a), (low_c, high_c) = map(ptx.multiply_wide, (a, c), spec.MULTIPLIERS)
            a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        return [a, b, c, d]


def narrow_word(key: Int32, a: Int32, b: Int32) -> Int32:
    """Returns the first word for the counter `(a, b)`."""
    for step in range(spec.NARROW_ROUNDS):
        low, high = ptx.multiply_wide(a, spec.NARROW_MULTIPLIER)
        a, b = high ^ b ^ (key + spec.signed(step * spec.KEY_STEPS[0])), low
    return a
