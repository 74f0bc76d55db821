"""Which calls the Blackwell grouped GEMM takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES
from dualpath.cute_kernels.grouped_gemm.common.launch import (
    Call,
    kind,
    launch,
    length_objections,
    operand_objections,
    scale_objections,
)
from dualpath.cute_kernels.grouped_gemm.sm100 import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, tcgen05_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.grouped_gemm import GemmOutputs

MODULE = "dualpath.cute_kernels.grouped_gemm.sm100.kernel"


def objections(arch: Architecture, call: Call) -> list[str]:
    if reasons := tcgen05_objections(arch):
        return reasons
    _, storage, _, _ = kind(call)
    if storage.fp8_mma and storage.activations.element != storage.weights.element:
        return ["it takes no BlockFP8 operands of two element types"]
    return (
        operand_objections(call)
        or (scale_objections(call) if storage.block_scaled else [])
        or ([] if configs.choose(*kind(call)).uses_tma else length_objections(call))
        or build_objections(lambda: build(arch, call))
    )


def build(arch: Architecture, call: Call) -> Build:
    return Build(MODULE, configs.choose(*kind(call)), target_of(arch))


@inlined
def run(arch: Architecture, call: Call, outputs: GemmOutputs) -> None:
    pair = configs.PAIR
    launch(build(arch, call), arch.multiprocessors, pair * FEATURES, pair, call, outputs)
