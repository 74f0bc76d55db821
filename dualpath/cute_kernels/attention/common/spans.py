"""Turns the caller's prefixes and lengths into spans within the buffers that never overlap."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.arguments import Lengths, Problem, load_integer_if
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import clamp
from dualpath.cute_kernels.common.lanes import Combine, Scan

Scanner = Callable[[Int32, Int32, Combine], Scan]  # It takes a value, a carry and the operation.


class GivenLengths(NamedTuple):
    """What the caller gave for one sequence, with each value clamped to the buffer."""

    origin: Int32  # The first row of the first sequence.
    end: Int32  # Where `cu_seqlens` starts the next sequence.
    length: Int32


def read_lengths(side: Lengths, problem: Problem, sequence: Int32) -> GivenLengths:
    """A sequence past the batch is empty."""
    exists, has_lengths = sequence < problem.batch, side.seqlens.address != 0
    length = load_integer_if(exists & has_lengths, side.seqlens, sequence)
    first, end = (
        load_integer_if(side.cu_seqlens.address != 0, side.cu_seqlens, index)
        for index in (Int32(0), cutlass.min(sequence + 1, problem.batch))
    )
    length = ptx.select(exists & ~has_lengths, Int64(side.default), length)
    base = ptx.select(problem.rebase != 0, first, 0)
    return GivenLengths(*(clamp(value, side.rows) for value in (first - base, end - base, length)))


def locate_sequence(
    side: Lengths,
    problem: Problem,
    sequence: Int32,
    given: GivenLengths,
    carry: Int32,
    scan: Scanner,
) -> tuple[Int32, Int32, Int32]:
    """Returns a sequence's start and length, and the carry for the next scan.

    `cu_seqlens` is replaced by its running maximum, so that sequences never overlap.
    """
    has_prefix = side.cu_seqlens.address != 0

    def combine(a: Int32, b: Int32) -> Int32:
        return ptx.select(has_prefix, cutlass.max(a, b), cutlass.min(a + b, side.rows))

    value = ptx.select(has_prefix, given.end, given.length)
    start, end, carry = scan(value, cutlass.max(carry, given.origin), combine)
    dense = problem.dense != 0
    return (
        ptx.select(dense, sequence * side.rows, start),
        ptx.select(dense, given.length, cutlass.min(given.length, end - start)),
        carry,
    )


def keys_seen(problem: Problem, q_length: Int32, k_length: Int32) -> Int32:
    diagonal = mask.diagonal(problem, 0, q_length, k_length)
    return mask.key_range(problem, diagonal, q_length, k_length).keys
