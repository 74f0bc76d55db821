"""Launches of the CuTe merge kernel, which takes any call. It imports the DSL lazily."""

import functools

import torch

from dualpath.cute_kernels.jit import cache, launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.cute_kernels.merge.config import MergeConfig
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import merge as spec
from dualpath.specs.attention import lse_strides
from dualpath.specs.merge import Gradients, Launch, MergeBackwardCall, MergeCall, Part

MODULE = "dualpath.cute_kernels.merge.kernel"


def objections(arch: Architecture, call: MergeCall | MergeBackwardCall) -> list[str]:
    # A call may need several configurations of the one kernel, so any that failed counts.
    failures = [why for build, why in cache.failures().items() if build.module == MODULE]
    return nvidia_objections(arch) or failures[:1]


@inlined
def run(arch: Architecture, call: MergeCall | MergeBackwardCall, outputs: Part | Gradients) -> None:
    spec.run_in_groups(functools.partial(_launch, arch), spec.whole(call, outputs))


def build(arch: Architecture, call: MergeCall | MergeBackwardCall) -> Build:
    """The kernel for the call's first parts, which is the only one unless they are too many."""
    launch, outs = spec.first_group(call), spec.forward_of(call).outs
    dtype, backward = outs[0].dtype, isinstance(call, MergeBackwardCall)
    merged_dtype = dtype if len(outs) <= spec.MOST_PARTS else torch.float32
    config = MergeConfig(dtype, merged_dtype, launch.max_parts, launch.width, backward)
    return Build(MODULE, config, target_of(arch))


def builds(
    arch: Architecture, call: MergeCall | MergeBackwardCall, outputs: Part | Gradients
) -> list[Build]:
    launches: list[Launch] = []
    spec.run_in_groups(launches.append, spec.whole(call, outputs))
    return [_build(arch, launch) for launch in launches]


def _build(arch: Architecture, launch: Launch) -> Build:
    dtypes = launch.parts[0].out.dtype, launch.merged.out.dtype
    config = MergeConfig(*dtypes, launch.max_parts, launch.width, launch.gradients is not None)
    return Build(MODULE, config, target_of(arch))


def _launch(arch: Architecture, launch: Launch) -> None:
    from dualpath.cute_kernels.merge import kernel

    def part_of(part: Part) -> kernel.Part:
        (*outer, inner), of_lse = launch.strides(part)
        out = kernel.Rows(part.out.data_ptr(), *outer)
        lse = kernel.Rows(part.lse.data_ptr(), *of_lse)
        return kernel.Part(out=out, feature_stride=inner, lse=lse)

    douts, dlses = launch.gradients or (None, None)
    dlse_strides = lse_strides(None if dlses is None else dlses[0], launch.lse_token_major)
    rows, tokens, heads, features = launch.extents
    arguments = kernel.Arguments(
        merged=part_of(launch.merged),
        douts=launcher.address(douts),
        dlses=kernel.Rows(launcher.address(dlses), *dlse_strides),
        count=len(launch.parts),
        rows=rows,
        tokens=tokens,
        heads=heads,
        features=features,
    )
    parts = tuple(map(part_of, launch.padded_parts))
    launcher.launch(_build(arch, launch), launch.merged.out.device, parts, arguments)
