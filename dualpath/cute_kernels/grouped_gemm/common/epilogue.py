"""The hook through which every kernel passes its FP32 accumulators before it rounds them."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.config import Tiling
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.specs.grouped_gemm import Storage
from dualpath.specs.nvfp4 import LARGEST_PRODUCT

# A wgmma accumulator comes as one vector, and others as scalars. The two forms compile to different
# schedules, so each keeps its own.
Values: TypeAlias = cute.TensorSSA | list[Float32]
_PLAIN = Storage()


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
    gain: Float32 | None  # NVFP4's factor, without an amax that depends on the feature.
    storage: Storage = _PLAIN
    args: Arguments | None = None  # Only what depends on the feature needs these.

    @staticmethod
    def load(
        tiling: Tiling, args: Arguments, tile: WorkTile, shortfall: float = 1.0
    ) -> "AccumulatorHook":
        """Loads what the tile needs. A caller can hide the latency behind its main loop.

        Products of two NVFP4 operands are too small by `shortfall`, if the caller decoded them.
        """
        storage, gain = tiling.storage, None
        if storage.tensor_scale:
            if storage.decoded:
                per_amax = decoding.nvfp4_shortfall(element_type(tiling.dtype)) / LARGEST_PRODUCT
            else:
                per_amax = decoding.load_amax(args.token_amax, tile.group)
                per_amax *= shortfall / LARGEST_PRODUCT**2
            amax = Float32(1) if storage.split_amax else decoding.load_amax(args.amax, tile.group)
            gain = amax * per_amax
        by_feature = storage.split_amax or storage.bias is not None
        return AccumulatorHook(tile, gain, storage, args if by_feature else None)

    def apply(self, fragment: Fragment) -> Values:
        """Returns the values to round, in the accumulators' order."""
        acc = fragment.acc
        if self.args is not None:
            return self._apply_by_feature(self.args, fragment)
        if self.gain is None:
            return acc
        return acc * self.gain if isinstance(acc, cute.TensorSSA) else [x * self.gain for x in acc]

    def _apply_by_feature(self, args: Arguments, fragment: Fragment) -> list[Float32]:
        acc, results = fragment.acc, []
        found: dict[int, tuple[Float32 | None, Float32 | None]] = {}
        for i in range(len(acc) if isinstance(acc, list) else cute.size(acc.shape)):
            # Of the values that share a feature, this is the first.
            first = i & 2 if fragment.transposed else i & ~2
            if first not in found:
                found[first] = self.of_feature(args, fragment.token_and_feature(first)[1])
            gain, bias = found[first]
            if bias is None:
                results.append(acc[i] * gain)
            else:
                results.append(
                    ptx.add(acc[i], bias) if gain is None else ptx.fma(acc[i], gain, bias)
                )
        return results

    def of_feature(self, args: Arguments, feature: Int32) -> tuple[Float32 | None, Float32 | None]:
        """Returns the gain and the bias of a feature of the tile, which may be past the last."""
        group, gain, bias = Int64(self.tile.group), self.gain, None
        feature = cutlass.min(self.tile.feature + feature, args.problem.features - 1)
        if self.storage.split_amax:
            run = Int64(divide(feature, args.amax_runs.features))
            address = args.amax.address + group * args.amax.stride + run * args.amax_runs.stride
            gain = ptx.global_array(Float32, address)[0] * gain
        if self.storage.bias is not None:
            table = args.bias
            address = table.address + group * table.group_stride
            address += Int64(feature) * table.feature_stride
            bias = Float32(ptx.global_array(element_type(self.storage.bias), address)[0])
        return gain, bias
