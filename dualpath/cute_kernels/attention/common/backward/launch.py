"""Allocates a backward kernel's scratch memory, and launches it. It imports the DSL lazily."""

import torch
from torch import Tensor

from dualpath.cute_kernels.attention.common.backward.config import DQ_ACCUM_ROW_BYTES
from dualpath.cute_kernels.attention.common.launch import layout_objections
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.runtime.tracing import minimum
from dualpath.specs import attention_backward as spec
from dualpath.specs import attention_metadata
from dualpath.specs.attention import total_rows
from dualpath.specs.attention_backward import BackwardCall, Gradients


def _readable(name: str, tensor: Tensor) -> Tensor:
    """Callers don't choose a gradient's layout: that of a sum is one element, expanded."""
    if layout_objections(name, tensor):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def launch(chosen: Build, multiprocessors: int, call: BackwardCall, gradients: Gradients) -> None:
    from dualpath.cute_kernels.attention.common import arguments as common
    from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments

    forward, q = call.forward, call.forward.q
    if spec.is_empty(forward):
        spec.write_empty(call, gradients)
        return
    config, dout, out = chosen.config, _readable("dout", call.dout), _readable("out", call.out)
    parts = spec.query_parts(forward, config.tile_keys, multiprocessors)
    work_tiles = attention_metadata.max_work_tiles(
        total_rows(forward.k), forward.batch, forward.k.shape[-2] * parts, 1, config.tile_keys
    )
    blocks, rows = minimum(work_tiles, multiprocessors), total_rows(q) * q.shape[-2]
    words = attention_metadata.workspace_words(forward.batch)
    if config.features.key_ranges:
        words += spec.hull_words(forward, config.tile_keys)
    workspace = q.new_empty((words,), dtype=torch.int32)
    statistics = q.new_empty((2 * rows,), dtype=torch.float32)
    dq_accum = q.new_empty((rows * config.panels * DQ_ACCUM_ROW_BYTES,), dtype=torch.uint8)
    counters = rows * config.panels * (config.semaphore_bytes // 4) // config.packed_heads
    dq_semaphores = q.new_empty((counters,), dtype=torch.int32)
    delta = None if gradients.dsinks is None else spec.new_delta(call)
    dk, dv = spec.partial_gradients(gradients, parts)
    arguments = BackwardArguments(
        forward=common.arguments_of(forward, out, call.lse, workspace, blocks),
        dout=common.operand_of(dout),
        dlse=common.per_row_operand(call.dlse, forward.lse_token_major),
        delta=common.per_row_operand(delta, token_major=False),
        dq=common.operand_of(gradients.dq),
        dk=common.operand_of(dk),
        dv=common.operand_of(dv),
        statistics=statistics.data_ptr(),
        dq_accum=dq_accum.data_ptr(),
        dq_semaphores=dq_semaphores.data_ptr(),
        parts=parts,
        tokens=total_rows(q),
    )
    launcher.launch(chosen, call.device, arguments)
    if parts > 1:
        spec.add_parts([dk, dv], gradients, parts)
    if delta is not None and gradients.dsinks is not None:
        spec.write_sink_gradient(call, delta, gradients.dsinks)
