"""Which calls the Hopper grouped GEMM takes, and with what tiles. Imports no DSL."""

from dualpath.architectures import Architecture
from dualpath.cute_kernels.cache import Build
from dualpath.cute_kernels.grouped_gemm import config_sm90
from dualpath.cute_kernels.grouped_gemm.launch import Call, kind, launch, operand_objections
from dualpath.cute_kernels.support import build_objections, hopper_objections
from dualpath.cute_kernels.target import SM90
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs

MODULE = "dualpath.cute_kernels.grouped_gemm.kernel_sm90"

_MIDDLING_ROWS = 96  # per group, on average


def objections(arch: Architecture, call: Call) -> list[str]:
    return (
        hopper_objections(arch)
        or operand_objections(call)
        or build_objections(lambda: build(arch, call))
    )


def build(arch: Architecture, call: Call) -> Build:
    low, middling, tall = config_sm90.HEIGHTS
    if not isinstance(call, GemmCall):
        return _build(call, tall)
    groups, rows = call.extents[:2]
    return _build(
        call, low if call.narrow else middling if rows <= _MIDDLING_ROWS * groups else tall
    )


def builds(arch: Architecture, call: Call) -> list[Build]:
    return [_build(call, tokens) for tokens in config_sm90.HEIGHTS]


def _build(call: Call, tokens: int) -> Build:
    return Build(MODULE, config_sm90.choose(*kind(call), tokens), SM90)


def run(arch: Architecture, call: Call, outputs: GemmOutputs) -> None:
    chosen = build(arch, call)
    cluster = chosen.config.cluster
    launch(chosen, arch.multiprocessors, cluster * config_sm90.FEATURES, cluster, call, outputs)
