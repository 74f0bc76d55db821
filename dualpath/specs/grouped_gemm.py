"""The validated grouped GEMM calls.

On every path, group g ends at the largest of `offsets[: g + 1]`, limited to the rows there are, and
starts where the group before it ends. So groups never overlap, whatever the offsets hold.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.formats import BAND, Encoding, round_up

MAX_EXTENT = (1 << 29) - 1  # kernels keep four times an extent in 32 bits

# Elements along K that share a scale.
BLOCKS = {"nvfp4": 16, "mxfp8": 32, "strips": 128, "squares": 128}
NVFP4_RANGE = 2688.0  # the largest element times the largest block scale

_NARROW_ROWS = 24


class Storage(NamedTuple):
    """How the operands are stored, as plain values that can be a compile key."""

    # "plain", "mxfp8", "nvfp4", or BlockFP8 "strips" or "squares". Only those two quantize `a`.
    weights: str = "plain"
    swizzled: bool = False
    a_e5m2: bool = False
    b_e5m2: bool = False

    @staticmethod
    def of(weights: Encoding) -> "Storage":
        kinds = {16: "nvfp4", 32: "mxfp8", 128: "squares" if weights.square else "strips"}
        return Storage(kinds[weights.block], weights.swizzle, False, weights.e5m2)

    @property
    def encoding(self) -> Encoding:
        """Of quantized weights."""
        square = self.weights == "squares"
        return Encoding(BLOCKS[self.weights], square, self.b_e5m2, True, False, self.swizzled)

    @property
    def a_encoding(self) -> Encoding:
        return Encoding(128, False, self.a_e5m2, True, False, False)

    @property
    def block_fp8(self) -> bool:
        return self.weights in ("strips", "squares")

    @property
    def decoded(self) -> bool:
        """The weights become `a`'s dtype on chip."""
        return self.weights in ("mxfp8", "nvfp4")


class GemmCall(NamedTuple):
    """`out[rows of g] = a[rows of g] @ weights[g].T`. Quantized operands are given as bytes."""

    a: Tensor  # (M, K)
    weights: Tensor  # (G, N, K), or K / 2 wide for NVFP4
    offsets: Tensor
    dtype: torch.dtype  # of the result
    storage: Storage = Storage()
    a_scales: Tensor | None = None
    weight_scales: Tensor | None = None  # dense
    amax: Tensor | None = None  # NVFP4's, () or (G,)
    group_sizes: Tensor | None = None  # if the weights were quantized in groups; each must be N

    @property
    def scale_lines(self) -> int:
        """How many rows of weights apart the groups' scales are."""
        features = self.weights.shape[1]
        padded = self.group_sizes is not None and self.storage.weights != "strips"
        return round_up(features, BAND) if padded else features

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """(G, M, N, K)."""
        return self.weights.shape[0], self.a.shape[0], self.weights.shape[1], self.a.shape[1]

    @property
    def by_column(self) -> bool:
        """Whether the weights are plain, and contiguous along N instead of K."""
        _, row, step = self.weights.stride()
        return self.storage.weights == "plain" and row == 1 and step != 1

    @property
    def narrow(self) -> bool:
        """Whether groups have so few rows on average that the weights' bytes set the time."""
        return self.a.shape[0] <= _NARROW_ROWS * self.weights.shape[0]

    @property
    def scale_per_feature(self) -> bool:
        """Whether 128 rows of a group's BlockFP8 weights can have different scales."""
        straddles = self.weights.shape[0] > 1 and self.scale_lines % 128 > 0
        return self.storage.weights == "strips" or (self.storage.block_fp8 and straddles)


class WeightGradientCall(NamedTuple):
    """`out[g] = left[rows of g].T @ right[rows of g]`."""

    left: Tensor
    right: Tensor
    offsets: Tensor


class GemmOutputs(NamedTuple):
    out: Tensor  # contiguous


def has_products(call: GemmCall | WeightGradientCall, outputs: GemmOutputs) -> bool:
    """False if an empty operand leaves kernels nothing to do. The result is then zeroed here."""
    if call[0].numel() and call[1].numel() and call.offsets.numel():
        return True
    outputs.out.zero_()
    return False
