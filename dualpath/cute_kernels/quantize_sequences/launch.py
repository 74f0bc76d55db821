"""Which calls the CuTe kernel takes, and its launch. Imports no DSL until it runs."""

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.cute_kernels import cache
from dualpath.cute_kernels.attention.launch_sm90 import layout_objections
from dualpath.cute_kernels.quantize_sequences.config import WARP_FEATURES, Config
from dualpath.cute_kernels.support import TARGET, build_objections, hopper_objections
from dualpath.specs import sequence_scales as spec
from dualpath.specs.attention import dense_strides
from dualpath.specs.sequence_scales import SequencesCall, SequencesOutputs

MODULE = "dualpath.cute_kernels.quantize_sequences.kernel"


def objections(arch: Architecture, call: SequencesCall) -> list[str]:
    return (
        hopper_objections(arch)
        or layout_objections("x", call.x)
        or build_objections(MODULE, lambda: configure(call))
    )


def configure(call: SequencesCall) -> Config:
    warps_across = 1 if call.x.shape[-1] <= WARP_FEATURES else 2
    return Config(call.x.dtype, call.encoding, call.along_tokens, warps_across)


def run(arch: Architecture, call: SequencesCall, outputs: SequencesOutputs) -> None:
    if not spec.start_outputs(call, outputs):
        return
    x, config = call.x, configure(call)
    arguments = (
        (x.data_ptr(), *dense_strides(x)[:3]),
        *(output.data_ptr() for output in outputs),
        _integers(call.cu_seqlens),
        _integers(call.seqlens),
        *(call.batch, int(call.dense), int(call.rebase), *x.shape[-3:]),
        spec.quantizer_grid(call, config.threads, arch.multiprocessors * config.resident),
    )
    kernel = cache.kernel(MODULE, config, TARGET)
    kernel(arguments, torch._C._cuda_getCurrentRawStream(x.get_device()))


def _integers(tensor: Tensor | None) -> tuple[int, int, int]:
    if tensor is None:
        return 0, 0, 0
    return tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, tensor.itemsize
