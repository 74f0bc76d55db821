"""The launch of the Triton kernel, which takes any call. It imports Triton lazily."""

from typing import NamedTuple

import torch

from dualpath.runtime.architectures import CPU, Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import sequence_scales as spec
from dualpath.specs.attention import dense_strides, total_rows
from dualpath.specs.sequence_scales import SequencesCall, SequencesOutputs
from dualpath.triton_kernels.common import runtime

_ROWS = 32
_RESIDENT_WARPS = 32


class Shape(NamedTuple):
    """Everything that is fixed at compile time."""

    size: int
    rows: int  # A work tile is handled this many rows at a time.
    width: int
    stride_unit: int
    scanned: int
    dense: bool
    along_tokens: bool
    fp8_conversion: bool


@inlined
def run(arch: Architecture, call: SequencesCall, outputs: SequencesOutputs) -> None:
    from dualpath.triton_kernels.attention.quantize_sequences.kernel import quantize_sequences

    if not spec.start_outputs(call, outputs):
        return
    x, lengths = call.x, (call.cu_seqlens, call.seqlens)
    (*strides, feature_stride), (rows, heads, size) = dense_strides(x), x.shape[-3:]
    unit = 1 if any(stride % 8 for stride in strides) else 8
    warps = 2 if call.along_tokens else 4  # Along the tokens, the maxima cross warps.
    # The interpreter scans element by element.
    scanned = 16 if arch.family is CPU else 32 * warps
    runtime.launch(
        arch,
        quantize_sequences,
        spec.quantizer_grid(call, scanned, arch.multiprocessors * _RESIDENT_WARPS // warps),
        *(x, *(stride // unit for stride in strides), feature_stride),
        *(outputs.data.view(torch.uint8), outputs.scales),
        *lengths,
        *(0 if tensor is None else tensor.stride(0) for tensor in lengths),
        batch=call.batch,
        rows=rows,
        all_rows=total_rows(x),
        heads=heads,
        rebase=int(call.rebase),
        ENCODING=call.encoding,
        SHAPE=Shape(
            int(size),
            2 * _ROWS if arch.family is CPU else _ROWS,
            64 if size <= 64 else spec.TILE,
            unit,
            scanned,
            call.dense,
            call.along_tokens,
            arch.converts_fp8,
        ),
        num_warps=warps,
        enable_fp_fusion=False,
    )
