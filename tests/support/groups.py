"""Inputs for grouped quantization, and the check that each group equals itself alone."""

import math

from dualpath import NVFP4
from dualpath.formats import BUFFERS
from dualpath.verify.comparison import as_numbers
from tests.support.quantize import assert_quantizes, coarse


def grouped_rows(sizes, spare, columns):
    """Groups of different magnitudes, then NaN and infinity."""
    x = coarse(sum(sizes) + spare, columns)
    for i, group in enumerate(x[: sum(sizes)].split(sizes)):
        group *= 2.0 ** (i % 5)
    x[sum(sizes) :], x[sum(sizes) :, ::3] = math.nan, math.inf
    return x


def assert_groups_stand_alone(qt, x, fmt, sizes):
    assert (qt.shape, qt.group_sizes.tolist()) == (x.shape, sizes)
    parts = qt.split()
    for i, (part, rows) in enumerate(zip(parts, x[: sum(sizes)].split(sizes), strict=True)):
        if isinstance(fmt, NVFP4):
            assert_quantizes(part, rows, fmt, group=i)
        else:
            assert_quantizes(part, rows, fmt)
            assert part.amax.item() == max([0, *rows.abs().amax(1).tolist()])
    # Every byte that belongs to no group is 0.
    for name in BUFFERS:
        if getattr(qt, name) is not None:
            nonzero = [int(as_numbers(getattr(q, name)).count_nonzero()) for q in (qt, *parts)]
            assert nonzero[0] == sum(nonzero[1:])
