"""The kernels of the grouped GEMM and of its two weight gradients, fastest first."""

import functools
from typing import Any

from dualpath.cute_kernels.grouped_gemm.decoded import launch as decoded
from dualpath.cute_kernels.grouped_gemm.sm80 import launch as sm80
from dualpath.cute_kernels.grouped_gemm.sm90 import launch as sm90
from dualpath.cute_kernels.grouped_gemm.sm100 import launch as sm100
from dualpath.cute_kernels.grouped_gemm.sm120 import launch as sm120
from dualpath.cute_kernels.grouped_gemm.streaming import launch as streaming
from dualpath.ops import kernels
from dualpath.ops.grouped_gemm import workloads
from dualpath.reference import grouped_gemm as reference
from dualpath.runtime.registry import Kernel
from dualpath.triton_kernels.grouped_gemm import launch as triton

_on_sm100 = functools.partial(
    kernels.cute, launch=sm100, evidence=kernels.ON_BLACKWELL, mma="tcgen05"
)


def _block_scaled(name: str, **fields: Any) -> list[Kernel]:
    """These take two MXFP8 or NVFP4 operands. The last decodes both, so it needs no Blackwell."""
    older = kernels.ON_HOPPER | kernels.ON_WARP_MMA_GPUS
    return [
        _on_sm100(f"{name}_sm100", **fields),
        kernels.cute(f"{name}_sm120", sm120, kernels.ON_BLACKWELL_RTX, mma="mma.sync", **fields),
        kernels.cute(f"{name}_decoded", decoded, older),
    ]


FORWARD = (
    kernels.cute("grouped_gemm_streaming", streaming, kernels.ON_NVIDIA_GPUS, may_hang=False),
    kernels.cute("grouped_gemm_sm90", sm90, kernels.ON_HOPPER, mma="wgmma"),
    kernels.cute("grouped_gemm_sm80", sm80, kernels.ON_WARP_MMA_GPUS, mma="mma.sync"),
    *_block_scaled("grouped_gemm", workloads=workloads.FORWARD),
    kernels.triton("grouped_gemm", triton.run),
    kernels.reference("grouped_gemm", reference.run),
)
WEIGHT_GRADIENT = (
    kernels.cute("weight_gradient_sm90", sm90, kernels.ON_HOPPER),
    kernels.cute("weight_gradient_sm80", sm80, kernels.ON_WARP_MMA_GPUS, mma="mma.sync"),
    _on_sm100("weight_gradient_sm100", workloads=workloads.WEIGHT_GRADIENT),
    kernels.triton("weight_gradient", triton.run_weight_gradient),
    kernels.reference("weight_gradient", reference.run),
)
QUANTIZED_GRADIENT = (
    kernels.cute("quantized_gradient_sm90", sm90, kernels.ON_HOPPER),
    kernels.cute("quantized_gradient_sm80", sm80, kernels.ON_WARP_MMA_GPUS, mma="mma.sync"),
    *_block_scaled("quantized_gradient", workloads=workloads.QUANTIZED_GRADIENT),
    kernels.triton("quantized_gradient", triton.run_quantized_gradient),
    kernels.reference("quantized_gradient", reference.run),
)
