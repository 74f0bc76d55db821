"""Which calls the CuTe kernel takes, and its launch. Imports no DSL until it runs."""

import torch
from torch import Tensor

from dualpath.cute_kernels.attention.common.launch import layout_objections
from dualpath.cute_kernels.attention.quantize_sequences.config import WARP_FEATURES, Config
from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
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


def run(arch: Architecture, call: SequencesCall, outputs: SequencesOutputs) -> None:
    if not spec.start_outputs(call, outputs):
        return
    x, chosen = call.x, build(arch, call)
    config = chosen.config
    arguments = (
        (x.data_ptr(), *dense_strides(x)[:3]),
        *(output.data_ptr() for output in outputs),
        _integers(call.cu_seqlens),
        _integers(call.seqlens),
        *(call.batch, int(call.dense), int(call.rebase), *x.shape[-3:]),
        spec.quantizer_grid(call, config.threads, arch.multiprocessors * config.blocks_per_sm),
    )
    kernel = cache.kernel(chosen)
    kernel(arguments, torch._C._cuda_getCurrentRawStream(x.get_device()))


def _integers(tensor: Tensor | None) -> tuple[int, int, int]:
    if tensor is None:
        return 0, 0, 0
    return tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, tensor.itemsize
