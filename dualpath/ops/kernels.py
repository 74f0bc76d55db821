"""Makes an op's entries for the three paths."""

from collections.abc import Callable, Mapping
from typing import Any

from dualpath import reference as references
from dualpath.cute_kernels.jit import cache
from dualpath.runtime.architectures import (
    ADA,
    AMD,
    AMPERE,
    BLACKWELL,
    BLACKWELL_RTX,
    HOPPER,
    Family,
)
from dualpath.runtime.registry import Evidence, Kernel
from dualpath.triton_kernels.common import runtime

ON_HOPPER = {HOPPER: Evidence.NATIVE}
ON_BLACKWELL = {BLACKWELL: Evidence.EMULATED}
ON_BLACKWELL_RTX = {BLACKWELL_RTX: Evidence.EMULATED}
ON_WARP_MMA_GPUS = dict.fromkeys((AMPERE, ADA, BLACKWELL_RTX), Evidence.PLAYED)
# On Blackwell the quantizers use conversion instructions that Hopper doesn't have.
OF_QUANTIZERS = {
    **ON_HOPPER,
    **dict.fromkeys((AMPERE, ADA), Evidence.PLAYED),
    **dict.fromkeys((BLACKWELL, BLACKWELL_RTX), Evidence.EMULATED),
}
ON_NVIDIA_GPUS = {**ON_HOPPER, **ON_WARP_MMA_GPUS, BLACKWELL: Evidence.PLAYED}
_OF_TRITON = {**ON_NVIDIA_GPUS, AMD: Evidence.COMPILED}
# On sm_10x, Triton's tcgen05 may beat `mma.sync`. As emulated, a kernel is timed against it there.
OF_WARP_MMA = {**ON_HOPPER, **ON_WARP_MMA_GPUS, **ON_BLACKWELL}


def cute(name: str, launch: Any, evidence: Mapping[Family, Evidence], **fields: Any) -> Kernel:
    """`launch` is a module with the kernel's functions, under the names of `Kernel`'s fields."""
    names = "objections", "run", "build", "builds", "slower"
    functions = {name: getattr(launch, name) for name in names if hasattr(launch, name)}
    return Kernel(
        "cute",
        f"cute_{name}",
        evidence=evidence,
        unavailable=cache.unavailable,
        is_dormant=cache.is_dormant,
        **functions | fields,
    )


def triton(name: str, run: Callable[..., None]) -> Kernel:
    return Kernel(
        "triton", f"triton_{name}", runtime.objections, run, _OF_TRITON, runtime.unavailable
    )


def reference(name: str, run: Callable[..., None]) -> Kernel:
    return Kernel("reference", f"reference_{name}", references.accepts_all, run)
