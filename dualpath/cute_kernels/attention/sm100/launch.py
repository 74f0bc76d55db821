"""Which attention calls the Blackwell kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.attention.common.launch import launch, operand_objections
from dualpath.cute_kernels.attention.sm100 import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, tcgen05_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.attention import AttentionCall, AttentionOutputs

MODULE = "dualpath.cute_kernels.attention.sm100.kernel"
_LARGEST_8_BIT_HEAD_DIM = 256


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    if reasons := tcgen05_objections(arch):
        return reasons
    head_dim = max(call.head_dims)
    if call.fp8 and head_dim > _LARGEST_8_BIT_HEAD_DIM:
        return [f"head size is {head_dim}; it takes up to {_LARGEST_8_BIT_HEAD_DIM}"]
    return operand_objections(call) or build_objections(lambda: build(arch, call))


def configure(call: AttentionCall) -> configs.ForwardConfig:
    common = (call.q.dtype, *call.head_dims, call.group, call.cap > 0)
    return configs.choose(
        *common, call.result_dtype, call.microscaled, call.page_size, call.features
    )


def build(arch: Architecture, call: AttentionCall) -> Build:
    return Build(MODULE, configure(call), target_of(arch))


@inlined
def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    """A block takes all of a multiprocessor's tensor memory, and forms no cluster."""
    launch(build(arch, call), arch.multiprocessors, call, outputs)
