"""Online softmax in base 2. A row's weights are `2 ** (logit - peak)` and sum to `total`."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """From exp2, which every backend has. Near 0 that form cancels, so a series takes over."""
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 2**-6, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def _finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A row that has seen no key has peak -inf, and -inf minus -inf would be NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def update(scores: tl.tensor, to_base_2: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """(weights, the factor for earlier output, peak, total). `to_base_2` must be positive."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * to_base_2)
    shift = _finite_or_zero(new_peak)
    weights = tl.exp2(scores * to_base_2 - shift[:, None])
    correction = tl.exp2(peak - shift)
    return weights, correction, new_peak, total * correction + tl.sum(weights, 1)


@triton.jit
def align(peaks: tl.tensor, peak: tl.tensor) -> tl.tuple:
    """(factors for results whose peaks are the rows of `peaks`, that for earlier output, peak)."""
    new_peak = tl.maximum(peak, tl.max(peaks, 0))
    shift = _finite_or_zero(new_peak)
    return tl.exp2(peaks - shift[None, :]), tl.exp2(peak - shift), new_peak


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """(the factor that normalises the output, LSE). Without a sink, pass -inf."""
    shift = _finite_or_zero(tl.maximum(peak, sink * LOG2_E))
    correction = tl.exp2(peak - shift)
    denominator = total * correction + tl.exp2(sink * LOG2_E - shift)
    factor = tl.where(total == 0, 0.0, correction / denominator)
    return factor, tl.where(total == 0, sink, (shift + tl.log2(denominator)) * _LN_2)
