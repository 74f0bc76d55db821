"""Which calls the Hopper grouped GEMM takes, and with what tiles. It imports the DSL lazily."""

import torch

from dualpath.cute_kernels.grouped_gemm.common.launch import (
    Call,
    arguments_of,
    block_scaled_objections,
    kind,
    launch,
    operand_objections,
)
from dualpath.cute_kernels.grouped_gemm.sm90 import config as configs
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.buffers import round_up
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs, QuantizedGradientCall, has_work

MODULE = "dualpath.cute_kernels.grouped_gemm.sm90.kernel"
GRADIENT_MODULE = "dualpath.cute_kernels.grouped_gemm.sm90.gradient"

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
    module = GRADIENT_MODULE if isinstance(call, QuantizedGradientCall) else MODULE
    return Build(module, configs.choose(*kind(call), tokens), SM90)


@inlined
def run(arch: Architecture, call: Call, outputs: GemmOutputs) -> None:
    chosen = build(arch, call)
    cluster = chosen.config.cluster
    shape = arch.multiprocessors, cluster * configs.FEATURES, cluster
    if not isinstance(call, QuantizedGradientCall) or call.group_sizes is None:
        launch(chosen, *shape, call, outputs)
    elif has_work(call, outputs):
        arguments, _scratch = arguments_of(chosen.config, *shape, call, outputs.out)
        # Each group has two descriptors, and one more is room to align them.
        size = configs.TENSOR_MAP_BYTES
        maps = call.left.new_empty((2 * call.groups + 1, size), dtype=torch.uint8)
        aligned = round_up(maps.data_ptr(), size)
        launcher.launch(chosen, call.device, arguments._replace(reordered=aligned))
