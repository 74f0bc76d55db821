"""Launches of the Triton grouped GEMM kernels, which take any call. It imports Triton lazily."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.architectures import CPU, Architecture
from dualpath.runtime.tracing import inlined, minimum
from dualpath.specs.buffers import ceil_div
from dualpath.specs.encoding import Encoding
from dualpath.specs.grouped_gemm import (
    GemmCall,
    GemmOutputs,
    QuantizedGradientCall,
    Storage,
    WeightGradientCall,
    has_work,
    is_narrow,
)
from dualpath.specs.scale_layout import ScaleLayout
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.grouped_gemm import tiles as tile_choice
from dualpath.triton_kernels.grouped_gemm.fusion import (
    Boxes,
    Fusion,
    boxes,
    gemm_boxes,
    launch_with_boxes,
)
from dualpath.triton_kernels.grouped_gemm.tiles import Tiles

_WARP = 32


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
    # The rest are for `quantized.py`.
    scaled_mma: bool = False  # Tensor cores apply the block scales.
    feature_unit: int = 1  # The result's extents arrive divided by this.
    grouped: bool = False  # The operand whose rows the groups divide was quantized in groups.
    packing: int = 1
    # The rest are for expert layers.
    skips_tail: bool = False  # The rows after the last group are left as they are.
    gathered: str = ""  # A weight gradient may gather its "left" or its "right" operand.


class Format(NamedTuple):
    """What `quantized.py` needs to know of one operand's `Encoding`."""

    element: str
    per_byte: int
    scale_layout: ScaleLayout
    in_place: bool  # It is columnwise, and not transposed.

    @staticmethod
    def of(encoding: Encoding) -> "Format":
        layout = encoding.scale_layout(encoding.columnwise)
        in_place = encoding.columnwise and not encoding.transposes
        return Format(encoding.element, encoding.per_byte, layout, in_place)


