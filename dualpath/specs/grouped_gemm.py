"""The calls that the grouped GEMM's kernels take.

On every path, group g ends at the largest of `offsets[: g + 1]`, limited to the rows there are, and
starts where the group before it ends. So groups never overlap, whatever the offsets hold.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.tracing import maximum, minimum, replayed
from dualpath.specs.buffers import GROUP_PADDING, ceil_div, group_capacity, round_up
from dualpath.specs.encoding import Encoding

MAX_EXTENT = (1 << 29) - 1  # Kernels keep four times an extent in 32 bits.

LEAST_SPLIT_DEPTH = 1024
_NARROW_ROWS = 24


class Storage(NamedTuple):
    """How each operand is stored. It is part of a compile key."""

    a: Encoding | None = None  # Both are None for 16 bits.
    b: Encoding | None = None
    bias: torch.dtype | None = None
    split_amax: bool = False  # Each of several equal runs of a matrix's rows has its own amax.
    grouped_a: bool = False  # Its scales are laid out in groups, each from its padded row.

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
        return self.a is not None and self.a.scale == "fp32"

    @property
    def block_scaled(self) -> bool:
        """Whether both operands are MXFP8 or NVFP4, which only Blackwell multiplies as they are."""
        return self.a is not None and not self.fp8_mma

    @property
    def decoded(self) -> bool:
        """Whether the weights are decoded on chip to `a`'s 16-bit type."""
        return self.a is None and self.b is not None


def as_operand(encoding: Encoding, columnwise: bool = False) -> Encoding:
    """One direction, without the fields that matter only while quantizing."""
    return encoding._replace(
        square=encoding.scale_order == "squares",
        rowwise=not columnwise,
        columnwise=columnwise,
        hadamard=False,
        stochastic=False,
    )


def is_narrow(rows: int, groups: int) -> bool:
    """Whether groups have so few rows on average that the weights' bytes set the time."""
    return rows <= _NARROW_ROWS * groups


class ScaleGrid(NamedTuple):
    """Where the scales of stacked matrices lie.

    Group g's scale for a feature and a block is at `scale_offset(layout, g * lines_apart + feature,
    g * blocks_apart + block, lines, depth)`.
    """

    lines_apart: int
    blocks_apart: int
    lines: int
    depth: int


