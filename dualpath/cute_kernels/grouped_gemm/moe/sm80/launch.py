"""Which layers the warp-MMA kernels take. It imports the DSL lazily."""

import functools
from typing import Any

from torch import Tensor

from dualpath.cute_kernels.grouped_gemm.common.launch import Call as GemmCall
from dualpath.cute_kernels.grouped_gemm.common.launch import arguments_of
from dualpath.cute_kernels.grouped_gemm.moe.common import launch as common
from dualpath.cute_kernels.grouped_gemm.moe.sm80 import config as configs
from dualpath.cute_kernels.grouped_gemm.sm80 import config as plain
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.moe import MoeBackwardCall, MoeCall

MODULE = "dualpath.cute_kernels.grouped_gemm.moe.sm80.kernel"

Call = MoeCall | MoeBackwardCall

_tall = functools.partial(plain.choose, tokens=configs.TALL)


def objections(arch: Architecture, call: Call) -> list[str]:
    if reasons := nvidia_objections(arch):
        return reasons
    forward = common.forward_of(call)
    if not configs.takes(interleave := forward.activation.interleave):
        return [f"interleave is {interleave}; it needs a divisor or a multiple of {configs.STRIP}"]
    return (
        _length_objections(forward)
        or common.layer_objections(call)
        or build_objections(lambda: build(arch, call))
    )


def _length_objections(call: MoeCall) -> list[str]:
    """A copy moves all of 16 bytes or none."""
    return [
        f"{name} has rows of {projection.weights.shape[2]} bytes; it needs a multiple of 16"
        for name, projection in (("up", call.up), ("down", call.down))
        if projection.storage.decoded and projection.weights.shape[2] % 16
    ]


def build(arch: Architecture, call: Call) -> Build:
    if isinstance(call, MoeCall):
        return Build(MODULE, common.forward_config(call, configs.gate, _tall), target_of(arch))
    config = common.backward_config(call.forward, configs.gate, _tall, configs.gradient)
    return Build(MODULE, config, target_of(arch))


def _arguments(blocks: int, config: Any, call: GemmCall, out: Tensor) -> Any:
    return arguments_of(config, blocks, config.features, 1, call, out)


@inlined
def run(arch: Architecture, call: Call, outputs: Any) -> None:
    chosen, blocks = build(arch, call), arch.multiprocessors
    arguments = functools.partial(_arguments, blocks)
    if isinstance(call, MoeCall):
        common.launch_forward(chosen, arguments, blocks, call, outputs)
    else:
        common.launch_backward(chosen, arguments, blocks, call, outputs)
