"""Which attention calls the warp-MMA kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.attention.common.launch import launch, operand_objections
from dualpath.cute_kernels.attention.sm80 import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, warp_mma_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.attention import AttentionCall, AttentionOutputs

MODULE = "dualpath.cute_kernels.attention.sm80.kernel"


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    if reasons := warp_mma_objections(arch):
        return reasons
    if call.microscaled:
        return ["it takes no MXFP8"]
    if call.fp8 and not arch.converts_fp8:
        return [f"FP8 needs sm_89 or later, not {arch.name}"]
    head_dim = max(call.head_dims)
    if head_dim > configs.LARGEST_HEAD_DIM:
        return [f"head size is {head_dim}; it takes up to {configs.LARGEST_HEAD_DIM}"]
    return operand_objections(call) or build_objections(lambda: build(arch, call))


def configure(call: AttentionCall) -> configs.ForwardConfig:
    common = (call.q.dtype, *call.head_dims, call.group, call.cap > 0)
    return configs.choose(*common, call.result_dtype, call.page_size > 0, call.features)


def build(arch: Architecture, call: AttentionCall) -> Build:
    return Build(MODULE, configure(call), target_of(arch))


@inlined
def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    chosen = build(arch, call)
    launch(chosen, arch.multiprocessors * chosen.config.blocks_per_sm, call, outputs)
