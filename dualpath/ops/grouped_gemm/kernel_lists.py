"""The kernels of the grouped GEMM and of its two weight gradients, fastest first."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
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
from dualpath.runtime.architectures import Architecture, Family
from dualpath.runtime.registry import Evidence, Kernel
from dualpath.specs.grouped_gemm import GemmCall
from dualpath.triton_kernels.grouped_gemm import launch as triton

Rule = Callable[[Architecture, GemmCall], Sequence[str]]

_EMULATED_ON_HOPPER = dict.fromkeys(kernels.ON_HOPPER, Evidence.EMULATED)
_EMULATED_ON_WARP_MMA = dict.fromkeys(kernels.ON_WARP_MMA_GPUS, Evidence.EMULATED)


def _in_two(kernel: Kernel, evidence: Mapping[Family, Evidence], **fields: Any) -> list[Kernel]:
    """A kernel's evidence holds only for its first variants, so the others are listed apart."""
    first = functools.partial(_without_additions, kernel.objections)
    later = functools.partial(_with_additions, kernel.objections, kernel.name)
    name = f"{kernel.name}_extended"
    return [
        dataclasses.replace(kernel, objections=first),
        dataclasses.replace(kernel, name=name, objections=later, evidence=evidence, **fields),
    ]


def _without_additions(rule: Rule, arch: Architecture, call: GemmCall) -> Sequence[str]:
    return rule(arch, call) or [f"it takes no {addition}" for addition in call.additions]


def _with_additions(rule: Rule, name: str, arch: Architecture, call: GemmCall) -> Sequence[str]:
    return rule(arch, call) if call.additions else [f"it leaves such calls to {name}"]


_on_sm100 = functools.partial(
    kernels.cute, launch=sm100, evidence=kernels.ON_BLACKWELL, mma="tcgen05"
)


def _block_scaled(name: str, **fields: Any) -> list[Kernel]:
    """These take two MXFP8 or NVFP4 operands. The last decodes both, so it needs no Blackwell."""
    older = _EMULATED_ON_HOPPER | _EMULATED_ON_WARP_MMA
    return [
        _on_sm100(f"{name}_sm100", **fields),
        kernels.cute(f"{name}_sm120", sm120, kernels.ON_BLACKWELL_RTX, mma="mma.sync", **fields),
        kernels.cute(f"{name}_decoded", decoded, older, **fields),
    ]


FORWARD = (
    kernels.cute("grouped_gemm_streaming", streaming, kernels.ON_THE_EMULATOR, may_hang=False),
    *_in_two(
        kernels.cute("grouped_gemm_sm90", sm90, kernels.ON_HOPPER),
        _EMULATED_ON_HOPPER,
        workloads=workloads.FORWARD,
        mma="wgmma",
    ),
    *_in_two(
        kernels.cute("grouped_gemm_sm80", sm80, kernels.ON_WARP_MMA_GPUS, mma="mma.sync"),
        _EMULATED_ON_WARP_MMA,
        workloads=workloads.FORWARD,
    ),
    *_block_scaled("grouped_gemm", workloads=workloads.FORWARD),
    *_in_two(kernels.triton("grouped_gemm", triton.run), kernels.UNTRIED_TRITON),
    kernels.reference("grouped_gemm", reference.run),
)
WEIGHT_GRADIENT = (
    kernels.cute("weight_gradient_sm90", sm90, kernels.ON_HOPPER),
    kernels.cute("weight_gradient_sm80", sm80, kernels.ON_WARP_MMA_GPUS, mma="mma.sync"),
    _on_sm100("weight_gradient_sm100", workloads=workloads.WEIGHT_GRADIENT),
    kernels.triton("weight_gradient", triton.run_weight_gradient),
    kernels.reference("weight_gradient", reference.run),
)
_TRIED: dict[str, Any] = {"workloads": workloads.QUANTIZED_GRADIENT}
QUANTIZED_GRADIENT = (
    kernels.cute("quantized_gradient_sm90", sm90, _EMULATED_ON_HOPPER, **_TRIED),
    kernels.cute("quantized_gradient_sm80", sm80, _EMULATED_ON_WARP_MMA, mma="mma.sync", **_TRIED),
    *_block_scaled("quantized_gradient", **_TRIED),
    kernels.triton("quantized_gradient", triton.run_quantized_gradient, kernels.UNTRIED_TRITON),
    kernels.reference("quantized_gradient", reference.run),
)
