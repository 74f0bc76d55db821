"""Which calls the Hopper grouped GEMM takes, and its launch. Imports no DSL until it runs."""

from typing import Any

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.cute_kernels import cache
from dualpath.cute_kernels.grouped_gemm import config_sm90
from dualpath.cute_kernels.grouped_gemm.config_sm90 import GemmConfig
from dualpath.cute_kernels.support import TARGET, build_objections, hopper_objections
from dualpath.formats import round_up
from dualpath.specs.grouped_gemm import (
    GemmCall,
    GemmOutputs,
    Storage,
    WeightGradientCall,
    has_products,
)

MODULE = "dualpath.cute_kernels.grouped_gemm.kernel_sm90"

_MAX_STRIDE = 1 << 34  # in bytes: what a descriptor that clips a group can take
_MIDDLING_ROWS = 96  # per group, on average
_ABSENT = (0, 0)

Call = GemmCall | WeightGradientCall


def objections(arch: Architecture, call: Call) -> list[str]:
    reasons = hopper_objections(arch)
    if reasons or not (call[0].numel() and call[1].numel()):
        return reasons
    (tokens, weights), order = _operands(call), _order(call)
    names = ("left", "right") if order == "gradient" else ("a", "b")
    reasons += _layout_objections(names[0], tokens) + _layout_objections(names[1], weights)
    features = weights.shape[-2 if order == "rows" else -1]
    if features % 8:
        reasons.append(f"the result has {features} columns; it needs a multiple of 8")
    if isinstance(call, GemmCall):
        if call.storage.decoded and tokens.shape[1] % 8:
            reasons.append(f"a has {tokens.shape[1]} columns; it needs a multiple of 8")
        if call.weight_scales is not None and call.weight_scales.data_ptr() % 4:
            reasons.append("b's scales don't start on a 4-byte boundary")
    return reasons or build_objections(MODULE, lambda: configure(call))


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


def _order(call: Call) -> str:
    if isinstance(call, WeightGradientCall):
        return "gradient"
    return "columns" if call.by_column else "rows"


def _operands(call: Call) -> tuple[Tensor, Tensor]:
    """With the axis that should be contiguous last."""
    return call[0], call[1].mT if _order(call) == "columns" else call[1]


def configure(call: Call) -> GemmConfig:
    if isinstance(call, WeightGradientCall):
        return config_sm90.choose(call.left.dtype, Storage(), "gradient", 256, False)
    groups, rows = call.extents[:2]
    tokens = 32 if call.narrow else 128 if rows <= _MIDDLING_ROWS * groups else 256
    order, per_feature = _order(call), call.scale_per_feature
    return config_sm90.choose(call.dtype, call.storage, order, tokens, per_feature)


def run(arch: Architecture, call: Call, outputs: GemmOutputs) -> None:
    if not has_products(call, outputs):
        return
    config, (tokens, weights), out = configure(call), _operands(call), outputs.out
    kernel = cache.kernel(MODULE, config, TARGET)
    (rows, columns), groups, features = tokens.shape, len(call.offsets), out.shape[-1]
    counter = reordered = tokens.new_empty(1, dtype=torch.int32)
    if config.storage.decoded:
        reordered = tokens.new_empty(rows, round_up(columns, config.depth))
    if config.order == "gradient":
        most_down = groups * -(-columns // config.tokens)
    else:
        most_down = min(groups, rows) + rows // config.tokens
    most_tiles = most_down * -(-features // (config.cluster * config_sm90.FEATURES))
    clusters = max(1, min(most_tiles, arch.multiprocessors // config.cluster))
    arguments = (
        (groups, rows, features, columns),
        (tokens.data_ptr(), *_byte_strides(tokens)),
        (weights.data_ptr(), *_byte_strides(weights)),
        _array(call.offsets, 0),
        *(_scales(call) if isinstance(call, GemmCall) else (_ABSENT, _ABSENT, _ABSENT, 0)),
        *(out.data_ptr(), counter.data_ptr(), reordered.data_ptr()),
        clusters * config.cluster,
    )
    kernel(arguments, torch._C._cuda_getCurrentRawStream(tokens.get_device()))


def _array(tensor: Tensor | None, axis: int) -> tuple[int, int]:
    if tensor is None:
        return _ABSENT
    return tensor.data_ptr(), tensor.stride(axis) * tensor.itemsize if tensor.ndim else 0


def _scales(call: GemmCall) -> tuple[Any, ...]:
    axis = 1 if call.storage.weights == "strips" else 0
    arrays = _array(call.a_scales, 1), _array(call.weight_scales, axis), _array(call.amax, 0)
    return *arrays, call.scale_lines
