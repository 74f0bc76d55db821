"""Launches of the Triton grouped GEMM kernels, which take any call. It imports Triton lazily."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.architectures import CPU, Architecture
from dualpath.runtime.tracing import inlined, minimum
from dualpath.specs.encoding import Encoding
from dualpath.specs.grouped_gemm import (
    GemmCall,
    GemmOutputs,
    Storage,
    WeightGradientCall,
    has_work,
)
from dualpath.specs.scale_layout import ScaleLayout
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.grouped_gemm import tiles as tile_choice
from dualpath.triton_kernels.grouped_gemm.tiles import Tiles


class Shape(NamedTuple):
    """Everything that is fixed at compile time."""

    rows: int
    features: int
    depth: int
    unit: int
    chunk: int
    by_column: bool = False  # The weights are contiguous along N.
    one_scale: bool = False  # A tile of weights lies in one BlockFP8 square.
    # The rest describe quantized operands, as the fields of an `Encoding` do.
    a_element: str = ""
    b_element: str = ""
    block: int = 0
    tensor_scale: bool = False
    scale_layout: ScaleLayout | None = None


@inlined
def run(arch: Architecture, call: GemmCall, outputs: GemmOutputs) -> None:
    from dualpath.triton_kernels.grouped_gemm.kernels import grouped_gemm

    if not has_work(call, outputs):
        return
    (groups, rows, features, depth), storage = call.extents, call.storage
    a, weights = call.a, call.weights
    unit = _unit(a, weights.mT if call.by_column else weights, features, weights.shape[2])
    if storage.weight_bits == 4 and depth % 2:
        unit = 1
    tiles = tile_choice.choose(arch.family, storage, call.narrow, unit > 1)
    # Triton has no FP8 type where the GPU can't convert it, so there the kernel takes bytes.
    if storage.weight_bits == 8:
        weights = _as_fp8(arch, weights, storage.weights)
        a = _as_fp8(arch, a, storage.activations) if storage.fp8_mma else a
    # Every group may end in a partial tile, and so may the rows after them.
    most_down = minimum(groups + 1, rows) + rows // tiles.rows
    runtime.launch(
        arch,
        grouped_gemm,
        most_down * -(-features // tiles.features),
        outputs.out,
        *(a, *_strides(a, unit), weights, *_strides(weights, unit)),
        *(call.offsets, call.offsets.stride(0), groups, rows, features // unit),
        depth if unit == 1 else weights.shape[2] // unit,
        *(call.a_scales, call.weight_scales, call.scale_lines, call.amax),
        call.amax.stride(0) if call.amax is not None and call.amax.ndim else 0,
        SHAPE=Shape(
            tiles.rows,
            tiles.features,
            tiles.depth,
            unit,
            _chunk(arch),
            call.by_column and unit > 1,
            storage.fp8_mma and not call.scale_per_feature,
            **_quantization(storage),
        ),
        **_options(tiles),
    )


@inlined
def run_weight_gradient(arch: Architecture, call: WeightGradientCall, outputs: GemmOutputs) -> None:
    from dualpath.triton_kernels.grouped_gemm.kernels import weight_gradient

    if not has_work(call, outputs):
        return
    (left, right, offsets), (groups, height, width) = call, outputs.out.shape
    unit = _unit(left, right, height, width)
    tiles = tile_choice.choose(arch.family, Storage(), False, unit > 1)
    runtime.launch(
        arch,
        weight_gradient,
        groups * -(-height // tiles.rows) * -(-width // tiles.features),
        outputs.out,
        *(left, *_strides(left, unit), right, *_strides(right, unit)),
        *(offsets, offsets.stride(0), left.shape[0], height // unit, width // unit),
        SHAPE=Shape(tiles.rows, tiles.features, tiles.depth, unit, _chunk(arch)),
        **_options(tiles),
    )


def _unit(first: Tensor, second: Tensor, *extents: int) -> int:
    """Elements in 16 bytes of `second`, if all that counts elements is a multiple; else 1."""
    unit = 16 // second.itemsize
    (*outer, inner), (*second_outer, second_inner) = first.stride(), second.stride()
    counts = *outer, *second_outer, *extents
    aligned = inner == second_inner == 1 and not any(count % unit for count in counts)
    return unit if aligned else 1


def _strides(tensor: Tensor, unit: int) -> list[int]:
    return [stride // unit for stride in tensor.stride()]


def _as_fp8(arch: Architecture, data: Tensor, encoding: Encoding) -> Tensor:
    return data.view(encoding.element_type.dtype if arch.converts_fp8 else torch.uint8)


def _quantization(storage: Storage) -> dict[str, Any]:
    a, b = storage
    if b is None:
        return {}
    elements = dict(a_element=a.element if a else "", b_element=b.element)
    scales = dict(block=b.block, tensor_scale=b.tensor_scale, scale_layout=b.scale_layout(False))
    return {**elements, **scales}


def _chunk(arch: Architecture) -> int:
    return 8 if arch.family is CPU else 256  # The interpreter scans element by element.


def _options(tiles: Tiles) -> dict[str, Any]:
    return dict(num_warps=tiles.warps, num_stages=tiles.stages, enable_fp_fusion=True)
