"""The call that makes and quantizes an expert layer's rows, which are sorted by expert.

In FP32, with `w` for the row's weight, and rounded once to 16 bits, a row is one of these:

    gathered   w * x[token]
    activated  activation(x)
    hidden     w * activation(preactivation), and its dot product is activation(...) . dhidden
    gradient   the activation's gradient at preactivation, for w * dhidden

The last two read the preactivation from E4M3 elements, with a scale for each `SAVED_BLOCK`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs.activations import Activation
from dualpath.specs.buffers import ceil_div, group_capacity
from dualpath.specs.encoding import Encoding
from dualpath.specs.quantize import FusedOutputs

SAVED_BLOCK = 128
TILE_COLUMNS = 128  # A row's dot product comes in one part for each this many columns.


class RoutedCall(NamedTuple):
    x: Tensor  # It is the tokens, or the preactivation, or its E4M3 elements.
    tokens: Tensor | None = None  # One that is not a row of `x` gives zeros.
    row_weights: Tensor | None = None  # Gathered rows may have none, and activated rows have none.
    x_scales: Tensor | None = None  # It comes with `dhidden`, and without `tokens`.
    dhidden: Tensor | None = None
    activation: Activation = Activation()
    gradient: bool = False
    encoding: Encoding | None = None  # It is FP8 or NVFP4, and always comes with groups.
    group_sizes: Tensor | None = None
    rng_state: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def mode(self) -> str:
        if self.dhidden is None:
            return "activated" if self.tokens is None else "gathered"
        return "gradient" if self.gradient else "hidden"

    @property
    def tensor_scale(self) -> bool:
        return self.encoding is not None and self.encoding.tensor_scale

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype if self.dhidden is None else self.dhidden.dtype

    @property
    def rows(self) -> int:
        return (self.x if self.tokens is None else self.tokens).shape[0]

    @property
    def columns(self) -> int:
        return self.x.shape[1] // 2 if self.mode in ("activated", "hidden") else self.x.shape[1]

    @property
    def run(self) -> int:
        """How far the activation's second operand lies from its first."""
        return self.activation.interleave or self.x.shape[1] // 2

    @property
    def whole_runs(self) -> bool:
        """Whether each tile of a gradient has only gates, or only linear operands."""
        return bool(self.gradient and self.run % TILE_COLUMNS == 0)

    @property
    def groups(self) -> int | None:
        return None if self.group_sizes is None else self.group_sizes.shape[0]

    def tiles(self, tile_rows: int) -> tuple[int, int]:
        """How many tiles, down and across, cover the result and its padding."""
        rows = self.rows
        if self.encoding is not None and self.groups is not None:
            rows = group_capacity(self.encoding, rows, self.groups)[0]
        return ceil_div(rows, tile_rows), ceil_div(self.columns, TILE_COLUMNS)


class RoutedOutputs(NamedTuple):
    values: Tensor | None
    rowwise_data: Tensor | None
    rowwise_scales: Tensor | None
    columnwise_data: Tensor | None
    columnwise_scales: Tensor | None
    amax: Tensor | None
    group_sizes: Tensor | None
    dots: Tensor | None  # It is FP32 (rows, parts), and 0 past the last group.

    @property
    def fused(self) -> FusedOutputs:
        """All but the dot products, as the other quantizers have them."""
        shared = {name: getattr(self, name) for name in self._fields if name != "dots"}
        return FusedOutputs(**shared, dbias=None)
