"""Which calls the Hopper grouped GEMM takes, and with what tiles. It imports the DSL lazily."""

from dualpath.cute_kernels.grouped_gemm.common.launch import (
    Call,
    block_scaled_objections,
    kind,
    launch,
    operand_objections,
)
from dualpath.cute_kernels.grouped_gemm.sm90 import config as configs
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs

MODULE = "dualpath.cute_kernels.grouped_gemm.sm90.kernel"

MIDDLING_ROWS = 96  # Up to this many rows in an average group take the middle tile height.


def objections(arch: Architecture, call: Call) -> list[str]:
    return (
        hopper_objections(arch)
        or block_scaled_objections(call)
        or operand_objections(call)
        or build_objections(lambda: build(arch, call))
    )


def build(arch: Architecture, call: Call) -> Build:
    low, middling, tall = configs.HEIGHTS
    if not isinstance(call, GemmCall):
        return _build(call, tall)
    groups, rows, _, _ = call.extents
    return _build(
        call, low if call.narrow else middling if rows <= MIDDLING_ROWS * groups else tall
    )


def builds(arch: Architecture, call: Call) -> list[Build]:
    return [_build(call, tokens) for tokens in configs.HEIGHTS]


def _build(call: Call, tokens: int) -> Build:
    return Build(MODULE, configs.choose(*kind(call), tokens), SM90)


@inlined
def run(arch: Architecture, call: Call, outputs: GemmOutputs) -> None:
    chosen = build(arch, call)
    cluster = chosen.config.cluster
    launch(chosen, arch.multiprocessors, cluster * configs.FEATURES, cluster, call, outputs)
