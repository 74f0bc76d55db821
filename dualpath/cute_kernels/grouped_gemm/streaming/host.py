"""What the streaming GEMM needs of a call, and its arguments. It imports the DSL lazily."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.grouped_gemm.streaming import config as configs
from dualpath.cute_kernels.grouped_gemm.streaming.config import StreamConfig
from dualpath.cute_kernels.jit.launcher import address
from dualpath.runtime.architectures import HOPPER, Architecture
from dualpath.runtime.tracing import maximum
from dualpath.specs.buffers import ceil_div, round_up
from dualpath.specs.grouped_gemm import GemmCall


def config_of(arch: Architecture, call: GemmCall) -> StreamConfig:
    family, storage = arch.family, call.storage
    # TMA can't repeat one group's weights for the next.
    has_boxes = _is_aligned(call.weights, 16) and all(call.weights.stride())
    wgmma = family is HOPPER and storage.weight_bits == 4 and has_boxes
    return configs.choose(call.dtype, storage, call.by_column, family.shared_bytes, bool(wgmma))


def weight_objections(name: str, call: GemmCall) -> list[str]:
    groups, features, _ = call.weights.shape
    if groups > configs.MOST_GROUPS:
        return [f"{name} has {groups} matrices; it takes up to {configs.MOST_GROUPS}"]
    if features % 8:
        return [f"{name} gives {features} columns; it needs a multiple of 8"]
    if address(call.weight_scales) % 4:
        return [f"{name}'s scales don't start on a 4-byte boundary"]
    return layout_objections(name, _stored(call), 4 if call.storage.decoded else 16)


def layout_objections(name: str, tensor: Tensor, multiple: int = 16) -> list[str]:
    if tensor.stride(-1) != 1:
        return [f"{name} has no contiguous rows"]
    if not _is_aligned(tensor, multiple):
        return [f"{name} has rows that don't start and end on {multiple}-byte boundaries"]
    return []


def _stored(call: GemmCall) -> Tensor:
    return call.weights.mT if call.by_column else call.weights


def _strides(tensor: Tensor) -> list[int]:
    """In bytes, without the last. torch allows any for an axis of size 1, so that gets 0."""
    axes = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    return [stride * tensor.itemsize * (size > 1) for size, stride in axes]


def _is_aligned(tensor: Tensor, multiple: int) -> bool:
    lengths = tensor.data_ptr(), tensor.shape[-1] * tensor.itemsize, *_strides(tensor)
    return not any(length % multiple for length in lengths)


def allocate_scratch(
    like: Tensor, blocks: int, rows: int, gemms: Sequence[tuple[StreamConfig, int]]
) -> tuple[Tensor, Any]:
    """It serves each of `gemms` in turn, given as its configuration and its number of features."""
    from dualpath.cute_kernels.grouped_gemm.streaming.arguments import Scratch

    width = tiles = 0
    for config, features in gemms:
        width = maximum(width, round_up(features, config.features))
        tiles = maximum(tiles, ceil_div(features, config.features))
    tails = blocks * configs.TOKENS * max(config.features for config, _ in gemms)
    words = like.new_empty((tails + rows * (width + tiles),), dtype=torch.float32)
    heads = words.data_ptr() + 4 * tails
    return words, Scratch(heads=heads, links=heads + 4 * rows * width, tails=words.data_ptr())


def arguments_of(call: GemmCall, scratch: Any, blocks: int) -> Any:
    from dualpath.cute_kernels.grouped_gemm.common import arguments as fields
    from dualpath.cute_kernels.grouped_gemm.streaming.arguments import StreamArguments

    (groups, _, features, columns), weights = call.extents, _stored(call)
    group_stride, row_stride = _strides(weights)
    return StreamArguments(
        groups=groups,
        features=features,
        columns=columns,
        tokens=fields.array_of(call.a, 0),
        weights=fields.Operand(weights.data_ptr(), row_stride, group_stride),
        in_words=int(not _is_aligned(weights, 16)),
        scales=address(call.weight_scales),
        scale_lines=call.scale_lines,
        amax=fields.array_of(call.amax, 0),
        amax_runs=fields.runs_of(call.amax, features),
        bias=fields.table_of(call.bias),
        scratch=scratch,
        blocks=blocks,
    )


def result_of(out: Tensor) -> Any:
    from dualpath.cute_kernels.grouped_gemm.streaming.arguments import Result

    return Result(out.data_ptr(), 2 * out.stride(0), 2 * out.stride(1), out.shape[0])
