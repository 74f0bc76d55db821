"""Which attention calls the Hopper kernel takes, and its launch. Imports no DSL until it runs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.cute_kernels import cache
from dualpath.cute_kernels.attention import config_sm90
from dualpath.cute_kernels.support import TARGET, build_objections, hopper_objections
from dualpath.specs import attention_metadata
from dualpath.specs.attention import AttentionCall, AttentionOutputs, total_rows

MODULE = "dualpath.cute_kernels.attention.forward_sm90"

# TMA takes byte strides below 2^40, and a descriptor's base lies 256 rows before the tensor.
_MAX_STRIDE = (1 << 36) - 1
_BAD_STRIDE_BITS = ~_MAX_STRIDE | 7


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    return input_objections(arch, call) or build_objections(MODULE, lambda: configure(call))


def input_objections(arch: Architecture, call: AttentionCall) -> list[str]:
    reasons = hopper_objections(arch)
    if call.serving:
        reasons.append("it takes neither FP8 nor a page table")
    head_dim = max(call.q.shape[-1], call.v.shape[-1])
    if head_dim > config_sm90.LARGEST_HEAD_DIM:
        reasons.append(f"head size is {head_dim}; it takes up to {config_sm90.LARGEST_HEAD_DIM}")
    if reasons:
        return reasons
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v), ("out", call.out)):
        if tensor is None:
            continue
        strides = tensor.stride()
        if (
            strides[-1] != 1
            or (strides[0] | strides[-3] | strides[-2] | tensor.shape[-1]) & _BAD_STRIDE_BITS
            or tensor.data_ptr() & 15
        ):
            reasons += layout_objections(name, tensor)
    if call.scale < 1e-30 and not call.softcap:
        reasons.append(f"scale is {call.scale}; it needs a positive one")
    return reasons


def layout_objections(name: str, tensor: Tensor) -> list[str]:
    (*sizes, head_dim), (*strides, feature_stride) = tensor.shape, tensor.stride()
    if head_dim % 8:
        return [f"{name} has head size {head_dim}; it needs a multiple of 8"]
    if tensor.numel() == 0:
        return []
    reasons = []
    if feature_stride != 1:
        reasons.append(f"{name} has stride {feature_stride} in its last axis; it needs 1")
    if tensor.data_ptr() % 16:
        reasons.append(f"{name} starts {tensor.data_ptr() % 16} bytes past a 16-byte boundary")
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        if stride > _MAX_STRIDE or (size > 1 and stride % 8):
            reasons.append(
                f"{name} has stride {stride} in axis {axis}; it needs a multiple of 8 below 2^36"
            )
    return reasons


def configure(call: AttentionCall) -> config_sm90.ForwardConfig:
    q_shape, v_shape = call.q.shape, call.v.shape
    group = q_shape[-2] // v_shape[-2]
    return config_sm90.choose(call.q.dtype, q_shape[-1], v_shape[-1], group, call.softcap > 0)


def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    q = call.q
    if outputs.out.numel() == 0:
        return
    config = configure(call)
    kernel = cache.kernel(MODULE, config, TARGET)
    units = attention_metadata.max_units(
        total_rows(q), call.batch, q.shape[-2], config.packed_heads, config.tile_rows
    )
    workspace = q.new_empty(attention_metadata.workspace_words(call.batch), dtype=torch.int32)
    kernel(
        _packer()(call, outputs, workspace, max(1, min(units, arch.multiprocessors))),
        torch._C._cuda_getCurrentRawStream(q.get_device()),
    )


@functools.cache
def _packer() -> Callable[..., Any]:
    from dualpath.cute_kernels.attention.arguments import pack

    return pack
