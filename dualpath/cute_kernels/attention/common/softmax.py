"""Online softmax over key tiles, for the two rows that a thread holds."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cutlass import Boolean, Float32, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Problem
from dualpath.cute_kernels.attention.common.mask import row_elements
from dualpath.cute_kernels.common import lanes, ptx
from dualpath.cute_kernels.common.control import rarely, when
from dualpath.specs.activations import LOG2_E

# A row's peak moves only when a logit exceeds it by this much, so most tiles skip the rescaling of
# the output. Weights then reach 2^8, which FP16 and BF16 hold as precisely as they hold 1.
_PEAK_SLACK = 8.0
# Weights that become E4M3 use the top of its range: a row's largest is 2^7 to 2^8.75, below 448.
_FP8_HEADROOM, _FP8_PEAK_SLACK = 7.0, 1.75

Combine = Callable[[Float32, Float32], Float32]
Maxima: TypeAlias = Sequence[Float32] | cute.Tensor  # of a thread's scores in each of its rows


def _reduce(values: Sequence[Float32], combine: Combine) -> Float32:
    """In two chains, so that an instruction seldom waits for the one before it."""
    chains = list(values[:2])
    for i, value in enumerate(values[2:]):
        chains[i % 2] = combine(chains[i % 2], value)
    return combine(*chains)


def _reduce_row(value: Float32, combine: Combine) -> Float32:
    """Over the four lanes that share a row."""
    return lanes.reduce(value, combine, (1, 2))


def _row(scores: cute.Tensor, row: int) -> list[Float32]:
    return [scores[i] for i in row_elements(scores, row)]


def row_maxima(scores: cute.Tensor) -> list[Float32]:
    return [_reduce(_row(scores, row), cute.arch.fmax) for row in range(2)]


def _largest_or_zero(values: Sequence[Float32]) -> Float32:
    """Floats from 0 up order as their bits do."""
    words = [Int32(0), *(ptx.reinterpret(value, Int32) for value in values)]
    while len(words) > 1:
        words = [*words[3:], functools.reduce(ptx.maximum, words[:3])]
    return ptx.reinterpret(words[0], Float32)


def _finite_or_zero(peak: Float32) -> Float32:
    """A row that has seen no key has peak -inf, and -inf minus -inf would be NaN."""
    return ptx.select(peak == -Float32.inf, Float32(0), peak)


@dataclass(frozen=True)
class Softmax:
    """Works in base 2. The weights of a row are `2 ** (logit - peak)` and sum to `total`."""

    peak: cute.Tensor
    total: cute.Tensor  # this thread's share
    correction: cute.Tensor  # the factor that the output accumulator has yet to take
    to_base_2: Float32
    cap_scale: Float32 | None
    fp8: bool

    @staticmethod
    def create(problem: Problem, softcap: bool, fp8: bool) -> "Softmax":
        peak, total, correction = (cute.make_rmem_tensor(2, Float32) for _ in range(3))
        to_base_2 = (problem.softcap if softcap else problem.scale) * LOG2_E
        cap_scale = problem.scale * ptx.reciprocal(problem.softcap) if softcap else None
        return Softmax(peak, total, correction, to_base_2, cap_scale, fp8)

    def reset(self) -> None:
        self.peak.fill(-Float32.inf)
        self.total.fill(0.0)

    def cap(self, scores: cute.Tensor, descale: Float32) -> None:
        """Comes before masking, because tanh would turn -inf into -1. Only FP8 has a `descale`."""
        if self.cap_scale is not None:
            factor = self.cap_scale * descale if self.fp8 else self.cap_scale
            for i in range(cute.size(scores)):
                scores[i] = ptx.tanh(scores[i] * factor)

    def factor(self, descale: Float32) -> tuple[Float32, Boolean | bool]:
        """(what makes the scores logits in base 2, whether they need `scale_early` first).

        The largest score is the largest logit only under a positive factor.
        """
        if self.cap_scale is not None or not self.fp8:
            return self.to_base_2, False
        early = self.to_base_2 * descale < 1e-30
        return ptx.select(early, Float32(1), self.to_base_2 * descale), early

    def scale_early(self, scores: cute.Tensor, descale: Float32) -> None:
        """If needed. Comes before masking too."""
        early = self.factor(descale)[1]

        def scale() -> None:
            for row in range(2):
                _scale_row(scores, row, self.to_base_2 * descale)

        if early is not False:
            when(early, scale)

    def begin(self, scores: cute.Tensor, to_base_2: Float32) -> None:
        for row, largest in enumerate(row_maxima(scores)):
            self.peak[row], self.total[row] = self._row_peak(largest, to_base_2), 0.0

    def is_outgrown(self, maxima: Maxima, to_base_2: Float32) -> Boolean:
        """Whether this thread's scores would move a peak. It needs no shuffle."""
        first, second = (
            self._as_peak(maxima[row], to_base_2) <= self.peak[row] + self._slack
            for row in range(2)
        )
        return ~(first & second)

    def move_peaks(self, maxima: Maxima, to_base_2: Float32) -> None:
        """The output then has to take the `correction`."""
        for row in range(2):
            old, found = self.peak[row], self._row_peak(maxima[row], to_base_2)
            self.peak[row] = peak = ptx.select(found > old + self._slack, found, old)
            self.correction[row] = ptx.exp2(old - _finite_or_zero(peak))
            self.total[row] *= self.correction[row]

    def follow_by_integers(self, scores: cute.Tensor, to_base_2: Float32) -> None:
        """Moves any outgrown peaks. Hopper compares three integers at once, but only two floats."""
        maxima = cute.make_rmem_tensor(2, Float32)
        for row in range(2):
            maxima[row] = _largest_or_zero(_row(scores, row))

        def compare_floats() -> None:
            maxima[0], maxima[1] = row_maxima(scores)

        def move() -> None:
            # A 0 in place of a negative maximum matters only if it would move a peak.
            rarely(self.is_outgrown([Float32(0)] * 2, to_base_2), compare_floats)
            self.move_peaks(maxima, to_base_2)

        rarely(self.is_outgrown(maxima, to_base_2), move)

    def correct(self, output: cute.Tensor) -> None:
        for row in range(2):
            _scale_row(output, row, self.correction[row])

    def weigh(self, scores: cute.Tensor, to_base_2: Float32, volatile: bool) -> None:
        """Turns scores that have not outgrown the peaks into weights, in place."""
        for row in range(2):
            elements, shift = row_elements(scores, row), -_finite_or_zero(self.peak[row])
            for i in elements:
                scores[i] = ptx.exp2(ptx.fma(scores[i], to_base_2, shift), volatile)
            self.total[row] += _reduce(_row(scores, row), operator.add)

    def restart(self, peaks: Sequence[Float32]) -> None:
        """Prepares to `absorb` states. Among a row's lanes, `peaks` must hold their largest."""
        for row in range(2):
            self.peak[row], self.total[row] = _reduce_row(peaks[row], cute.arch.fmax), 0.0

    def absorb(self, row: int, peak: Float32, total: Float32) -> Float32:
        """Adds the state over some of the keys. Returns the factor for its output."""
        factor = ptx.exp2(peak - _finite_or_zero(self.peak[row]))
        self.total[row] = ptx.fma(total, factor, self.total[row])
        return factor

    def finish(self, row: int, sink: Float32) -> tuple[Float32, Float32]:
        """(the factor that normalises the output, LSE). Without a sink, pass -inf."""
        total = _reduce_row(self.total[row], operator.add)
        peak = _finite_or_zero(cute.arch.fmax(self.peak[row], sink * LOG2_E))
        correction = ptx.exp2(self.peak[row] - peak)
        denominator = total * correction + ptx.exp2(sink * LOG2_E - peak)
        no_keys = total == 0.0
        factor = ptx.select(no_keys, Float32(0), correction * ptx.reciprocal(denominator))
        return factor, ptx.select(no_keys, sink, (peak + ptx.log2(denominator)) * math.log(2))

    def _row_peak(self, largest: Float32, to_base_2: Float32) -> Float32:
        return self._as_peak(_reduce_row(largest, cute.arch.fmax), to_base_2)

    def _as_peak(self, score: Float32, to_base_2: Float32) -> Float32:
        return ptx.fma(score, to_base_2, -_FP8_HEADROOM) if self.fp8 else score * to_base_2

    @property
    def _slack(self) -> float:
        return _FP8_PEAK_SLACK if self.fp8 else _PEAK_SLACK


def _scale_row(fragment: cute.Tensor, row: int, factor: Float32) -> None:
    for i in row_elements(fragment, row):
        fragment[i] = fragment[i] * factor
