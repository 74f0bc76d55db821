"""The calls that the grouped GEMM's kernels take.

On every path, group g ends at the largest of `offsets[: g + 1]`, limited to the rows there are, and
starts where the group before it ends. So groups never overlap, whatever the offsets hold.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs.buffers import GROUP_PADDING, round_up
from dualpath.specs.encoding import Encoding

MAX_EXTENT = (1 << 29) - 1  # Kernels keep four times an extent in 32 bits.

NVFP4_RANGE = 2688.0  # This is the largest element times the largest block scale.

_NARROW_ROWS = 24


class Storage(NamedTuple):
    """How each operand is quantized, or None where it has 16 bits. It is part of a compile key."""

    a: Encoding | None = None
    b: Encoding | None = None

    @property
    def weights(self) -> Encoding:
        """`b`, for code that runs only on quantized weights."""
        assert self.b is not None
        return self.b

    @property
    def activations(self) -> Encoding:
        """`a`, for code that runs only on quantized activations."""
        assert self.a is not None
        return self.a

    @property
    def weight_bits(self) -> int:
        return 16 if self.b is None else self.b.element_type.bits

    @property
    def tensor_scale(self) -> bool:
        return self.b is not None and self.b.tensor_scale

    @property
    def scale_order(self) -> str | None:
        """The order of the weights' scales."""
        return None if self.b is None else self.b.scale_order

    @property
    def fp8_mma(self) -> bool:
        """Whether tensor cores multiply the FP8 elements, and the scales apply to partial sums."""
        return self.a is not None

    @property
    def decoded(self) -> bool:
        """Whether the weights are decoded on chip to `a`'s 16-bit type."""
        return self.a is None and self.b is not None


def as_operand(encoding: Encoding) -> Encoding:
    """Without the fields that matter only while quantizing, so that they pick no kernel."""
    square = encoding.scale_order == "squares"
    return encoding._replace(
        square=square, rowwise=True, columnwise=False, hadamard=False, stochastic=False
    )


class GemmCall(NamedTuple):
    """`out[rows of g] = a[rows of g] @ weights[g].T`. A quantized operand is its data."""

    a: Tensor  # (M, K)
    weights: Tensor  # (G, N, K), or K / 2 wide for 4-bit elements
    offsets: Tensor
    dtype: torch.dtype  # The result has this type.
    storage: Storage = Storage()
    a_scales: Tensor | None = None
    weight_scales: Tensor | None = None  # These are dense.
    amax: Tensor | None = None  # The weights' tensor scale is () or (G,).
    group_sizes: Tensor | None = None  # Weights quantized in groups must have N rows in each.

    @property
    def device(self) -> torch.device:
        return self.a.device

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.a, self.weights

    @property
    def scale_lines(self) -> int:
        """How many rows of weights apart the groups' scales are."""
        features = self.weights.shape[1]
        padded = self.group_sizes is not None and self.storage.scale_order != "strips"
        return round_up(features, GROUP_PADDING) if padded else features

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """The numbers of groups, rows and features, and the depth: G, M, N and K."""
        return self.weights.shape[0], self.a.shape[0], self.weights.shape[1], self.a.shape[1]

    @property
    def by_column(self) -> bool:
        """Whether the weights are plain, and contiguous along N instead of K."""
        _, row, step = self.weights.stride()
        return self.storage.b is None and row == 1 and step != 1

    @property
    def narrow(self) -> bool:
        """Whether groups have so few rows on average that the weights' bytes set the time."""
        return self.a.shape[0] <= _NARROW_ROWS * self.weights.shape[0]

    @property
    def scale_per_feature(self) -> bool:
        """Whether 128 rows of a group's BlockFP8 weights can have different scales."""
        straddles = self.weights.shape[0] > 1 and self.scale_lines % 128 > 0
        return self.storage.scale_order == "strips" or (self.storage.fp8_mma and straddles)


class WeightGradientCall(NamedTuple):
    """`out[g] = left[rows of g].T @ right[rows of g]`."""

    left: Tensor
    right: Tensor
    offsets: Tensor

    @property
    def device(self) -> torch.device:
        return self.left.device

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.left, self.right


class GemmOutputs(NamedTuple):
    out: Tensor  # It is contiguous.


def has_work(call: GemmCall | WeightGradientCall, outputs: GemmOutputs) -> bool:
    """False if an empty operand leaves kernels nothing to do. The result is then zeroed here."""
    if all(x.numel() for x in (*call.operands, call.offsets)):
        return True
    outputs.out.zero_()
    return False
