"""The hook through which every kernel passes its FP32 accumulators before it rounds them."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.config import Tiling
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile


class Fragment(NamedTuple):
    """A thread's share of 16 rows of accumulators, in the layout that `common.mma` describes."""

    acc: cute.Tensor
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

    def apply(self, fragment: Fragment) -> None:
        """Changes the accumulators in place."""
        if self.gain is not None:
            for i in range(cute.size(fragment.acc)):
                fragment.acc[i] *= self.gain
