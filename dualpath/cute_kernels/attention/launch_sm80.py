"""Which attention calls the warp-MMA kernel takes, and its launch. Imports no DSL until it runs."""

from dualpath.architectures import Architecture
from dualpath.cute_kernels.attention import config_sm80
from dualpath.cute_kernels.attention.launch import launch, operand_objections
from dualpath.cute_kernels.cache import Build
from dualpath.cute_kernels.support import build_objections, warp_mma_objections
from dualpath.cute_kernels.target import target_of
from dualpath.specs.attention import AttentionCall, AttentionOutputs

MODULE = "dualpath.cute_kernels.attention.forward_sm80"


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    if reasons := warp_mma_objections(arch):
        return reasons
    if call.microscaled:
        return ["it takes no MXFP8"]
    if call.q.itemsize == 1 and not arch.converts_to_fp8:
        return [f"FP8 needs sm_89 or later, not {arch.name}"]
    head_dim = max(call.q.shape[-1], call.v.shape[-1])
    if head_dim > config_sm80.LARGEST_HEAD_DIM:
        return [f"head size is {head_dim}; it takes up to {config_sm80.LARGEST_HEAD_DIM}"]
    return operand_objections(call) or build_objections(lambda: build(arch, call))


def configure(call: AttentionCall) -> config_sm80.ForwardConfig:
    q_shape, v_shape, serving = call.q.shape, call.v.shape, call.serving
    return config_sm80.choose(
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
    launch(chosen, arch.multiprocessors * chosen.config.resident, call, outputs)
