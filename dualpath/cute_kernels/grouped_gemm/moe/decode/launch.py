"""Which expert layers the decode kernels take, and their launch. It imports the DSL lazily."""

from dualpath.cute_kernels.grouped_gemm.moe.decode.config import MOST_CHOICE_BITS, DecodeConfig
from dualpath.cute_kernels.grouped_gemm.streaming import host
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.moe import DECODE_ROWS, MoeCall, MoeOutputs, has_work

MODULE = "dualpath.cute_kernels.grouped_gemm.moe.decode.kernel"


def objections(arch: Architecture, call: MoeCall) -> list[str]:
    if reasons := nvidia_objections(arch):
        return reasons
    if not call.is_decode:
        return [f"it is for decodes, of up to {DECODE_ROWS} rows for an average expert"]
    if call.keeps_preactivation:
        return ["it keeps nothing for a backward pass"]
    if call.inner % 8:
        return [f"the inner size is {call.inner}; it needs a multiple of 8"]
    x = call.x
    return [
        *host.layout_objections("x", x),
        *host.weight_objections("up", call.up.on(x, x)),
        *host.weight_objections("down", call.down.on(x, x)),
    ] or build_objections(lambda: build(arch, call))


def build(arch: Architecture, call: MoeCall) -> Build:
    up, down = (host.config_of(arch, x.on(call.x, call.x)) for x in (call.up, call.down))
    return Build(MODULE, DecodeConfig(up, down, call.activation), target_of(arch))


@inlined
def run(arch: Architecture, call: MoeCall, outputs: MoeOutputs) -> None:
    from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import table_of
    from dualpath.cute_kernels.grouped_gemm.moe.decode.choices import Choices

    if not has_work(call, outputs):
        return
    chosen, x, blocks = build(arch, call), call.x, arch.multiprocessors
    gemms = (chosen.config.up, 2 * call.inner), (chosen.config.down, x.shape[1])
    _words, scratch = host.allocate_scratch(x, blocks, call.rows, gemms)
    hidden = x.new_empty((call.rows, call.inner))
    choices = Choices(
        ids=table_of(call.expert_ids),
        weights=table_of(call.expert_weights),
        total=call.rows,
        top_k=call.top_k,
        experts=call.experts,
        lane_bits=min((int(call.top_k) - 1).bit_length(), MOST_CHOICE_BITS),
    )
    up = host.arguments_of(call.up.on(x, x), scratch, blocks)
    down = host.arguments_of(call.down.on(hidden, x), scratch, blocks)
    launcher.launch(chosen, call.device, choices, up, down, host.result_of(outputs.out))
