"""Which attention calls the Hopper kernel takes, and its launch. Imports no DSL until it runs."""

import functools
from typing import Any

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.cute_kernels import cache
from dualpath.cute_kernels.attention import config_sm90
from dualpath.cute_kernels.cache import Build
from dualpath.cute_kernels.support import build_objections, hopper_objections
from dualpath.cute_kernels.target import SM90
from dualpath.formats import round_up
from dualpath.specs import attention_metadata
from dualpath.specs.attention import AttentionCall, AttentionOutputs, total_rows

MODULE = "dualpath.cute_kernels.attention.forward_sm90"

# TMA takes byte strides below 2^40, and a descriptor's base lies 256 rows before the tensor.
_MAX_STRIDE = (1 << 36) - 1


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    largest = config_sm90.LARGEST_HEAD_DIM * call.q.itemsize
    return input_objections(arch, call, largest) or build_objections(lambda: build(arch, call))


def input_objections(arch: Architecture, call: AttentionCall, largest_head_dim: int) -> list[str]:
    reasons = hopper_objections(arch)
    head_dim = max(call.q.shape[-1], call.v.shape[-1])
    if head_dim > largest_head_dim:
        reasons.append(f"head size is {head_dim}; it takes up to {largest_head_dim}")
    return reasons or operand_objections(call)


def operand_objections(call: AttentionCall) -> list[str]:
    reasons = []
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v), ("out", call.out)):
        if tensor is None:
            continue
        strides, bad_bits = tensor.stride(), ~_MAX_STRIDE | 15 // tensor.itemsize
        if (
            strides[-1] != 1
            or (strides[0] | strides[-3] | strides[-2] | tensor.shape[-1]) & bad_bits
            or tensor.data_ptr() & 15
        ):
            reasons += layout_objections(name, tensor)
    if call.serving and call.microscaled:
        reasons += _scale_objections(call)
    # With per-tensor FP8 the kernel looks at the sign, since a descale may have any.
    if call.scale < 1e-30 and not call.softcap and (call.q.itemsize == 2 or call.microscaled):
        reasons.append(f"scale is {call.scale}; it needs a positive one")
    return reasons


def layout_objections(name: str, tensor: Tensor) -> list[str]:
    (*sizes, head_dim), (*strides, feature_stride) = tensor.shape, tensor.stride()
    unit = 16 // tensor.itemsize
    if head_dim % unit:
        return [f"{name} has head size {head_dim}; it needs a multiple of {unit}"]
    if tensor.numel() == 0:
        return []
    reasons = []
    if feature_stride != 1:
        reasons.append(f"{name} has stride {feature_stride} in its last axis; it needs 1")
    if tensor.data_ptr() % 16:
        reasons.append(f"{name} starts {tensor.data_ptr() % 16} bytes past a 16-byte boundary")
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        if stride > _MAX_STRIDE or (size > 1 and stride % unit):
            reasons.append(
                f"{name} has stride {stride} in axis {axis}; "
                f"it needs a multiple of {unit} below 2^36"
            )
    return reasons


def _scale_objections(call: AttentionCall) -> list[str]:
    reasons = []
    for name in ("q_descale", "k_descale", "v_descale"):
        scales = getattr(call.serving, name)
        head, tile, byte = scales.stride()
        if byte != 1 or (head | tile | scales.data_ptr()) % 4:
            reasons.append(f"{name} needs a contiguous last axis, aligned to 4 bytes")
    return reasons


def configure(call: AttentionCall) -> config_sm90.ForwardConfig:
    q_shape, v_shape, serving = call.q.shape, call.v.shape, call.serving
    common = (call.q.dtype, q_shape[-1], v_shape[-1], q_shape[-2] // v_shape[-2], call.softcap > 0)
    if serving is None:
        window = min(call.left + call.right + 1, config_sm90.WIDE_WINDOW)
        return config_sm90.choose(*common, window=window)
    page_size = 0 if serving.page_table is None else v_shape[1]
    return config_sm90.choose(*common, serving.out_dtype, call.microscaled, page_size)


def build(arch: Architecture, call: AttentionCall) -> Build:
    return Build(MODULE, configure(call), SM90)


def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    launch(build(arch, call), arch.multiprocessors, call, outputs)


def launch(chosen: Build, blocks: int, call: AttentionCall, outputs: AttentionOutputs) -> None:
    """For any forward kernel. The GPU holds `blocks` of it at once."""
    q = call.q
    if outputs.out.numel() == 0:
        if outputs.amax is not None:
            outputs.amax.zero_()
        return
    kernel, config = cache.kernel(chosen), chosen.config
    words = round_up(attention_metadata.workspace_words(call.batch), 4)
    slots, slot_words = 0, 0
    if call.may_split:
        slots = attention_metadata.piece_slots(blocks)
        slot_words = slots * config.piece_words
    else:
        units = attention_metadata.max_units(
            total_rows(q), call.batch, q.shape[-2], config.packed_heads, config.tile_rows
        )
        blocks = max(1, min(units, blocks))
    workspace, packers = q.new_empty(words + slot_words, dtype=torch.int32), _packers()
    kernel(
        packers.pack(call, outputs, workspace, blocks),
        packers.pack_serving(call, outputs.amax, slots, workspace.data_ptr() + 4 * words),
        torch._C._cuda_getCurrentRawStream(q.get_device()),
    )


@functools.cache
def _packers() -> Any:
    from dualpath.cute_kernels.attention import arguments

    return arguments
