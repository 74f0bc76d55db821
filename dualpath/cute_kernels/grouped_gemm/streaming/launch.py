"""Which grouped GEMMs the streaming kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.grouped_gemm.streaming import host
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs, has_work

MODULE = "dualpath.cute_kernels.grouped_gemm.streaming.kernel"


def objections(arch: Architecture, call: GemmCall) -> list[str]:
    if reasons := nvidia_objections(arch):
        return reasons
    if not call.storage.decoded or call.storage.weights.columnwise:
        return ["it is for a 16-bit a and quantized rowwise weights"]
    if not call.wants_split_k:
        return ["it is for few rows and a long K, whose tiles would not fill the GPU"]
    reasons = host.layout_objections("a", call.a) + host.weight_objections("b", call)
    return reasons or build_objections(lambda: build(arch, call))


def build(arch: Architecture, call: GemmCall) -> Build:
    return Build(MODULE, host.config_of(arch, call), target_of(arch))


@inlined
def run(arch: Architecture, call: GemmCall, outputs: GemmOutputs) -> None:
    from dualpath.cute_kernels.grouped_gemm.common.arguments import array_of

    if not has_work(call, outputs):
        return
    chosen, blocks, (rows, features) = build(arch, call), arch.multiprocessors, outputs.out.shape
    _words, scratch = host.allocate_scratch(call.a, blocks, rows, [(chosen.config, features)])
    records = host.arguments_of(call, scratch, blocks), array_of(call.offsets, 0)
    launcher.launch(chosen, call.device, *records, host.result_of(outputs.out))
