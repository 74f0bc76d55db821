"""What every grouped GEMM kernel needs of a call, and the launch. It imports the DSL lazily."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.runtime.tracing import maximum, minimum
from dualpath.specs.buffers import ceil_div, round_up
from dualpath.specs.grouped_gemm import (
    AnyCall,
    GemmCall,
    GemmOutputs,
    QuantizedGradientCall,
    Storage,
    WeightGradientCall,
    has_work,
)
from dualpath.specs.scale_layout import TILE_BLOCKS

if TYPE_CHECKING:
    from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments

_MAX_STRIDE = 1 << 34  # A TMA descriptor that clips a group takes strides below this many bytes.

Call = AnyCall


def kind(call: Call) -> tuple[torch.dtype, Storage, str, bool]:
    """The first fields of a `Tiling`."""
    if isinstance(call, WeightGradientCall):
        return call.left.dtype, Storage(), "gradient", False
    if isinstance(call, QuantizedGradientCall):
        return call.dtype, call.storage, "gradient", call.storage.fp8_mma
    return call.dtype, call.storage, _order(call), call.scale_per_feature


def operands(call: Call) -> dict[str, Tensor]:
    """Tokens and weights, by the caller's names, with the axis that should be contiguous last."""
    if not isinstance(call, GemmCall):
        return {"left": call.left, "right": call.right}
    return {"a": call.a, "b": call.weights.mT if call.by_column else call.weights}


def operand_objections(call: Call) -> list[str]:
    if not all(x.numel() for x in call.operands):
        return []
    reasons = [why for operand in operands(call).items() for why in layout_objections(*operand)]
    features = _extents(call)[2]
    if features % 8:
        reasons.append(f"the result has {features} columns; it needs a multiple of 8")
    for name, scales in zip(operands(call), _scales(call), strict=True):
        if scales is not None and scales.itemsize < 4 and scales.data_ptr() % 4:
            reasons.append(f"{name}'s scales don't start on a 4-byte boundary")
    if isinstance(call, GemmCall):
        if call.storage.decoded and call.a.shape[1] % 8:
            reasons.append(f"a has {call.a.shape[1]} columns; it needs a multiple of 8")
        if call.out is not None and not call.out.is_contiguous():
            reasons.append("out isn't contiguous")
        elif call.out is not None and call.out.data_ptr() % 16:
            reasons.append("out doesn't start on a 16-byte boundary")
    return reasons


def length_objections(call: Call) -> list[str]:
    """A copy moves all of 16 bytes or none."""
    lengths = {name: x.shape[-1] * x.itemsize for name, x in operands(call).items() if x.numel()}
    return [
        f"{name} has rows of {length} bytes; it needs a multiple of 16"
        for name, length in lengths.items()
        if length % 16
    ]


def scale_objections(call: Call) -> list[str]:
    """The rule of kernels that copy both operands' MXFP8 or NVFP4 scales a word at a time."""
    _, storage, _, _ = kind(call)
    reasons = [
        f"{name}'s columnwise MXFP8 scales aren't swizzled; quantize it with swizzle=True"
        for name, x in zip(operands(call), (storage.activations, storage.weights), strict=True)
        if x.scale_layout(x.columnwise).order == "columns"
    ]
    return reasons + depth_objections(call)


def depth_objections(call: Call) -> list[str]:
    """Two MXFP8 or NVFP4 operands are read in whole bytes, and from whole words of scales."""
    reasons = []
    if isinstance(call, GemmCall):
        (groups, _, _, depth), storage = call.extents, call.storage
        if call.odd_depth:
            reasons.append(f"a has {depth} columns; it needs an even number")
        if groups > 1 and call.scale_grid.blocks_apart % TILE_BLOCKS:
            reasons.append(
                f"b's stacked matrices have {depth} rows; they need a multiple of "
                f"{TILE_BLOCKS * storage.weights.block}, or to be quantized with group_sizes"
            )
    return reasons


def layout_objections(name: str, tensor: Tensor) -> list[str]:
    reasons = []
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        needed = "one of its last two axes" if tensor.ndim == 3 else "its last axis"
        return [f"{name} isn't contiguous in {needed}"]
    if tensor.data_ptr() % 16:
        reasons.append(f"{name} starts {tensor.data_ptr() % 16} bytes past a 16-byte boundary")
    for stride in _byte_strides(tensor):
        if stride % 16 or stride >= _MAX_STRIDE:
            reasons.append(
                f"{name} has a stride of {stride} bytes; it needs a multiple of 16 below 2^34"
            )
    return reasons


