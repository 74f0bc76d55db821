"""Debug mode for the grouped GEMM: which offsets are bad, and when two results agree."""

import math

import torch

from dualpath.reference import grouped_gemm as reference
from dualpath.reference import widest_dtype
from dualpath.specs.grouped_gemm import GemmCall, WeightGradientCall
from dualpath.verify import comparison
from dualpath.verify.comparison import Difference, Result


def check_values(call: GemmCall | WeightGradientCall) -> None:
    rows, previous = call.operands[0].shape[0], 0
    for i, end in enumerate(call.offsets.tolist()):
        if end < previous:
            floor = f"offsets[{i - 1}], which is {previous}" if i else "0"
            raise ValueError(f"offsets[{i}] is {end}; it must not be less than {floor}")
        if end > rows:
            raise ValueError(f"offsets[{i}] is {end}; it must not exceed the {rows} rows there are")
        previous = end
    if isinstance(call, GemmCall) and call.group_sizes is not None:
        features = call.weights.shape[1]
        for i, size in enumerate(call.group_sizes.tolist()):
            if size != features:
                raise ValueError(
                    f"b.group_sizes[{i}] is {size}; each group of weights must have {features} rows"
                )


@torch.no_grad()
def differences(
    call: GemmCall | WeightGradientCall, first: Result, second: Result
) -> list[Difference]:
    """Within a step of the result, plus what tensor cores lose by truncating as they add."""
    info = torch.finfo(first.outputs.out.dtype)
    # A sum within a step of overflowing may or may not have.
    a, b = (x.outputs.out.nan_to_num(math.nan, info.max, -info.max) for x in (first, second))
    allowed = b.float().abs().clamp_(min=info.tiny)
    short_sums = isinstance(call, GemmCall) and call.storage.fp8_mma
    allowed *= info.eps + (2**-7 if short_sums else 0)
    for place, left, right in reference.products(call, widest_dtype(b.device)):
        share = 2**-9 if short_sums else 2**-23 * (left.shape[1] / 8 + 8)
        allowed[place] += (share * left.abs()) @ right.abs()
    return comparison.differences("out", a, b, allowed)
