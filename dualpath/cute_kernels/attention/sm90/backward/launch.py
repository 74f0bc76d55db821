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
from dualpath.specs.attention_backward import BackwardCall, Gradients

MODULE = "dualpath.cute_kernels.attention.sm90.backward.kernel"

_NARROW_WINDOW = 512


def objections(arch: Architecture, call: BackwardCall) -> list[str]:
    reasons = input_objections(arch, call.forward, LARGEST_HEAD_DIM)
    return reasons or build_objections(lambda: build(arch, call))


def slower(call: BackwardCall) -> str | None:
    """With few keys, clearing and rounding dQ's accumulator costs more than two GEMMs."""
    forward = call.forward
    if forward.left + forward.right >= _NARROW_WINDOW:
        return None
    if forward.group < 4 or max(forward.head_dims) > 128:
        return None
    return f"Triton is faster for grouped heads and windows of up to {_NARROW_WINDOW} keys"


def configure(call: BackwardCall) -> configs.BackwardConfig:
    forward = call.forward
    options = forward.group, forward.cap > 0, forward.deterministic, forward.features
    return configs.choose(forward.q.dtype, *forward.head_dims, *options)


def build(arch: Architecture, call: BackwardCall) -> Build:
    return Build(MODULE, configure(call), SM90)


@inlined
def run(arch: Architecture, call: BackwardCall, gradients: Gradients) -> None:
    launch(build(arch, call), arch.multiprocessors, call, gradients)
