"""Which calls the warp-MMA grouped GEMM takes, and with what tiles. It imports the DSL lazily."""

from dualpath.cute_kernels.grouped_gemm.common.launch import (
    Call,
    block_scaled_objections,
    kind,
    launch,
    length_objections,
    operand_objections,
)
from dualpath.cute_kernels.grouped_gemm.sm80 import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, warp_mma_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs, QuantizedGradientCall

MODULE = "dualpath.cute_kernels.grouped_gemm.sm80.kernel"
GRADIENT_MODULE = "dualpath.cute_kernels.grouped_gemm.sm80.gradient"


def objections(arch: Architecture, call: Call) -> list[str]:
    if reasons := warp_mma_objections(arch) or block_scaled_objections(call):
        return reasons
    if kind(call)[1].fp8_mma and not arch.converts_fp8:
        return [f"FP8 needs sm_89 or later, not {arch.name}"]
    return (
        operand_objections(call)
        or length_objections(call)
        or build_objections(lambda: build(arch, call))
    )


def build(arch: Architecture, call: Call) -> Build:
    low, tall = configs.HEIGHTS
    return _build(arch, call, low if isinstance(call, GemmCall) and call.narrow else tall)


def builds(arch: Architecture, call: Call) -> list[Build]:
    return [_build(arch, call, tokens) for tokens in configs.HEIGHTS]


def _build(arch: Architecture, call: Call, tokens: int) -> Build:
    module = GRADIENT_MODULE if isinstance(call, QuantizedGradientCall) else MODULE
    return Build(module, configs.choose(*kind(call), tokens), target_of(arch))


@inlined
def run(arch: Architecture, call: Call, outputs: GemmOutputs) -> None:
    chosen = build(arch, call)
    launch(chosen, arch.multiprocessors, chosen.config.features, 1, call, outputs)