def _byte_strides(tensor: Tensor) -> tuple[int, int]:
    """The row and group strides. torch allows any for an axis of size 1, so that gets 16."""
    shape, strides, size = tensor.shape, tensor.stride(), tensor.itemsize
    row = strides[-2] * size if len(shape) > 1 and shape[-2] > 1 else 16
    return row, strides[0] * size if len(shape) == 3 and shape[0] > 1 else 16


def _order(call: GemmCall) -> str:
    return "columns" if call.by_column else "rows"


def _extents(call: Call) -> tuple[int, int, int, int]:
    """The fields of a `Problem`."""
    if isinstance(call, GemmCall):
        return call.extents
    if isinstance(call, QuantizedGradientCall):
        return call.groups, call.rows, call.width, call.height
    return call.offsets.shape[0], call.left.shape[0], call.right.shape[1], call.left.shape[1]


def _scales(call: Call) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(call, GemmCall):
        return call.a_scales, call.weight_scales
    if isinstance(call, QuantizedGradientCall):
        return call.left_scales, call.right_scales
    return None, None


def launch(
    chosen: Build, blocks: int, tile_features: int, cluster: int, call: Call, outputs: GemmOutputs
) -> None:
    """The GPU holds `blocks` at once. Each `cluster` of them shares tiles of `tile_features`."""
    if has_work(call, outputs):
        shape = blocks, tile_features, cluster
        arguments, _scratch = arguments_of(chosen.config, *shape, call, outputs.out)
        launcher.launch(chosen, call.device, arguments)


def arguments_of(
    config: Any, blocks: int, tile_features: int, cluster: int, call: Call, out: Tensor | None
) -> tuple["Arguments", tuple[Tensor, ...]]:
    """`launch`'s arguments for a call that has work, and the tensors to keep until the launch."""
    from dualpath.cute_kernels.grouped_gemm.common import arguments as fields

    (tokens, weights), storage = operands(call).values(), config.storage
    groups, rows, features, columns = _extents(call)
    counter = reordered = tokens.new_empty((1,), dtype=torch.int32)
    if storage.decoded:
        reordered = tokens.new_empty((rows, round_up(columns, config.tile_k)))
    if config.order == "gradient":
        most_down = groups * ceil_div(columns, config.tokens)
    else:
        most_down = minimum(groups, rows) + rows // config.tokens
    most_tiles = most_down * ceil_div(features, tile_features)
    token_scales, weight_scales = (
        fields.array_of(scales, int(encoding is not None and encoding.scale_order == "strips"))
        for scales, encoding in zip(_scales(call), (storage.a, storage.b), strict=True)
    )
    counts = call.group_sizes if isinstance(call, QuantizedGradientCall) else call.offsets
    arguments = fields.Arguments(
        problem=fields.Problem(groups=groups, rows=rows, features=features, columns=columns),
        tokens=fields.Operand(tokens.data_ptr(), *_byte_strides(tokens)),
        weights=fields.Operand(weights.data_ptr(), *_byte_strides(weights)),
        offsets=fields.array_of(counts, 0),
        token_scales=token_scales,
        weight_scales=weight_scales,
        amax=fields.Array(0, 0),
        scale_lines=0,
        out=launcher.address(out),
        counter=counter.data_ptr(),
        reordered=reordered.data_ptr(),
        blocks=maximum(1, minimum(most_tiles, blocks // cluster)) * cluster,
    )
    if isinstance(call, QuantizedGradientCall):
        arguments = arguments._replace(
            amax=fields.array_of(call.right_amax, 0),
            token_amax=fields.array_of(call.left_amax, 0),
            scale_grid=fields.Grid(0, 0, call.capacity),
        )
    elif isinstance(call, GemmCall):
        arguments = arguments._replace(
            amax=fields.array_of(call.amax, 0),
            scale_lines=call.scale_lines,
            bias=fields.table_of(call.bias),
            amax_runs=fields.runs_of(call.amax, features),
            token_amax=fields.array_of(call.a_amax, 0),
        )
        if storage.a is not None:
            arguments = arguments._replace(scale_grid=fields.Grid(*call.scale_grid[1:]))
    return arguments, (counter, reordered)


def block_scaled_objections(call: Call) -> list[str]:
    """The rule of kernels that decode at most the weights."""
    return ["it takes no two MXFP8 or NVFP4 operands"] if kind(call)[1].block_scaled else []
