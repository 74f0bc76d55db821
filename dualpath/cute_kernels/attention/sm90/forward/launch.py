"""Which attention calls the Hopper kernel takes, and its launch. Imports no DSL until it runs."""

from dualpath.cute_kernels.attention.common.launch import launch, operand_objections
from dualpath.cute_kernels.attention.sm90.forward import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.specs.attention import AttentionCall, AttentionOutputs

MODULE = "dualpath.cute_kernels.attention.sm90.forward.kernel"


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    largest = configs.LARGEST_HEAD_DIM * call.q.itemsize
    return input_objections(arch, call, largest) or build_objections(lambda: build(arch, call))


def input_objections(arch: Architecture, call: AttentionCall, largest_head_dim: int) -> list[str]:
    reasons = hopper_objections(arch)
    head_dim = max(call.q.shape[-1], call.v.shape[-1])
    if head_dim > largest_head_dim:
        reasons.append(f"head size is {head_dim}; it takes up to {largest_head_dim}")
    return reasons or operand_objections(call)


def configure(call: AttentionCall) -> configs.ForwardConfig:
    q_shape, v_shape, serving = call.q.shape, call.v.shape, call.serving
    common = (call.q.dtype, q_shape[-1], v_shape[-1], q_shape[-2] // v_shape[-2], call.softcap > 0)
    if serving is None:
        window = min(call.left + call.right + 1, configs.WIDE_WINDOW)
        return configs.choose(*common, window=window)
    page_size = 0 if serving.page_table is None else v_shape[1]
    return configs.choose(*common, serving.out_dtype, call.microscaled, page_size)


def build(arch: Architecture, call: AttentionCall) -> Build:
    return Build(MODULE, configure(call), SM90)


def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    launch(build(arch, call), arch.multiprocessors, call, outputs)
