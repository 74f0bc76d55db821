"""Which attention calls the warp-MMA kernel takes, and its launch. Imports no DSL until it runs."""

from dualpath.cute_kernels.attention.common.launch import launch, operand_objections
from dualpath.cute_kernels.attention.sm80 import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, warp_mma_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.specs.attention import AttentionCall, AttentionOutputs

MODULE = "dualpath.cute_kernels.attention.sm80.kernel"


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    if reasons := warp_mma_objections(arch):
        return reasons
    if call.microscaled:
        return ["it takes no MXFP8"]
    if call.q.itemsize == 1 and not arch.converts_to_fp8:
        return [f"FP8 needs sm_89 or later, not {arch.name}"]
    head_dim = max(call.q.shape[-1], call.v.shape[-1])
    if head_dim > configs.LARGEST_HEAD_DIM:
        return [f"head size is {head_dim}; it takes up to {configs.LARGEST_HEAD_DIM}"]
    return operand_objections(call) or build_objections(lambda: build(arch, call))


def configure(call: AttentionCall) -> configs.ForwardConfig:
    q_shape, v_shape, serving = call.q.shape, call.v.shape, call.serving
    return configs.choose(
        call.q.dtype,
        q_shape[-1],
        v_shape[-1],
        q_shape[-2] // v_shape[-2],
        call.softcap > 0,
        serving.out_dtype if serving else None,
        call.page_table is not None,
    )


def build(arch: Architecture, call: AttentionCall) -> Build:
    return Build(MODULE, configure(call), target_of(arch))


def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    chosen = build(arch, call)
    launch(chosen, arch.multiprocessors * chosen.config.blocks_per_sm, call, outputs)
