"""What the grouped GEMM does to its FP32 accumulators before it rounds and stores them."""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs.nvfp4 import LARGEST_PRODUCT

_PER_AMAX = tl.constexpr(1 / LARGEST_PRODUCT)
# NVFP4 is decoded to 2^-8 of its value, which this undoes too.
_PER_DECODED_AMAX = tl.constexpr(2**8 / LARGEST_PRODUCT)


class OutputTile(NamedTuple):
    """Where a tile of accumulators lies in the output."""

    group: tl.tensor  # This is 64-bit. Rows after the last group get that group's index.
    steps: tl.tensor  # It is 0 for the rows after the last group, which must stay 0.
    row: tl.tensor  # Each row's index in the output. Those from `row_end` on aren't stored.
    row_end: tl.tensor
    feature: tl.tensor  # Each feature's index. Those from `features` on aren't stored.
    features: tl.tensor


@triton.jit
def gain(amax: tl.tensor, wanted: tl.tensor, SCALED_MMA: tl.constexpr) -> tl.tensor:
    """Loads an NVFP4 operand's factor on the accumulators, or 0 where it isn't wanted."""
    return tl.load(amax, wanted, 0.0) * (_PER_AMAX if SCALED_MMA else _PER_DECODED_AMAX)


@triton.jit
def apply(
    acc: tl.tensor,
    tile: OutputTile,
    amax: tl.tensor,
    amax_stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SHAPE: tl.constexpr,
    runs: tl.tuple = None,
    bias: tl.tuple = None,
) -> tl.tensor:
    """Returns the FP32 results. Both they and `acc` are rows by features, unless `TRANSPOSED`.

    If each run of features has an amax, `runs` has their length and the stride between their
    amaxes. `bias` is that tensor and its two strides.
    """
    AXIS: tl.constexpr = 1 if TRANSPOSED else 0
    if SHAPE.tensor_scale:
        amax += tile.group * amax_stride
        if runs is None:
            acc *= gain(amax, tile.steps > 0, SHAPE.scaled_mma)
        else:
            amax += (tile.feature // runs[0]).to(tl.int64) * runs[1]
            acc *= tl.expand_dims(gain(amax, _is_live(tile), SHAPE.scaled_mma), AXIS)
    if bias is not None:
        place = tile.group * bias[1] + tile.feature.to(tl.int64) * bias[2]
        acc += tl.expand_dims(tl.load(bias[0] + place, _is_live(tile), 0.0).to(tl.float32), AXIS)
    return acc


@triton.jit
def _is_live(tile: OutputTile) -> tl.tensor:
    return tile.feature < tl.where(tile.steps > 0, tile.features, 0)


@triton.jit
def store(out: tl.tensor, strides: tl.tuple, tile: OutputTile, result: tl.tensor) -> None:
    """Stores rows by features. `strides` is None if `out` is contiguous."""
    row, feature = tile.row, tile.feature
    if strides is None:
        target = out + row.to(tl.int64)[:, None] * tile.features + feature[None, :]
    else:
        target = out + row.to(tl.int64)[:, None] * strides[0]
        target += feature.to(tl.int64)[None, :] * strides[1]
    tl.store(target, result, (row < tile.row_end)[:, None] & (feature < tile.features)[None, :])
