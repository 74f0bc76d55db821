"""The layouts that attention's kernels take, and the forward launch. It imports the DSL lazily."""

import functools
import operator

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.runtime.tracing import maximum, minimum
from dualpath.specs import attention_metadata
from dualpath.specs.attention import AttentionCall, AttentionOutputs, total_rows
from dualpath.specs.buffers import round_up

# TMA takes byte strides below 2^40, and a descriptor's base lies 256 rows before the tensor.
_MAX_STRIDE = (1 << 36) - 1


def operand_objections(call: AttentionCall, widens_cache: bool = False) -> list[str]:
    if call.fp8_cache and not widens_cache:
        return ["it takes no FP8 cache under 16-bit queries"]
    reasons = []
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v), ("out", call.out)):
        if tensor is not None:
            reasons += layout_objections(name, tensor)
    if call.microscaled:
        reasons += _scale_objections(call)
    # With per-tensor FP8 the kernel looks at the sign, since a descale may have any.
    if (call.k.itemsize == 2 or call.microscaled) and call.softmax_scale < 1e-30 and not call.cap:
        reasons.append(f"scale is {call.scale}; it needs a positive one")
    return reasons


def layout_objections(name: str, tensor: Tensor) -> list[str]:
    (*sizes, head_dim), (*strides, feature_stride) = tensor.shape, tensor.stride()
    unit = 16 // tensor.itemsize
    if head_dim % unit:
        return [f"{name} has head size {head_dim}; it needs a multiple of {unit}"]
    # This covers the usual tensor with two tests, which is all that its plan then repeats.
    irregular = functools.reduce(operator.or_, strides) & (~_MAX_STRIDE | unit - 1)
    if (feature_stride == 1 and not irregular | tensor.data_ptr() & 15) or tensor.numel() == 0:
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
        scales = getattr(call, name)
        head, tile, byte = scales.stride()
        if byte != 1 or (head | tile | scales.data_ptr()) % 4:
            reasons.append(f"{name} needs a contiguous last axis, aligned to 4 bytes")
    return reasons


def launch(chosen: Build, blocks: int, call: AttentionCall, outputs: AttentionOutputs) -> None:
    """`blocks` is how many blocks of the kernel the GPU holds at once."""
    from dualpath.cute_kernels.attention.common.arguments import arguments_of, serving_of

    q, config = call.q, chosen.config
    if outputs.out.numel() == 0:
        if outputs.amax is not None:
            outputs.amax.zero_()
        return
    words = round_up(attention_metadata.workspace_words(call.batch), 4)
    slots = attention_metadata.split_slots(blocks) if call.may_split else 0
    if not slots:
        work_tiles = attention_metadata.max_work_tiles(
            total_rows(q), call.batch, q.shape[-2], config.narrow_heads, config.tile_rows
        )
        blocks = maximum(1, minimum(work_tiles, blocks))
    workspace = q.new_empty((words + slots * config.split_slot_words,), dtype=torch.int32)
    launcher.launch(
        chosen,
        call.device,
        arguments_of(call, outputs.out, outputs.lse, workspace, blocks),
        serving_of(call, outputs.amax, slots, workspace.data_ptr() + 4 * words),
    )
