"""The parts of a support rule that all CuTe kernels share. This module imports no DSL."""

from collections.abc import Callable

from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.runtime.architectures import (
    ADA,
    AMPERE,
    BLACKWELL,
    BLACKWELL_RTX,
    HOPPER,
    Architecture,
)

WARP_MMA_FAMILIES = (AMPERE, ADA, BLACKWELL_RTX)
FAMILIES = (HOPPER, BLACKWELL, *WARP_MMA_FAMILIES)


def hopper_objections(arch: Architecture) -> list[str]:
    return [] if arch.family is HOPPER else [f"it needs a Hopper GPU (sm_90), not {arch.name}"]


def tcgen05_objections(arch: Architecture) -> list[str]:
    return _own_part_objections(arch, ("sm_100", "sm_103"))


def block_scaled_mma_objections(arch: Architecture) -> list[str]:
    return _own_part_objections(arch, ("sm_120", "sm_121"))


def _own_part_objections(arch: Architecture, gpus: tuple[str, ...]) -> list[str]:
    """For kernels with instructions that only these GPUs have."""
    if arch.name not in gpus:
        return [f"it is for {' and '.join(gpus)}, not {arch.name}"]
    if arch.present not in gpus:
        return [f"it needs an {arch.name} itself, which this {arch.present} can't play"]
    return []


def warp_mma_objections(arch: Architecture) -> list[str]:
    fits = arch.family in WARP_MMA_FAMILIES
    return [] if fits else [f"it is for sm_8x and sm_12x, not {arch.name}"]


def nvidia_objections(arch: Architecture) -> list[str]:
    fits = arch.family in FAMILIES
    return [] if fits else [f"it is for sm_80 to sm_12x, not {arch.name}"]


def build_objections(build: Callable[[], Build]) -> list[str]:
    """Why this kernel failed to build earlier in the process, if it did."""
    failures = cache.failures()
    failure = failures.get(build()) if failures else None
    return [failure] if failure else []
