"""What every grouped GEMM kernel needs of a call, and the launch. It imports the DSL lazily."""

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.runtime.tracing import maximum, minimum
from dualpath.specs.buffers import ceil_div, round_up
from dualpath.specs.grouped_gemm import (
    GemmCall,
    GemmOutputs,
    Storage,
    WeightGradientCall,
    has_work,
)

_MAX_STRIDE = 1 << 34  # A TMA descriptor that clips a group takes strides below this many bytes.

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
    if not all(x.numel() for x in call.operands):
        return []
    reasons = [why for operand in operands(call).items() for why in _layout_objections(*operand)]
    features = call.operands[1].shape[1]
    if features % 8:
        reasons.append(f"the result has {features} columns; it needs a multiple of 8")
    if isinstance(call, GemmCall):
        if call.storage.decoded and call.a.shape[1] % 8:
            reasons.append(f"a has {call.a.shape[1]} columns; it needs a multiple of 8")
        if call.weight_scales is not None and call.weight_scales.data_ptr() % 4:
            reasons.append("b's scales don't start on a 4-byte boundary")
        if call.out is not None and not call.out.is_contiguous():
            reasons.append("out isn't contiguous")
        elif call.out is not None and call.out.data_ptr() % 16:
            reasons.append("out doesn't start on a 16-byte boundary")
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
    """The row and group strides. torch allows any for an axis of size 1, so that gets 16."""
    shape, strides, size = tensor.shape, tensor.stride(), tensor.itemsize
    row = strides[-2] * size if shape[-2] > 1 else 16
    return row, strides[0] * size if len(shape) == 3 and shape[0] > 1 else 16


def _order(call: GemmCall) -> str:
    return "columns" if call.by_column else "rows"


def launch(
    chosen: Build, blocks: int, tile_features: int, cluster: int, call: Call, outputs: GemmOutputs
) -> None:
    """The GPU holds `blocks` at once. Each `cluster` of them shares tiles of `tile_features`."""
    from dualpath.cute_kernels.grouped_gemm.common.arguments import (
        Arguments,
        Operand,
        Problem,
        array_of,
    )

    if not has_work(call, outputs):
        return
    config, (tokens, weights), out = chosen.config, operands(call).values(), outputs.out
    (rows, columns), groups, features = tokens.shape, call.offsets.shape[0], out.shape[-1]
    counter = reordered = tokens.new_empty((1,), dtype=torch.int32)
    if config.storage.decoded:
        reordered = tokens.new_empty((rows, round_up(columns, config.tile_k)))
    if config.order == "gradient":
        most_down = groups * ceil_div(columns, config.tokens)
    else:
        most_down = minimum(groups, rows) + rows // config.tokens
    most_tiles = most_down * ceil_div(features, tile_features)
    forward = call if isinstance(call, GemmCall) else None
    scale_axis = 1 if config.storage.scale_order == "strips" else 0
    arguments = Arguments(
        problem=Problem(groups=groups, rows=rows, features=features, columns=columns),
        tokens=Operand(tokens.data_ptr(), *_byte_strides(tokens)),
        weights=Operand(weights.data_ptr(), *_byte_strides(weights)),
        offsets=array_of(call.offsets, 0),
        token_scales=array_of(forward.a_scales if forward else None, 1),
        weight_scales=array_of(forward.weight_scales if forward else None, scale_axis),
        amax=array_of(forward.amax if forward else None, 0),
        scale_lines=forward.scale_lines if forward else 0,
        out=out.data_ptr(),
        counter=counter.data_ptr(),
        reordered=reordered.data_ptr(),
        blocks=maximum(1, minimum(most_tiles, blocks // cluster)) * cluster,
    )
    launcher.launch(chosen, call.device, arguments)
