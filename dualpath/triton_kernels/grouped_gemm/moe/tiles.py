"""Tile sizes of the kernels around an expert layer's GEMMs. They are not tuned.

The interpreter pays per operation, not per element, so the CPU has its own.
"""

from dualpath.runtime.architectures import CPU, Family

BIAS_GRADIENT = 64, 128  # These are rows and columns.

_ROWS_TO_COMBINE = 8


def longest_span(family: Family) -> int:
    """Up to this many choices are sorted in one launch, which compares every pair of them."""
    return 256 if family is CPU else 4096


def of_ranks(family: Family, one_span: bool) -> tuple[int, int, int]:
    """Returns a program's choices or experts, the choices of one step, and the warps."""
    return (32, 512, 8) if one_span and family is not CPU else (128, 128, 4)


def of_scan(family: Family) -> int:
    return 2 if family is CPU else 1024


def of_combine(family: Family, top_k: int) -> tuple[int, int, int]:
    """Returns tokens, choices and columns. The threads span the columns, and so share no sum."""
    choices = min(1 << (top_k - 1).bit_length(), _ROWS_TO_COMBINE)
    return (64, choices, 128) if family is CPU else (_ROWS_TO_COMBINE // choices, choices, 1024)


def of_routing_gradient(family: Family) -> tuple[int, int]:
    """Returns choices and columns."""
    return (128, 128) if family is CPU else (16, 256)
