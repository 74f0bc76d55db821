"""The calls that the quantization kernels take. Leading dimensions are folded into the rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs.activations import Activation
from dualpath.specs.buffers import ceil_div, group_capacity, round_up
from dualpath.specs.encoding import Encoding

MAX_EXTENT = 1 << 30  # Kernels keep a row or a column in 32 bits, and offsets in 64.

# A BlockFP8 scale and its reciprocal are both normal numbers. Only an infinite amax meets the top.
SMALLEST_BLOCK_SCALE, LARGEST_BLOCK_SCALE = 2.0**-126, 2.0**125


class FusedCall(NamedTuple):
    """An optional activation or its backward pass, followed by optional quantization."""

    x: Tensor
    dy: Tensor | None = None  # With it, this is the activation's backward pass.
    activation: Activation = Activation()
    encoding: Encoding | None = None
    fake: bool = False  # The one direction is decoded again, and written as plain values.
    amax: bool = False
    dbias: bool = False
    leading: tuple[int, ...] | None = None  # The shape that the rows of plain values unfold to.
    group_sizes: Tensor | None = None  # Groups come only without an activation.
    # These two need a tensor scale, whose encoding may have no direction. The amax is then the only
    # result.
    given_amax: Tensor | None = None  # It is (2,) or (2, G), with any strides.
    rng_state: Tensor | None = None  # It holds an int64 seed and offset.

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def tensor_scale(self) -> bool:
        return self.encoding is not None and self.encoding.tensor_scale

    @property
    def rounded_dtype(self) -> torch.dtype:
        """The type that results are rounded to before they are quantized."""
        return torch.bfloat16 if self.encoding and self.encoding.hadamard else self.x.dtype

    @property
    def only_quantizes(self) -> bool:
        """Whether `x` is quantized as it is, with nothing else to compute."""
        identity = self.activation.function == "identity"
        return identity and not self.dbias and self.rounded_dtype == self.x.dtype

    @property
    def groups(self) -> int | None:
        return None if self.group_sizes is None else self.group_sizes.shape[0]

    @property
    def has_work(self) -> bool:
        """Groups have room for padding even if there are no rows."""
        return self.x.shape[1] > 0 and bool(self.x.shape[0] or self.groups)

    @property
    def columns(self) -> int:
        """The number of columns in the result."""
        halved = self.activation.gated and self.dy is None
        return self.x.shape[1] // 2 if halved else self.x.shape[1]

    @property
    def run(self) -> int:
        """How far a gated op's second operand lies from its first."""
        return self.activation.interleave or self.x.shape[1] // 2

    @property
    def splits_into_blocks(self) -> bool:
        """Whether no block of a gated backward's result mixes the two gradients."""
        return self.encoding is None or self.run % self.encoding.block == 0

    def splits_into_tiles(self, tile_columns: int) -> bool:
        """Whether this is a gated backward, and no tile of its result mixes the two gradients."""
        return self.activation.gated and self.dy is not None and self.run % tile_columns == 0

    def tiles(self, tile_rows: int, tile_columns: int, paired: bool) -> tuple[int, int]:
        """How many tiles, down and across, cover the result and its scales' padding.

        A paired tile computes both gradients of a gated backward, so it counts a column once.
        """
        padding = 1 if self.encoding is None or self.fake else self.encoding.padding
        columns = round_up(self.columns, padding) - (self.columns // 2 if paired else 0)
        rows = round_up(self.x.shape[0], padding)
        if self.encoding is not None and self.group_sizes is not None:
            rows = group_capacity(self.encoding, self.x.shape[0], self.group_sizes.shape[0])[0]
        return ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)


class FusedOutputs(NamedTuple):
    values: Tensor | None
    rowwise_data: Tensor | None
    rowwise_scales: Tensor | None
    columnwise_data: Tensor | None
    columnwise_scales: Tensor | None
    amax: Tensor | None  # It is () or (G,), after an axis for the two directions in NVFP4.
    dbias: Tensor | None
    group_sizes: Tensor | None  # These are clamped to the rows there are.

    @property
    def directions(self) -> tuple[tuple[bool, Tensor | None, Tensor | None], ...]:
        """For each direction: whether it is columnwise, its data and its scales."""
        rowwise = False, self.rowwise_data, self.rowwise_scales
        return rowwise, (True, self.columnwise_data, self.columnwise_scales)


class DequantizeCall(NamedTuple):
    """One direction's buffers, dense and in the order that `buffers.buffers` gives."""

    data: Tensor
    scales: Tensor
    encoding: Encoding
    columnwise: bool
    dtype: torch.dtype
    rows: int
    columns: int
    amax: Tensor | None = None  # Only an encoding with a tensor scale has it.
    group_sizes: Tensor | None = None
    leading: tuple[int, ...] | None = None  # The shape that the result's rows unfold to.

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def transposed(self) -> bool:
        return self.columnwise and self.encoding.transposes

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns


class DequantizeOutputs(NamedTuple):
    values: Tensor


def start_reductions(call: FusedCall, outputs: FusedOutputs) -> bool:
    """Zeroes what kernels only raise or may never reach. Says whether there is work to do."""
    if outputs.amax is not None:
        if call.given_amax is None:
            outputs.amax.zero_()
        else:
            outputs.amax.copy_(call.given_amax)
    if outputs.dbias is not None and call.x.numel() == 0:
        outputs.dbias.zero_()
    return call.has_work
