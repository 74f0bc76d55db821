"""Launches of the CuTe merge kernel, which takes any call on Hopper. It imports the DSL lazily."""

from dualpath.cute_kernels.jit import cache, launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import hopper_objections
from dualpath.cute_kernels.jit.target import SM90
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
    return hopper_objections(arch) or failures[:1]


@inlined
def run(arch: Architecture, call: MergeCall | MergeBackwardCall, outputs: Part | Gradients) -> None:
    spec.run_in_groups(_launch, spec.whole(call, outputs))


def builds(call: MergeCall | MergeBackwardCall, outputs: Part | Gradients) -> list[Build]:
    found: list[Build] = []
    spec.run_in_groups(lambda launch: found.append(_build(launch)), spec.whole(call, outputs))
    return found


def _build(launch: Launch) -> Build:
    dtypes = launch.parts[0].out.dtype, launch.merged.out.dtype
    config = MergeConfig(*dtypes, launch.max_parts, launch.width, launch.gradients is not None)
    return Build(MODULE, config, SM90)


def _launch(launch: Launch) -> None:
    from dualpath.cute_kernels.merge import kernel

    def part_of(part: Part) -> kernel.Part:
        (*outer, inner), of_lse = launch.strides(part)
        out, lse = (
            kernel.Rows(part.out.data_ptr(), *outer),
            kernel.Rows(part.lse.data_ptr(), *of_lse),
        )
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
    launcher.launch(_build(launch), launch.merged.out.device, parts, arguments)
