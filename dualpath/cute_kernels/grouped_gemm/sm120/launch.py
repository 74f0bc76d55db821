"""Which calls the block-scaled warp-MMA grouped GEMM takes. It imports the DSL lazily."""

from dualpath.cute_kernels.grouped_gemm.common.launch import (
    Call,
    kind,
    launch,
    length_objections,
    operand_objections,
    scale_objections,
)
from dualpath.cute_kernels.grouped_gemm.sm80.config import HEIGHTS
from dualpath.cute_kernels.grouped_gemm.sm120 import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import block_scaled_mma_objections, build_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs

MODULE = "dualpath.cute_kernels.grouped_gemm.sm120.kernel"


def objections(arch: Architecture, call: Call) -> list[str]:
    if reasons := block_scaled_mma_objections(arch):
        return reasons
    if not kind(call)[1].block_scaled:
        return ["it takes only MXFP8 or NVFP4 in both operands"]
    return (
        operand_objections(call)
        or length_objections(call)
        or scale_objections(call)
        or build_objections(lambda: build(arch, call))
    )


def build(arch: Architecture, call: Call) -> Build:
    low, tall = HEIGHTS
    return _build(arch, call, low if isinstance(call, GemmCall) and call.narrow else tall)


def builds(arch: Architecture, call: Call) -> list[Build]:
    return [_build(arch, call, tokens) for tokens in HEIGHTS]


def _build(arch: Architecture, call: Call, tokens: int) -> Build:
    return Build(MODULE, configs.choose(*kind(call), tokens), target_of(arch))


@inlined
def run(arch: Architecture, call: Call, outputs: GemmOutputs) -> None:
    chosen = build(arch, call)
    launch(chosen, arch.multiprocessors, chosen.config.features, 1, call, outputs)
