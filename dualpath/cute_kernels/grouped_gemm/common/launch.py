"""What the grouped GEMM's kernels all need of a call, and their launch. Imports no DSL."""

from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.specs.buffers import round_up
from dualpath.specs.grouped_gemm import (
    GemmCall,
    GemmOutputs,
    Storage,
    WeightGradientCall,
    has_products,
)

_MAX_STRIDE = 1 << 34  # in bytes: what a descriptor that clips a group can take
_ABSENT = (0, 0)

Call = GemmCall | WeightGradientCall


def kind(call: Call) -> tuple[torch.dtype, Storage, str, bool]:
    """The first fields of a `Tiling`."""
    if isinstance(call, WeightGradientCall):
        return call.left.dtype, Storage(), "gradient", False
    return call.dtype, call.storage, _order(call), call.scale_per_feature


def operands(call: Call) -> dict[str, Tensor]:
    """Tokens and weights, by the caller's names, with the axis that should be contiguous last."""
    if isinstance(call, WeightGradientCall):
        return {"left": call.left, "right": call.right}
    return {"a": call.a, "b": call.weights.mT if call.by_column else call.weights}


def operand_objections(call: Call) -> list[str]:
    if not (call[0].numel() and call[1].numel()):
        return []
    reasons = [why for operand in operands(call).items() for why in _layout_objections(*operand)]
    features = call[1].shape[1]
    if features % 8:
        reasons.append(f"the result has {features} columns; it needs a multiple of 8")
    if isinstance(call, GemmCall):
        if call.storage.decoded and call.a.shape[1] % 8:
            reasons.append(f"a has {call.a.shape[1]} columns; it needs a multiple of 8")
        if call.weight_scales is not None and call.weight_scales.data_ptr() % 4:
            reasons.append("b's scales don't start on a 4-byte boundary")
    return reasons


def _layout_objections(name: str, tensor: Tensor) -> list[str]:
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
    """(row, group). An axis of one element may have any stride in torch, so it gets a valid one."""
    shape, strides, size = tensor.shape, tensor.stride(), tensor.itemsize
    row = strides[-2] * size if shape[-2] > 1 else 16
    return row, strides[0] * size if len(shape) == 3 and shape[0] > 1 else 16


def _order(call: GemmCall) -> str:
    return "columns" if call.by_column else "rows"


def launch(
    chosen: Build, blocks: int, tile_features: int, cluster: int, call: Call, outputs: GemmOutputs
) -> None:
    """The GPU holds `blocks` at once. Each `cluster` of them shares tiles of `tile_features`."""
    if not has_products(call, outputs):
        return
    kernel, config = cache.kernel(chosen), chosen.config
    (tokens, weights), out = operands(call).values(), outputs.out
    (rows, columns), groups, features = tokens.shape, len(call.offsets), out.shape[-1]
    counter = reordered = tokens.new_empty(1, dtype=torch.int32)
    if config.storage.decoded:
        reordered = tokens.new_empty(rows, round_up(columns, config.tile_k))
    if config.order == "gradient":
        most_down = groups * -(-columns // config.tokens)
    else:
        most_down = min(groups, rows) + rows // config.tokens
    most_tiles = most_down * -(-features // tile_features)
    arguments = (
        (groups, rows, features, columns),
        (tokens.data_ptr(), *_byte_strides(tokens)),
        (weights.data_ptr(), *_byte_strides(weights)),
        _array(call.offsets, 0),
        *(_scales(call) if isinstance(call, GemmCall) else (_ABSENT, _ABSENT, _ABSENT, 0)),
        *(out.data_ptr(), counter.data_ptr(), reordered.data_ptr()),
        max(1, min(most_tiles, blocks // cluster)) * cluster,
    )
    kernel(arguments, torch._C._cuda_getCurrentRawStream(tokens.get_device()))


def _array(tensor: Tensor | None, axis: int) -> tuple[int, int]:
    if tensor is None:
        return _ABSENT
    return tensor.data_ptr(), tensor.stride(axis) * tensor.itemsize if tensor.ndim else 0


def _scales(call: GemmCall) -> tuple[Any, ...]:
    axis = 1 if call.storage.scale_order == "strips" else 0
    arrays = _array(call.a_scales, 1), _array(call.weight_scales, axis), _array(call.amax, 0)
    return *arrays, call.scale_lines
