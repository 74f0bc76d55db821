"""Which layers the Hopper kernels take, and with what tiles. It imports the DSL lazily."""

import functools
from typing import Any

from torch import Tensor

from dualpath.cute_kernels.grouped_gemm.common.launch import Call as GemmCall
from dualpath.cute_kernels.grouped_gemm.common.launch import arguments_of
from dualpath.cute_kernels.grouped_gemm.moe.common import launch as common
from dualpath.cute_kernels.grouped_gemm.moe.sm90 import config as configs
from dualpath.cute_kernels.grouped_gemm.sm90 import config as plain
from dualpath.cute_kernels.grouped_gemm.sm90.launch import MIDDLING_ROWS
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.moe import MoeBackwardCall, MoeCall

MODULE = "dualpath.cute_kernels.grouped_gemm.moe.sm90.kernel"

Call = MoeCall | MoeBackwardCall

_, _MIDDLING, _TALL = plain.HEIGHTS
_MAX_GATHERED_BYTES, _MAX_INNER = 1 << 35, 1 << 25


def objections(arch: Architecture, call: Call) -> list[str]:
    if reasons := hopper_objections(arch):
        return reasons
    interleave = common.forward_of(call).activation.interleave
    if not configs.takes(interleave):
        return [f"interleave is {interleave}; it needs 1, 8, 16, 32, 64 or a multiple of 128"]
    reasons = common.layer_objections(call) or _size_objections(call)
    return reasons or build_objections(lambda: build(arch, call))


def _size_objections(call: Call) -> list[str]:
    """The loaders and the epilogue keep offsets of 32 bits."""
    forward = common.forward_of(call)
    gathered = {"x": forward.x} | ({} if isinstance(call, MoeCall) else {"dout": call.dout})
    reasons = [
        f"{name} spans 2^35 bytes or more"
        for name, matrix in gathered.items()
        if matrix.shape[0] > 1 and 2 * matrix.shape[0] * matrix.stride(0) >= _MAX_GATHERED_BYTES
    ]
    return reasons + ["the inner size is 2^25 or more"] * bool(forward.inner >= _MAX_INNER)


def build(arch: Architecture, call: Call) -> Build:
    if isinstance(call, MoeBackwardCall):
        return _backward(call.forward)
    return _forward(call, _MIDDLING if call.rows <= MIDDLING_ROWS * call.experts else _TALL)


def builds(arch: Architecture, call: Call) -> list[Build]:
    if isinstance(call, MoeBackwardCall):
        return [build(arch, call)]
    return [_forward(call, tokens) for tokens in (_MIDDLING, _TALL)]


def _forward(call: MoeCall, tokens: int) -> Build:
    config = common.forward_config(
        call, configs.gate, functools.partial(plain.choose, tokens=tokens)
    )
    return Build(MODULE, config, SM90)


def _backward(call: MoeCall) -> Build:
    tall = functools.partial(plain.choose, tokens=_TALL)
    return Build(MODULE, common.backward_config(call, configs.gate, tall, configs.gradient), SM90)


def _arguments(blocks: int, config: Any, call: GemmCall, out: Tensor) -> Any:
    return arguments_of(config, blocks, config.cluster * plain.FEATURES, config.cluster, call, out)


@inlined
def run(arch: Architecture, call: Call, outputs: Any) -> None:
    chosen, arguments = build(arch, call), functools.partial(_arguments, arch.multiprocessors)
    is_forward = isinstance(call, MoeCall)
    cluster = (chosen.config.up if is_forward else chosen.config.dpreactivation).cluster
    blocks = max(arch.multiprocessors // cluster, 1) * cluster
    if isinstance(call, MoeCall):
        common.launch_forward(chosen, arguments, blocks, call, outputs)
    else:
        common.launch_backward(chosen, arguments, blocks, call, outputs)
