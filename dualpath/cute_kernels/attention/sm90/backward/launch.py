"""Which backward calls the Hopper kernel takes, and its launch. Imports no DSL until it runs."""

import torch
from torch import Tensor

from dualpath.cute_kernels.attention.common.launch import layout_objections
from dualpath.cute_kernels.attention.sm90.backward import config as configs
from dualpath.cute_kernels.attention.sm90.forward.config import LARGEST_HEAD_DIM
from dualpath.cute_kernels.attention.sm90.forward.launch import input_objections
from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.specs import attention_backward as spec
from dualpath.specs import attention_metadata
from dualpath.specs.attention import total_rows
from dualpath.specs.attention_backward import BackwardCall, Gradients

MODULE = "dualpath.cute_kernels.attention.sm90.backward.kernel"

_NARROW_WINDOW = 512


def objections(arch: Architecture, call: BackwardCall) -> list[str]:
    reasons = input_objections(arch, call.forward, LARGEST_HEAD_DIM)
    return reasons or build_objections(lambda: build(arch, call))


def slower(call: BackwardCall) -> str | None:
    """With so few keys a query, clearing and rounding dQ's sums costs more than two products."""
    forward = call.forward
    if forward.left + forward.right >= _NARROW_WINDOW:
        return None
    (*_, heads, size), (*_, kv_heads, size_v) = forward.q.shape, forward.v.shape
    if heads < 4 * kv_heads or max(size, size_v) > 128:
        return None
    return f"Triton is faster for grouped heads and windows of up to {_NARROW_WINDOW} keys"


def configure(call: BackwardCall) -> configs.BackwardConfig:
    q, _, v = call.forward[:3]
    sizes = (q.shape[-1], v.shape[-1], q.shape[-2] // v.shape[-2])
    return configs.choose(q.dtype, *sizes, call.forward.softcap > 0, call.deterministic)


def build(arch: Architecture, call: BackwardCall) -> Build:
    return Build(MODULE, configure(call), SM90)


def _readable(name: str, tensor: Tensor) -> Tensor:
    """Callers don't choose a gradient's layout: that of a sum is one element, expanded."""
    if layout_objections(name, tensor):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def run(arch: Architecture, call: BackwardCall, gradients: Gradients) -> None:
    from dualpath.cute_kernels.attention.sm90.backward.arguments import pack

    forward, q = call.forward, call.forward.q
    if spec.is_empty(forward):
        spec.write_empty(call, gradients)
        return
    chosen = build(arch, call)
    kernel, config = cache.kernel(chosen), chosen.config
    call = call._replace(dout=_readable("dout", call.dout), out=_readable("out", call.out))
    parts = spec.query_parts(forward, config.tile_keys, arch.multiprocessors)
    units = attention_metadata.max_work_tiles(
        total_rows(forward.k), forward.batch, forward.k.shape[-2] * parts, 1, config.tile_keys
    )
    rows = total_rows(q) * q.shape[-2]
    scratch = (
        q.new_empty(attention_metadata.workspace_words(forward.batch), dtype=torch.int32),
        q.new_empty(2 * rows, dtype=torch.float32),
        q.new_empty(rows * config.panels * configs.DQ_ACCUM_ROW_BYTES, dtype=torch.uint8),
        q.new_empty(
            rows * config.panels * config.deterministic // config.packed_heads, dtype=torch.int32
        ),
    )
    delta = None if gradients.dsinks is None else spec.new_delta(call)
    with spec.partial_sums(gradients, parts) as partials:
        counts = (parts, min(units, arch.multiprocessors))
        kernel(
            pack(call, (gradients.dq, *partials), delta, scratch, counts),
            torch._C._cuda_getCurrentRawStream(q.get_device()),
        )
    if delta is not None and gradients.dsinks is not None:
        spec.write_sink_gradient(call, delta, gradients.dsinks)
