"""Debug mode for the grouped GEMM: which offsets are bad, and when two results agree."""

import math

import torch
from torch import Tensor

from dualpath.reference import grouped_gemm as reference
from dualpath.reference import widest_dtype
from dualpath.specs.grouped_gemm import AnyCall, GemmCall, QuantizedGradientCall, WeightGradientCall
from dualpath.verify import comparison
from dualpath.verify.comparison import Difference, Result

_SHORTEST_RUN, _MOST_RUNS = 2048, 64


def check_values(call: GemmCall | WeightGradientCall) -> None:
    rows, previous, sizes = call.operands[0].shape[0], 0, []
    for i, end in enumerate(call.offsets.tolist()):
        if end < previous:
            floor = f"offsets[{i - 1}], which is {previous}" if i else "0"
            raise ValueError(f"offsets[{i}] is {end}; it must not be less than {floor}")
        if end > rows:
            raise ValueError(f"offsets[{i}] is {end}; it must not exceed the {rows} rows there are")
        sizes.append(end - previous)
        previous = end
    if isinstance(call, GemmCall) and call.group_sizes is not None:
        groups, _, features, depth = call.extents
        equal = [depth if call.storage.weights.columnwise else features] * groups
        _check_sizes("b", call.group_sizes, equal, "each group of weights must have {} rows")
    if isinstance(call, GemmCall) and call.a_sizes is not None:
        _check_sizes("a", call.a_sizes, sizes, "the offsets give that group {} rows")


def check_gradient_values(call: QuantizedGradientCall) -> None:
    if call.group_sizes is not None and call.right_sizes is not None:
        sizes = call.group_sizes.tolist()
        _check_sizes("right", call.right_sizes, sizes, "that group of left has {} rows")


def _check_sizes(name: str, sizes: Tensor, expected: list[int], why: str) -> None:
    for i, (size, rows) in enumerate(zip(sizes.tolist(), expected, strict=True)):
        if size != rows:
            raise ValueError(f"{name}.group_sizes[{i}] is {size}; {why.format(rows)}")


@torch.no_grad()
def differences(call: AnyCall, first: Result, second: Result) -> list[Difference]:
    """Within a step of the result, plus what tensor cores lose by truncating as they add."""
    info = torch.finfo(first.outputs.out.dtype)
    # A sum within a step of overflowing may or may not have.
    a, b = (x.outputs.out.nan_to_num(math.nan, info.max, -info.max) for x in (first, second))
    allowed = torch.zeros_like(b, dtype=torch.float32)
    short_sums = not isinstance(call, WeightGradientCall) and call.storage.fp8_mma
    for place, left, right in reference.products(call, widest_dtype(b.device)):
        if short_sums:
            allowed[place] = 2**-7 * b[place].abs() + (2**-9 * left.abs()) @ right.abs()
        else:
            allowed[place] = _truncation(left, right)
    return comparison.differences("out", a, b, allowed)


def _truncation(left: Tensor, right: Tensor) -> Tensor:
    """Each MMA loses a step of the sum so far.

    The magnitudes of all the terms bound that sum, but far too loosely if there are many. So they
    bound it only within a run of terms, which starts from the true sum of those before.
    """
    run = max(_SHORTEST_RUN, -(-left.shape[1] // _MOST_RUNS))
    total = left.new_zeros(left.shape[0], right.shape[1])
    lost = torch.zeros_like(total)
    for a, b in zip(left.split(run, 1), right.split(run), strict=True):
        lost += total.abs().addmm_(a.abs(), b.abs()).mul_(2**-23 * (len(b) / 8 + 8))
        total.addmm_(a, b)
    return lost
