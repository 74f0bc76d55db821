"""What an expert layer adds to a launch of the grouped GEMM. It imports Triton lazily."""

from typing import Any, NamedTuple

from torch import Tensor

from dualpath.runtime.architectures import CPU, Architecture
from dualpath.runtime.tracing import replayed
from dualpath.specs.activations import Activation
from dualpath.specs.grouped_gemm import GemmCall
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.grouped_gemm.tiles import Tiles

_TMA_ALIGNMENT = 16


class Gating(NamedTuple):
    """The epilogue of `gated.py`. It is fixed at compile time."""

    activation: Activation
    backward: bool
    keeps: bool  # It also stores the preactivation, or in the backward pass `w * hidden`.
    unit: int  # Runs of this many pairs are aligned, and neighbours in memory.
    ptx: bool
    slice: int  # The backward pass takes this many pairs at a time.


class Fusion(NamedTuple):
    """With this, a GEMM writes no rows after its last group, except in a kept preactivation."""

    tokens: Tensor | None = None  # Row r of the left operand is `a[tokens[r]]`.
    gating: Gating | None = None
    operands: tuple[Tensor, ...] | None = None  # These are the epilogue's other tensors.

    @property
    def pairs_weights(self) -> bool:
        """Whether a tile's two halves take separate runs of the weights' rows."""
        gating = self.gating
        return gating is not None and not gating.backward and gating.activation.interleave != 1


class Boxes(NamedTuple):
    """An operand that TMA loads. With `ragged`, a load can treat any rows as out of bounds."""

    tensor: Tensor
    box: tuple[int, ...]
    ragged: bool = False


def boxes(
    arch: Architecture, tensor: Tensor, box: tuple[int, ...], ragged: bool = False
) -> Boxes | None:
    """None if TMA can't load the tensor, whose strides the caller has found aligned."""
    if not (arch.has_tma or arch.family is CPU) or tensor.data_ptr() % _TMA_ALIGNMENT:
        return None
    return Boxes(tensor, box, ragged) if all(tensor.stride()) else None


def gemm_boxes(
    arch: Architecture, call: GemmCall, fusion: Fusion, tiles: Tiles
) -> tuple[Boxes | None, Boxes | None]:
    """Those of `a` and of plain weights. A gathered operand has no boxes."""
    a = boxes(arch, call.a, (tiles.rows, tiles.depth)) if fusion.tokens is None else None
    if not fusion.pairs_weights:
        if call.by_column:
            return a, boxes(arch, call.weights.mT, (1, tiles.depth, tiles.features))
        return a, boxes(arch, call.weights, (1, tiles.features, tiles.depth))
    if call.by_column or (fusion.gating is not None and fusion.gating.activation.interleave):
        return a, None
    halves = call.weights.unflatten(1, (2, -1))
    return a, boxes(arch, halves, (1, 2, tiles.features // 2, tiles.depth))


@replayed
def launch_with_boxes(arch: Architecture, /, *args: Any, **kwargs: Any) -> None:
    """A descriptor holds its tensor's address, so each launch makes its own."""
    runtime.launch(arch, *(_descriptor(x) if type(x) is Boxes else x for x in args), **kwargs)


def _descriptor(operand: Boxes) -> Any:
    from triton.tools.ragged_tma import create_ragged_descriptor
    from triton.tools.tensor_descriptor import TensorDescriptor

    make = create_ragged_descriptor if operand.ragged else TensorDescriptor.from_tensor
    return make(operand.tensor, list(operand.box))
