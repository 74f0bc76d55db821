"""What the grouped GEMM does to its FP32 accumulators before it rounds and stores them."""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs.grouped_gemm import NVFP4_RANGE

# NVFP4 weights are decoded to 2^-8 of their value, which this undoes too.
_GAIN_PER_AMAX = tl.constexpr(2**8 / NVFP4_RANGE)


class OutputTile(NamedTuple):
    """Where a tile of accumulators lies in the output."""

    group: tl.tensor  # This is 64-bit. Rows after the last group get that group's index.
    steps: tl.tensor  # Steps of the mainloop. Rows after the last group take none, and must stay 0.
    row: tl.tensor  # Each row's index in the output. Those from `row_end` on aren't stored.
    row_end: tl.tensor
    feature: tl.tensor  # Each feature's index. Those from `features` on aren't stored.
    features: tl.tensor


@triton.jit
def apply(
    acc: tl.tensor,
    tile: OutputTile,
    amax: tl.tensor,
    amax_stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Returns the FP32 results. Both they and `acc` are rows by features, unless `TRANSPOSED`."""
    if SHAPE.tensor_scale:
        acc *= tl.load(amax + tile.group * amax_stride, tile.steps > 0, 0.0) * _GAIN_PER_AMAX
    return acc