@inlined
def run(
    arch: Architecture, call: GemmCall, outputs: GemmOutputs, fusion: Fusion | None = None
) -> None:
    from dualpath.triton_kernels.grouped_gemm.kernels import grouped_gemm

    if not has_work(call, outputs):
        return
    (groups, rows, features, depth), storage = call.extents, call.storage
    if storage.block_scaled:
        _run_block_scaled(arch, call, outputs.out)
        return
    a, weights, fused = call.a, call.weights, fusion or Fusion()
    gating = fused.gating
    if fused.tokens is not None:
        rows = fused.tokens.shape[0]
    unit = _unit(a, weights.mT if call.by_column else weights, features, weights.shape[2])
    if storage.weight_bits == 4 and depth % 2:
        unit = 1
    if call.by_column and gating is not None and not gating.backward and gating.unit == 1:
        unit = 1
    narrow = is_narrow(rows, groups)
    tiles = tile_choice.choose(arch.family, storage, narrow, unit > 1)
    if gating is not None and gating.backward:
        tiles = tile_choice.for_gated_gradient(tiles)
    loaded: tuple[Boxes | None, ...] = (None, None)
    # A descriptor takes host time, which a short call can't spare.
    if fusion is not None and storage.b is None and unit > 1 and not narrow:
        loaded = gemm_boxes(arch, call, fusion, tiles)
    zeroes_tail = fusion is None or (gating is not None and gating.keeps and not gating.backward)
    # Triton has no FP8 type where the GPU can't convert it, so there the kernel takes bytes.
    if storage.weight_bits == 8:
        weights = _as_fp8(arch, weights, storage.weights)
        a = _as_fp8(arch, a, storage.activations) if storage.fp8_mma else a
    columnwise = storage.b is not None and storage.b.columnwise
    (launch_with_boxes if any(loaded) else runtime.launch)(
        arch,
        grouped_gemm,
        _most_tiles(groups, rows, features, tiles),
        outputs.out,
        *(a, *_strides(a, unit), weights, *_strides(weights, unit)),
        *(call.offsets, call.offsets.stride(0), groups, rows, features // unit),
        depth if unit == 1 else weights.shape[2] // unit,
        *(call.a_scales, call.weight_scales, call.scale_lines, *_by_group(call.amax)),
        *(_runs(call), _bias(call), _out_strides(call)),
        tuple(call.scale_grid)[1:] if columnwise else None,
        *(fused.tokens, fused.operands, *loaded),
        SHAPE=Shape(
            tiles.rows,
            tiles.features,
            tiles.depth,
            unit,
            _chunk(arch, few=fusion is not None and groups <= _WARP),
            call.by_column and unit > 1,
            storage.fp8_mma and not call.scale_per_feature,
            skips_tail=not zeroes_tail,
            **_quantization(storage),
        ),
        GATING=gating,
        # The activations write out their fused multiply-adds, so that every kernel rounds alike.
        **_options(tiles, fp_fusion=gating is None),
    )


def _run_block_scaled(arch: Architecture, call: GemmCall, out: Tensor) -> None:
    from dualpath.triton_kernels.grouped_gemm.quantized import block_scaled_gemm

    (groups, rows, features, depth), storage = call.extents, call.storage
    left, right = storage.activations, storage.weights
    a, weights = _as_fp8(arch, call.a, left), _as_fp8(arch, call.weights, right)
    along_lines = (features,) if call.by_column else ()
    unit = _unit(a, weights.mT if call.by_column else weights, a.shape[1], *along_lines)
    unit = 1 if call.odd_depth else unit
    feature_unit = 1 if features % 16 else unit
    scaled_mma = _has_scaled_mma(arch) and unit > 1
    tiles = tile_choice.choose_quantized(arch.family, storage, unit > 1, scaled_mma)
    runtime.launch(
        arch,
        block_scaled_gemm,
        _most_tiles(groups, rows, features, tiles),
        *(out, _out_strides(call), a, *_strides(a, unit), weights, *_strides(weights, unit)),
        *(call.offsets, call.offsets.stride(0), groups, rows, features // feature_unit),
        *(depth, a.shape[1] // unit, call.a_scales, call.weight_scales, *call.scale_grid),
        *(*_by_group(call.a_amax), *_by_group(call.amax), _runs(call), _bias(call)),
        LEFT=Format.of(left),
        RIGHT=Format.of(right),
        SHAPE=_quantized_shape(arch, tiles, unit, right)._replace(
            scaled_mma=scaled_mma, feature_unit=feature_unit, grouped=storage.grouped_a
        ),
        **_options(tiles),
    )


@inlined
def run_quantized_gradient(
    arch: Architecture, call: QuantizedGradientCall, outputs: GemmOutputs
) -> None:
    from dualpath.triton_kernels.grouped_gemm.quantized import quantized_gradient

    if not has_work(call, outputs):
        return
    storage, height, width, sizes = call.storage, call.height, call.width, call.group_sizes
    left, right = storage.activations, storage.weights
    whole = not (height % 16 or width % 16)
    if right.transposes:
        aligned = sizes is not None or call.rows % (16 * right.per_byte) == 0
    else:
        aligned = whole
    unit, feature_unit = 16 if aligned else 1, 16 if aligned and whole else 1
    scaled_mma = _has_scaled_mma(arch) and aligned and storage.block_scaled
    tiles = tile_choice.choose_quantized(arch.family, storage, aligned, scaled_mma)
    runtime.launch(
        arch,
        quantized_gradient,
        call.groups * ceil_div(height, tiles.rows) * ceil_div(width, tiles.features),
        *(outputs.out, _as_fp8(arch, call.left, left), _as_fp8(arch, call.right, right)),
        *(call.left_scales, call.right_scales, *_by_group(sizes), call.groups, call.rows),
        *(ceil_div(call.rows, right.per_byte) // unit, call.capacity),
        *(height // feature_unit, width // feature_unit),
        *(*_by_group(call.left_amax), *_by_group(call.right_amax)),
        LEFT=Format.of(left),
        RIGHT=Format.of(right),
        SHAPE=_quantized_shape(arch, tiles, unit, right)._replace(
            scaled_mma=scaled_mma, feature_unit=feature_unit, grouped=sizes is not None
        ),
        **_options(tiles),
    )


@inlined
def run_weight_gradient(
    arch: Architecture,
    call: WeightGradientCall,
    outputs: GemmOutputs,
    tokens: Tensor | None = None,
    gathered: str = "",
) -> None:
    """Row r of the operand named `gathered` is its row `tokens[r]`."""
    from dualpath.triton_kernels.grouped_gemm.kernels import weight_gradient

    if not has_work(call, outputs):
        return
    (left, right, offsets), (groups, height, width) = call, outputs.out.shape
    unit = _unit(left, right, height, width)
    tiles = tile_choice.choose(arch.family, Storage(), False, unit > 1)
    if gathered == "right":  # Gathering is the slower way to load, so it gets the shorter side.
        tiles = tiles._replace(rows=tiles.features, features=tiles.rows)
    rows, loaded = left.shape[0] if tokens is None else tokens.shape[0], None
    if tokens is not None and unit > 1 and not is_narrow(rows, groups):
        other, columns = (right, tiles.features) if gathered == "left" else (left, tiles.rows)
        loaded = boxes(arch, other, (tiles.depth, columns), ragged=True)
    (launch_with_boxes if loaded else runtime.launch)(
        arch,
        weight_gradient,
        groups * ceil_div(height, tiles.rows) * ceil_div(width, tiles.features),
        outputs.out,
        *(left, *_strides(left, unit), right, *_strides(right, unit)),
        *(offsets, offsets.stride(0), rows, height // unit, width // unit, tokens, loaded),
        SHAPE=Shape(*tiles[:3], unit, _chunk(arch), gathered=gathered),
        **_options(tiles),
    )


def _most_tiles(groups: int, rows: int, features: int, tiles: Tiles) -> int:
    """Every group may end in a partial tile, and so may the rows after them."""
    return (minimum(groups + 1, rows) + rows // tiles.rows) * ceil_div(features, tiles.features)


def _by_group(values: Tensor | None) -> tuple[Tensor | None, int]:
    """The tensor, and how far apart the groups' values are."""
    return values, values.stride(0) if values is not None and values.ndim else 0


def _runs(call: GemmCall) -> tuple[int, int] | None:
    if call.amax is None or not call.storage.split_amax:
        return None
    return call.weights.shape[1] // call.amax.shape[1], call.amax.stride(1)


def _bias(call: GemmCall) -> tuple[Any, ...] | None:
    return None if call.bias is None else (call.bias, *call.bias.stride())


def _out_strides(call: GemmCall) -> tuple[int, ...] | None:
    return None if call.out is None or call.out.is_contiguous() else tuple(call.out.stride())


def _has_scaled_mma(arch: Architecture) -> bool:
    return arch.converts_microscaling and arch.present == arch.name


def _quantized_shape(arch: Architecture, tiles: Tiles, unit: int, encoding: Encoding) -> Shape:
    shape = Shape(tiles.rows, tiles.features, tiles.depth, unit, _chunk(arch))
    return shape._replace(
        block=encoding.block, tensor_scale=encoding.tensor_scale, packing=encoding.packing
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
    a, b = storage.a, storage.b
    if b is None:
        return {}
    elements = dict(a_element=a.element if a else "", b_element=b.element)
    scales = dict(block=b.block, tensor_scale=b.tensor_scale, scale_layout=b.scale_layout(False))
    return {**elements, **scales}


def _chunk(arch: Architecture, few: bool = False) -> int:
    """The interpreter scans element by element. A warp scans `few` groups with no barrier."""
    return 8 if arch.family is CPU else _WARP if few else 256


def _options(tiles: Tiles, fp_fusion: bool = True) -> dict[str, Any]:
    return dict(num_warps=tiles.warps, num_stages=tiles.stages, enable_fp_fusion=fp_fusion)
