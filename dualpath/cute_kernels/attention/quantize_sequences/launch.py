"""Which calls the CuTe kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.attention.common.launch import layout_objections
from dualpath.cute_kernels.attention.quantize_sequences.config import WARP_FEATURES, Config
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import sequence_scales as spec
from dualpath.specs.attention import dense_strides
from dualpath.specs.sequence_scales import SequencesCall, SequencesOutputs

MODULE = "dualpath.cute_kernels.attention.quantize_sequences.kernel"


def objections(arch: Architecture, call: SequencesCall) -> list[str]:
    return (
        nvidia_objections(arch)
        or layout_objections("x", call.x)
        or build_objections(lambda: build(arch, call))
    )


def build(arch: Architecture, call: SequencesCall) -> Build:
    warps_across = 1 if call.x.shape[-1] <= WARP_FEATURES else 2
    config = Config(call.x.dtype, call.encoding, call.along_tokens, warps_across)
    return Build(MODULE, config, target_of(arch))


@inlined
def run(arch: Architecture, call: SequencesCall, outputs: SequencesOutputs) -> None:
    from dualpath.cute_kernels.attention.common.arguments import Operand
    from dualpath.cute_kernels.attention.quantize_sequences.arguments import Arguments, integers_of

    if not spec.start_outputs(call, outputs):
        return
    x, chosen = call.x, build(arch, call)
    config, (batch_stride, token_stride, head_stride, _) = chosen.config, dense_strides(x)
    arguments = Arguments(
        x=Operand(x.data_ptr(), batch_stride, token_stride, head_stride),
        data=outputs.data.data_ptr(),
        scales=outputs.scales.data_ptr(),
        cu_seqlens=integers_of(call.cu_seqlens),
        seqlens=integers_of(call.seqlens),
        batch=call.batch,
        dense=call.dense,
        rebase=call.rebase,
        rows=x.shape[-3],
        heads=x.shape[-2],
        size=x.shape[-1],
        blocks=spec.quantizer_grid(
            call, config.threads, arch.multiprocessors * config.blocks_per_sm
        ),
    )
    launcher.launch(chosen, call.device, arguments)
