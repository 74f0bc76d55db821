"""Which calls the warp-MMA kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.attention.latent_attention.launch import launch, operand_objections
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.latent_attention import LatentCall, LatentOutputs

MODULE = "dualpath.cute_kernels.attention.latent_attention.sm80.kernel"


def objections(arch: Architecture, call: LatentCall) -> list[str]:
    reasons = nvidia_objections(arch) or operand_objections(call)
    return reasons or build_objections(lambda: build(arch, call))


def build(arch: Architecture, call: LatentCall) -> Build:
    """One kernel serves every page size, and packed keys."""
    return Build(MODULE, call.latent.dtype, target_of(arch))


@inlined
def run(arch: Architecture, call: LatentCall, outputs: LatentOutputs) -> None:
    launch(build(arch, call), arch.multiprocessors, call, outputs)