class GemmCall(NamedTuple):
    """`out[rows of g] = a[rows of g] @ weights[g].T`. A quantized operand is its data."""

    a: Tensor  # (M, K)
    weights: Tensor  # (G, N, K), or K / 2 wide for 4-bit elements
    offsets: Tensor
    dtype: torch.dtype  # The result has this type.
    storage: Storage = Storage()
    a_scales: Tensor | None = None
    weight_scales: Tensor | None = None  # These are dense.
    amax: Tensor | None = None  # The weights' tensor scale is (), (G,) or (G, P).
    group_sizes: Tensor | None = None  # Weights quantized in groups must have equal groups.
    bias: Tensor | None = None  # (G, N)
    out: Tensor | None = None
    a_amax: Tensor | None = None  # It is () or (G,).
    a_sizes: Tensor | None = None  # With `storage.grouped_a`, these must match the offsets.
    odd_depth: bool = False  # A 4-bit `a` has one element in each row's last byte.

    @property
    def device(self) -> torch.device:
        return self.a.device

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.a, self.weights

    @property
    def scale_lines(self) -> int:
        """How many rows of weights apart the groups' scales are."""
        features, b, grouped = self.weights.shape[1], self.storage.b, self.group_sizes is not None
        if b is not None and b.columnwise:
            own_buffers = grouped and (b.swizzle or b.scale_layout(True).per_group)
            return round_up(features, GROUP_PADDING) if own_buffers else 0
        padded = grouped and self.storage.scale_order != "strips"
        return round_up(features, GROUP_PADDING) if padded else features

    @property
    def scale_grid(self) -> ScaleGrid:
        (groups, _, features, depth), b, apart = self.extents, self.storage.b, self.scale_lines
        if b is None or not b.columnwise or apart:
            return ScaleGrid(apart, 0, groups * apart, depth)
        if self.group_sizes is None:
            return ScaleGrid(0, depth // b.block, features, groups * depth)
        capacity = group_capacity(b, groups * depth, groups)[0]
        return ScaleGrid(0, round_up(depth, GROUP_PADDING) // b.block, features, capacity)

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """The numbers of groups, rows and features, and the depth: G, M, N and K."""
        depth = self.a.shape[1]
        if self.storage.a is not None and self.storage.a.per_byte > 1:
            depth = 2 * depth - self.odd_depth
        return self.weights.shape[0], self.a.shape[0], self.weights.shape[1], depth

    @property
    def by_column(self) -> bool:
        """Whether the weights are contiguous along N instead of K."""
        if self.storage.b is not None:
            return self.storage.b.columnwise and not self.storage.b.transposes
        _, row, step = self.weights.stride()
        return row == 1 and step != 1

    @property
    def narrow(self) -> bool:
        return is_narrow(self.a.shape[0], self.weights.shape[0])

    @property
    def wants_split_k(self) -> bool:
        """Whether K is long, and the result has too few tiles to keep a large GPU busy.

        Splitting K costs more with each row, so taller groups must have fewer tiles.
        """
        groups, rows, features, depth = self.extents
        if depth < LEAST_SPLIT_DEPTH:
            return False
        if rows <= 32 * groups:
            return minimum(groups, rows) * ceil_div(features, 128) < 256
        return maximum(groups, ceil_div(rows, 64)) * ceil_div(features, 128) <= 64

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


class QuantizedGradientCall(NamedTuple):
    """`out[g] = left[rows of g].T @ right[rows of g]`, from two tensors' columnwise buffers.

    The buffers are dense, and `buffers.group_views` says where a group lies in them. Without
    `group_sizes`, all rows are one group and the buffers have the ungrouped layout.
    """

    left: Tensor
    right: Tensor
    left_scales: Tensor
    right_scales: Tensor
    storage: Storage  # `a` is the left operand.
    dtype: torch.dtype
    rows: int
    height: int  # These are the columns of `left`, and `width` those of `right`.
    width: int
    left_amax: Tensor | None = None  # Both are () or (G,).
    right_amax: Tensor | None = None
    group_sizes: Tensor | None = None  # They are clamped as `quantize` clamps them.
    right_sizes: Tensor | None = None  # These must be the same, which only debug mode checks.

    @property
    def device(self) -> torch.device:
        return self.left.device

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.left, self.right

    @property
    def groups(self) -> int:
        return 1 if self.group_sizes is None else self.group_sizes.shape[0]

    @property
    def capacity(self) -> int:
        """The padded rows that the scale buffers have room for."""
        if self.group_sizes is None:
            return self.rows
        return group_capacity(self.storage.weights, self.rows, self.groups)[0]


AnyCall = GemmCall | WeightGradientCall | QuantizedGradientCall


class GemmOutputs(NamedTuple):
    out: Tensor  # It is contiguous, unless it is the caller's.


def has_work(call: AnyCall, outputs: GemmOutputs) -> bool:
    """False if an empty operand leaves kernels nothing to do. The result is then written here."""
    if isinstance(call, QuantizedGradientCall):
        if call.rows and outputs.out.numel():
            return True
    elif all(x.numel() for x in (*call.operands, call.offsets)):
        return True
    outputs.out.zero_()
    if isinstance(call, GemmCall) and call.bias is not None:
        _spread_bias(call.bias, call.offsets, outputs.out)
    return False


@replayed
def _spread_bias(bias: Tensor, offsets: Tensor, out: Tensor) -> None:
    rows = torch.arange(out.shape[0], dtype=offsets.dtype, device=out.device)
    groups = torch.searchsorted(offsets.cummax(0).values, rows, right=True)
    out.copy_(torch.nn.functional.pad(bias.detach(), (0, 0, 0, 1))[groups])
