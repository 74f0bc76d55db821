"""Which attention calls the Hopper kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.attention.common.launch import launch, operand_objections
from dualpath.cute_kernels.attention.sm90.forward import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.attention import AttentionCall, AttentionOutputs

MODULE = "dualpath.cute_kernels.attention.sm90.forward.kernel"


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    largest = configs.LARGEST_HEAD_DIM * call.q.itemsize
    return input_objections(arch, call, largest) or build_objections(lambda: build(arch, call))


def input_objections(arch: Architecture, call: AttentionCall, largest_head_dim: int) -> list[str]:
    reasons = hopper_objections(arch)
    head_dim = max(call.head_dims)
    if head_dim > largest_head_dim:
        reasons.append(f"head size is {head_dim}; it takes up to {largest_head_dim}")
    return reasons or operand_objections(call)


def configure(call: AttentionCall) -> configs.ForwardConfig:
    common = (call.q.dtype, *call.head_dims, call.group, call.cap > 0)
    if not call.fp8 and call.page_table is None:
        window = int(min(call.left + call.right + 1, configs.WIDE_WINDOW))
        return configs.choose(*common, window=window, features=call.features)
    serving = call.result_dtype, call.microscaled, call.page_size
    return configs.choose(*common, *serving, features=call.features)


def build(arch: Architecture, call: AttentionCall) -> Build:
    return Build(MODULE, configure(call), SM90)


@inlined
def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    launch(build(arch, call), arch.multiprocessors, call, outputs)
