"""Which calls the GEMM that decodes both operands takes. It imports the DSL lazily."""

from dualpath.cute_kernels.grouped_gemm.common.launch import (
    Call,
    depth_objections,
    kind,
    launch,
    length_objections,
    operand_objections,
)
from dualpath.cute_kernels.grouped_gemm.decoded import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import (
    build_objections,
    hopper_objections,
    warp_mma_objections,
)
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import HOPPER, Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.grouped_gemm import GemmOutputs

MODULE = "dualpath.cute_kernels.grouped_gemm.decoded.kernel"


def objections(arch: Architecture, call: Call) -> list[str]:
    if reasons := (hopper_objections if arch.family is HOPPER else warp_mma_objections)(arch):
        return reasons
    if not kind(call)[1].block_scaled:
        return ["it takes only MXFP8 or NVFP4 in both operands"]
    return (
        operand_objections(call)
        or length_objections(call)
        or depth_objections(call)
        or build_objections(lambda: build(arch, call))
    )


def build(arch: Architecture, call: Call) -> Build:
    return Build(MODULE, configs.choose(*kind(call), arch.family is HOPPER), target_of(arch))


@inlined
def run(arch: Architecture, call: Call, outputs: GemmOutputs) -> None:
    chosen = build(arch, call)
    launch(chosen, arch.multiprocessors, chosen.config.features, 1, call, outputs)
