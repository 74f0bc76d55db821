"""How a BlockFP8 consumer reads a step's scales from shared memory, for each layout of them.

While an MMA reads shared memory, a load from there can take hundreds of cycles. So each is issued
as early as registers allow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block


@dataclass(frozen=True)
class Scales:
    """A stage has the scales of a tile's tokens, and then those of its features."""

    block: Block
    lane: Int32

    def row_scales(self, count: Int32, first_tokens: Sequence[Int32]) -> Iterable[list[Float32]]:
        """Gives the scales of this thread's two rows, in each of the warp's runs of 16."""
        for first in first_tokens:
            own = self._stage(count) + 4 * (first + (self.lane >> 2))
            yield [ptx.load_shared_floats(own + 4 * i, 1)[0] for i in (0, 8)]

    def of_sum(self, rows: list[Float32], i: int) -> Float32:
        """Returns the one of `row_scales` that applies to this thread's ith sum."""
        return rows[i // 2 % 2]

    def pair(self, count: Int32, n: int) -> list[Float32]:
        """Returns the scales of this thread's two columns among the nth eight, if they have any."""
        return []

    def load_ahead(self, count: Int32, n: int) -> None:
        """The nth eight columns are done with, and step `count` is next."""

    def _stage(self, count: Int32) -> Int32:
        return self.block.scales.address(self.block.pipeline.stage(count))

    def _features(self, count: Int32) -> Int32:
        return self._stage(count) + 4 * self.block.config.tokens


@dataclass(frozen=True)
class SquareScales(Scales):
    """The features of each of a tile's `parts` share one scale, which joins those of the rows."""

    parts: int = 1

    def row_scales(self, count: Int32, first_tokens: Sequence[Int32]) -> Iterable[list[Float32]]:
        squares = ptx.load_shared_floats(self._features(count), self.parts)
        loaded = list(super().row_scales(count, first_tokens))
        # Left to sink, a multiplication would wait for its load between two MMAs.
        multiply = "mul.f32 $0, $1, $2;"
        return [
            [ptx.asm(Float32, multiply, x, square, volatile=True) for square in squares for x in y]
            for y in loaded
        ]

    def of_sum(self, rows: list[Float32], i: int) -> Float32:
        return super().of_sum(rows[2 * (2 * i * self.parts // FEATURES) :], i)


class FeatureScales(Scales):
    """Each feature has a scale of its own, which is read as it is used."""

    def pair(self, count: Int32, n: int) -> list[Float32]:
        own = self._features(count) + 8 * (self.lane & 3)
        return ptx.load_shared_floats(own + 32 * n, 2)


@dataclass(frozen=True)
class HeldScales(Scales):
    """A weight gradient keeps its columns' scales in registers, and loads them a step ahead.

    Their order in shared memory is that of `gradient._load_scales`.
    """

    columns: cute.Tensor

    def pair(self, count: Int32, n: int) -> list[Float32]:
        return [self.columns[2 * n + 1], self.columns[2 * n]]

    def load_ahead(self, count: Int32, n: int) -> None:
        if n % 2:
            address = self._features(count) + 16 * (self.lane & 3) + 32 * (n - 1)
            for i, scale in enumerate(ptx.load_shared_floats(address, 4), 2 * (n - 1)):
                self.columns[i] = scale
