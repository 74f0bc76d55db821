"""The hook through which every kernel passes its FP32 accumulators before it rounds them."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.config import Tiling
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile

# A wgmma accumulator comes as one vector, and others as scalars. The two forms compile to different
# schedules, so each keeps its own.
Values: TypeAlias = cute.TensorSSA | list[Float32]


class Fragment(NamedTuple):
    """A thread's share of 16 rows of accumulators, in the layout that `common.mma` describes."""

    acc: Values
    first_token: Int32  # These two locate the warp's corner within the work tile.
    first_feature: Int32
    transposed: bool = False  # Rows are features and columns are tokens, not the reverse.

    def token_and_feature(self, i: int) -> tuple[Int32, Int32]:
        """Returns where `acc[i]` lies within the work tile. That may be past the result's edge."""
        lane = cute.arch.lane_idx()
        row, column = lane // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (lane % 4) + i % 2
        token, feature = (column, row) if self.transposed else (row, column)
        return self.first_token + token, self.first_feature + feature


@dataclass(frozen=True)
class AccumulatorHook:
    """What happens to one work tile's results between the last MMA and the rounding."""

    tile: WorkTile
    gain: Float32 | None  # NVFP4's per-tensor factor.

    @staticmethod
    def load(tiling: Tiling, args: Arguments, tile: WorkTile) -> "AccumulatorHook":
        """Loads what the tile needs. A caller can hide the latency behind its main loop."""
        gain = None
        if tiling.storage.tensor_scale:
            gain = decoding.nvfp4_gain(args.amax, tile.group, element_type(tiling.dtype))
        return AccumulatorHook(tile, gain)

    def apply(self, fragment: Fragment) -> Values:
        """Returns the values to round, in the accumulators' order."""
        acc = fragment.acc
        if self.gain is None:
            return acc
        return acc * self.gain if isinstance(acc, cute.TensorSSA) else [x * self.gain for x in acc]
