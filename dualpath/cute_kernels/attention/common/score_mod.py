"""The change to a score between the QK GEMM and P (scale, softcap, ALiBi and dropout).

A kernel calls `apply`, then `prescale` if it may have FP8, then the mask, and then asks for P.
Every step is told which tile it has. The backward kernel also asks for the gradient.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cutlass import Boolean, Float32, Int32, cute

from dualpath.cute_kernels.attention.common import dropout
from dualpath.cute_kernels.attention.common.arguments import Arguments, element_address
from dualpath.cute_kernels.attention.common.score_tile import (
    AnyScoreTile,
    ScoreTile,
    TransposedScoreTile,
)
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs.activations import LOG2_E
from dualpath.specs.attention import Features


class Options(Protocol):
    """The part of a kernel's config that chooses the score change at compile time."""

    @property
    def softcap(self) -> bool: ...

    @property
    def fp8(self) -> bool: ...

    @property
    def features(self) -> Features: ...


@dataclass(frozen=True)
class ScoreMod:
    """Scores are left unscaled where possible, because the exponential's FMA scales for free."""

    args: Arguments
    scale_log2: Float32  # Apart from a descale, this makes base-2 logits of capped scores.
    cap_scale: Float32 | None  # This turns a score into the softcap's argument to tanh.
    fp8: bool
    features: Features

    @staticmethod
    def create(args: Arguments, options: Options) -> "ScoreMod":
        problem = args.problem
        scale_log2 = (problem.softcap if options.softcap else problem.scale) * LOG2_E
        cap_scale = problem.scale * ptx.reciprocal(problem.softcap) if options.softcap else None
        return ScoreMod(args, scale_log2, cap_scale, options.fp8, options.features)

    @property
    def keep_scale(self) -> Float32 | None:
        """Dropout's factor, which the output and dV take at the end."""
        return self.args.dropout.keep_scale if self.features.dropout else None

    def apply(self, scores: cute.Tensor, tile: AnyScoreTile) -> None:
        """Changes the scores in place. It precedes the mask, as tanh would turn -inf into -1."""
        if self.cap_scale is not None:
            factor = self.cap_scale * _descale(tile) if self.fp8 else self.cap_scale
            for i in range(cute.size(scores)):
                scores[i] = ptx.tanh(scores[i] * factor)
        # The backward pass needs the capped scores later, so there the bias joins the LSE.
        if self.features.alibi and isinstance(tile, ScoreTile):
            self._to_biased_logits(scores, tile)

    def _slope_log2(self, sequence: Int32, head: Int32) -> Float32:
        address = element_address(self.args.alibi_slopes, sequence, Int32(0), head, 4)
        return ptx.global_array(Float32, address)[0] * LOG2_E

    def _to_biased_logits(self, scores: cute.Tensor, tile: ScoreTile) -> None:
        layout, work, scale = tile.layout, tile.work, self.scale_log2
        if self.fp8 and self.cap_scale is None:
            scale = scale * _descale(tile)
        for row in range(layout.rows):
            slope = self._slope_log2(work.sequence, work.head + tile.query(row).head)
            first = Float32(layout.first_column() - (tile.diagonal + tile.token(row)))
            for index, i in enumerate(layout.elements(scores, row)):
                distance = ptx.magnitude(first + float(layout.column_offset(index)))
                scores[i] = ptx.fma(scores[i], scale, -slope * distance)

    def _with_bias(
        self, scores: cute.Tensor, tile: TransposedScoreTile, lses: Sequence[Float32]
    ) -> list[Float32]:
        """Returns each score's LSE less its bias."""
        layout, heads, biased = tile.layout, tile.heads, list(lses)
        column = layout.first_column()
        slope = functools.cache(
            lambda offset: self._slope_log2(tile.work.sequence, tile.head(column + offset))
        )
        for row in range(layout.rows):
            first = Float32(divide(column, heads) - (tile.diagonal + tile.row(row)))
            for index, i in enumerate(layout.elements(scores, row)):
                token, head = divmod(layout.column_offset(index), heads)
                biased[i] = ptx.fma(slope(head), ptx.magnitude(first + float(token)), lses[i])
        return biased

    def needs_prescale(self, tile: ScoreTile) -> Boolean | bool:
        """Says whether the scale is not safely positive, as an FP8 descale can make it.

        The softmax takes the largest score for the largest logit, which needs a positive scale.
        """
        return self._descales_late and self.scale_log2 * _descale(tile) < 1e-30

    def prescale(self, scores: cute.Tensor, tile: ScoreTile) -> None:
        """Scales the scores now, if `needs_prescale`. This too precedes the mask."""

        def scale() -> None:
            for row in range(tile.layout.rows):
                tile.layout.scale(scores, row, self.scale_log2 * _descale(tile))

        if self._descales_late:
            when(self.needs_prescale(tile), scale)

    def logit_scale(self, tile: ScoreTile) -> Float32:
        """Returns the positive factor that turns masked scores into base-2 logits."""
        if self.features.alibi:
            return Float32(1)
        if not self._descales_late:
            return self.scale_log2
        return ptx.select(self.needs_prescale(tile), Float32(1), self.scale_log2 * _descale(tile))

    def to_probs(
        self, scores: cute.Tensor, tile: ScoreTile, softmax: Softmax, volatile: bool
    ) -> None:
        """Turns masked scores, in place, into the P that multiplies V."""
        softmax.exponentiate(scores, self.logit_scale(tile), volatile)
        if self.features.dropout:
            for i, kept in dropout.kept(self.args.dropout, scores, tile):
                scores[i] = ptx.select(kept, scores[i], 0.0)

    def recompute_probs(
        self,
        scores: cute.Tensor,
        tile: TransposedScoreTile,
        lses: Sequence[Float32],
        capped: bool = True,
    ) -> cute.Tensor:
        """Returns the P that multiplies dO, given masked scores and each one's LSE in base 2.

        P is `capped` at 1 here or by the caller, as `LSE_MARGIN` explains. It leaves in `scores`
        what `gradient` needs: P times the derivative of `apply`, negated where P was dropped.
        """
        if self.features.alibi:
            lses = self._with_bias(scores, tile, lses)
        probs = cute.make_fragment_like(scores)
        for i, lse in enumerate(lses):
            exponent = ptx.fma(scores[i], self.scale_log2, -lse)
            exponent = ptx.minimum_or_nan(exponent, Float32(0)) if capped else exponent
            probs[i] = ptx.exp2(exponent, volatile=False)
            if self.cap_scale is None:
                scores[i] = probs[i]
            else:
                # A masked score is -inf, and its derivative must be 0.
                slope = cute.arch.fmax(ptx.fma(-scores[i], scores[i], 1.0), 0.0)
                scores[i] = probs[i] * slope
        if self.features.dropout:
            for i, kept in dropout.kept(self.args.dropout, scores, tile):
                probs[i] = ptx.select(kept, probs[i], 0.0)
                scores[i] = ptx.select(kept, scores[i], -scores[i])
        return probs

    def gradient(self, scores: cute.Tensor, dp: cute.Tensor, deltas: Sequence[Float32]) -> None:
        """Turns dP into dS in place. dQ and dK take the factor `problem.scale` at the end."""
        for i, delta in enumerate(deltas):
            if self.keep_scale is None:
                dp[i] = scores[i] * (dp[i] - delta)
            else:
                kept = ptx.select(scores[i] > 0, dp[i], 0.0)
                dp[i] = ptx.magnitude(scores[i]) * ptx.fma(kept, self.keep_scale, -delta)

    @property
    def _descales_late(self) -> bool:
        """A softcap or ALiBi applies FP8's descale in `apply`. Otherwise it joins the scale."""
        return self.fp8 and self.cap_scale is None and not self.features.alibi


def _descale(tile: AnyScoreTile) -> Float32:
    assert isinstance(tile, ScoreTile), "only the forward kernels take FP8"
    return ptx.reinterpret(tile.work.logit_descale, Float32)
