"""The call that makes and quantizes an expert layer's rows, which are sorted by expert.

In FP32, with `w` for the row's weight, and rounded once to 16 bits, a row is one of these:

    gathered   w * x[token]
    activated  activation(x)
    hidden     w * activation(preactivation), and its dot product is activation(...) . dhidden
    gradient   the activation's gradient at preactivation, for w * dhidden

The last two read the preactivation from E4M3 elements, with a scale for each `SAVED_BLOCK`.

A call in strips may also ask for a *companion*, which is made of the same inputs. That of activated
rows is the preactivation in that form. That of a gradient is the hidden rows, columnwise, with
their dot products.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.specs.activations import Activation
from dualpath.specs.buffers import ceil_div, group_capacity
from dualpath.specs.encoding import Encoding
from dualpath.specs.grouped_gemm import GemmCall
from dualpath.specs.quantize import FusedCall, FusedOutputs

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
    companion: bool = False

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
        """Whether it writes tiles that each have only gates, or only linear operands."""
        return bool((self.gradient or self.companion) and self.run % TILE_COLUMNS == 0)

    @property
    def of_companion(self) -> "RoutedCall | FusedCall":
        """The call that makes the companion alone."""
        assert self.encoding is not None
        encoding = self.encoding._replace(rowwise=not self.gradient, columnwise=self.gradient)
        if self.gradient:
            return self._replace(gradient=False, encoding=encoding, companion=False)
        return FusedCall(self.x, encoding=encoding, group_sizes=self.group_sizes)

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
    companion_data: Tensor | None
    companion_scales: Tensor | None

    @property
    def fused(self) -> FusedOutputs:
        """The rows, as the other quantizers have them."""
        shared = {name: getattr(self, name) for name in FusedOutputs._fields if name != "dbias"}
        return FusedOutputs(**shared, dbias=None)

    @property
    def without_companion(self) -> "RoutedOutputs":
        return self._replace(dots=None, companion_data=None, companion_scales=None)

    def of_companion(self, call: RoutedCall) -> "RoutedOutputs":
        """The outputs of `call.of_companion`."""
        direction = "columnwise" if call.gradient else "rowwise"
        own = {
            f"{direction}_data": self.companion_data,
            f"{direction}_scales": self.companion_scales,
        }
        shared = {"group_sizes": self.group_sizes, "dots": self.dots}
        return RoutedOutputs(**dict.fromkeys(self._fields) | own | shared)


class GateCall(NamedTuple):
    """A BlockFP8 GEMM, and the call for activated rows that would take its result as `x`."""

    gemm: GemmCall
    activation: Activation
    companion: bool

    @property
    def device(self) -> torch.device:
        return self.gemm.device

    @property
    def run(self) -> int:
        return self.activation.interleave or self.gemm.extents[2] // 2


class StripOutputs(NamedTuple):
    """Rows in rowwise BlockFP8. Hidden ones may come with their preactivation in that format."""

    data: Tensor
    scales: Tensor
    saved_data: Tensor | None = None
    saved_scales: Tensor | None = None


Run = Callable[[Any, Any, Any], None]


def run_apart(
    run: Run, run_fused: Run, arch: Any, call: RoutedCall, outputs: RoutedOutputs
) -> None:
    """Makes the rows and their companion in two passes."""
    run(arch, call._replace(companion=False), outputs.without_companion)
    if call.gradient:
        run(arch, call.of_companion, outputs.of_companion(call))
    else:
        run_fused(arch, call.of_companion, outputs.of_companion(call).fused)
