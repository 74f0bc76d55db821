"""Which calls Hopper's GEMM can also activate and quantize. It imports the DSL lazily."""

from dualpath.cute_kernels.grouped_gemm.common.launch import arguments_of
from dualpath.cute_kernels.grouped_gemm.sm90 import launch as gemm
from dualpath.cute_kernels.grouped_gemm.sm90.config import FEATURES, GateConfig
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.specs.routed import TILE_COLUMNS, GateCall, StripOutputs

MODULE = "dualpath.cute_kernels.grouped_gemm.sm90.gate"


def objections(arch: Architecture, call: GateCall) -> list[str]:
    if reasons := gemm.objections(arch, call.gemm):
        return reasons
    if not all(extent > 0 for extent in call.gemm.extents):
        return ["there is nothing to multiply"]
    if call.gemm.scale_per_feature:
        return ["a tile of the weights may have several scales"]
    if call.activation.interleave != 1 and call.run % TILE_COLUMNS:
        return [f"the operands lie {call.run} apart; it needs 1 or a multiple of {TILE_COLUMNS}"]
    if (features := call.gemm.extents[2]) % 32:
        return [f"there are {features} features; it needs a multiple of 32"]
    return build_objections(lambda: build(arch, call))


def build(arch: Architecture, call: GateCall) -> Build:
    config = gemm.build(arch, call.gemm).config
    return Build(MODULE, GateConfig(config, call.activation, call.companion), SM90)


def run(arch: Architecture, call: GateCall, outputs: StripOutputs) -> None:
    from dualpath.cute_kernels.grouped_gemm.common.arguments import GateArguments, Strips

    chosen = build(arch, call)
    config = chosen.config.gemm
    shape = arch.multiprocessors, config.cluster * FEATURES, config.cluster
    arguments, _scratch = arguments_of(config, *shape, call.gemm, None)
    addresses = [launcher.address(x) for x in outputs]
    own = GateArguments(Strips(*addresses[:2]), Strips(*addresses[2:]), call.run)
    launcher.launch(chosen, call.device, arguments, own)
