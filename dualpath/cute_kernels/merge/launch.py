"""Launches of the CuTe merge kernel, which takes any call on Hopper. Imports the DSL lazily."""

from typing import Any

import torch

from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.cute_kernels.merge.config import MergeConfig
from dualpath.runtime.architectures import Architecture
from dualpath.specs import merge as spec
from dualpath.specs.attention import lse_strides
from dualpath.specs.merge import Gradients, Launch, MergeBackwardCall, MergeCall, Part

MODULE = "dualpath.cute_kernels.merge.kernel"


def objections(arch: Architecture, call: MergeCall | MergeBackwardCall) -> list[str]:
    # A call may need several configurations of the one kernel, so any that failed counts.
    failures = [why for build, why in cache.failures().items() if build.module == MODULE]
    return hopper_objections(arch) or failures[:1]


def run(arch: Architecture, call: MergeCall | MergeBackwardCall, outputs: Part | Gradients) -> None:
    spec.run_in_groups(_launch, spec.whole(call, outputs))


def builds(call: MergeCall | MergeBackwardCall, outputs: Part | Gradients) -> list[Build]:
    found: list[Build] = []
    spec.run_in_groups(lambda launch: found.append(_build(launch)), spec.whole(call, outputs))
    return found


def _build(launch: Launch) -> Build:
    dtypes = launch.parts[0].out.dtype, launch.merged.out.dtype
    config = MergeConfig(*dtypes, launch.slots, launch.width, launch.gradients is not None)
    return Build(MODULE, config, SM90)


def arguments(launch: Launch) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    def operand(part: Part) -> tuple[Any, ...]:
        (*outer, inner), of_lse = launch.strides(part)
        return (part.out.data_ptr(), *outer), inner, (part.lse.data_ptr(), *of_lse)

    gradients = 0, (0, 0, 0, 0)
    if launch.gradients is not None:
        douts, dlses = launch.gradients
        strides = lse_strides(dlses[0], launch.lse_token_major)
        gradients = douts.data_ptr(), (dlses.data_ptr(), *strides)
    parts = tuple(map(operand, launch.filled_slots))
    return parts, (operand(launch.merged), *gradients, len(launch.parts), *launch.extents)


def _launch(launch: Launch) -> None:
    stream = torch._C._cuda_getCurrentRawStream(launch.merged.out.get_device())
    cache.kernel(_build(launch))(*arguments(launch), stream)
