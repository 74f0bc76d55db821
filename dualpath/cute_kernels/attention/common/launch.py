"""The layouts that the forward kernels take, and their launch. Imports no DSL until it runs."""

import functools
from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.specs import attention_metadata
from dualpath.specs.attention import AttentionCall, AttentionOutputs, total_rows
from dualpath.specs.buffers import round_up

# TMA takes byte strides below 2^40, and a descriptor's base lies 256 rows before the tensor.
_MAX_STRIDE = (1 << 36) - 1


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


def launch(chosen: Build, blocks: int, call: AttentionCall, outputs: AttentionOutputs) -> None:
    """The GPU holds `blocks` of it at once."""
    q = call.q
    if outputs.out.numel() == 0:
        if outputs.amax is not None:
            outputs.amax.zero_()
        return
    kernel, config = cache.kernel(chosen), chosen.config
    words = round_up(attention_metadata.workspace_words(call.batch), 4)
    slots, slot_words = 0, 0
    if call.may_split:
        slots = attention_metadata.split_slots(blocks)
        slot_words = slots * config.split_slot_words
    else:
        units = attention_metadata.max_work_tiles(
            total_rows(q), call.batch, q.shape[-2], config.narrow_heads, config.tile_rows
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
    from dualpath.cute_kernels.attention.common import arguments

    return arguments
