"""Which backward calls the warp-MMA kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.attention.common.backward.launch import launch
from dualpath.cute_kernels.attention.common.launch import operand_objections
from dualpath.cute_kernels.attention.sm80.backward import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.attention_backward import BackwardCall, Gradients

MODULE = "dualpath.cute_kernels.attention.sm80.backward.kernel"


def objections(arch: Architecture, call: BackwardCall) -> list[str]:
    reasons = nvidia_objections(arch) or operand_objections(call.forward)
    return reasons or build_objections(lambda: build(arch, call))


def build(arch: Architecture, call: BackwardCall) -> Build:
    forward, target = call.forward, target_of(arch)
    options = forward.group, forward.cap > 0, forward.deterministic, forward.features
    limits = arch.family.shared_bytes, target.adds_vectors
    config = configs.choose(forward.q.dtype, *forward.head_dims, *options, *limits)
    return Build(MODULE, config, target)


@inlined
def run(arch: Architecture, call: BackwardCall, gradients: Gradients) -> None:
    launch(build(arch, call), arch.multiprocessors, call, gradients)
