"""Which backward calls the Hopper kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.attention.common.backward.launch import launch
from dualpath.cute_kernels.attention.sm90.backward import config as configs
from dualpath.cute_kernels.attention.sm90.forward.config import LARGEST_HEAD_DIM
from dualpath.cute_kernels.attention.sm90.forward.launch import input_objections
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.attention import AttentionCall, total_rows
from dualpath.specs.attention_backward import BackwardCall, Gradients

MODULE = "dualpath.cute_kernels.attention.sm90.backward.kernel"

_NARROW_WINDOW = 512
# Rounding dQ in the main kernel wins at 1,200 keys a sequence, and loses at 4,096.
_MANY_KEYS = 2048


def objections(arch: Architecture, call: BackwardCall) -> list[str]:
    reasons = input_objections(arch, call.forward, LARGEST_HEAD_DIM)
    return reasons or build_objections(lambda: build(arch, call))


def slower(call: BackwardCall) -> str | None:
    """With few keys, clearing and rounding dQ's accumulator costs more than two GEMMs."""
    forward = call.forward
    if forward.left + forward.right >= _NARROW_WINDOW:
        return None
    if forward.group < 4 or max(forward.head_dims) > 128 or configure(call).rounds_dq:
        return None
    return f"Triton is faster for grouped heads and windows of up to {_NARROW_WINDOW} keys"


def configure(call: BackwardCall) -> configs.BackwardConfig:
    forward = call.forward
    is_long = _has_wide_window(forward) and total_rows(forward.k) > _MANY_KEYS * forward.batch
    return _configure(forward, bool(is_long))


def _has_wide_window(call: AttentionCall) -> bool:
    return bool(call.left + call.right >= _MANY_KEYS)


def _configure(call: AttentionCall, many_keys: bool) -> configs.BackwardConfig:
    options = call.group, call.cap > 0, call.deterministic, call.features
    return configs.choose(
        call.q.dtype, *call.head_dims, *options, many_keys, _has_wide_window(call)
    )


def build(arch: Architecture, call: BackwardCall) -> Build:
    return Build(MODULE, configure(call), SM90)


def builds(arch: Architecture, call: BackwardCall) -> list[Build]:
    chosen = (_configure(call.forward, x) for x in (False, _has_wide_window(call.forward)))
    return [Build(MODULE, config, SM90) for config in dict.fromkeys(chosen)]


@inlined
def run(arch: Architecture, call: BackwardCall, gradients: Gradients) -> None:
    launch(build(arch, call), arch.multiprocessors, call, gradients)
