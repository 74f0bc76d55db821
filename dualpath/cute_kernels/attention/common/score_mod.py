"""The change to a score between the QK GEMM and P (scale and softcap), and its gradient.

A kernel calls `apply`, then `prescale` if it may have FP8, then the mask, and then asks for P.
Every step is told which tile it has, so that a change that depends on position needs no new call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cutlass import Boolean, Float32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments
from dualpath.cute_kernels.attention.common.mask import AnyScoreTile, ScoreTile, TransposedScoreTile
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import when
from dualpath.specs.activations import LOG2_E


class Options(Protocol):
    """The part of a kernel's config that chooses the score change at compile time."""

    @property
    def softcap(self) -> bool: ...

    @property
    def fp8(self) -> bool: ...


@dataclass(frozen=True)
class ScoreMod:
    """Scores are left unscaled where possible, because the exponential's FMA scales for free."""

    scale_log2: Float32  # Apart from a descale, this makes base-2 logits of `apply`'s result.
    cap_scale: Float32 | None  # This turns a score into the softcap's argument to tanh.
    fp8: bool

    @staticmethod
    def create(args: Arguments, options: Options) -> "ScoreMod":
        problem = args.problem
        scale_log2 = (problem.softcap if options.softcap else problem.scale) * LOG2_E
        cap_scale = problem.scale * ptx.reciprocal(problem.softcap) if options.softcap else None
        return ScoreMod(scale_log2, cap_scale, options.fp8)

    def apply(self, scores: cute.Tensor, tile: AnyScoreTile) -> None:
        """Changes the scores in place. It precedes the mask, as tanh would turn -inf into -1."""
        if self.cap_scale is not None:
            factor = self.cap_scale * _descale(tile) if self.fp8 else self.cap_scale
            for i in range(cute.size(scores)):
                scores[i] = ptx.tanh(scores[i] * factor)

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
        if not self._descales_late:
            return self.scale_log2
        return ptx.select(self.needs_prescale(tile), Float32(1), self.scale_log2 * _descale(tile))

    def to_probs(
        self, scores: cute.Tensor, tile: ScoreTile, softmax: Softmax, volatile: bool
    ) -> None:
        """Turns masked scores, in place, into the P that multiplies V."""
        softmax.exponentiate(scores, self.logit_scale(tile), volatile)

    def recompute_probs(
        self, scores: cute.Tensor, tile: TransposedScoreTile, lses: Sequence[Float32]
    ) -> cute.Tensor:
        """Returns the P that multiplies dO, given masked scores and each one's LSE in base 2.

        P is capped at 1, as `LSE_MARGIN` explains. It leaves in `scores` what `gradient` needs: P
        times the derivative of `apply`.
        """
        probs = cute.make_fragment_like(scores)
        for i, lse in enumerate(lses):
            exponent = ptx.fma(scores[i], self.scale_log2, -lse)
            probs[i] = ptx.exp2(ptx.minimum_or_nan(exponent, Float32(0)), volatile=False)
            if self.cap_scale is None:
                scores[i] = probs[i]
            else:
                # A masked score is -inf, and its derivative must be 0.
                slope = cute.arch.fmax(ptx.fma(-scores[i], scores[i], 1.0), 0.0)
                scores[i] = probs[i] * slope
        return probs

    def gradient(
        self,
        scores: cute.Tensor,
        tile: TransposedScoreTile,
        dp: cute.Tensor,
        deltas: Sequence[Float32],
    ) -> None:
        """Turns dP into dS in place. dQ and dK take the factor `problem.scale` at the end."""
        for i, delta in enumerate(deltas):
            dp[i] = scores[i] * (dp[i] - delta)

    @property
    def _descales_late(self) -> bool:
        """A softcap applies FP8's descale in `apply`. Otherwise it is part of the scale."""
        return self.fp8 and self.cap_scale is None


def _descale(tile: AnyScoreTile) -> Float32:
    assert isinstance(tile, ScoreTile), "only the forward kernels take FP8"
    return ptx.reinterpret(tile.work.logit_descale, Float32)
