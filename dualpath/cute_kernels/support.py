"""The parts of a support rule that all CuTe kernels share. Imports no DSL."""

from collections.abc import Callable, Hashable

from dualpath.architectures import HOPPER, Architecture
from dualpath.cute_kernels import cache

TARGET = "sm_90a"


def target_of(arch: Architecture) -> str:
    """The DSL's name for the GPU present."""
    return arch.present if arch.present.startswith("sm_8") else f"{arch.present}a"


def hopper_objections(arch: Architecture) -> list[str]:
    return [] if arch.family is HOPPER else [f"it needs a Hopper GPU (sm_90), not {arch.name}"]


def build_objections(
    module: str, config: Callable[[], Hashable], target: str = TARGET
) -> list[str]:
    """Why this configuration failed to build earlier in the process, if it did."""
    failures = cache.failures()
    failure = failures.get((module, config(), target)) if failures else None
    return [failure] if failure else []
